"""Bundles, the build cache's listing, and lengths that never wait for a compile."""

import json
import os
import platform
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from unittest.mock import Mock

import pytest

from fa4opt.build.builder import Builder
from fa4opt.commands.bundling import bundle
from fa4opt.commands.caching import cache
from fa4opt.commands.tuned import explain
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.runtime import bundle as bundles
from fa4opt.runtime import launchers, tuned
from fa4opt.runtime.binaries import Binaries, code_of
from fa4opt.runtime.bundle import Bundle, Contents
from fa4opt.runtime.choices import AsRagged, Card, Choice, choose_dense, choose_ragged
from fa4opt.runtime.reach import reachable
from fa4opt.workloads import parse_workload
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.models import Model
from tests.conftest import ROOT

DECODE = parse_workload("4x1over900-h32kv8p16")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return bundle(tmp_path_factory.mktemp("bundles") / "first", [DECODE.key])


@pytest.fixture
def copied(made, tmp_path):
    return shutil.copytree(made.folder, tmp_path / "copy")


@pytest.fixture
def bound(monkeypatch, kernel):
    """The config and artifact of each launch that is bound."""
    seen = []
    monkeypatch.setattr(launchers, "card_of", lambda _: Card(kernel, "H100", 132))
    monkeypatch.setattr(launchers, "_in_use", Binaries())
    monkeypatch.setattr(launchers, "bind_artifact", lambda _, a, w, c, s: seen.append((c, a)))
    return seen


def launch(*sizes, knobs="", **features):
    batch = replace(DECODE, **features)
    launchers.ragged_launcher.__wrapped__(AsRagged(batch, SizeClass.of(*sizes)), None, knobs)


def never_compile(monkeypatch):
    monkeypatch.setattr(Builder, "__init__", lambda *_, **__: pytest.fail("it compiled"))


def test_a_choice_is_explained_from_the_bundle_that_is_in_force(copied, monkeypatch):
    assert explain("b8s8192").origin == "shipped"
    monkeypatch.setenv("FA4OPT_BUNDLE", str(copied))
    found = explain("b8s8192")
    assert (found.origin, found.path) == ("bundle", copied / bundles.TUNED)


def test_a_bundle_serves_any_sizes_from_its_own_files(copied, bound, monkeypatch):
    monkeypatch.setenv("FA4OPT_BUNDLE", str(copied))
    never_compile(monkeypatch)
    draw = random.Random(0)
    for _ in range(60):
        requests, longest = (round(2 ** draw.uniform(0, top)) for top in (11, 18))
        launch(requests, draw.randint(longest, longest * requests), longest)
    assert len({artifact.folder for _, artifact in bound}) > 1
    assert all(artifact.folder.is_relative_to(copied) for _, artifact in bound)
    with pytest.raises(BadInput, match=r"no binary for .*d64p16.* nothing is compiled"):
        launch(1, 1, 1, head_dim=64, head_dim_v=64)
    with pytest.raises(BadInput, match="no binary for this config"):
        launch(1, 1, 1, knobs="kv_stages=3")


def test_dense_lengths_that_round_alike_share_a_choice_that_fits_each(bound, kernel, monkeypatch):
    card = Card(kernel, "H100", 132, tuned.shipped_file())
    monkeypatch.setattr(launchers, "card_of", lambda _: card)
    monkeypatch.setattr(launchers, "_bound", lambda choice, *_, **__: choice.config)
    shared = lru_cache(launchers._dense_launcher.__wrapped__)
    monkeypatch.setattr(launchers, "_dense_launcher", shared)
    published = read_mix((), [ROOT / "experiments/untuned.csv", Path("core")]).workloads
    odd = [parse_workload(f"b8s{length}h32d{d}") for length in (385, 500, 512) for d in (64, 128)]
    for shape in (*published, *odd):
        lengths = shape.batch, shape.seqlen_q, shape.seqlen_k
        config = launchers.dense_launcher(shape.features, lengths, None, "")
        assert config == choose_dense(shape, card).config, shape.key
    assert shared.cache_info().currsize == len(published) + 4


def test_padding_the_queries_to_a_tile_step_changes_no_dense_grid(kernel):
    draw = random.Random(0)
    for entry in (each for each in tuned.stores()["shipped"] if each.kernel == "hopper"):
        for rows in draw.sample(range(1, 600), 20):
            shape = replace(parse_workload(entry.shape), batch=1, seqlen_q=rows)
            padded = replace(shape, seqlen_q=rows + -rows % launchers.TILE_STEP, seqlen_k=9999)
            config = tuned.usable_config(kernel, entry, shape) | {"persistence": "off"}
            true, used = (kernel.launch(each, config, 132) for each in (shape, padded))
            assert true.grid == used.grid and set(used.arguments) == {"group_heads"}


def test_a_host_loads_it_with_no_compiler_and_imports_no_search(made, tmp_path):
    program = f"""
import sys
import fa4opt.flash, fa4opt.runtime.attention
from fa4opt.build import toolchain
from fa4opt.runtime import loader
toolchain.find_library = None
for library in loader.active_bundle().folder.glob("variants/*/kernel.so"):
    print(callable(loader.load_function(library)))
assert "{made.folder}/libcute_dsl_runtime.so" in open("/proc/self/maps").read()
print([name for name in ("optuna", "pandas", "cutlass", "triton", "scipy") if name in sys.modules])
"""
    settings = {"FA4OPT_BUNDLE": str(made.folder), "FA4OPT_CACHE": str(tmp_path), "PATH": ""}
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [*["True"] * len(made.variants), "[]"], done.stderr
    assert made.bytes == sum(p.stat().st_size for p in made.folder.rglob("*") if p.is_file())


@pytest.mark.parametrize("name", ["kernel.so", "artifact.json", "tuned.json", "libcute*"])
def test_a_damaged_file_is_named(copied, name):
    path = next(copied.rglob(name))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BadInput, match=f"is damaged: .*{path.name} is not the file"):
        Bundle(copied)
    path.unlink()
    with pytest.raises(BadInput, match=f"is damaged: .*{path.name} cannot be read"):
        Bundle(copied)


def test_a_bundle_for_something_else_is_refused(copied):
    with pytest.raises(RunFailed, match=r"is for sm_90a, and this GPU is an NVIDIA B200"):
        Bundle(copied).require_card("NVIDIA B200", "sm_100a")
    contents = Contents.read(copied / "bundle.json")
    first, *others = contents.variants
    for changes, message in (
        ({"kernels": {"serving": "older"}}, "another version of the serving kernel"),
        ({"machine": "riscv64"}, f"for riscv64 hosts, not {platform.machine()}"),
        ({"cpu_flags": ("avx2048",)}, "avx2048, which this one lacks"),
        ({"variants": (first.but(stages=others[-1].stages),)}, "does not describe its binaries"),
        ({"format": 2}, "Upgrade fa4opt"),
    ):
        contents.but(**changes).write(copied / "bundle.json")
        with pytest.raises((BadInput, RunFailed), match=message):
            Bundle(copied)


def test_only_an_earlier_bundle_is_replaced(copied):
    (copied / "notes.txt").write_text("mine")
    with pytest.raises(BadInput, match=r"holds notes\.txt"):
        bundle(copied, [DECODE.key])
    (copied / "notes.txt").unlink()
    (copied / "variants" / "left-over").mkdir()
    with pytest.raises(BadInput, match="head sizes"):
        bundle(copied, ["4x1over900-d512"])
    assert (copied / "variants" / "left-over").exists()
    bundle(copied, [DECODE.key])
    assert Bundle(copied) and not (copied / "variants" / "left-over").exists()
    assert [path.name for path in copied.parent.iterdir()] == ["copy"]


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bundle.json", '{"name": "an app"}', "not a valid bundle"),
        ("bundle.json", '{"format": 99}', "Upgrade fa4opt"),
        ("variants/notes.txt", "mine", "holds variants/notes.txt"),
    ],
)
@pytest.mark.parametrize("during", [False, True])
def test_a_file_that_is_not_ours_is_never_replaced(made, copied, name, text, message, during):
    expected = files_in(copied) | {Path(name): text.encode()}
    if not during:
        (copied / name).write_text(text)
    with pytest.raises(BadInput, match=message), bundles.drafting(copied) as draft:
        assert during
        shutil.copytree(made.folder, draft, dirs_exist_ok=True)
        (copied / name).write_text(text)
    assert files_in(copied) == expected and list(copied.parent.iterdir()) == [copied]


@pytest.mark.parametrize("exchanges", [True, False])
@pytest.mark.parametrize("failing", range(4))
def test_a_whole_bundle_remains_wherever_replacing_stops(
    made, copied, exchanges, failing, monkeypatch
):
    whole, steps = files_in(copied), []

    def watched(change):
        def run(*given):
            # A kill leaves things just as they are here.
            places = [copied] if exchanges else [copied, *copied.parent.glob("copy.draft-*/old")]
            assert whole in map(files_in, places)
            steps.append(change)
            if len(steps) == failing + 1:
                raise KeyboardInterrupt
            return change(*given)

        return run

    exchange = bundles._exchange if exchanges else lambda *_: False
    with pytest.raises(KeyboardInterrupt), bundles.drafting(copied) as draft:
        shutil.copytree(made.folder, draft, dirs_exist_ok=True)
        monkeypatch.setattr(bundles, "_exchange", watched(exchange))
        for name in ("rename", "unlink"):
            monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    assert files_in(copied) == whole


def model_of(folder, kind, **how):
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return Model(folder, **how)


def test_a_model_that_the_backends_refuse_is_not_bundled(tmp_path):
    with pytest.raises(BadInput, match=r"cannot be served.*256 and 32 channels"):
        bundle(tmp_path / "out", model=model_of(tmp_path, "minicpm3"))


def test_a_hybrid_models_bundle_has_the_binaries_for_vllms_larger_pages(
    tmp_path, kernel, monkeypatch
):
    def stop(self, *choice):
        codes.add(code_of(Choice(*choice)))
        return Mock(result=Mock(side_effect=InterruptedError))

    codes, card = set(), Card(kernel, "H100", 132)
    monkeypatch.setattr(Builder, "submit", stop)
    monkeypatch.setattr("fa4opt.runtime.reach.REQUESTS", [1, 8])  # it is the pages that matter here
    monkeypatch.setattr("fa4opt.runtime.reach.QUERIES", [1, 2048])
    with pytest.raises(InterruptedError):
        bundle(tmp_path / "out", model=model_of(tmp_path, "qwen3_next", tp=2))
    for page_size in (272, 544, 1056, 2048):
        for requests in ("8x1over900", "1x2048"):
            batch = parse_workload(f"{requests}-h8kv1d256p{page_size}")
            assert code_of(choose_ragged(batch, card)) in codes


def tune(workload, monkeypatch, folder, kernel, **knobs):
    monkeypatch.setenv("FA4OPT_TUNED", str(folder / "tuned.json"))
    config = choose_ragged(workload, Card(kernel, "H100", 132)).config | knobs
    unknown = dict.fromkeys(("identity", "toolchain", "time"), "")
    tuned.save(
        tuned.Tuned(kernel="serving", device="H100", shape=workload.key, config=config, **unknown)
    )


def test_tuned_configs_and_dense_decoding_are_within_reach(kernel, monkeypatch, tmp_path):
    tune(wide := parse_workload("300x2over900-h32kv8"), monkeypatch, tmp_path, kernel, kv_stages=5)
    card, dense = Card(kernel, "H100", 132), parse_workload("b2s700h32kv8-causal")
    codes = set(map(code_of, reachable([dense], [], [card])))
    assert choose_ragged(wide, card).config["kv_stages"] == 5
    assert code_of(choose_ragged(wide, card)) in codes
    for text in ("b3s100", "b9s5000q777", "b70s70000q3"):
        chosen = choose_dense(parse_workload(f"{text}h32kv8-causal"), card)
        if not isinstance(chosen, Choice):
            chosen = choose_ragged(chosen.sizes.applied_to(chosen.features), card)
        assert code_of(chosen) in codes


def test_a_new_length_runs_on_a_binary_in_use(made, bound, kernel, monkeypatch, tmp_path):
    launch(4, 4, 1)
    never_compile(monkeypatch)
    tune(parse_workload("256x1over900-h32kv8p16"), monkeypatch, tmp_path, kernel, kv_stages=5)
    launch(256, 256, 1)
    assert bound[1] == bound[0]
    with pytest.raises(pytest.fail.Exception, match="it compiled"):
        launch(256, 256, 1, knobs="kv_stages=5")


def test_pruning_removes_only_what_no_call_can_use(made, tmp_path, monkeypatch, cli):
    folder = shutil.copytree(made.folder / "variants", tmp_path / "cache")
    monkeypatch.setenv("FA4OPT_CACHE", str(folder))
    current = sorted(path.name for path in folder.iterdir())
    shutil.copytree(folder / current[0], folder / f"serving-{'0' * 24}")
    shutil.copytree(folder / current[0], folder / f"mine-{'1' * 24}")
    (shutil.copytree(folder / current[0], folder / f"serving-{'2' * 24}") / "kernel.so").unlink()
    for name in ("holiday", f"photos-{'3' * 24}", ".draft-inflight", ".draft-forsaken"):
        (folder / name).mkdir()
    os.utime(folder / ".draft-forsaken", (0, 0))

    listed = cli("cache", FA4OPT_CACHE=str(folder)).stdout
    assert all(state in listed for state in ("current", "outdated", "damaged", "other"))
    pruned = cache(prune=True)
    assert sorted(each.state for each in pruned.removed) == ["damaged", "damaged", "outdated"]
    assert sorted(each.name for each in pruned.entries) == [f"mine-{'1' * 24}", *current]
    assert cache(prune=True, max_mb=0).bytes == 0
    assert {p.name for p in folder.iterdir()} == {
        "holiday",
        f"photos-{'3' * 24}",
        ".draft-inflight",
    }
