"""The package as users install it: from a git URL, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

from tests.conftest import ROOT

SHIPPED = (
    "fa4opt",
    "kernels",
    "traces",
    "experiments",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_installed_copy_has_what_its_commands_read_and_no_more(tmp_path):
    source, site, desk = (tmp_path / name for name in ("source", "site", "desk"))
    source.mkdir(), desk.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run(*git, *words)
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target"]
    run(sys.executable, "-m", *install, site, f"git+{source.as_uri()}")  # by way of a wheel
    shutil.rmtree(source)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "fa4opt", "fa4opt"]

    def files(root, *patterns):
        found = (path for pattern in patterns for path in root.glob(pattern))
        return {path.relative_to(root) for path in found if path.is_file()}

    read = ["traces/*", "traces/whatif/*", "experiments/tuned.json", "experiments/pools/**/*"]
    read += [f"{p.parent.relative_to(ROOT)}/**/*" for p in ROOT.glob("experiments/runs/*/patches")]
    carried = files(site / "fa4opt" / "_bundled", "traces/**/*", "experiments/**/*")
    assert carried == files(ROOT, *read)

    environment = os.environ | {"PYTHONPATH": str(site), "FA4OPT_CACHE": str(tmp_path / "cache")}

    def fa4opt(*words):
        return json.loads(run(site / "bin" / "fa4opt", *words, "--json", cwd=desk, env=environment))

    assert fa4opt("search", "--trials", 5, "--device", "recorded")["results"][0]["speedup"] > 1
    (run_folder,) = (desk / "runs").iterdir()
    assert fa4opt("log", run_folder, "--html", "a.html") and "<svg" in (desk / "a.html").read_text()
    assert fa4opt("trace", "--shape", "b8s8192", "--device", "recorded")["path"].startswith(
        str(site)
    )
    assert fa4opt("build", "--shape", "b8s8192")["spill_bytes"] == 0


def test_recorded_data_stays_under_20_mb():
    files = [path for name in ("traces", "experiments") for path in (ROOT / name).rglob("*")]
    assert sum(path.stat().st_size for path in files if path.is_file()) < 20e6
