"""`--kernel PATH`, and the Triton example."""

import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch

from fa4opt.binary.sass import nvdisasm
from fa4opt.build.device_code import Signature
from fa4opt.core.errors import BadInput
from fa4opt.judge.patches.sources import Sources
from fa4opt.kernel import Kernel
from fa4opt.runtime import loader
from fa4opt.spec import load_spec
from fa4opt.worker.gate import run_case
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT

EXAMPLE = ROOT / "examples" / "triton"
SHAPE = parse_workload("b2s100h4kv2d64-causal")


@pytest.fixture(scope="module")
def example():
    return Kernel.named(str(EXAMPLE))


@pytest.fixture(scope="module")
def artifact(example, builder):
    return builder.build(example, SHAPE, example.info.plain)


@pytest.fixture
def own(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "own", ignore=shutil.ignore_patterns("__pycache__"))


def test_a_kernel_is_reopened_by_its_reference_from_anywhere(own, monkeypatch):
    monkeypatch.chdir(own.parent)
    references = {Kernel.named(name).reference for name in ("own", "./own/", "own/spec.py")}
    assert references == {str(own.resolve())}
    assert Kernel.named(str(ROOT / "kernels" / "hopper")).reference == "hopper"


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("nowhere/else", None, "no such path, and the kernels are: backward, fp8, hopper, "),
        (".", None, "it has no spec.py"),
        ("own/kernel.py", None, "give a folder that has a spec.py"),
        ("own", "x = 1\n1 / 0\n", "failed at spec.py:2: ZeroDivisionError"),
        ("own", "def (\n", "SyntaxError.*spec.py, line 1"),
        ("own", "import sys\nsys.exit(0)\n", "failed at spec.py:2: SystemExit"),
        ("own", "SPEC = 3\n", "SPEC must be an instance of a KernelSpec"),
    ],
)
def test_a_path_that_is_no_kernel_is_refused_with_the_cause(own, monkeypatch, path, text, message):
    monkeypatch.chdir(own.parent)
    if text:
        (own / "spec.py").write_text(text)
    with pytest.raises(BadInput, match=message):
        Kernel.named(path)


def test_a_fault_in_a_spec_is_not_taken_for_a_refused_config(own, cli):
    spec = own / "spec.py"
    spec.write_text(spec.read_text().replace('config["kv_stages"]', 'config["stages"]'))
    assert re.search(
        r"spec\.py:\d+: KeyError: 'stages'", cli.error("build", "--kernel=own", "--shape=b1s1")
    )
    kernel = Kernel.named(str(own))
    with pytest.raises(BadInput, match="KeyError"):
        kernel.allows(SHAPE, kernel.info.plain)


def test_patches_keep_subfolders_and_runs_inside_the_folder_are_not_source(own):
    (own / "parts").mkdir()
    (own / "parts" / "kernel.py").write_text("x = 1\n")
    kernel = Kernel(own)
    digest = kernel.digest
    patch = "--- spec.py\n+++ spec.py\n@@\n-SHARED_KIB = 227\n+SHARED_KIB = 1\n"
    with closing(Sources(own / "runs" / "first", kernel)) as sources:
        patched = sources.kernel((sources.store(patch),))
        assert not patched.allows(SHAPE, kernel.info.plain)
    assert (patched.folder / "parts" / "kernel.py").read_text() == "x = 1\n"
    assert Kernel(own).digest == digest


def test_the_example_builds_to_a_cubin_that_can_be_inspected_and_spliced(cli, artifact):
    made = cli.json("build", "--kernel", EXAMPLE, "--shape", SHAPE.key)
    assert made["cubin"] == str(artifact.cubin)
    (role,) = cli.json("inspect", artifact.cubin, "--kernel", EXAMPLE, "--splice=out.cubin")[
        "roles"
    ]
    assert {"wait QK", "wait PV"} <= {wait["name"] for wait in role["waits"]}
    assert (cli.folder / "out.cubin").stat().st_size > artifact.cubin.stat().st_size


def test_the_signature_is_that_of_the_cubin(artifact):
    signature = Signature.read(artifact.library)
    listing = subprocess.check_output([nvdisasm(), artifact.cubin], text=True)
    (size,) = re.findall(r"EIATTR_CBANK_PARAM_SIZE.*?\.short\s+(0x\w+)", listing, re.DOTALL)
    kinds = [*signature.arguments, *["pointer"] * signature.null_pointers]
    fields = [(f"field{index}", loader._C_TYPES[kind]) for index, kind in enumerate(kinds)]
    layout = type("Parameters", (ctypes.Structure,), {"_fields_": fields})
    assert ctypes.sizeof(layout) == int(size, 16)


def test_the_loader_hands_the_driver_the_swapped_cubin_and_the_arguments(
    example, artifact, tmp_path, monkeypatch
):
    signature, calls = Signature.read(artifact.library), {}

    def driver(name, *arguments):
        if name == "cuLaunchKernel":
            table = (ctypes.c_void_p * len(signature.arguments)).from_address(arguments[-2])
            kinds = (loader._C_TYPES[kind] for kind in signature.arguments)
            calls["values"] = [k.from_address(at).value for k, at in zip(kinds, table, strict=True)]
        calls[name] = arguments

    monkeypatch.setattr(loader, "driver_call", driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stream = SimpleNamespace(device_index=0, cuda_stream=77)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    (swapped := tmp_path / "swapped.cubin").write_bytes(b"other code")
    function = loader.load_function(artifact.library, swapped)
    problem = SHAPE.target_case().problem(0, "cpu")
    load_spec(EXAMPLE).bind(function, SHAPE, example.info.plain, 132)(*problem.arguments)

    launch = example.launch(SHAPE, example.info.plain, 132)
    assert calls["cuModuleLoadData"] == (b"other code",)
    *sizes, on = calls["cuLaunchKernel"][1:9]
    assert (*sizes, int(on)) == (*launch.grid, *launch.block, signature.shared_bytes, 77)
    pointers = [each.data_ptr() for each in (*problem.inputs, problem.given.out)]
    assert calls["values"][:8] == [*pointers, None, *problem.given.q.stride()[:3]]
    assert calls["values"][-5:] == [100, 100, 4, 2, pytest.approx(0.125 * 1.442695)]
    with pytest.raises(TypeError, match="takes a grid and 24 arguments"):
        function((1, 1, 1))


def test_the_examples_maths_passes_the_gate_in_tritons_interpreter(monkeypatch):
    """In fp16, since the interpreter has no bf16 products, and at batches that it can afford."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # it is read when Triton is first imported
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        for results in fresh.map(interpreted, ["b1s1d64-fp16-lse", "b1s1d64-fp16-lse-causal"]):
            assert [result.failure() for result in results] == [None] * 7


def interpreted(shape):
    spec, target = load_spec(EXAMPLE), parse_workload(shape)
    kernel = import_module(type(spec).__module__.replace(".spec", ".kernel")).triton_attention
    config = spec.info.plain | {"tile_m": 128, "tile_n": 128}
    constants = spec.constants(spec.code_parameters(target, config))

    def function(grid, *arguments):
        kernel[grid](*arguments, **constants)

    results = []
    for case in target.hard_cases(thorough=False):
        if case.name != "more tiles than SMs":
            case = replace(case, workload=replace(case.workload, batch=1))
            launch = spec.bind(function, case.workload, config, 132)
            results.append(run_case(case, case.problem(0, "cpu"), launch))
    return results
