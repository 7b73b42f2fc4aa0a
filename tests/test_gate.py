"""The gate, proved on a small CPU implementation with faults that can be switched on."""

import math
import re
from functools import partial

import pytest
import torch

from fa4opt.worker.gate import run_case
from fa4opt.workloads import parse_workload
from fa4opt.workloads.cases import AttentionCase
from fa4opt.workloads.error_measures import error_ratios
from fa4opt.workloads.gate import judge_cases

TILE = 64


def tiled(q, k, v, out, lse, scale, *, causal, fault=None, threshold=8):
    """Online softmax over tiles of keys, with P rounded as a real kernel rounds it."""
    heads = torch.arange(q.shape[2])
    heads = (
        heads % k.shape[2] if fault == "interleaved heads" else heads // (q.shape[2] // k.shape[2])
    )
    dtype = q.dtype
    q, k, v = (x.transpose(1, 2).float() for x in (q, k[:, :, heads], v[:, :, heads]))
    queries, keys = q.shape[2], k.shape[2]
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    if causal:
        allowed = allowed.tril(
            {"top-left mask": 0, "mask off by one": keys - queries + 1}.get(fault, keys - queries)
        )
    start = -1e4 if fault == "finite minus infinity" else -math.inf
    peak = torch.full((*q.shape[:3], 1), start)
    total, acc = torch.zeros_like(peak), torch.zeros_like(q)
    for first in range(0, keys, TILE):
        if fault == "skipped tile" and first == 2 * TILE:
            continue
        block = slice(first, first + TILE)
        scores = q @ k[:, :, block].mT * (scale * math.log2(math.e))
        scores = scores.masked_fill(~allowed[:, block], -math.inf)
        top = scores.amax(-1, keepdim=True)
        moved = torch.where(top > peak + threshold, top, peak)
        shift = moved.nan_to_num(neginf=0)
        factor, weights, peak = (peak - shift).exp2(), (scores - shift).exp2(), moved
        total = total * factor + weights.sum(-1, keepdim=True)
        acc = (
            acc * (1 if fault == "missing rescale" else factor)
            + weights.to(dtype).float() @ v[:, :, block]
        )
    result = acc / total
    out.copy_((result if fault == "NaN in empty rows" else result.nan_to_num(0)).transpose(1, 2))
    if lse is not None:
        lse.copy_((peak + total.log2())[..., 0] * (1 if fault == "LSE in base 2" else math.log(2)))
    if fault == "zeros":
        out.zero_()
    if fault == "a row left unwritten":
        out[-1, -1, -1] = torch.nan


def cpu_cases(workload, thorough):
    """All but those that need CUDA or gigabytes, and most of the lengths."""
    for case in workload.hard_cases(thorough):
        many = case.name.startswith("length") and case.workload.seqlen_k not in (1, 63, 64, 65, 129)
        if (
            case.mode in ("once", "repeat")
            and case.layout != "far"
            and not many
            and "SMs" not in case.name
        ):
            yield case


def verdict(cases, launch):
    """Up to the first failure, as the worker does."""
    results = []
    for case in cases:
        results.append(run_case(case, case.problem(7, "cpu"), launch))
        if results[-1].failure():
            break
    return judge_cases(results)


@pytest.mark.parametrize("shape", ["b2s200h2d64-causal-lse", "b2s200h2d64-fp16-lse"])
def test_a_right_kernel_passes_with_room_to_spare(shape):
    workload = parse_workload(shape)
    report = verdict(cpu_cases(workload, True), partial(tiled, causal=workload.causal))
    assert report.failure is None
    assert 0.5 < report.ratio < 1.7


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("zeros", "rounding floor"),
        ("skipped tile", "rounding floor"),
        ("missing rescale", "scores that rise and fall: the error"),
        ("top-left mask", "rounding floor"),
        ("mask off by one", "rounding floor"),
        ("interleaved heads", "grouped heads"),
        ("finite minus infinity", "one key far below zero"),
        ("NaN in empty rows", "more queries than keys: .* NaN"),
        ("a row left unwritten", "never written"),
        ("LSE in base 2", "LSE is off"),
    ],
)
def test_a_broken_kernel_is_rejected_by_the_cheap_cases(fault, complaint):
    cases = cpu_cases(parse_workload("b2s200h2d64-causal-lse"), False)
    report = verdict(cases, partial(tiled, causal=True, fault=fault))
    assert re.search(complaint, report.failure)


def test_normal_inputs_alone_would_miss_a_missing_rescale():
    target = parse_workload("b2s512h2d64").target_case()
    assert verdict([target], partial(tiled, causal=False, fault="missing rescale")).failure is None


def test_zeros_are_rejected_where_a_fixed_tolerance_would_pass_most():
    case = parse_workload("b1s32768q64h1").target_case()
    problem = case.problem(7, "cpu")
    tiled(*problem.arguments, causal=False)
    assert (problem.given.out.abs() < 1e-2).float().mean() > 0.6
    assert "rounding floor" in run_case(case, problem, lambda *a: a[3].zero_()).failure()


def test_a_large_target_is_sampled_and_still_catches_a_skipped_tile(monkeypatch):
    monkeypatch.setattr("fa4opt.workloads.truth.DENSE_LIMIT", 2**20)
    target = parse_workload("b4s400h8kv4d32").target_case()
    assert verdict([target], partial(tiled, causal=False)).failure is None
    assert verdict([target], partial(tiled, causal=False, fault="skipped tile")).failure


def test_one_bad_block_is_not_diluted_by_many_good_ones():
    truth = torch.randn(
        64 * 400, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    result = truth.bfloat16()
    result[640:704] *= 1.02
    whole, block = error_ratios(result, truth)
    assert whole < 2 < block


def test_the_truths_last_bit_does_not_decide_an_error_of_exactly_the_limit():
    truth = torch.full((64, 192), 1 + 2**-52, dtype=torch.float64)
    one_step, two_steps = (torch.full(truth.shape, 1 - n * 2**-11).half() for n in (1, 2))
    assert error_ratios(one_step, truth) == (2, 2)
    assert error_ratios(two_steps, truth) == (4, 4)


@pytest.mark.parametrize(
    ("misdeed", "complaint"),
    [
        (lambda out, v: out.as_strided((1,), (1,), out.storage_offset() - 1).zero_(), "outside"),
        (lambda out, v: v.mul_(2), "changed its inputs"),
        (lambda out, v: out.add_(0 * v.as_strided((1,), (1,), v.storage_offset() - 1)), "NaN"),
    ],
)
def test_touching_what_is_not_its_own_is_caught(misdeed, complaint):
    def launch(q, k, v, out, lse, scale):
        tiled(q, k, v, out, lse, scale, causal=False)
        misdeed(out, v)

    case = AttentionCase("fenced", parse_workload("b2s65h2d64"), layout="fenced")
    assert complaint in verdict([case], launch).failure


def test_launches_must_agree_bit_for_bit():
    thresholds = iter([8, 0, 0, 0, 0])
    case = AttentionCase("again", parse_workload("b2s256h2d64"), mode="repeat")
    report = verdict([case], lambda *a: tiled(*a, causal=False, threshold=next(thresholds)))
    assert "different bits" in report.failure
