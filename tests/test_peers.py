"""Peers at their best, cold caches, and what `bench` reports. Nothing here is a measurement."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from fa4opt.commands.benchmarking import bench
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.paths import file_stem
from fa4opt.device.messages import Timings
from fa4opt.judge.judge import _compare
from fa4opt.render.reports import draw_bench
from fa4opt.worker import peers
from fa4opt.worker.peers import choice, fa3, flashinfer
from fa4opt.worker.peers.modes import Mode, ragged_arguments
from fa4opt.worker.rotation import Rotation
from fa4opt.workloads import attention, parse_workload
from fa4opt.workloads.arguments import RAGGED
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.sample import Sample
from fa4opt.workloads.suites import read_suite
from tests import pretend
from tests.test_ragged_gate import plain

DECODE = parse_workload("3x1over40..300-h4kv2d32p16")


def mode(name, fault=None, launches=float("inf")):
    def prepare(problem):
        calls = []

        def call(q, k, v, *_):
            calls.append(name)
            if len(calls) <= launches:
                plain(DECODE, fault, *problem.ordered(problem.given._replace(k=k, v=v)))
            return problem.given.out

        if fault == "refuses":
            raise AssertionError("no such head size\nand more")
        return call

    return Mode("pretend 1.0", name, prepare)


def choose(monkeypatch, *modes):
    monkeypatch.setitem(peers.MODES, "fa3", lambda _: list(modes))
    monkeypatch.setattr(choice, "time_briefly", lambda runs: [0.2, 0.1, 0.3][: len(runs)])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    problem = DECODE.target_case().problem(0, "cpu")
    return choice.choose("fa3", DECODE, problem, Rotation(DECODE, problem)).report


def test_a_peer_runs_in_the_fastest_of_its_modes_that_are_right(monkeypatch):
    broken = mode("refusing", "refuses"), mode("used up", launches=1)
    report = choose(monkeypatch, *broken, mode("slow"), mode("fast"), mode("slower"))
    assert (report.build, report.mode) == ("pretend 1.0", "fast")
    assert report.tried_us["pretend 1.0: slow"] == 200
    assert report.refused["pretend 1.0: refusing"] == "no such head size"
    assert "its answer is wrong" in report.refused["pretend 1.0: used up"]


def test_a_peer_with_no_mode_that_works_gives_the_reason(monkeypatch):
    with pytest.raises(RunFailed, match="no such head size"):
        choose(monkeypatch, mode("refusing", "refuses"))


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(flashinfer, "installed_version", lambda _: "1.0")
    monkeypatch.setattr(fa3, "own_package", lambda: fa3.Build("own", None, from_vllm=False))
    monkeypatch.setattr(fa3, "in_vllm", lambda: fa3.Build("vLLM", None, from_vllm=True))


def test_an_invariant_row_gets_only_modes_that_are_invariant(installed):
    rows = read_suite("invariant").workloads
    assert [replace(each, batch_invariant=False) for each in rows] == read_suite(
        "serving"
    ).workloads
    for row in rows:
        assert {mode.name.partition(",")[0] for mode in fa3.modes(row)} == {"num_splits=1"}
        assert {mode.build for mode in fa3.modes(row)} == {"own", "vLLM"}
        assert [mode.name for mode in flashinfer.modes(row)] == ["prefill, fa3"]


def test_a_peer_is_not_given_a_feature_that_it_lacks(installed, monkeypatch):
    row = parse_workload("gpt-oss-decode")
    assert {mode.build for mode in fa3.modes(row)} == {"vLLM"}
    assert [mode.name for mode in flashinfer.modes(row)] == ["prefill, fa2"]
    monkeypatch.setattr(fa3, "in_vllm", lambda: None)
    with pytest.raises(RunFailed, match="flash_attn_3 does not take sinks"):
        fa3.modes(row)


@pytest.mark.parametrize("peer", ["flashmla", "fa3"])
@pytest.mark.parametrize("feature", ["sinks", "softcap30", "w128", "invariant"])
def test_a_latent_peer_is_not_given_a_feature_that_it_lacks(installed, peer, feature):
    with pytest.raises(RunFailed, match="does not take"):
        peers.modes_of(peer, parse_workload(f"4x1over512-p64-mla-{feature}"), None)


def test_memory_bound_launches_take_turns_on_equal_caches(monkeypatch):
    assert parse_workload("decode-small").cache_copies * 59 > 400
    assert parse_workload("prefill-paged").cache_copies == 1
    monkeypatch.setattr(attention, "COLD_BYTES", 2.5 * DECODE.cache_bytes)
    problem = DECODE.target_case().problem(0, "cpu")
    rotation = Rotation(DECODE, problem)
    problem.draw(1)
    rotation.refresh()
    run = rotation.runner(lambda q, k, v, *_: (q, k, v), problem.arguments)
    seen = [run() for _ in range(6)]
    assert [len({each[i].data_ptr() for each in seen}) for i in range(3)] == [1, 3, 3]
    assert all(torch.equal(v, problem.given.v) for _, _, v in seen)


def test_flashinfer_gets_the_same_pages_in_its_own_form():
    given = parse_workload("1x1over33+1x1over16-h1d32p16").target_case().problem(0, "cpu").given
    starts, pages, last = flashinfer._pages(given)
    assert (starts.tolist(), last.tolist()) == ([0, 3, 4], [1, 16])
    assert pages.tolist() == [*given.page_table[0].tolist(), given.page_table[1, 0]]
    assert {starts.dtype, pages.dtype, last.dtype} == {torch.int32}


def test_a_dense_problem_is_the_same_work_as_a_packed_batch():
    shape = parse_workload("b3s50q20h4kv2d32-causal")
    problem = shape.target_case().problem(0, "cpu")
    packed = ragged_arguments(shape, problem)
    plain(shape.as_batch(), None, *(getattr(packed, name) for name in RAGGED))
    assert problem.errors().block_ratio < 2


def test_bench_reports_times_floors_and_each_peers_build(monkeypatch, tmp_path):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path))
    pretend.install(monkeypatch)
    result = bench(["b1s64h2"], start="plain", peers=["cudnn", "FA3"], rounds=3)
    (row,) = result.model_dump()["rows"]
    assert row["us"].pop("fa3") is None
    assert row["us"] == pytest.approx({"fa4opt": 100, "cudnn": 50}, rel=0.01)
    assert (row["floor_us"], row["memory_bound"]) == (4, True)
    assert row["peers"]["cudnn"]["build"] == "pretend"
    assert "installed" in row["skipped"]["fa3"]
    screen = Console(width=80, record=True)
    screen.print(*draw_bench(result))
    assert re.search(r"us +floor +fa4opt +cudnn +fa3", screen.export_text())
    with pytest.raises(BadInput, match="no peer named 'fa2'"):
        bench(["b1s64h2"], peers=["fa2"])


def test_the_judge_refuses_a_cache_that_is_read_faster_than_memory_allows():
    def timed(ms):
        lab = SimpleNamespace(
            workload=(wide := parse_workload("decode-wide")),  # 1.2 GB, and few FLOPs
            sample=Sample.of(wide),
            environment=SimpleNamespace(arch="sm_90a", sms=132),
            time=lambda *_: Timings(ms=((ms, ms * 1.01), (0.4, 0.41))),
        )
        return _compare(lab, {}, None, 2)

    assert timed(0.26).speedup > 1  # as an H200 could
    with pytest.raises(KernelFailed, match="TB/s is past the hardware"):
        timed(0.1)


def test_long_batches_get_file_names_that_fit_and_differ():
    keys = [Batch((*((1, 7 * n % 997) for n in range(300)), (1, last))).key for last in (5, 6)]
    assert len({file_stem(key) for key in keys}) == 2
    assert len(file_stem(keys[0])) < 200 < len(keys[0])
