"""A patch is taken whole or not at all, in any of the usual ways to make a diff."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest

from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.judge.patches.reader import read_diff
from fa4opt.judge.patches.sources import Sources, patch_path
from fa4opt.judge.patches.unified import apply_patch, write_diff, write_files
from fa4opt.kernel import Kernel
from tests.conftest import EXPERIMENTS, patch_of

HOME = "kernels/hopper"
TEXT = "".join(f"x{n} = {n}\n" for n in range(20))
FILES = {"x.py": TEXT, "gone.py": "y = 1\n", "cuda/k.cu": "int a;\n\f\nint b;\n"}
EDITED = FILES | {"x.py": TEXT.replace("= 5\n", "= 50\n").replace("= 8\n", "= 80\n")}
REWORKED = {"x.py": EDITED["x.py"], "cuda/k.cu": "int a;\n\f\nint c;\n", "cuda/new.cuh": "int d;\n"}
GIT = "git -c user.name=n -c user.email=n@example.com"

needs_tools = pytest.mark.skipif(
    not (shutil.which("git") and shutil.which("diff")), reason="needs git and diff"
)


def shell(command, folder):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TZ": "EST5"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    return done.stdout


@needs_tools
@pytest.mark.parametrize(
    "command",
    [
        "cp old.txt x.py.orig; cp new.txt x.py; diff -u x.py.orig x.py",
        "cp old.txt x.py; cp new.txt x_new.py; diff -u x.py x_new.py",
        "cp old.txt x_old.py; cp new.txt x.py; diff -U0 ./x_old.py ./x.py",
        f"diff -up $PWD/{HOME}/x.py $PWD/new.txt",
        f"diff -u {HOME}/x.py - < new.txt",
        f"cp new.txt x_new.py; git diff --no-index {HOME}/x.py x_new.py",
    ],
)
def test_a_diff_against_a_copy_edits_the_kernels_file(tmp_path, command):
    write_files(FILES, tmp_path / HOME)
    (tmp_path / "old.txt").write_text(TEXT)
    (tmp_path / "new.txt").write_text(EDITED["x.py"])
    assert apply_patch(FILES, shell(command, tmp_path), HOME) == EDITED


@needs_tools
@pytest.mark.parametrize(
    "command",
    [
        "git diff --cached",
        "git -c diff.mnemonicPrefix=true diff HEAD",
        "git diff --cached --no-prefix",
        "git diff --cached --color --stat -p",
        f"cd {HOME}; git diff --cached --relative",
        f"{GIT} commit -qm 'One' -m '--two'; git format-patch -1 --stdout",
        f"{GIT} commit -qm One; git show",
        "diff -ruN before after",
        "diff -ruN $PWD/before $PWD/after",
        f"diff -ruN before {HOME}",
    ],
)
def test_a_diff_of_a_tree_edits_makes_and_deletes_source_in_any_folder(tmp_path, command):
    write_files(FILES, tmp_path / HOME)
    shell(f"git init -q -b main; git add -A; {GIT} commit -qm start", tmp_path)
    write_files(REWORKED, tmp_path / "after")
    shell(f"mv {HOME} before; cp -r after {HOME}; git add -A kernels", tmp_path)
    assert apply_patch(FILES, shell(command, tmp_path), HOME) == REWORKED


@needs_tools
def test_renames_and_empty_files_pass_to_and_from_git(tmp_path):
    before = FILES | {"x.py": TEXT.strip()}
    after = {"y.py": FILES["gone.py"], "parts/__init__.py": "", "x.py": EDITED["x.py"]}
    write_files(before, tmp_path / HOME)
    (tmp_path / "ours").write_text(write_diff(before, after, HOME))
    shell(f"git init -q -b main; git add kernels; {GIT} commit -qm start", tmp_path)
    theirs = shell("git apply --index ours; git diff --cached", tmp_path)
    assert "rename to" in theirs
    assert apply_patch(before, theirs, HOME) == after


def test_a_diff_that_leaves_out_a_new_file_is_refused():
    patch = write_diff(FILES, EDITED, HOME)
    assert apply_patch(FILES, f"Only in after: __pycache__\n{patch}", HOME) == EDITED
    with pytest.raises(BadInput, match=r"line 1 .*new\.py.*diff -ruN"):
        apply_patch(FILES, f"Only in after: new.py\n{patch}", HOME)


@pytest.mark.parametrize("header", ["@@ -3,10 +3,10 @@", "@@ -3,4 +3,4 @@", "@@"])
def test_a_line_that_lost_its_space_is_named(header):
    patch = write_diff(FILES, EDITED, HOME).replace("@@ -3,10 +3,10 @@", header)
    with pytest.raises(BadInput, match="line 9 of the patch, 'x6 = 6', does not start with"):
        apply_patch(FILES, patch.replace(" x6", "x6"), HOME)


def test_a_patch_that_is_cut_off_or_lost_a_sign_never_applies_in_part():
    lines = write_diff(FILES, EDITED, HOME).splitlines(keepends=True)
    cut = ["".join(lines[:end]) for end in range(3, len(lines))]
    unsigned = ["".join([*lines[:n], lines[n][1:], *lines[n + 1 :]]) for n in range(3, len(lines))]
    trailing = ["".join(lines) + more for more in ("diff --git a/y b/y\n", "@@ -19")]
    for patch in (*cut, *unsigned, *trailing):
        with pytest.raises(BadInput, match=r"line \d+ of the patch"):
            apply_patch(FILES, patch, HOME)
    with pytest.raises(KernelFailed, match="does not apply"):
        apply_patch(FILES, "".join(lines) + "--- a/y.py", HOME)


def test_line_numbers_only_choose_among_places_that_fit():
    files = {"x.py": "a\nb\n" * 3}
    patch = "--- x.py\n+++ x.py\n@@ -3 +70 @@\n-a\n+c\n"
    assert apply_patch(files, patch, HOME) == {"x.py": "a\nb\nc\nb\na\nb\n"}
    with pytest.raises(KernelFailed, match="several places"):
        apply_patch(files, patch.replace(" -3 +70 @@", ""), HOME)


def test_the_users_git_settings_and_a_repository_around_have_no_say(tmp_path, monkeypatch):
    shell("git init -q -b main; git config apply.ignoreWhitespace change", tmp_path)
    shutil.copy(tmp_path / ".git" / "config", tmp_path / ".gitconfig")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    patch = write_diff(FILES, EDITED, HOME)
    assert apply_patch(FILES, patch, HOME) == EDITED
    with pytest.raises(KernelFailed, match="does not apply"):
        apply_patch(FILES, patch.replace("x4 = 4", "x4  =  4"), HOME)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunFailed, match="needs git"):
        apply_patch(FILES, patch, HOME)


def test_prose_around_a_patch_and_trimmed_blank_context_do_not_matter():
    files = {"x.py": "a\n\n\nb\n"}
    patch = "--- x.py\n+++ x.py\n@@ -1,3 +1,3 @@\n-a\n+c"
    for text in (patch, f"- First\n```diff\n{patch}\n```\nThis does:\n- one thing\n"):
        assert apply_patch(files, text, HOME) == {"x.py": "c\n\n\nb\n"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a/fa4opt/x.py", "b/fa4opt/x.py"),
        ("a/kernels/other/x.py", "b/kernels/other/x.py"),
        (f"a/{HOME}/x.py", "b/fa4opt/gate.py"),
    ],
)
def test_a_file_elsewhere_is_not_taken_for_the_kernels(old, new):
    with pytest.raises(KernelFailed, match="may touch only"):
        apply_patch(FILES, f"--- {old}\n+++ {new}\n@@\n-x0 = 0\n+x0 = 1\n", HOME)


def test_a_damaged_patch_is_not_stored_and_one_stored_with_wrong_counts_still_applies(
    tmp_path, kernel
):
    sources = Sources(tmp_path, kernel)
    whole = patch_of(("spec.py", "SPEC = ", "# a remark\nSPEC = "))
    short = whole.partition("+# a remark\n")[0] + "+# a remark\n"
    with pytest.raises(BadInput, match="cut off"):
        sources.store(short)
    assert not list(tmp_path.iterdir())
    patch_path(tmp_path, name := sources.store(whole)).write_text(short)
    assert "# a remark\nSPEC" in sources.files([name])["spec.py"]


def test_cuda_source_in_a_subfolder_is_patched_in_the_copy(tmp_path, kernel):
    folder = shutil.copytree(kernel.folder, tmp_path / "mine")
    write_files({"k.cu": "int a;\n"}, folder / "cuda")
    patch = "--- a/src/mine/cuda/k.cu\n+++ b/src/mine/cuda/k.cu\n@@ -1 +1 @@\n-int a;\n+int b;\n"
    with closing(Sources(tmp_path / "run", Kernel.named(str(folder)))) as sources:
        copy = sources.kernel((sources.store(patch),))
    assert (copy.folder / "cuda" / "k.cu").read_text() == "int b;\n"
    assert (folder / "cuda" / "k.cu").read_text() == "int a;\n"


def test_the_patches_that_agents_wrote_read_whole():
    for path in EXPERIMENTS.rglob("*.patch"):
        hunks = [hunk for change in read_diff(path.read_text(), None) for hunk in change.hunks]
        assert len(hunks) == path.read_text().count("\n@@") > 0
