"""Calls of several stages, kernels that import a sibling, and the compilers besides the DSL."""

import ctypes
import random
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from fa4opt import spec
from fa4opt.binary.cubin import Cubin
from fa4opt.build.artifact import compilers_key
from fa4opt.build.device_code import Signature, Tile
from fa4opt.build.triton import compile_triton
from fa4opt.commands import showing
from fa4opt.core import backends
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.folders import import_from
from fa4opt.device.messages import Timings
from fa4opt.device.runner import GpuRunner
from fa4opt.judge import audit
from fa4opt.judge.patches.sources import Sources
from fa4opt.kernel import Kernel
from fa4opt.render.trace import View, draw_stages
from fa4opt.runtime import loader
from fa4opt.trace.file import save_trace
from fa4opt.trace.probing import read_binary
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT
from tests.foreign import ADDRESS
from tests.test_families import EXAMPLE, TOY
from tests.test_self_test import screen
from tests.walker import Spliced, noting_moves

PLAIN, SPLIT = {"splits": 1}, {"splits": 4}


@pytest.fixture(scope="module")
def toy():
    return Kernel.named(str(TOY))


@pytest.fixture
def shape(toy):
    return parse_workload("moments:4x512")


@pytest.fixture
def own(tmp_path):
    return shutil.copytree(TOY, tmp_path / "own", ignore=shutil.ignore_patterns("__pycache__"))


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_stages_are_cached_apart_and_each_counts_in_the_identity(toy, shape, builder):
    plain, split = (builder.build(toy, shape, config) for config in (PLAIN, SPLIT))
    assert plain.folder != split.folder
    assert plain.others["clear"].folder == split.others["clear"].folder
    assert [Cubin.read(each.cubin).kernel for each in plain.stages.values()] == ["add_up", "clear"]

    launch = toy.launch(shape, PLAIN, 132)
    wider = launch.but(others={"clear": launch.others["clear"].but(grid=(9, 1, 1))})
    other_code = plain.but(others={"clear": split.but(others={})})
    identities = [plain.identity(launch), plain.identity(wider), other_code.identity(launch)]
    assert len({*identities, plain.but(others={}).identity(launch)}) == 4


def test_a_stage_that_does_not_compile_fails_the_whole_build(own, shape, builder):
    change(own / "device" / "clear.cu", "0.0f;", "nothing;")
    with pytest.raises(KernelFailed, match=r'device/clear.cu\(3\).*"nothing" is undefined'):
        builder.build(Kernel(own), shape, PLAIN)


def test_stages_must_include_the_main_one(own, shape):
    change(own / "spec.py", 'return "clear", MAIN', 'return ("clear",)')
    with pytest.raises(BadInput, match="one must be 'main'"):
        Kernel(own).stages(shape, PLAIN)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("add_up.cu", "sum += ", "sum -= "), ("warp.cuh", "= 16", "= 8")]
)
def test_editing_a_cuda_file_builds_it_again(own, shape, builder, name, old, new):
    before = builder.build(Kernel(own), shape, PLAIN)
    change(own / "device" / name, old, new)
    after = builder.build(Kernel(own), shape, PLAIN)
    assert after.manifest.code_sha256 != before.manifest.code_sha256


def test_a_patch_may_edit_a_cuda_file_in_a_subfolder(toy, shape, builder, tmp_path):
    patch = "--- device/add_up.cu\n+++ device/add_up.cu\n@@\n"
    patch += "-  sum = warp_sum(sum);\n+  sum = -warp_sum(sum);\n"
    with closing(Sources(tmp_path, toy)) as sources:
        patched = builder.build(sources.kernel((sources.store(patch),)), shape, PLAIN)
    assert patched.manifest.code_sha256 != builder.build(toy, shape, PLAIN).manifest.code_sha256


class WalkingGpu:
    """Fills the buffer by walking whichever stage has probes. Its times are made up."""

    environment = None

    def __init__(self, kernel, artifact):
        self.kernel, self.artifact, self.timed = kernel, artifact, []

    def launch(self, *_):
        pass

    close = launch

    def allocate(self, size):
        self.size = size
        return ADDRESS

    def time(self, contenders, workload, rounds, regime="burst"):
        self.timed += contenders
        return Timings(ms=[[1] * rounds] * len(contenders))

    def record(self, probed, plain, workload, path):
        ((stage, code),) = (each for each in probed.stages.items() if each[1].cubin)
        binary = read_binary(self.artifact.stages[stage], self.kernel)
        launch = self.kernel.for_stage(stage).launch(workload, probed.config, 2)
        walk = Spliced(binary, Cubin.read(code.cubin)).launch
        walk(launch.grid, launch.block, ADDRESS, self.size, random.Random(1), None).tofile(path)
        return True


def runner_of(toy, shape, builder):
    gpu = WalkingGpu(toy, builder.build(toy, shape, PLAIN))
    blank = dict.fromkeys(("device", "driver", "torch", "toolchain", "fa4opt"), "")
    gpu.environment = Environment(arch="sm_90a", sms=2, **blank)
    return GpuRunner(toy, gpu)


def test_a_trace_holds_and_shows_each_stage(own, shape, builder, tmp_path):
    with noting_moves(), runner_of(Kernel(own), shape, builder) as runner:
        save_trace(record_trace(runner, shape, PLAIN, QUICK), path := tmp_path / "a.fa4trace")
    summary, trace = showing.show(path)
    assert {name: len(each.ctas["cta"]) for name, each in trace.stages.items()} == {
        "clear": 1,
        "main": 4,
    }
    assert summary.call.ms == 1 and [each.stage for each in summary.others] == ["clear"]
    assert summary.fidelity.within_budget and not summary.fidelity.bit_identical
    shown = screen(draw_stages(View(Console(width=80), everything=True), trace, summary, []))
    assert shown.index("Stage clear") < shown.index("Stage main")
    assert "within its error budget" in shown and "do not trust" not in shown
    assert showing.show(path, stage="clear").summary == summary.others[0]
    assert "A is the clear stage of a call" in " ".join(
        showing.diff(path, path, stage="clear").diff.warnings
    )
    with pytest.raises(BadInput, match="no stage 'plan'; it has clear, main"):
        showing.show(path, stage="plan")
    with pytest.raises(BadInput, match="add --stage clear or main"):
        showing.show(path, export=tmp_path / "a.pftrace")


def test_a_stage_that_cannot_be_probed_does_not_cost_the_others_their_trace(
    toy, shape, builder, monkeypatch
):
    def refuse_clear(cubin):
        if "clear" in cubin.kernel:
            raise BadInput("it has relocations in its code")

    monkeypatch.setattr(Cubin, "require_movable", refuse_clear)
    with noting_moves(), runner_of(toy, shape, builder) as runner:
        trace = record_trace(runner, shape, PLAIN, QUICK)
    assert list(trace.stages) == ["main"]
    assert "relocations in its code" in trace.header.call.untraced["clear"]


def test_the_audit_shifts_every_stage(toy, shape, builder, monkeypatch):
    monkeypatch.setattr(audit, "ALIGNMENTS", 2)
    with runner_of(toy, shape, builder) as runner:
        audit.across_alignments(runner.gpu, shape, [runner.variant(shape, PLAIN)] * 2)
    cubins = {code.cubin for variant in runner.gpu.timed for code in variant.stages.values()}
    assert len(cubins) == 2 * 2 * audit.ALIGNMENTS and None not in cubins


def test_a_sibling_is_imported_by_copies_too_and_counts_in_the_digest(own, tmp_path, monkeypatch):
    change(
        own / "spec.py", "THREADS = 128", "from ..lib.hardware import WARPGROUP_THREADS as THREADS"
    )
    kernel = Kernel.named(str(shutil.copytree(own, tmp_path / "importing")))
    assert kernel.launch(parse_workload("moments:1x1"), PLAIN, 1).block == (128, 1, 1)

    digest, siblings = kernel.digest, shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    monkeypatch.setattr(spec, "siblings_of", lambda _: siblings)
    change(siblings / "lib" / "ptx.py", "SPIN_LIMIT = ", "SPIN_LIMIT = 1 + ")
    assert Kernel(kernel.folder).digest == digest  # it does not import that file
    change(siblings / "lib" / "hardware.py", "REGISTERS = ", "REGISTERS = 0 + ")
    assert Kernel(kernel.folder).digest != digest


def test_a_reworded_remedy_discards_no_build_but_an_edit_of_the_loop_does(tmp_path):
    siblings = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    (siblings / spec.COPIES_MARK).touch()
    change(siblings / "lib" / "remedies.py", "a deeper ring rides", "a longer ring rides")
    assert Kernel(siblings / "fp8").digest == Kernel.named("fp8").digest
    change(siblings / "lib" / "main_loop.py", "from the last to the first", "backwards")
    assert Kernel(siblings / "fp8").digest != Kernel.named("fp8").digest
    assert Kernel(siblings / "backward").digest == Kernel.named("backward").digest


def test_each_kernel_is_keyed_by_the_compilers_that_it_uses(toy, kernel):
    used = [each.backends for each in (kernel, Kernel.named(str(EXAMPLE)), toy)]
    assert used == [(backends.CUTE,), (backends.TRITON,), (backends.CUDA,)]


def test_tritons_assembler_is_in_the_key(tmp_path, monkeypatch):
    keys = {compilers_key([backends.TRITON])}
    for release in ("12.8", "13.1"):
        (assembler := tmp_path / release).write_text(f"#!/bin/sh\necho release {release}\n")
        assembler.chmod(0o755)
        monkeypatch.setenv("TRITON_PTXAS_PATH", str(assembler))
        keys.add(compilers_key([backends.TRITON]))
    assert len(keys) == 3


def test_a_machine_without_the_compiler_uses_a_copied_entry(toy, shape, builder):
    built, bare = builder.build(toy, shape, PLAIN), Kernel(TOY)
    bare.backends = (replace(backends.CUDA, version=lambda: None),)
    with type(builder)("sm_90a") as other:
        assert other.build(bare, shape, PLAIN) == built


def test_a_signature_without_tiles_or_clusters_is_written_as_it_was_released():
    signature = Signature(symbol="f", arguments=["i32"], threads=32, shared_bytes=0)
    assert signature.model_dump_json() == (
        '{"format":1,"symbol":"f","arguments":["i32"],"null_pointers":0,"threads":32,'
        '"shared_bytes":0}'
    )


def test_the_loader_passes_tensor_maps_and_launches_clusters(monkeypatch):
    calls, encoded = {}, ctypes.create_string_buffer(bytes(range(128)), 128)

    def driver(name, *arguments):
        calls[name] = arguments
        if name == "cuLaunchKernelEx":
            address = ctypes.c_void_p.from_address(arguments[2]).value
            calls["map"] = address % 64, ctypes.string_at(address, 128)
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))

    monkeypatch.setattr(loader, "driver_call", driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stream = SimpleNamespace(device_index=0, cuda_stream=77)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    signature = Signature(
        symbol="f",
        arguments=["tensor_map"],
        tiles=[Tile(box=(16, 64), swizzle=128)],
        cluster=(2, 1, 1),
        threads=128,
        shared_bytes=4096,
    )
    function = loader.BareKernel(Signature.model_validate_json(signature.model_dump_json()), b"")
    tensor = torch.zeros(100, 256, dtype=torch.bfloat16)[:, :128]
    function((4, 1, 1), tensor)

    kind, rank, address, *lists, _, swizzle, _, _ = calls["cuTensorMapEncodeTiled"]
    assert kind.name.endswith("BFLOAT16") and swizzle.name.endswith("128B")
    assert (rank, address) == (2, tensor.data_ptr())
    assert [[*map(int, each)] for each in lists] == [[128, 100], [512], [64, 16], [1, 1]]
    assert calls["map"] == (0, bytes(range(128)))
    config = calls["cuLaunchKernelEx"][0]
    assert (config.gridDimX, config.blockDimX, config.attrs[0].value.clusterDim.x) == (4, 128, 2)
    with pytest.raises(ValueError, match="whole clusters"):
        function((3, 1, 1), tensor)
    with pytest.raises(ValueError, match="last stride of 1"):
        function((4, 1, 1), tensor.T)


COPY = """
import triton
import triton.language as tl

@triton.jit
def copy(source, target):
    target.store([0, 0], source.load([0, 0]))
"""


def test_a_triton_descriptor_becomes_a_tensor_map_with_its_sizes_and_strides(tmp_path):
    (tmp_path / "copying.py").write_text(COPY)
    types = dict.fromkeys(("source", "target"), "tensordesc<bf16[64, 128]>")
    kernel = import_from(tmp_path, "copying").copy
    signature = compile_triton(kernel, "--gpu-arch sm_90a", types, {}, {}, num_ctas=2).signature
    assert signature.arguments == ("tensor_map", "i32", "i32", "i64", "i64") * 2
    assert (signature.cluster, signature.null_pointers) == ((2, 1, 1), 2)
    assert [len(tile.box) for tile in signature.tiles] == [2, 2]
    assert all(tile.box[-1] * 2 == tile.swizzle for tile in signature.tiles)
