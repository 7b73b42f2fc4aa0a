"""Workload families, and what kernels declare that they take. tests/toy is a family of our own."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from fa4opt import kernel as kernels
from fa4opt.commands import building, log, searching
from fa4opt.commands.session import Request
from fa4opt.core.errors import BadInput
from fa4opt.device.gpu import Gpu
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.sources import Sources
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.runtime import tuned
from fa4opt.search.loop import Budget
from fa4opt.spec import load_spec
from fa4opt.worker.gate import run_case
from fa4opt.worker.integrity import Seal
from fa4opt.workloads import families, parse_workload
from fa4opt.workloads.gate import CaseResult, Errors
from tests import toy_worker
from tests.conftest import ROOT

TOY = ROOT / "tests" / "toy"
EXAMPLE = ROOT / "examples" / "triton"


@pytest.fixture(scope="module")
def toy():
    return Kernel.named(str(TOY))


def test_a_toy_family_goes_through_build_gate_judge_ledger_and_tuned_store(
    toy, tmp_path, monkeypatch, cli
):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "Pretend H100")
    monkeypatch.setenv("PRETEND", "{}")
    monkeypatch.setattr(Gpu, "worker_module", "tests.toy_worker")
    monkeypatch.setattr(MeasuredLab, "findings", lambda *_: ())  # probes need a real GPU
    request = Request(tmp_path / "run", kernel=str(TOY), device="cuda")
    found = searching.search(request, Budget(trials=2), shapes=["moments:8x512"])

    (result,) = found.results
    assert result.changes == {"splits": 4}
    assert result.speedup == pytest.approx(0.05 / 0.02, rel=0.01)  # both stages are timed
    assert found.surveys[result.shape].against.keys() == {"torch"}
    baseline, accepted, *_ = log.log(tmp_path / "run").entries
    assert accepted.verdict == "accepted" and accepted.identity != baseline.identity
    assert accepted.errors.outputs.keys() == {"sums", "squares"}
    assert all(0 < error < 1e-5 for error in accepted.errors.outputs.values())
    config, entry = tuned.choose(toy, parse_workload("moments:9x600"))
    assert (config, entry.shape) == ({"splits": 4}, "moments:8x512")
    assert "moments:8x512" in cli("log", tmp_path / "run", FA4OPT_FAMILIES="").stdout


def gated(toy, add_up=toy_worker.add_up, clear=toy_worker.clear):
    (case,) = parse_workload("moments:8x512").hard_cases(True)
    launch = load_spec(toy.folder).bind(add_up, case.workload, toy.info.plain, 132, clear=clear)
    return run_case(case, case.problem(0, "cpu"), launch)


def test_launches_that_differ_in_their_bits_are_each_held_to_the_budgets(toy, monkeypatch):
    assert gated(toy).failure() is None
    launches = iter(range(100))

    def wrong_the_third_time(grid, matrix, sums, squares, columns):
        toy_worker.add_up(grid, matrix, sums, squares, columns)
        squares *= 1.001 if next(launches) == 2 else 1

    assert gated(toy, wrong_the_third_time).failure() == (
        "squares is off by 0.001; the limit is 2e-05"
    )
    assert "never written" in gated(toy, clear=lambda *_: None).failure()
    family = families.find_family("moments")
    monkeypatch.setitem(families._by_kind, family.kind, replace(family, deterministic=bool))
    torch.manual_seed(0)
    assert gated(toy).failure() == "repeated launches gave different bits"


@pytest.mark.parametrize(
    ("measured", "failure"),
    [
        ({"sums": 0}, "the error of squares was not measured"),
        ({"sums": 0, "squares": 0, "cubes": 0}, "cubes has no error budget"),
        ({}, "the error of sums was not measured"),
    ],
)
def test_no_output_escapes_its_budget(toy, measured, failure):
    errors = Errors(outputs=measured, non_finite=0, stray_writes=0)
    budgets = families.find_family("moments").outputs
    assert CaseResult(case="", errors=errors, budgets=budgets).failure() == failure


def test_a_patch_can_change_neither_the_budgets_nor_the_truth(toy, tmp_path, monkeypatch):
    patch = (
        "--- family.py\n+++ family.py\n@@\n-    deterministic=lambda _: False,"
        "  # the order of atomic additions varies\n+    deterministic=bool,\n"
    )
    workload, family = parse_workload("moments:8x512"), families.find_family("moments")
    with closing(Sources(tmp_path, toy)) as sources:
        patched = sources.kernel((sources.store(patch),))
        assert patched.stages(workload, toy.info.plain) == ("clear", "main")
        assert patched.launch(workload, toy.info.plain, 1) == toy.launch(
            workload, toy.info.plain, 1
        )
        load_spec(patched.folder)
    assert families.find_family("moments") is family

    seal = Seal({"__name__": "worker"})
    seal.include(family.kind.__module__)
    monkeypatch.setattr(sys.modules[family.kind.__module__].Problem, "errors", lambda _: None)
    assert [name.rpartition("family.")[2] for name in seal.broken()] == ["Problem.errors"]


def test_a_package_can_bring_a_family_by_an_entry_point(tmp_path):
    shutil.copy(TOY / "family.py", tmp_path / "theirs.py")
    (about := tmp_path / "theirs-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[fa4opt.families]\nmoments = theirs:FAMILY\n")
    program = "from fa4opt.workloads import parse_workload as p; print(p('moments:2x3').flops)"
    paths = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert subprocess.check_output([sys.executable, "-c", program], env=paths) == b"18.0\n"


def test_a_shape_of_an_unknown_family_says_how_to_bring_the_family():
    with pytest.raises(BadInput, match=r"prefix 'conv'.*--kernel or in FA4OPT_FAMILIES"):
        parse_workload("conv:3x3")


@pytest.mark.parametrize("name", ["hopper", str(EXAMPLE)])
@pytest.mark.parametrize(
    ("shape", "lacking"),
    [
        ("b1s256w64", "window"),
        ("b1s256dv64-sinks", "head_dim_v, sinks"),
        ("b1s256p16-softcap50", "page_size, softcap"),
        ("b1s256-bwd", "backward"),
        ("b1s256-fp8", "dtype fp8"),
        ("2x1over64", "ragged workloads"),
    ],
)
def test_a_kernel_refuses_what_it_has_not_declared(name, shape, lacking):
    kernel = Kernel.named(name)
    for ask in (kernel.check, kernel.code_parameters, kernel.fit):
        with pytest.raises(BadInput, match=f"kernel does not support {lacking}"):
            ask(parse_workload(shape), kernel.info.plain)


def test_a_users_kernel_refuses_a_field_of_its_own_family_and_other_families(toy):
    with pytest.raises(BadInput, match=r"the toy kernel does not support absolute$"):
        building.build(["moments:8x512-abs"], kernel=str(TOY))
    with pytest.raises(BadInput, match=r"support dense workloads\. Try --kernel hopper"):
        toy.require_supported(parse_workload("b1s256"))


WINDOWS = """
from fa4opt.spec import DENSE_FIELDS, KernelInfo, KernelSpec, Support

class Windows(KernelSpec):
    supports = [Support(family="dense", fields=(*DENSE_FIELDS, "window"))]
    info = KernelInfo(name="windows", archs=["sm_90a"], knobs=[], supports=supports)
    code_parameters = compile = launch = bind = None

    def check(self, workload, config):
        pass

    def is_default_for(self, workload):
        return workload.seqlen_q == 1

SPEC = Windows()
"""


@pytest.fixture
def with_windows(tmp_path, monkeypatch):
    """As if hopper, upstream and one kernel that takes windows were all that is bundled."""
    (tmp_path / "spec.py").write_text(WINDOWS)
    monkeypatch.setattr(kernels, "_bundled_names", lambda: ["hopper", "upstream", str(tmp_path)])
    monkeypatch.setattr(kernels, "_bundled", cache(kernels._bundled.__wrapped__))


@pytest.mark.parametrize(
    ("shapes", "arch", "chosen"),
    [
        ([], None, "hopper"),
        (["b1s256"], "sm_90a", "hopper"),
        (["b1s256w64"], None, "windows"),
        (["b1s256d96"], None, "windows"),
        (["b1s256q1"], None, "windows"),
        (["b1s256q1", "b1s256"], None, "hopper"),
        (["b1s256w64", "b1s256"], None, "windows"),
        (["b1s256-sinks"], None, "hopper"),
        (["b1s256w64"], "sm_100a", "upstream"),
    ],
)
def test_the_default_kernel_follows_the_workloads(with_windows, shapes, arch, chosen):
    assert kernel_for([*map(parse_workload, shapes)], arch).info.name == chosen


@pytest.mark.parametrize("shape", ["b1s256w64", "b1s256d96"])
def test_a_refusal_names_a_kernel_that_would_take_the_shape(with_windows, kernel, tmp_path, shape):
    with pytest.raises(BadInput, match=f"Try --kernel {tmp_path}, which takes it"):
        kernel.require_supported(parse_workload(shape))


def test_knobs_lists_what_a_kernel_supports():
    (support,) = json.loads(building.knobs(kernel=str(TOY)).model_dump_json())["supports"]
    assert (support["family"], support["fields"]) == ("moments", ["rows", "columns"])
