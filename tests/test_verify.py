"""`verify` on a pretend card, whose times follow a script, and `diff` of two runs."""

import json
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from fa4opt.cli import app
from fa4opt.commands.nights import diff_runs
from fa4opt.commands.verifying import Checked, verify
from fa4opt.core import paths
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.judge.commits import kernel_at
from fa4opt.kernel import Kernel
from fa4opt.render.production import verified_markdown
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from tests import pretend
from tests.conftest import RELEASED, ROOT

# The pretend card is faster with `overlap`, and it is told to crash on `pingpong`.
DEFAULTS = """
def default(workload):
    return PLAIN | {}.get(workload.batch, {{}})
SPEC.default = default
"""


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


def copy_of(name, folder):
    return shutil.copytree(ROOT / name, folder, ignore=shutil.ignore_patterns("__pycache__"))


def test_a_change_fails_only_where_it_is_wrong_or_slower(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    pretend.install(monkeypatch, crash={"pingpong": True})
    folder = copy_of("kernels/hopper", tmp_path / "repository" / "mine")
    spec, fast = (folder / "spec.py").read_text(), {"overlap": True}
    with pytest.raises(BadInput, match="git does not track"):
        verify(shapes=["b1s64h2"], kernel=str(copy_of("kernels/hopper", tmp_path / "loose")))
    (folder / "spec.py").write_text(spec + DEFAULTS.format({2: fast, 5: {"kv_stages": 99}}))
    commit(folder.parent)
    (folder / "spec.py").write_text(spec + DEFAULTS.format({3: fast, 4: {"pingpong": True}}))
    with pytest.raises(BadInput, match="no commit named '--all'"):
        verify("--all", ["b1s64h2"], kernel=str(folder))

    words = ["verify", "--kernel", folder, "--markdown", tmp_path / "report.md", "--json"]
    words += [word for batch in range(1, 6) for word in ("--shape", f"b{batch}s64h2")]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    verdicts = {each["shape"][:2]: each["verdict"] for each in json.loads(result.stdout)["results"]}
    assert verdicts == {"b1": "same", "b2": "slower", "b3": "faster", "b4": "wrong", "b5": "new"}
    assert result.exit_code == 1 and "Verification failed" in (tmp_path / "report.md").read_text()

    found = verify(shapes=["b2s64h2"], kernel=str(folder), tolerance_pct=20)
    assert found.passed
    marked_up = Checked(shape="s", verdict="wrong", detail="a|b\n<img> @all")
    assert r"| a\|b \<img\> \@all |" in verified_markdown(found.but(results=(marked_up,)))


def test_the_other_commit_has_its_own_siblings_and_tuned_configs(tmp_path, monkeypatch):
    kernels, serving = copy_of("kernels", tmp_path / "kernels"), Kernel.named("serving")
    facts = kernels / "lib" / "hardware.py"
    facts.write_text(facts.read_text().replace("THREADS = 32, 128", "THREADS = 32, 100"))
    batch, unknown = (
        parse_workload("4x1over900"),
        dict.fromkeys(("identity", "toolchain", "time"), ""),
    )
    config = serving.default(batch) | {"kv_stages": 3, "tile_m": 64}
    entry = tuned.Tuned(kernel="serving", device="", shape=batch.key, config=config, **unknown)
    tuned.Store(entries=(entry,)).write(tmp_path / "experiments" / "tuned.json")
    commit(tmp_path)

    with monkeypatch.context() as patch:
        tuned.stores()  # the shipped configs are read once, and these must be the real ones
        patch.setattr(paths, "PACKAGE", tmp_path / "fa4opt")
        earlier = kernel_at(Kernel(kernels / "serving"), "HEAD", tmp_path / "scratch")
    assert tuned.choose(earlier.kernel, batch, file=earlier.tuned_file)[0] == config
    assert earlier.kernel.launch(batch, config, 132).block[0] == 200
    assert serving.launch(batch, config, 132).block[0] == 256


@pytest.mark.parametrize("damage", ["a file is absent", "a tree is absent", "export-ignore"])
def test_a_commit_that_git_cannot_read_fails_the_run(tmp_path, damage):
    """Objects are absent in a partial clone whose remote cannot be reached."""
    folder = copy_of("kernels/hopper", tmp_path / "mine")
    if damage == "export-ignore":
        (folder / ".gitattributes").write_text("spec.py export-ignore\n")
    commit(tmp_path)
    if damage != "export-ignore":
        path = "HEAD:mine/spec.py" if "file" in damage else "HEAD:mine"
        name = subprocess.check_output(["git", "rev-parse", path], cwd=tmp_path, text=True).strip()
        (tmp_path / ".git" / "objects" / name[:2] / name[2:]).unlink()
    with pytest.raises(RunFailed, match="git cannot read"):
        verify(shapes=["b1s64h2"], kernel=str(folder))


def test_a_kernel_is_new_if_the_commit_lacks_it_and_not_if_it_does_not_load(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    pretend.install(monkeypatch)
    (repository := tmp_path / "repository").mkdir()
    (repository / "README").touch()
    commit(repository)
    spec = copy_of("kernels/hopper", repository / "mine") / "spec.py"
    text = spec.read_text()
    spec.write_text("import fa4opt.gone\n")
    commit(repository)
    spec.write_text(text)
    assert kernel_at(Kernel(spec.parent), "HEAD~", tmp_path / "scratch") is None
    with pytest.raises(RunFailed, match=r"no times can be compared.*fa4opt\.gone"):
        verify(shapes=["b1s64h2"], kernel=str(spec.parent))


def test_two_runs_are_compared_shape_by_shape(tmp_path, inline_cli):
    cli, whole = inline_cli, RELEASED / "0.1.0" / "run"
    begun = shutil.copytree(whole, tmp_path / "begun")
    (begun / "ledger.jsonl").write_text((whole / "ledger.jsonl").read_text().splitlines()[0] + "\n")
    (gained,) = cli.json("diff", begun, whole)["results"]
    assert gained["verdict"] == "faster" and gained["changes"] and gained["a_ms"] > gained["b_ms"]
    assert "slower" in cli("diff", whole, begun).stdout
    (same,) = diff_runs(whole, whole).results
    assert same.verdict == "same" and same.same_binary and not same.changes

    shipped = diff_runs(whole, ROOT / "experiments" / "runs" / "shipped").results
    assert {each.verdict for each in shipped} == {"not comparable", "only in B"}
    with pytest.raises(BadInput, match="is not a run's folder"):
        diff_runs(whole, tmp_path)
