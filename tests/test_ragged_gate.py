"""The gate for ragged batches, proved on a small CPU kernel with faults that can be switched on."""

import math
import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from fa4opt.worker import gate
from fa4opt.workloads import layouts, parse_workload, truth
from fa4opt.workloads.cases import QUERY_CLASSES
from fa4opt.workloads.error_measures import error_ratios
from fa4opt.workloads.gate import judge_cases

SPLIT, TILE = 512, 16  # keys and rows
DRAFT = "3x4over40..300-h4kv2d32w600p16-sinks-softcap30-lse-invariant"
PREFILL = "3x20..90-h2kv2d32dv16-lse"


def plain(batch, fault, q, k, v, out, lse, scale, starts, key_starts, lengths, table, sinks, *more):
    """Splits of a fixed length, merged in order, with P rounded as a real kernel rounds it.

    It works in float64, so that how the CPU sums a product does not show in the rounded results.
    """
    *descales, clear_padding = (*more, *(None,) * 4)[:4]
    starts, lengths = starts.tolist(), lengths.tolist()
    if fault == "lengths from the host":
        lengths = [keys for _, keys in batch.requests]
    if fault == "starts from 0":
        starts = [start - starts[0] for start in starts]
    if fault == "-1 taken as 0":
        starts = [max(0, start) for start in starts]
    if clear_padding and fault != "padding not cleared":
        kept = slice(starts[0], max(starts)) if fault == "gaps not cleared" else slice(0, 0)
        for rows in (slice(0, kept.start), slice(kept.stop, None)):
            out[rows] = 0
            lse[:, rows] = sinks[:, None] if fault == "the sink in cleared rows" else -math.inf
    split = SPLIT // len(lengths).bit_length() if fault == "splits by batch size" else SPLIT
    for request, keys in enumerate(lengths[: 512 if fault == "512 requests" else None]):
        end = (
            starts[request + 1] if fault == "no limit of rows" else min(starts[request + 1], len(q))
        )
        rows, queries = slice(starts[request], end), end - starts[request]
        if fault == "falling starts reversed" and 0 <= end < rows.start:
            out[end : rows.start] = 0
        if rows.start < 0 or queries <= 0:
            continue
        if fault == "splits only in decoding":
            split = SPLIT // 4 if queries <= 16 else SPLIT
        first = batch.first_visible_key(queries, keys) if fault != "freed pages read" else 0
        end = -(-keys // TILE) * TILE if fault == "tail of V read" else keys
        positions = torch.arange(first, end)
        if table is None:
            slots = key_starts[request] + positions
        else:
            slots = table[request, positions // batch.page_size].long(), positions % batch.page_size
        own = torch.arange(len(q[rows]))[:, None] + keys - queries
        if fault == "one causal limit":
            own = own.clamp(min=keys - 1)
        hidden = (positions >= keys) | ((positions > own) & batch.causal)
        if batch.window:
            hidden |= positions <= own - batch.window - int(fault == "window off by one")
        mine = [
            q[rows].double(),
            *(x[slots].double().repeat_interleave(batch.group, 1) for x in (k, v)),
        ]
        for values, descale in zip(mine, descales, strict=True):
            if descale is not None:
                values *= descale[request].repeat_interleave(batch.group)[:, None]
        scores = mine[0].transpose(0, 1) @ mine[1].permute(1, 2, 0) * scale
        if batch.softcap and fault != "no cap":
            scores = batch.softcap * (scores / batch.softcap).tanh()
        scores = scores.masked_fill(hidden, -math.inf)
        second = split if fault == "splits from the window" else split - first % split
        edges = [0, *range(second, end - first, split), end - first]
        blocks = [slice(*each) for each in pairwise(edges) if each[1]]
        result, total = merge(scores, mine[2].transpose(0, 1), sinks, blocks, fault, out.dtype)
        out[rows] = result.transpose(0, 1)
        if lse is not None:
            lse[:, rows] = total
    if fault == "whole tiles stored":
        out[starts[-1] : starts[-1] + TILE] = 0


def merge(scores, v, sinks, blocks, fault, dtype):
    total = scores.new_full(scores.shape[:2], -math.inf)
    result = scores.new_zeros(*total.shape, v.shape[2])
    sink = total if sinks is None else total.new_zeros(1).add(sinks[:, None]).expand_as(total)
    total = total if fault == "a sink in each split" else sink
    for keys in blocks:
        peak = scores[..., keys].amax(-1)
        if fault != "NaN from an empty split":
            peak = peak.nan_to_num(neginf=0)
        weights = (scores[..., keys] - peak[..., None]).exp()
        merged = total.logaddexp(peak + weights.sum(-1).log())
        if fault == "a sink in each split":
            merged = merged.logaddexp(sink)
        shift = merged.nan_to_num(neginf=0)
        part = weights.to(dtype).double() @ v[:, keys]
        result = result * (total - shift).exp()[..., None] + part * (peak - shift).exp()[..., None]
        total = merged
    return result, total.maximum(sink)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(gate, "as_graph", lambda run: SimpleNamespace(replay=run))
    monkeypatch.setattr(layouts, "FAR_CACHE", 2**22)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def verdict(cases, fault=None):
    return judge_cases(
        [
            gate.run_case(case, case.problem(7, "cpu"), partial(plain, case.workload, fault))
            for case in cases
            if case.mode != "streams"
        ]
    )


@pytest.mark.parametrize("text", [DRAFT, PREFILL, "2x1over9-h1d32p1-fp16-noncausal"])
def test_a_right_kernel_passes_with_room_to_spare(text):
    batch = parse_workload(text)
    report = verdict([*batch.hard_cases(True), *(c.target_case() for c in batch.companions())])
    assert report.failure is None
    assert 0.5 < report.ratio < 1.7


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        ("tail of V read", "NaN in unused keys", "NaN"),
        ("no cap", "NaN in unused keys", "rounding floor"),
        ("freed pages read", "a window of 1", "NaN"),
        ("window off by one", "a window of 128", "rounding floor"),
        ("one causal limit", "a few requests", "rounding floor"),
        ("whole tiles stored", "requests that end in mid-tile", "outside the output"),
        ("a sink in each split", "one long request", "rounding floor"),
        ("NaN from an empty split", "splits with no visible key", "NaN"),
        ("512 requests", "600 requests", "never written"),
        ("splits by batch size", "requests alone and in other batches", "different bits"),
        ("starts from 0", "padding before and after the starts", "NaN"),
        ("-1 taken as 0", "spare requests in the middle", "outside the output"),
        ("falling starts reversed", "spare requests whose starts fall back to 0", "rounding floor"),
        ("no limit of rows", "a last start past the rows", "rounding floor"),
        ("padding not cleared", "padding cleared where all requests are spare", "never written"),
        ("gaps not cleared", "padding cleared between requests", "never written"),
        ("the sink in cleared rows", "padding cleared before and after", "never written"),
        ("lengths from the host", "a graph replayed with other lengths", "NaN"),
    ],
)
def test_each_fault_is_caught_by_the_case_that_is_made_for_it(fault, name, complaint):
    batch = parse_workload(DRAFT)
    cases = [
        case for case in (*batch.hard_cases(True), *batch.padding_cases()) if case.name == name
    ]
    assert re.search(complaint, verdict(cases, fault).failure)


@pytest.mark.parametrize("text", [DRAFT, PREFILL, "1x4over9-h2kv1d32p16-fp8-sinks-lse"])
def test_a_right_kernel_passes_with_spare_requests_and_clears_its_padding(text):
    assert verdict(parse_workload(text).padding_cases()).failure is None


@pytest.mark.parametrize(
    ("features", "fault"),
    [("p64-sinks", "splits only in decoding"), ("w600p16-fp8", "splits from the window")],
)
def test_rows_must_get_the_same_bits_in_any_chunks(features, fault):
    batch = parse_workload(f"2x40-h1d32{features}-lse-invariant")
    cases = [case for case in batch.hard_cases(False) if "in chunks" in case.name]
    assert verdict(cases).failure is None
    assert "different bits" in verdict(cases, fault).failure


@pytest.mark.parametrize("queries", [1, 2, 3, 5, 16, 17])
def test_every_case_runs_on_the_binary_of_its_workload(queries):
    def compiled_for(batch):
        free = {"requests": ((1, 1),), "heads": batch.group, "kv_heads": 1}
        present = replace(batch, window=bool(batch.window), softcap=bool(batch.softcap), **free)
        return present, sum(batch.max_queries > top for top in QUERY_CLASSES)

    batch = replace(parse_workload(DRAFT), requests=((queries, 99),))
    cases = *batch.hard_cases(True), *batch.padding_cases()
    assert {compiled_for(case.workload) for case in cases} == {compiled_for(batch)}


def test_pages_are_scattered_shared_and_followed_by_garbage():
    cases = {case.name: case for case in parse_workload(DRAFT).hard_cases(True)}
    shared = cases["shared pages"].problem(7, "cpu").given.page_table
    assert shared[0, :20].tolist() == shared[1, :20].tolist() != sorted(shared[0, :20].tolist())
    given = cases["garbage in the page table"].problem(7, "cpu").given
    assert not any(0 <= page < len(given.k) for page in given.page_table[:, -1].tolist())


def test_a_sampled_truth_still_catches_a_wrong_mask(monkeypatch):
    monkeypatch.setattr(truth, "RAGGED_LIMIT", 0)
    monkeypatch.setattr(truth, "AT_ONCE", 2**14)
    target = [parse_workload("3x50..400-h2d32w64p16").target_case()]
    assert verdict(target).failure is None
    assert verdict(target, "window off by one").failure


def test_a_short_request_does_not_hide_the_error_of_a_long_one():
    exact = torch.randn(64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    exact[32:] /= 100
    result = exact.bfloat16()
    result[32:] *= 1.1
    assert max(error_ratios(result, exact)) < 2 < min(error_ratios(result, exact, even=True))


@pytest.mark.parametrize("text", ["b2s300q200h4kv2d32dv16w50-softcap3-lse", "b1s999h2d64-rising"])
def test_the_dense_truth_agrees_with_the_ragged_kernel(text):
    shape = parse_workload(text)
    problem = shape.target_case().problem(7, "cpu")
    tables = shape.as_batch().target_case().problem(7, "cpu").arguments[6:]
    lse = torch.empty(shape.heads, shape.total_queries)
    packed = (tensor.flatten(0, 1) for tensor in (*problem.inputs, problem.given.out))
    plain(shape.as_batch(), None, *packed, lse, problem.given.scale, *tables)
    if shape.lse:
        problem.given.lse.copy_(lse.unflatten(1, (shape.batch, -1)).transpose(0, 1))
    errors = problem.errors()
    assert errors.block_ratio < 1.7
    assert (errors.lse or 0) < 1e-5


@pytest.mark.parametrize("text", ["b1s4096q8h1d64-rising", "1x8over4096-h1d64-rising"])
def test_rising_scores_pass_any_threshold_in_every_tile(text):
    q, k = (
        x.flatten(0, -2).float()
        for x in parse_workload(text).target_case().problem(7, "cpu").inputs[:2]
    )
    peaks = (q @ k.T / 8 * math.log2(math.e)).unflatten(1, (-1, 64)).amax(-1)
    assert (peaks[:, :-1] - peaks[:, 1:]).min() > 12
