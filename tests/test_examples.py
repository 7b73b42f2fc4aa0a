"""Kernels that nvcc and CUDA Tile compile, and the examples of them, with no GPU."""

import ctypes
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.build.artifact import compilers_key
from fa4opt.build.device_code import Signature
from fa4opt.build.nvcc import compile_nvcc
from fa4opt.core import backends
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import write_diff
from fa4opt.kernel import Kernel
from fa4opt.runtime import loader
from fa4opt.spec import load_spec
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT

needs_nvcc = pytest.mark.skipif(not backends.NVCC.version(), reason="nvcc is not installed")
DENSE = parse_workload("b32s1024-causal")
STRUCT = Signature(symbol="f", arguments=["struct"], threads=32, shared_bytes=0)


def example(name):
    return Kernel.named(str(ROOT / "examples" / name))


def opcodes(built):
    return " ".join(each.opcode for each in disassemble(Cubin.read(built.cubin)).values())


def edited(sources, name, old, new):
    before = sources.files()
    assert old in before[name]
    patch = write_diff(before, before | {name: before[name].replace(old, new)}, sources.home)
    return sources.kernel((sources.store(patch),))


@pytest.fixture
def flash2(tmp_path, monkeypatch):
    """The example on a distribution whose headers are only comments."""
    home = tmp_path / "flash_attn" / "csrc" / "flash_attn" / "src"
    home.mkdir(parents=True)
    (tmp_path / "flash_attn" / "PKG-INFO").write_text("Name: flash_attn\nVersion: 2.8.3\n")
    monkeypatch.setenv("FLASH_ATTN_SOURCE", str(tmp_path / "flash_attn"))
    for path in (kernel := example("flash2")).borrowed.files:
        path.write_text(f"// {path.name}\n")
    return kernel


@needs_nvcc
def test_cuda_code_with_tma_in_a_cluster_is_built_and_patched(tmp_path, builder):
    kernel, config = example("cuda"), {"cluster": 2, "tile_rows": 32}
    workload = parse_workload("scaled:5x100x256")
    built = builder.build(kernel, workload, config)
    code = opcodes(built)
    assert "UTMALDG.2D.MULTICAST" in code and "UTMASTG.3D" in code
    assert Signature.read(built.library).cluster == (2, 1, 1)
    assert kernel.launch(workload, config, 132).grid == (6, 4, 2)
    with closing(Sources(tmp_path, kernel)) as sources:
        patched = builder.build(edited(sources, "scale.cu", "*= f", "+= f"), workload, config)
        assert patched.manifest.code_sha256 != built.manifest.code_sha256
        broken = edited(sources, "scale.cu", "tile[index] *=", "tiles[index] *=")
        with pytest.raises(KernelFailed, match=r'scale.cu\(\d+\): error: identifier "tiles"'):
            builder.build(broken, workload, config)


def test_the_cache_key_follows_the_nvcc_that_is_used_and_the_flags_that_it_is_given(
    tmp_path, monkeypatch
):
    keys = set()
    for release in ("13.0", "13.1"):
        (nvcc := tmp_path / release / "bin" / "nvcc").parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho {release}\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / release))
        keys.add(compilers_key(example("cuda").backends))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    assert len(keys | {compilers_key([backends.NVCC])}) == 3


def test_a_missing_compiler_or_distribution_is_named(tmp_path, monkeypatch):
    for variable in ("PATH", "CUDA_HOME", "FLASH_ATTN_SOURCE"):
        monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(RunFailed, match="needs nvcc"):
        compile_nvcc(tmp_path / "f.cu", "--gpu-arch sm_90a", STRUCT)
    with pytest.raises(RunFailed, match="set FLASH_ATTN_SOURCE"):
        example("flash2").code_parameters(DENSE, example("flash2").info.plain)


def test_a_struct_is_passed_whole_and_only_if_it_has_the_kernels_size(monkeypatch):
    passed, pair = [], (ctypes.c_int64 * 2)(5, 7)

    def driver(name, *arguments):
        if name == "cuLaunchKernel":
            passed.append(ctypes.string_at(ctypes.c_void_p.from_address(arguments[-2]).value, 16))

    monkeypatch.setattr(loader, "driver_call", driver)
    described = loader.driver.CUresult.CUDA_SUCCESS, 0, 16
    monkeypatch.setattr(loader.driver, "cuFuncGetParamInfo", lambda *_: described)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stream = SimpleNamespace(device_index=0, cuda_stream=77)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    function = loader.BareKernel(STRUCT, b"")
    function((1, 1, 1), pair)
    with pytest.raises(TypeError, match="has 16 bytes, and c_long has 8"):
        function((1, 1, 1), ctypes.c_int64(5))
    assert passed == [bytes(pair)]


def test_a_patch_to_flash_attention_2_edits_a_copy_of_its_header(tmp_path, flash2):
    with closing(Sources(tmp_path, flash2)) as sources:
        patched = edited(sources, "softmax.h", "// softmax", "// another softmax")
        assert patched.sources["softmax.h"] == b"// another softmax.h\n"
        assert patched.digest != flash2.digest
    assert example("flash2").sources["softmax.h"] == b"// softmax.h\n"


@pytest.mark.parametrize("shape", ["b32s1024-causal", "b2s1000", "b2s1024d256"])
def test_each_case_of_flash_attention_2s_gate_suits_the_binary_under_test(flash2, shape):
    workload, config = parse_workload(shape), flash2.info.plain
    cases = load_spec(flash2.folder).hard_cases(workload, True)
    if flash2.code_parameters(workload, config)["whole_tiles"]:
        assert all(flash2.code_parameters(c.workload, config)["whole_tiles"] for c in cases)
        kinds = (
            {(c.values, c.layout, c.mode) for c in each}
            for each in (cases, workload.hard_cases(True))
        )
        assert next(kinds) == next(kinds)
    else:
        assert cases == workload.hard_cases(True)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("flash2", "b2s1024-lse"),
        ("tile", "b2s1024w100"),
        ("fa3", "mixed-chunk"),
        ("fa3", "gpt-oss-decode"),
        ("cuda", "scaled:2x8x6"),
    ],
)
def test_an_example_refuses_what_it_would_get_wrong(name, shape):
    kernel = example(name)
    with pytest.raises(BadInput):
        kernel.require_supported(parse_workload(shape))


@pytest.mark.skipif(not backends.TILE.version(), reason="CUDA Tile is not installed")
def test_attention_in_cuda_tile_is_built_with_the_arguments_that_its_spec_passes(builder):
    kernel, config = example("tile"), example("tile").info.plain | {"index_bits": 32}
    built, calls = builder.build(kernel, DENSE, config), []
    assert "HGMMA" in opcodes(built)
    run = load_spec(kernel.folder).bind(lambda *given: calls.append(given[1:]), DENSE, config, 132)
    run(*[torch.empty(32, 1024, 16, 128, device="meta")] * 4, None, 0.1)
    kinds = {torch.Tensor: "pointer", int: "i32", float: "fp32"}
    assert tuple(kinds[type(each)] for each in calls[0]) == Signature.read(built.library).arguments
