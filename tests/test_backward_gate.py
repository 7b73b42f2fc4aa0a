"""The gate for backward passes, proved on a small CPU kernel with faults."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from fa4opt.worker import gate
from fa4opt.workloads import parse_workload, truth
from fa4opt.workloads.cases import AttentionCase
from fa4opt.workloads.families import family_of
from fa4opt.workloads.suites import read_suite
from tests.backward_stand_in import backward

DENSE = "b2s90h4kv2d32dv16w600-sinks-softcap30-bwd"
PACKED = "3x20..90-h2kv2d32-fp16-bwd-deterministic"
WITH_SINKS, PADDED = "3x20..90-h2kv1d32-sinks-bwd", "padding before and after the starts"
# These need a GPU, or take too long without one.
LEFT_OUT = (
    "more tiles",
    "long ",
    "offsets",
    "two streams",
    "graph",
    "every tile",
    "a window of 12",
    "a window of 104",
)


@cache
def cases(shape):
    every = parse_workload(shape).hard_cases(thorough=True)
    return {
        case.name: case
        for case in every
        if (case.values != "stairs" or shape == PACKED)
        and not any(words in case.name for words in LEFT_OUT)
        and (case.name in ("length 1", "length 129") or not case.name.startswith("length "))
    }


@cache
def problem(case):
    return case.problem(0, "cpu")


def failure(case, fault=None):
    strays = fault in ("a stray write", "starts from 0", "padding cleared")
    mine = case.problem(0, "cpu") if strays else problem(case)
    return gate.run_case(case, mine, partial(backward, case.workload, fault)).failure()


@pytest.mark.parametrize("shape", [DENSE, PACKED])
def test_a_right_kernel_passes(shape):
    assert {name: why for name, case in cases(shape).items() if (why := failure(case))} == {}


def test_padding_holds_nan_in_every_input_and_has_no_effect():
    case = cases(WITH_SINKS)[PADDED]
    given = problem(case).given
    assert failure(case) is None
    for tensor in (given.q, given.out, given.d_out, given.lse.T, given.d_lse.T, given.k, given.v):
        assert tensor[0].isnan().all() and tensor[-1].isnan().all()


@pytest.mark.parametrize(
    ("fault", "shape", "case", "complaint"),
    [
        ("coarse P", DENSE, "unequal lengths", "dv has"),
        ("coarse dS", DENSE, "unequal lengths", "dq has"),
        ("16-bit LSE", PACKED, "unequal lengths", "dq has"),
        ("dQ added up in 16 bits", PACKED, "unequal lengths", "dq has"),
        ("group added up in 16 bits", DENSE, "a large group", "dk has"),
        ("last query left out of dK", DENSE, "length 129", "dk has"),
        ("mask aligned top-left", PACKED, "unequal lengths", "dq has"),
        ("window off by one", DENSE, "a window of 100", "dq has"),
        ("no derivative of the cap", DENSE, "a gradient of LSE", "dq has"),
        ("d_lse ignored", PACKED, "a gradient of LSE", "dq has"),
        ("d_sinks negated", DENSE, "unequal lengths", "d_sinks has"),
        ("d_sinks left dirty", DENSE, "unequal lengths", "never written"),
        ("NaN from rows without keys", PACKED, "rows that see no key", "NaN"),
        ("keys without queries unwritten", PACKED, "requests with no queries or no keys", "never"),
        ("512 requests", PACKED, "600 requests", "never written"),
        ("starts from 0", PACKED, PADDED, "NaN"),
        ("padding cleared", PACKED, PADDED, "outside the output"),
        ("d_sinks of all rows", WITH_SINKS, PADDED, "NaN"),
        ("a stray write", DENSE, "length 129", "outside the output"),
    ],
)
def test_a_broken_kernel_is_caught(fault, shape, case, complaint):
    assert complaint in failure(cases(shape)[case], fault)


def test_the_truth_is_what_autograd_gives_for_the_formula():
    shape = parse_workload("b2s40q25h4kv2d16dv8w9-sinks-softcap2-lse-bwd")
    mine = shape.target_case().problem(0, "cpu")
    given = mine.given
    leaves = [each.double().requires_grad_() for each in (*given[:3], given.sinks)]
    q, k, v, sinks = leaves
    k, v = (each.repeat_interleave(2, 2) for each in (k, v))
    scores = 2 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q, k) * given.scale / 2)
    scores = scores.masked_fill(~torch.ones(25, 40).tril(15).triu(7).bool(), -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, 25, 1)], -1)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :-1], v)
    loss = (out * given.d_out).sum() + (scores.logsumexp(-1) * given.d_lse).sum()
    *expected, d_sinks = torch.autograd.grad(loss, leaves)
    for indices, exact, _ in mine.truth.parts:
        for index, values, gradient in zip(indices, exact, expected, strict=True):
            torch.testing.assert_close(values, gradient[index])
    terms = mine.truth.sink_terms()
    torch.testing.assert_close(terms.sum(1), d_sinks, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("shape", ["b3s70h4kv2d32-bwd", "3x30..70-h4kv2d32-bwd-rising"])
def test_a_sampled_truth_covers_the_last_head_and_follows_new_draws(shape, monkeypatch):
    monkeypatch.setattr(truth, "BACKWARD_LIMIT", 100)
    case = parse_workload(shape).target_case()
    mine, launch = case.problem(0, "cpu"), partial(backward, case.workload, None)
    assert sum(len(exact[0]) for _, exact, _ in mine.truth.parts) == 2
    assert not gate.run_case(case, mine, launch).failure()
    mine.given.dv.flatten(0, -3)[-1, -1] += 1
    assert mine.errors().outputs["dv"] > 2
    launch(*mine.arguments)
    mine.draw(1)
    assert min(mine.errors().outputs.values()) > 2
    assert not gate.run_case(case, mine, launch).failure()


def test_the_lse_that_a_kernel_gets_is_correctly_rounded_even_for_huge_scores():
    case = cases("2x64-h8kv2-bwd")["one key far below zero"]
    assert (problem(case).given.lse == torch.tensor(-(64**2) * 128**0.5)).all()


def test_a_packed_problem_can_draw_other_lengths():
    batch = parse_workload("5x70over90-h2d32-sinks-bwd")
    case = AttentionCase("redrawn", batch, mode="redrawn")
    mine = case.problem(0, "cpu")
    mine.draw(1)
    assert mine.work.requests != batch.requests
    launch = partial(backward, batch, None)
    assert not gate.run_case(replace(case, mode="once"), mine, launch).failure()


@pytest.mark.parametrize(
    ("suffix", "factor", "complaint"),
    [("", 1.001, None), ("", 1.02, "dq has"), ("-deterministic", 1.001, "different bits")],
)
def test_only_the_deterministic_mode_must_repeat_its_bits(suffix, factor, complaint):
    case = AttentionCase("again", parse_workload(f"b1s90h2d32-fp16-bwd{suffix}"), mode="repeat")
    mine, launches = case.problem(0, "cpu"), []

    def launch(*arguments):
        backward(case.workload, None, *arguments)
        if launches:
            mine.given.dq[0, 50, 0, :4] *= factor
            mine.given.dq.mul_(factor if factor > 1.01 else 1)
        launches.append(1)

    why = gate.run_case(case, mine, launch).failure()
    assert complaint in why if complaint else why is None


def test_the_backward_suites_follow_the_core_suite():
    core, plain, same = map(read_suite, ("core", "backward", "backward-deterministic"))
    assert [replace(each, backward=True) for each in core.workloads] == [*plain.workloads]
    assert all(family_of(each).deterministic(each) for each in same.workloads)
    assert [2.5 * each.flops for each in core.workloads] == [w.flops for w in same.workloads]
    untuned = read_suite("backward-untuned").workloads
    assert len(untuned) == 6 and not {*untuned} & {*plain.workloads}
