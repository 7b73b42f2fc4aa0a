"""The search of a load, by class. Its times follow a script, so none is a measurement."""

from contextlib import nullcontext

import pytest

from fa4opt.commands import session
from fa4opt.device.messages import Timings
from fa4opt.judge.lab import Lab
from fa4opt.judge.pool import Pool
from fa4opt.knobs import config_key
from fa4opt.ledger.run import StoredMix
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from fa4opt.workloads.classes import class_of
from fa4opt.workloads.splitting import split
from tests.conftest import SMALL_POOLS

POOL = Pool.read(next(SMALL_POOLS.glob("*.json")))
HEADS = "h12kv3d128p16"
DECODES = [f"8x1over{keys}-{HEADS}" for keys in range(1000, 25000, 1000)]
OTHER_CLASS = f"100x1over2000-{HEADS}"


class ScriptedLab(Lab):
    """Only `early_launch` matters, and `cost(batch)` is what turning it off multiplies time by."""

    regimes, resolution_pct = ("burst",), 0.25

    def __init__(self, kernel, each, cost, searched):
        super().__init__(kernel, parse_workload(each.shape), POOL.environment)
        self.sample, self._cost, self._searched = each.sample, cost, searched
        self._name = "early_launch" if kernel.info.name == "serving" else "code_shift"
        self.knobs = [k for k in self.knobs if k.name == self._name]
        self.likely = ()

    def patched(self, patches):
        return self

    def identity(self, config):
        return config_key(config)

    def gate(self, config, thorough):
        return POOL.points[0].errors

    def findings(self, config):
        return ()

    def _ms(self, config, batch):
        turned = config[self._name] != self.default()[self._name]
        return batch.floor_us / 500 * (self._cost(batch) if turned else 1)

    def time(self, config, reference, rounds, regime):
        self._searched.update(self.sample.batches)
        sides = (config, reference.config)
        means = [self.sample.mean(self._ms(c, b) for b in self.sample.batches) for c in sides]
        return Timings(ms=tuple((ms,) * rounds for ms in means))

    def time_each(self, configs, batches, rounds):
        assert not self._searched & set(batches)
        return [Timings(ms=tuple((self._ms(c, b),) * rounds for c in configs)) for b in batches]


@pytest.fixture
def tune(inline_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    monkeypatch.setattr(session, "uses_gpu", lambda _: True)
    monkeypatch.setattr(tuned, "_shipped", tuple)

    def search(cost, shapes=DECODES, searched=None):
        searched = set() if searched is None else searched

        def stations(_, sources, classes, *__):
            labs = [ScriptedLab(sources[c.kernel].original, c, cost, searched) for c in classes]
            return nullcontext([labs])

        monkeypatch.setattr(session, "_stations", stations)
        (tmp_path / "load.txt").write_text("\n".join(shapes))
        return inline_cli.json("search", "--shapes", "load.txt", "--out", "run", "--trials", 3)

    return search


def test_a_winner_is_saved_for_its_whole_class_and_for_no_other(tune, inline_cli):
    found = tune(lambda _: 0.8)
    (only,) = found["classes"]
    assert (only["name"], only["kernel"]) == (f"decode b5-16 {HEADS}", "serving")
    assert (only["speedup"], only["worst"], only["saved"]) == (1.25, 1.25, True)
    assert found["load_speedup"] == 1.25
    assert 1.5 < found["results"][0]["tb_per_s"] < 2.1  # it takes 1.6 times the floor
    inside = inline_cli.json("tuned", "--shape", f"13x1over77-{HEADS}")
    assert (inside["origin"], inside["config"]["early_launch"]) == ("yours", False)
    assert inside["entry"]["measured"]["batches"] >= 8
    outside = inline_cli.json("tuned", "--shape", OTHER_CLASS)
    assert (outside["origin"], outside["config"]["early_launch"]) == ("rule", True)


def test_a_winner_that_only_suits_the_batches_it_was_timed_on_is_not_saved(tune, tmp_path):
    searched = set()
    found = tune(lambda batch: 0.8 if batch in searched else 1.001, searched=searched)
    assert found["results"][0]["speedup"] == pytest.approx(1.25, abs=1e-3)
    assert (found["classes"][0]["saved"], found["load_speedup"]) == (False, 1)
    assert not (tmp_path / "tuned.json").exists()


@pytest.mark.parametrize(("loss", "saved"), [(1.015, True), (1.03, False)])
def test_no_part_of_a_class_may_lose_over_2_percent(tune, loss, saved):
    (only,) = tune(lambda batch: loss if batch.requests[0][1] < 12500 else 0.7)["classes"]
    assert only["speedup"] > 1.1
    assert (only["worst"], only["saved"]) == (pytest.approx(1 / loss, abs=1e-3), saved)


def test_one_run_holds_both_passes_and_its_log_opens_with_the_load(tune, inline_cli, tmp_path):
    shapes = [*DECODES, "b1s4096h12kv3-causal-bwd", OTHER_CLASS]
    found = tune(lambda batch: 1.1 if batch.request_count > 64 else 0.5, shapes)
    saved = {each["name"].split()[-2:][0]: each["saved"] for each in found["classes"]}
    assert {each["kernel"] for each in found["classes"]} == {"serving", "backward"}
    assert sorted(saved.values()) == [False, True, True] and not saved["b65-256"]
    stays = next(each["share"] for each in found["classes"] if not each["saved"])
    assert found["load_speedup"] == pytest.approx(1 / (stays + (1 - stays) / 2), rel=1e-3)
    again = inline_cli.json("search", "--out", "run", "--trials", 3)
    assert again["classes"] == found["classes"]

    top = inline_cli("log", "run").stdout.partition("gains are over")[0]
    assert f"{found['load_speedup']:.3f}x as fast as with what was in use" in top
    assert "this run" in top and "fa4opt bundle --shapes load.txt" in top
    inline_cli("log", "run", "--html", "report.html")
    assert f">decode b65-256 {HEADS}</a>" in (tmp_path / "report.html").read_text()


def test_a_brief_names_a_class_whose_batch_would_not_fit(tune, inline_cli):
    tune(lambda _: 1, ["+".join(f"1x1over{100 + n * n % 977}" for n in range(500)) + f"-{HEADS}"])
    assert f"decode b257+ {HEADS}: incumbent #0" in inline_cli("brief", "run").stdout


def test_a_run_is_not_continued_on_other_batches_of_a_class(tune, inline_cli, tmp_path):
    tune(lambda _: 0.8)
    (typical,) = StoredMix.of(tmp_path / "run").shapes
    (tmp_path / "other.txt").write_text(typical)
    assert "on other batches" in inline_cli.error("search", "--shapes", "other.txt", "--out", "run")


@pytest.mark.parametrize("count", [1, 3, 24])
def test_a_class_is_confirmed_on_other_batches_of_itself_however_few_it_has(count):
    calls = {parse_workload(shape): 5 for shape in DECODES[:count]}
    typical, tuning, unseen = split(calls)
    assert typical in calls and typical in tuning
    assert len(tuning) >= 4 and len(unseen) >= 8 and not tuning.keys() & unseen.keys()
    assert {class_of(each) for each in (*tuning, *unseen)} == {class_of(typical)}
