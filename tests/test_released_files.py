"""Files that earlier releases wrote open whole, and say what they said then.

released/0.1.0/ is from 682ab63, and released/ff8e3e3/ from that commit. Their runs, pools and
traces were measured on an H100, but for `run` and `runs/replayed`, which searched a pool. The
release itself wrote its `log --json` and `show --json` of them. ff8e3e3 also saved some of those
runs' trials as tuned configs and as ideas, and recorded three steps of given lengths.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from fa4opt.agent.memory import recall
from fa4opt.commands.brief import brief
from fa4opt.commands.log import log
from fa4opt.commands.searching import search
from fa4opt.commands.session import Request
from fa4opt.commands.shapes import shapes
from fa4opt.commands.showing import show
from fa4opt.judge.pool import Pool
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.search.loop import Budget
from fa4opt.workloads import parse_workload
from tests.conftest import RELEASED

REMOVED_KNOBS = {"pv_wait", "final_store_wait"}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # what is skipped is warned of


def stored(pattern):
    """A test's `path`, for each such file or folder of each release."""
    paths = [str(path.relative_to(RELEASED)) for path in sorted(RELEASED.glob(f"*/{pattern}"))]
    return pytest.mark.parametrize("path", paths, indirect=True)


@pytest.fixture
def path(request, tmp_path, monkeypatch):
    """In a copy of its release's folder, which becomes the working directory."""
    release, _, name = request.param.partition("/")
    monkeypatch.chdir(shutil.copytree(RELEASED / release, tmp_path / "released"))
    return Path(name)


def read(path):
    return json.loads(Path(path).read_text())


def assert_keeps(record, written):
    """Today's JSON may have more fields than was written, but no other values."""

    def compare(new, old, place):
        if isinstance(old, dict):
            for key in old.keys() - (REMOVED_KNOBS - new.keys()):
                compare(new[key], old[key], f"{place}.{key}")
        elif isinstance(old, list):
            for index, pair in enumerate(zip(new, old, strict=True)):
                compare(*pair, f"{place}[{index}]")
        else:
            assert new == (pytest.approx(old) if isinstance(old, float) else old), place

    compare(record.model_dump(mode="json"), written, "")


@stored("**/ledger.jsonl")
def test_a_run_reads_as_it_did(path):
    run = path.parent
    found = log(run, csv=Path("all.csv"))
    assert_keeps(found, read(f"logs/{run.name}.json" if Path("logs").exists() else "log.json"))
    for entry, line in zip(found.entries, path.read_text().splitlines(), strict=True):
        assert_keeps(entry, json.loads(line))
    assert found.results[0].shape in brief(run).text


@pytest.mark.parametrize("path", ["0.1.0/run", "ff8e3e3/runs/replayed"], indirect=True)
def test_a_replayed_run_goes_on_over_its_pool(path, monkeypatch):
    monkeypatch.setenv("FA4OPT_POOLS", "pools")
    before = (path / "ledger.jsonl").read_bytes()
    (earlier,) = log(path).results
    (result,) = search(Request(path, device="recorded"), Budget(earlier.trials + 2)).results
    assert result.trials == earlier.trials + 2
    assert (path / "ledger.jsonl").read_bytes().startswith(before)


@stored("pools/*.json")
def test_a_pool_opens_whole_and_is_searched(path, monkeypatch):
    assert_keeps(pool := Pool.read(path), read(path))
    monkeypatch.setenv("FA4OPT_POOLS", "pools")
    found = search(Request(Path("new"), device="recorded"), Budget(2), shapes=[pool.shape])
    assert (found.kernel, found.results[0].trials) == (pool.kernel, 2)


@stored("**/*.fa4trace")
def test_a_trace_opens_whole_and_suggests_only_knobs_that_exist(path):
    summary, trace = show(path)
    with zipfile.ZipFile(path) as archive:
        header = json.loads(archive.read("header.json"))
        events = pq.read_table(archive.open("events.parquet"))
    assert_keeps(trace.header, {name: value for name, value in header.items() if name != "advice"})
    assert all(list(trace.events[name]) == events[name].to_pylist() for name in events.column_names)
    suggested = {knob for f in summary.findings for each in f.suggestions for knob in each.change}
    assert summary.findings
    assert not suggested or suggested <= Kernel.named(trace.header.kernel).info.plain.keys()


@stored("plain.fa4trace")
def test_a_trace_is_summed_up_as_it_was(path):
    written = read("show.json")
    del written["findings"]  # they are worked out anew, and may get better
    assert_keeps(show(path).summary, written)


@stored("tuned.json")
def test_a_tuned_file_is_used_and_survives_a_save(path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(path.absolute()))
    written = read(path)
    assert len(written["entries"]) == len(tuned.stores()["yours"])
    for entry in written["entries"]:
        kernel = Kernel.named(entry["kernel"])
        config, chosen = tuned.choose(kernel, parse_workload(entry["shape"]), entry["device"])
        assert chosen.identity == entry["identity"]
        assert config.keys() == kernel.info.plain.keys()
        assert all(config[k] == v for k, v in entry["config"].items() if k not in REMOVED_KNOBS)
    tuned.save(chosen)
    assert_keeps(tuned.Store.read(path), written)


@stored("ideas")
def test_remembered_ideas_are_recalled_with_their_patches(path, monkeypatch):
    monkeypatch.setenv("FA4OPT_IDEAS", str(path))
    known = {(each.time, each.why): each for each in recall("hopper")}
    for written in map(read, path.glob("*.json")):
        idea, patch = known[written["time"], written["why"]], written.pop("patch_file")
        assert_keeps(idea, written)
        assert not patch or idea.patch_file.read_bytes() == (path / patch).read_bytes()


@stored("batches.csv")
def test_a_recording_of_batches_gives_every_shape_with_its_calls(path):
    rows = (line.split(",") for line in path.read_text().splitlines()[1:])
    found = shapes([str(path)]).model_dump()["shapes"]
    written = {parse_workload(shape).key: int(calls) for shape, calls in rows}
    assert {each["shape"]: each["calls"] for each in found} == written
