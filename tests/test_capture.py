"""Capturing a program's launches, with a stand-in for the driver."""

import ctypes
import itertools
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.reader import Binary
from fa4opt.commands.tracing import trace_launches
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.device.captured_launch import read_captured
from fa4opt.runtime import loader
from fa4opt.spec import Labels
from fa4opt.trace import capture as program
from fa4opt.trace.capture import Choice, capture
from fa4opt.trace.file import load_trace
from fa4opt.trace.record import QUICK
from fa4opt.worker import relaunch as worker
from fa4opt.worker.spread import Spread
from tests.conftest import ROOT
from tests.foreign import artifact_of
from tests.test_self_test import ScriptedGpu
from tests.walker import noting_moves


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("driver")
    driver, source = tmp_path / "libcuda.so.1", ROOT / "tests" / "stand_in_cuda.c"
    library = ["-DDRIVER", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", driver]
    subprocess.run(["gcc", source, *library], check=True)
    linked = [driver, f"-Wl,-rpath,{tmp_path}", "-ldl", "-o", tmp_path / "program"]
    subprocess.run(["gcc", source, *linked], check=True)
    return tmp_path


@pytest.fixture
def command(built, monkeypatch):
    monkeypatch.setattr(program, "cupti_library", lambda: built / "libcuda.so.1")
    cubin = artifact_of("hopper").cubin
    return [str(built / "program"), str(cubin), Cubin.read(cubin).kernel]


@pytest.fixture
def run(command, tmp_path):
    return lambda *choice: capture(command, Choice(*choice), tmp_path)


def test_a_launch_is_captured_whole_and_the_program_is_undisturbed(run, capfd):
    (launch, in_a_graph), status = run("attention", 1)
    assert (status, capfd.readouterr()) == (7, ("", "the program got 103\n"))
    assert (launch.grid, launch.block, launch.cluster) == ((4, 1, 1), (128, 1, 1), (2, 1, 1))
    assert (launch.shared_bytes, launch.offsets, launch.problem) == (512, (0, 8, 16), None)
    before = [np.fromfile(launch.memory(index), np.uint64).sum() for index in (0, 1)]
    assert (before, [each.sum_after for each in launch.regions]) == ([100, 101], [100, 102])
    assert launch.parameters([4096, 8192]).tolist() == [4096 + 24, 8192 + 8, 2]
    assert launch.cubin() == Cubin.read(artifact_of("hopper").cubin)
    assert (launch.in_graph, in_a_graph.in_graph, in_a_graph.problem) == (False, True, None)


def test_a_launch_in_a_graph_is_captured_between_the_nodes_around_it(run):
    (launch,), _ = run("attention", 0, 4, True)
    assert (launch.grid, launch.cluster, launch.offsets) == ((6, 1, 1), (2, 1, 1), (0, 8, 16))
    assert launch.parameters([4096, 8192]).tolist() == [4096 + 24, 8192 + 16, 0]
    before = [np.fromfile(launch.memory(index), np.uint64).sum() for index in (0, 1)]
    assert (before, [each.sum_after for each in launch.regions]) == ([200, 103], [200, 303])


def test_launches_to_skip_are_counted_across_a_graphs_replays(run):
    (launch,), _ = run("attention", 1, 4, True)
    assert (launch.in_graph, launch.problem) == (True, None)


def test_memory_that_is_mapped_in_chunks_is_captured_whole_and_once(run, monkeypatch):
    monkeypatch.setenv("CHUNKED", "1")
    (launch,), _ = run("attention", 0, 1)
    assert [each.size for each in launch.regions] == [128]
    assert launch.parameters([4096]).tolist() == [4096 + 24, 4096 + 72, 1]


@pytest.fixture
def replay(run, monkeypatch):
    """Replays the stand-in's launch with `kernel(source, target, extra)`, on ctypes words."""
    (launch,), _ = run("attention", 1, 1)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(worker, "load_kernel", lambda *_: None)

    def with_kernel(kernel, launch=launch):
        def call(name, config, function, table, extra):
            assert (config.gridDimX, config.attrs[0].value.clusterDim.x) == (4, 2)
            word = ctypes.c_uint64.from_address
            source, target, extra = (word(word(table + 8 * n).value).value for n in range(3))
            kernel(word(source), word(target), extra)

        monkeypatch.setattr(loader, "driver_call", call)
        return worker.Relaunch(launch, launch.folder / "0.cubin")

    return with_kernel


def test_a_replay_must_give_the_programs_result(replay):
    assert replay(lambda a, b, extra: setattr(b, "value", a.value + extra)).gave_the_result()
    with pytest.raises(RunFailed, match="does not give the program's result"):
        replay(lambda a, b, extra: setattr(b, "value", a.value))


def test_a_kernel_that_is_not_deterministic_is_held_to_its_own_spread(replay):
    turns, fault = itertools.count(), [0]

    def kernel(source, target, extra):
        target.value = source.value + extra + next(turns) % 2
        source.value += fault[0]

    varying = replay(kernel)
    assert not varying.deterministic and varying.gave_the_result()
    fault[0] = 1  # in memory that never varied
    varying.run(varying.launch.folder / "0.cubin")
    assert not varying.gave_the_result()


def test_sums_in_another_order_are_within_the_spread_and_a_lost_term_is_not():
    chance = torch.Generator().manual_seed(0)
    terms = torch.randn(32, 20_000, generator=chance)

    def total(count=32):
        return sum(terms[torch.randperm(count, generator=chance)]).view(torch.uint8)

    spread = Spread([total()])
    for _ in range(4):
        spread.widen([total()])
    damaged = total().clone()
    damaged[:1024] = total(31)[:1024]
    assert spread.varies(0) and spread.holds(0, total()) and not spread.holds(0, damaged)


def test_a_pointer_that_the_kernel_stores_counts_as_the_programs_own(replay):
    """As when it builds a TMA descriptor. The program's launch is made to have stored one too."""
    launch = replay(lambda a, b, extra: setattr(b, "value", a.value + extra)).launch
    source, target = launch.regions
    stored = launch.but(regions=(source, target.but(sum_after=source.start + 24)))
    replay(lambda a, b, extra: setattr(b, "value", ctypes.addressof(a)), stored)


def test_a_counter_is_put_back_before_each_replay(replay):
    counting = replay(lambda a, b, extra: setattr(b, "value", b.value + 1))
    counting.run(counting.launch.folder / "0.cubin")
    assert counting.gave_the_result()


def scheduled(done, jitter=lambda: 0):
    """A kernel that works only if its tile counter is at the start. The counter lies in the
    result's region, and every launch raises it."""

    def kernel(source, target, extra):
        counter = ctypes.c_uint64.from_address(ctypes.addressof(target) + 8)
        done.append(counter.value == 0)
        if done[-1]:
            target.value = source.value + extra - 1 + jitter()
        counter.value += 1

    return kernel


@pytest.mark.parametrize("varies", [False, True])
def test_every_replay_of_a_kernel_with_a_tile_counter_does_the_work(replay, varies):
    done, turns = [], itertools.count()
    relaunch = replay(scheduled(done, lambda: varies * next(turns) % 2))
    assert relaunch.deterministic != varies
    done.clear()
    for _ in range(3):
        relaunch.run(relaunch.launch.folder / "0.cubin")
    assert done == [True] * 3 and relaunch.gave_the_result()


def test_the_relaunching_worker_saves_the_probes_buffer_and_notices_a_changed_result(
    replay, tmp_path, monkeypatch
):
    spoil, launches = [0], []

    def kernel(source, target, extra):
        target.value = source.value + extra + spoil[0]
        if service._buffer is not None:
            service._buffer[0] += 1  # as a probe would
        launches.append(extra)

    service = worker.RelaunchWorker()
    folder = replay(kernel).launch.folder
    variant = {"kernel": folder, "library": folder / "0.cubin", "config": {}}
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(worker, "as_graph", lambda run: SimpleNamespace(replay=run))
    service.launch(variant, "", 1)
    launches.clear()
    service.launch(variant, "", 3)
    assert launches == [2, 2, 2]  # the captured launch is checked only once

    service._buffer, path = torch.zeros(4, dtype=torch.uint8), tmp_path / "buffer"
    assert service.record(variant, variant, "", str(path))
    assert path.read_bytes() == bytes([2, 0, 0, 0])  # cleared, then launched twice
    spoil[0] = 1
    assert not service.record(variant, variant, "", str(path))


def test_a_programs_launches_are_each_traced_or_excused(command, tmp_path, monkeypatch):
    """The program fills memory with an unseen kernel, then launches ours twice, once in a graph."""

    class RelaunchingGpu(ScriptedGpu):
        def __enter__(self):
            return self

        def is_deterministic(self, plain):
            return True

        def __exit__(self, *_):
            self.closed = True

    gpu, said = RelaunchingGpu("hopper", []), []
    gpu.binary = Binary(gpu.binary.cubin, Labels())
    launch = gpu.kernel.launch(gpu.workload, gpu.config, gpu.environment.sms)
    monkeypatch.setattr(program, "RelaunchGpu", lambda: gpu)
    # The stand-in driver makes its launch sizes up, and the scripted GPU runs the real ones.
    sizes = {"grid": launch.grid, "block": launch.block}
    monkeypatch.setattr(program, "read_captured", lambda path: read_captured(path).but(**sizes))
    with noting_moves():
        found = trace_launches(
            command, output=tmp_path / "t.fa4trace", options=QUICK, device="cuda", say=said.append
        )
    assert said[0] == "The program ended with status 7." and gpu.closed
    (unseen,) = found.untraced
    assert unseen.symbol == "fill" and "no cubin" in unseen.reason
    (summary, in_a_graph), saved = found.kernels, load_trace(tmp_path / "t.fa4trace")
    assert (summary.fidelity.in_graph, in_a_graph.fidelity.in_graph) == (False, True)
    assert [role.name for role in saved.header.program.roles] == ["producer", "consumer"]
    assert summary.path == str(tmp_path / "t.fa4trace") and saved.fidelity.records
    assert set(found.model_dump()) == {"kernels", "untraced"}


def test_a_later_traces_name_is_checked_before_the_program_runs(tmp_path):
    (tmp_path / "t-2.fa4trace").write_text('{"format": 1}')
    with pytest.raises(BadInput, match=r"t-2\.fa4trace holds JSON"):
        trace_launches(["no-such-program"], output=tmp_path / "t.fa4trace", device="cuda")


def test_a_kernel_whose_code_was_not_seen_says_so(run):
    (launch,), _ = run("", 0, 1)
    assert launch.symbol == "fill"
    with pytest.raises(BadInput, match="no cubin that the program loaded has it"):
        launch.cubin()


def test_a_capture_that_was_cut_short_is_not_replayed(run):
    (launch,), _ = run("attention", 0, 1)
    report = launch.folder / "launch.json"
    report.write_text(report.read_text()[:50])
    assert "ended during its capture" in read_captured(launch.folder).problem


def test_a_pattern_that_matches_nothing_lists_the_kernels(run):
    with pytest.raises(RunFailed, match=r"matches 'gemm'. It ended with status 7.*\n  fill\n"):
        run("gemm")


def test_a_program_that_is_missing_or_launches_nothing_is_named(run, tmp_path):
    with pytest.raises(BadInput, match="cannot run no-such-program"):
        capture(["no-such-program"], Choice(), tmp_path)
    with pytest.raises(RunFailed, match="launched no kernel"):
        capture(["true"], Choice(), tmp_path)


def test_the_command_line_refuses_what_does_not_go_together(inline_cli):
    cli = inline_cli
    assert "--shape, or a program" in cli.error("trace")
    assert "needs --shape" in cli.error("trace", "--kernel", "cudnn")
    assert "add -- COMMAND" in cli.error("trace", "--shape", "b8s8192", "-k", "x")
    assert "with a spec" in cli.error("trace", "--set", "tile_n=64", "--", "true")
    assert "not a regular expression" in cli.error("trace", "-k", "(", "--", "true")
    assert "needs a GPU" in cli.error("trace", "--device", "recorded", "--", "true", status=1)
