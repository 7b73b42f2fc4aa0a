import gc
import hashlib
import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from fa4opt.binary import sass
from fa4opt.build.builder import Builder, default_jobs
from fa4opt.cli import app
from fa4opt.core.environment import sign_of_gpu
from fa4opt.core.errors import Fa4optError
from fa4opt.core.records import replacing
from fa4opt.device.card_lock import CardLock
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import write_diff
from fa4opt.kernel import Kernel

ROOT = Path(__file__).parent.parent
TRACES = ROOT / "traces"
EXPERIMENTS = ROOT / "experiments"
SMALL_POOLS = EXPERIMENTS / "pools" / "small"
RELEASED = ROOT / "tests" / "released"  # files that earlier releases wrote
FAST = {"tile_n": 128, "overlap": True, "pingpong": True, "rescale_threshold": 8}
FAST |= {"persistence": "dynamic"}

# Files with long tests go first: the workers then end together, and no timed test waits for one.
# A worker is handed its next file while two tests are left, so the first has a short one behind it.
FIRST = ["cluster", "upstream", "commands", "kernel", "agent", "results", "backward_kernel", "flex"]
FIRST += ["build_only", "bundles", "foreign_binaries", "install", "recording", "measuring"]
FIRST += ["serving_traces", "traces", "functional", "self_test"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would leave files of few, long tests for last
    gc.set_threshold(50_000)
    if getattr(config.option, "numprocesses", None) and not sign_of_gpu():
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers keep the cores busy as it is


def pytest_collection_modifyitems(items):
    ranks = {ROOT / "tests" / f"test_{name}.py": rank for rank, name in enumerate(FIRST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    gc.freeze()  # else each full collection walks all of PyTorch and Transformers
    for item in items:
        if item.get_closest_marker("gpu") and not sign_of_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_files(tmp_path_factory):
    """Tests never see the user's configs or ideas, and use the user's cache only if it is named."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["FA4OPT_TUNED"] = str(folder / "tuned.json")
    os.environ["FA4OPT_IDEAS"] = str(folder / "ideas")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share their builds
        folder = tmp_path_factory.getbasetemp().parent
    os.environ.setdefault("FA4OPT_CACHE", str(folder / "cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_work(tmp_path_factory):
    """nvdisasm reads each binary once for all tests. Each of several workers starts one compiler
    at a time, since a second has no core to run on and would import the DSL again."""
    folder, run = tmp_path_factory.getbasetemp(), sass._run
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            folder = folder.parent
            jobs = max(1, default_jobs() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
            patch.setattr("fa4opt.build.builder.default_jobs", lambda: jobs)

        def run_once(cubin, *options):
            asked = cubin.data + repr((cubin.kernel, options)).encode()
            if not (path := folder / "listings" / hashlib.sha256(asked).hexdigest()).exists():
                with replacing(path) as draft:
                    draft.write_text(json.dumps(run(cubin, *options)))
            return tuple(json.loads(path.read_text()))

        patch.setattr(sass, "_run", run_once)
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Among parallel workers, a test that is timed or uses the GPU runs alone."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    lock = CardLock(str(Path(item.config.option.basetemp).parent))
    alone = item.get_closest_marker("timed") or (item.get_closest_marker("gpu") and sign_of_gpu())
    with lock.alone() if alone else lock.together():
        return (yield)


@pytest.fixture
def small_pools(monkeypatch):
    """Replays are served from pools that a test can exhaust in a moment."""
    monkeypatch.setenv("FA4OPT_POOLS", str(SMALL_POOLS))


@pytest.fixture(scope="session")
def kernel():
    return Kernel.named("hopper")


@pytest.fixture(scope="session")
def builder():
    with Builder("sm_90a") as opened:
        yield opened


class Cli:
    """Runs the real command line in a folder of its own, 80 columns wide."""

    def __init__(self, folder):
        self.folder = folder
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"COLUMNS": "80", "PYTHONPATH": os.pathsep.join(paths)}
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
            self.environment.pop(name, None)

    def command(self, *words):
        return [sys.executable, "-m", "fa4opt", *map(str, words)]

    def __call__(self, *words, status=0, **environment):
        done = self._run(words, environment)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def _run(self, words, environment):
        return subprocess.run(
            self.command(*words),
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=500,
        )

    def json(self, name, *words):
        return json.loads(self(name, "--json", *words).stdout)

    def error(self, *words, status=2, **environment):
        done = self(*words, status=status, **environment)
        assert not done.stdout
        return done.stderr


class InlineCli(Cli):
    """The same in this process, which is far quicker, and sees what a test has patched."""

    def _run(self, words, environment):
        plain = {"COLUMNS": "80", "FORCE_COLOR": None, "TTY_COMPATIBLE": None}
        with chdir(self.folder):
            done = CliRunner().invoke(app, [*map(str, words)], env=plain | environment)
        status, stderr = done.exit_code, done.stderr
        if isinstance(done.exception, Fa4optError):
            status, stderr = done.exception.exit_code, f"{stderr}error: {done.exception}\n"
        elif isinstance(done.exception, Exception):
            raise done.exception
        return subprocess.CompletedProcess(words, status, done.stdout, stderr)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def inline_cli(tmp_path):
    return InlineCli(tmp_path)


def patch_of(*edits, kernel="hopper"):
    """A diff of the kernel that makes each (file, old text, new text) edit."""
    sources = Sources(Path(), Kernel.named(kernel))
    before = sources.files()
    after = dict(before)
    for name, old, new in edits:
        assert after[name].count(old) == 1, (name, old)
        after[name] = after[name].replace(old, new)
    return write_diff(before, after, sources.home)
