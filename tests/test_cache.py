"""The build cache when it is damaged, shared, read-only or full, and the store of tuned configs."""

import errno
import json
import os
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from fa4opt.agent.idea import Idea
from fa4opt.agent.prebuild import prebuild
from fa4opt.build import artifact as artifacts
from fa4opt.build import cache, toolchain
from fa4opt.build.artifact import CUBIN, LIBRARY, MANIFEST, SIGNATURE
from fa4opt.build.builder import Builder
from fa4opt.commands import caching
from fa4opt.commands.tuned import examine
from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.remote import Remote, RemoteError
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from tests.test_families import TOY
from tools import lookup_benchmark

SHAPE = parse_workload("b1s256")


@pytest.fixture(scope="module")
def whole(kernel, builder):
    return builder.build(kernel, SHAPE, kernel.info.plain).folder


@pytest.fixture
def compiles(whole, tmp_path, monkeypatch):
    """An empty cache, and a compiler that copies a real build. It lists the drafts it fills."""
    drafts = []

    def compile_quickly(remote, method, timeout, folder, **_):
        drafts.append(shutil.copytree(whole, folder, dirs_exist_ok=True))

    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Remote, "call", compile_quickly)
    return drafts


def build(kernel):
    with Builder("sm_90a", jobs=1) as fresh:
        return fresh.build(kernel, SHAPE, kernel.info.plain)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    path.write_bytes(data)


def become_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


DAMAGES = {
    "empty manifest": lambda folder: (folder / MANIFEST).write_text(""),
    "no manifest": lambda folder: (folder / MANIFEST).unlink(),
    "no cubin": lambda folder: (folder / CUBIN).unlink(),
    "no library": lambda folder: (folder / LIBRARY).unlink(),
    "empty library": lambda folder: (folder / LIBRARY).write_text(""),
    "short library": lambda folder: os.truncate(folder / LIBRARY, 4096),
    "altered cubin": lambda folder: flip_a_byte(folder / CUBIN),
    "stray signature": lambda folder: (folder / SIGNATURE).touch(),
    "no files": lambda folder: [path.unlink() for path in folder.iterdir()],
    "not a folder": become_a_file,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again(kernel, whole, compiles, damage):
    folder = build(kernel).folder
    assert build(kernel).folder == folder and len(compiles) == 1
    DAMAGES[damage](folder)
    assert build(kernel).folder == folder and len(compiles) == 2
    assert contents(folder) == contents(whole)
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


@pytest.mark.parametrize("damage", [None, "no cubin"])
def test_many_ranks_build_one_entry_at_once(kernel, whole, compiles, damage):
    if damage:
        DAMAGES[damage](build(kernel).folder)
    with ThreadPoolExecutor(8) as ranks:
        seen = list(ranks.map(lambda _: contents(build(kernel).folder), range(8)))
    assert seen == [contents(whole)] * 8


def test_the_loser_uses_the_winners_entry_even_if_it_sees_it_late(whole, tmp_path, monkeypatch):
    folder, winner = tmp_path / "entry", shutil.copytree(whole, tmp_path / "unseen")
    (winner / "winner").touch()

    def taken(draft, target):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))

    monkeypatch.setattr(Path, "rename", taken)
    polls = iter([lambda: None, lambda: None, lambda: winner.replace(folder)])
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: next(polls)())
    monkeypatch.setattr(cache, "time", clock)
    with cache.publishing(folder) as draft:
        shutil.copytree(whole, draft, dirs_exist_ok=True)
    assert cache.read_entry(folder) and (folder / "winner").exists()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_read_only_cache_serves_what_it_has_and_names_the_variable(kernel, compiles, monkeypatch):
    folder = build(kernel).folder

    def refuse(**_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)  # permissions would not stop root
    assert build(kernel).folder == folder
    shutil.rmtree(folder)
    with pytest.raises(RunFailed, match=f"{folder.parent}: Permission denied. Set FA4OPT_CACHE"):
        build(kernel)


def test_a_full_disk_under_build_only_is_no_compile_error(kernel, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RemoteError("ptxas could not write its output")

    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Remote, "call", fail)
    ideas = [Idea(why="wider", set={"tile_n": 128})]
    assert prebuild(tmp_path, kernel, [SHAPE], "plain", ideas, 1)[0].reason == "compile_error"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/cache'"):
        prebuild(tmp_path, kernel, [SHAPE], "plain", ideas, 1)


def test_the_dsls_version_is_in_the_key_and_another_one_makes_nothing_stale(kernel, monkeypatch):
    entry, key = tuned.stores()["shipped"][0], artifacts.cache_key("", {}, "sm_90a")
    workload, differs = parse_workload(entry.shape), SimpleNamespace(identity=lambda _: "other")
    config = tuned.usable_config(kernel, entry, workload)
    assert tuned.is_stale(entry, kernel, differs, workload, config)
    for module in (toolchain, artifacts):
        monkeypatch.setattr(module, "TOOLCHAIN", toolchain.toolchain_name("4.8.0"))
    assert artifacts.cache_key("", {}, "sm_90a") != key
    assert not tuned.is_stale(entry, kernel, differs, workload, config)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(path := tmp_path / "tuned.json"))
    return path


def test_entries_that_are_not_understood_are_kept_and_skipped(kernel, store):
    good = tuned.stores()["shipped"][0].but(shape=SHAPE.key, config=kernel.info.plain)
    strange = [
        good.model_dump() | {"shape": "b1s256-warp9", "added_later": [1]},
        good.model_dump() | {"shape": "conv:3x3"},
        good.model_dump() | {"device": "another", "config": {"unheard_of": 1}},
        {"kernel": "hopper", "shapes": ["b1s1"]},
        7,
    ]
    store.write_text(json.dumps({"format": 1, "entries": [*strange, good.model_dump()]}))
    with pytest.warns(UserWarning, match=f"entry [45] of {store} is skipped"):
        assert tuned.choose(kernel, SHAPE, "another")[1] == good
    tuned.save(good.but(identity="newer"))
    kept = json.loads(store.read_text())["entries"]
    assert len(kept) == 6 and all(entry in kept for entry in strange)


def test_tuned_lists_an_entry_of_an_unknown_shape_as_unusable(store):
    toy = Kernel.named(str(TOY))
    tuned.save(tuned.stores()["shipped"][0].but(kernel=toy.reference, shape="conv:3x3"))
    (found,) = examine(toy)
    assert found.state == "unusable" and "conv" in found.detail


def test_tuned_compiles_an_entry_only_once_its_source_has_changed(store, monkeypatch):
    def fail(*_):
        raise KernelFailed("compile_error", "it was compiled")

    monkeypatch.setattr(Builder, "build", fail)
    toy = Kernel.named(str(TOY))
    own = {"kernel": toy.reference, "shape": "moments:8x512", "config": toy.info.plain}
    entry = tuned.stores()["shipped"][0].but(toolchain=toolchain.TOOLCHAIN, **own)
    for digest, detail in ((toy.digest, ""), ("older", "it was compiled")):
        tuned.save(entry.but(kernel_digest=digest))
        assert [each.detail for each in examine(toy)] == [detail]


def test_the_index_finds_the_entry_that_a_full_search_would(kernel, store):
    lookup_benchmark.write_store(store, chance := random.Random(1))
    known = [(parse_workload(e.shape), e) for each in tuned.stores().values() for e in each]
    known = [(shape, entry) for shape, entry in known if entry.kernel == "hopper"]
    for _ in range(10):
        shape = lookup_benchmark.random_shape(chance)
        chosen = parse_workload(tuned.choose(kernel, shape)[1].shape)
        assert shape.distance(chosen) == pytest.approx(min(shape.distance(s) for s, _ in known))


@pytest.mark.timed
def test_choosing_a_config_among_a_thousand_takes_under_50_microseconds(store):
    lookup_benchmark.write_store(store, chance := random.Random(0))
    assert any(lookup_benchmark.lookup_us(chance) < 50 for _ in range(10))  # noise only adds time


@pytest.mark.parametrize(
    "files",
    [
        ["kernel.cu", "notes.txt"],
        ["kernel.cubin"],
        ["artifact.json"],
        ["kernel.so", "kernel.cubin", "data/results.csv"],
    ],
    ids="+".join,
)
@pytest.mark.parametrize("name", [f"hopper-{'0' * 24}", ".draft-chapter1", ".damaged-pictures"])
def test_pruning_keeps_a_users_folder_that_is_named_like_an_entry(
    tmp_path, monkeypatch, name, files
):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path))
    mine = [tmp_path / name / file for file in (files if name[0] != "." else [*files, "text.md"])]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"format": 2}')
    os.utime(tmp_path / name, (0, 0))
    assert not caching.cache(prune=True, max_mb=0).removed
    assert all(path.exists() for path in mine)


def test_pruning_removes_an_entry_with_no_manifest_but_not_one_with_a_users_file(
    whole, tmp_path, monkeypatch
):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path))
    damaged, annotated = (shutil.copytree(whole, tmp_path / f"hopper-{n * 24}") for n in "01")
    (damaged / MANIFEST).unlink()
    (annotated / "notes.txt").touch()
    assert [each.name for each in caching.cache(prune=True, max_mb=0).removed] == [damaged.name]
    assert list(tmp_path.iterdir()) == [annotated]
