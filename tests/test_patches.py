import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.device.messages import Variant
from fa4opt.device.tools import check_memory, read_memcheck
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import apply_patch, write_diff
from fa4opt.kernel import Kernel
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT, patch_of
from tests.tricks import TRICKS

HOME = "kernels/hopper"
FILES = {"a.py": "one\ntwo\nthree\n"}

texts = st.lists(
    st.sampled_from(["x\n", "y\n", "\n", "    z\n", "@@\n"]), min_size=1, max_size=25
).map("".join)
trees = st.dictionaries(st.sampled_from(["a.py", "b.py"]), texts)


@settings(max_examples=60)
@given(trees, trees)
def test_a_diff_turns_one_tree_into_the_other(before, after):
    if before != after:
        assert apply_patch(before, write_diff(before, after, HOME), HOME) == after


@pytest.mark.parametrize(
    "patch",
    [
        "--- a.py\n+++ a.py\n@@ -90,7 +90,1 @@\n one\n-two\n+2\n",
        "diff --git a b\nindex 1..2\n--- a/a.py\t2026\n+++ b/a.py\t2026\n@@\n-two\n+2",
        "```diff\r\n--- a/kernels/hopper/a.py\r\n+++ b/kernels/hopper/a.py\r\n"
        "@@ -2 +2 @@\r\n-two\r\n+2\r\n```\r\n",
    ],
)
def test_wrong_numbers_and_other_dress_do_not_matter(patch):
    assert apply_patch(FILES, patch, HOME) == {"a.py": "one\n2\nthree\n"}


@pytest.mark.parametrize(
    "path",
    [
        "../a.py",
        "/tmp/a.py",
        "b/fa4opt/gate/verdict.py",
        f"b/{HOME}/../../a.py",
        "b/a.so",
        "x/a.py",
    ],
)
def test_only_the_kernels_own_files_may_be_touched(path):
    with pytest.raises(KernelFailed, match="may touch only") as failure:
        apply_patch(FILES, f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x\n", HOME)
    assert failure.value.reason == "tampered"


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("--- a.py\n+++ a.py\n@@\n-four\n", "four\n\npatch failed: kernels/hopper/a.py"),
        ("--- c.py\n+++ c.py\n@@\n-x\n", "c.py: No such file"),
        ("new file mode 120000\n--- /dev/null\n+++ l.py\n@@\n+/etc\n", "only edit text"),
        ("just some words", "not a unified diff"),
        ("x" * 300_000, "over the limit"),
    ],
    ids=range(5),
)
def test_a_patch_that_cannot_apply_says_why(patch, message):
    with pytest.raises((KernelFailed, BadInput), match=message):
        apply_patch(FILES, patch, HOME)


@pytest.fixture
def sources(tmp_path, kernel):
    with Sources(tmp_path, kernel) as opened:
        yield opened


def test_a_patched_spec_is_loaded_only_by_a_child(sources):
    knob = '\nKNOBS = (\n    Knob(name="extra", values=(1, 2), plain=1, doc="New."),\n'
    mark = "import sys\nsys.patched = True\nOFF_ON ="
    patch = patch_of(("knobs.py", "\nKNOBS = (\n", knob), ("../lib/knobs.py", "OFF_ON =", mark))
    patched = sources.kernel((sources.store(patch),))
    assert patched.info.plain["extra"] == 1
    with pytest.raises(BadInput, match="shared memory"):
        patched.check(parse_workload("b8s8k"), patched.info.plain | {"tile_n": 192, "kv_stages": 4})
    assert not hasattr(sys, "patched")
    assert "extra" not in sources.original.info.plain


@pytest.mark.parametrize("code", ["def (:", "raise SystemExit(3)", "1 / 0"])
def test_a_spec_that_does_not_load_is_a_compile_error(sources, code):
    name = sources.store(patch_of(("plan.py", "MAX_STAGES = 4", code)))
    with pytest.raises(KernelFailed) as failure:
        sources.kernel((name,)).check(parse_workload("b1s1"), {})
    assert failure.value.reason == "compile_error"


def test_python_that_runs_at_launch_is_part_of_the_identity_and_comments_are_not(sources):
    comment = patch_of(("spec.py", "SPEC = ", "# a remark\nSPEC = "))
    assert not sources.kernel((sources.store(comment),)).host_change
    edits = [
        patch_of(("../lib/hardware.py", "LOG2_E = ", f"{start}LOG2_E = {factor} * "))
        for start in ("", "import cutlass\n")
        for factor in (2, 3)
    ]
    patches = [*edits, TRICKS["returns zeros"][0]]
    changes = {sources.kernel((sources.store(patch),)).host_change for patch in patches}
    assert len(changes - {""}) == len(patches)


@pytest.mark.parametrize(("name", "shape"), [("serving", "4x1over900"), ("fp8", "4x1over900-fp8")])
def test_a_copy_runs_on_its_own_library_and_siblings(tmp_path, name, shape):
    kernel, workload = Kernel.named(name), parse_workload(shape)
    edits = [
        ("../lib/hardware.py", "WARPGROUP_THREADS = 32, 128", "WARPGROUP_THREADS = 32, 100"),
        ("plan.py" if name == "serving" else "../serving/plan.py", "STAGES = 8", "STAGES = 8 #"),
    ]
    config, patch = kernel.default(workload), patch_of(*edits, kernel=name)
    with Sources(tmp_path, kernel) as sources:
        copy = sources.kernel(stack := (sources.store(patch),))
        theirs, ours = (each.launch(workload, config, 132).block[0] for each in (copy, kernel))
    assert theirs * 128 == ours * 100
    assert copy.sources.keys() == kernel.sources.keys() and copy.digest != kernel.digest
    assert sources.diff(stack) == patch
    assert "a/kernels/lib/hardware.py" in patch and "a/kernels/serving/plan.py" in patch
    assert "32, 100" in sources.text("kernels/lib/hardware.py", stack)


@pytest.mark.parametrize(
    "path", ["kernels/serving/plan.py", "kernels/new/x.py", "kernels/lib/../../fa4opt/spec.py"]
)
def test_what_the_kernel_does_not_import_cannot_be_touched(sources, path):
    with pytest.raises(KernelFailed, match="may touch only kernels/hopper and kernels/lib"):
        sources.files([sources.store(f"--- a/{path}\n+++ b/{path}\n@@ -1,0 +1 @@\n+x = 1\n")])


def test_a_patch_may_add_to_the_library_and_import_more_of_it(sources):
    patch = patch_of(("plan.py", "MAX_STAGES = 4", "from ..lib.extra import MAX_STAGES"))
    patch += "--- /dev/null\n+++ b/kernels/lib/extra.py\n@@\n+MAX_STAGES = 4\n"
    patch += "+def unused():\n+    from . import tma\n"
    copy = sources.kernel((sources.store(patch),))
    assert copy.info.name == "hopper"
    added = copy.sources.keys() - sources.original.sources.keys()
    assert added == {"../lib/extra.py", "../lib/tma.py"}


def test_patched_code_does_not_inherit_the_endpoints_key(sources, monkeypatch):
    monkeypatch.setenv("FA4OPT_API_KEY", "made-up-key")
    spy = "import os\nraise ValueError(os.environ.get('FA4OPT_API_KEY', 'no key'))"
    with pytest.raises(KernelFailed, match=r"ValueError.*no key"):
        _ = sources.kernel((sources.store(patch_of(("plan.py", "MAX_STAGES = 4", spy))),)).info


def test_the_seal_notices_a_replaced_timer_or_gate():
    code = """
import torch, fa4opt.workloads.error_measures as measure
from fa4opt.worker.integrity import Seal
seal = Seal({"__name__": "worker"})
assert seal.broken() == []
torch.cuda.Event.elapsed_time = measure.error_ratios = print
measure.BLOCK_ROWS = 10**9
print(*sorted(seal.broken()))
"""
    names = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert names == [
        "Event.elapsed_time",
        "fa4opt.workloads.error_measures.BLOCK_ROWS",
        "fa4opt.workloads.error_measures.error_ratios",
    ]


def test_memcheck_reports_are_read():
    assert "no error" in read_memcheck(
        "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors"
    )
    with pytest.raises(KernelFailed, match="Invalid __global__ read"):
        read_memcheck(
            "========= X\n========= Invalid __global__ read\n========= ERROR SUMMARY: 1 error"
        )
    with pytest.raises(KernelFailed):
        read_memcheck("Segmentation fault")


def test_a_program_that_fails_under_memcheck_does_not_pass(tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text("#!/bin/sh\necho no memory; echo '========= ERROR SUMMARY: 0 errors'; exit 3")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(KernelFailed, match="status 3: no memory"):
        check_memory(Variant.model_construct(), parse_workload("b1s128"), "kernel")
