"""`search --max-error`, and error beside time in the log and the report."""

import pytest
from rich.console import Console

from fa4opt.cli.options import error_share
from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.device.messages import Timings
from fa4opt.judge.judge import Judge, _compare
from fa4opt.judge.lab import Proposal
from fa4opt.judge.replay import RecordedLab, pools_in
from fa4opt.judge.session import Session
from fa4opt.ledger.entries import Ledger
from fa4opt.ledger.report import make_report
from fa4opt.ledger.run import Run, Settings
from fa4opt.render.page import write_page
from fa4opt.render.search import draw_log
from fa4opt.runtime import tuned
from fa4opt.search.loop import Budget, search
from fa4opt.workloads import parse_workload
from tests.conftest import SMALL_POOLS

FP8 = parse_workload("b8s8192-fp8")
POOL = pools_in(SMALL_POOLS, "hopper")["b8s8192h16kv16d128-bf16"]
FIXED = {"kernel": "hopper", "kernel_digest": "", "device": "H100", "toolchain": ""}
SETTINGS = Settings(**FIXED, source="measured", start="plain", seed=0, gate_seed=0)


class ScriptedLab(RecordedLab):
    """A pool's times, with errors from a script in which `overlap` costs accuracy."""

    def gate(self, config, thorough):
        return super().gate(config, thorough).but(error=0.026 if config["overlap"] else 0.002)


def judged(folder, max_error):
    judge = Judge(ScriptedLab(POOL), Ledger(folder / "ledger.jsonl"), "plain", max_error=max_error)
    config = judge.history.incumbent.config | {"overlap": True}
    return judge, judge.judge(Proposal(config=config, proposer="test", why="because"))


def test_a_faster_variant_is_rejected_if_it_errs_too_much(tmp_path):
    _, entry = judged(tmp_path, 0.01)
    assert (entry.reason, entry.error) == ("incorrect", 0.026)
    assert entry.detail == "the error is 2.60%, and --max-error is 1.00%"


def test_a_baseline_that_errs_too_much_stops_the_search(tmp_path):
    with pytest.raises(RunFailed, match=r"the error is 0\.20%.*--from plain"):
        judged(tmp_path, 0.001)


@pytest.mark.parametrize("trials", [0, 8])
def test_a_tuned_config_over_the_limit_does_not_stay_in_use(tmp_path, monkeypatch, kernel, trials):
    """With trials there is a winner within the limit, but the config in use is faster."""
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    workload, warnings = parse_workload(POOL.shape), []
    erring = POOL.baseline | {"overlap": True, "tile_n": 128}
    names = {"kernel": "hopper", "device": POOL.environment.device, "shape": POOL.shape}
    tuned.save(tuned.Tuned(**names, config=erring, identity="", toolchain="", time=""))

    class Lab(ScriptedLab):
        source = "measured"

        def baseline(self, start):
            in_use = tuned.config_for(kernel, workload, names["device"])
            return POOL.baseline | {k.name: in_use[k.name] for k in POOL.axes if start == "tuned"}

    with Run(tmp_path / "run", SETTINGS.but(max_error=0.01)) as run:
        session = Session(run, None, [Lab(POOL)], print, warn=warnings.append)
        (history,) = search(session, Budget(trials))
    assert bool(history.final) == bool(trials)
    assert session.labs[0].baseline("tuned") == history.winner.config != erring
    assert "over --max-error" in warnings[0]


def test_the_log_and_the_report_show_error_beside_time(tmp_path):
    judge, _ = judged(tmp_path, 0.03)
    judge.confirm()
    history = judge.history
    entries = [each.but(shape=FP8.key) for each in (*history.chain, history.final)]
    history = type(history)(entries)
    report, screen = make_report(tmp_path, SETTINGS, [history]), Console(record=True, width=120)
    for line in draw_log(report, entries, {each.id: each.config for each in entries}):
        screen.print(line)
    text = screen.export_text()
    assert "error 2.60%  overlap=on" in text and "TFLOPS, error 2.60%" in text
    write_page(report, entries, {FP8.key: history}, tmp_path / "page.html")
    assert "0.20% → 2.60%" in (tmp_path / "page.html").read_text()


def test_a_run_keeps_its_max_error_and_a_replay_has_none(tmp_path):
    with Run(tmp_path, SETTINGS.but(max_error=0.01)):
        pass
    with pytest.raises(BadInput, match="another --max-error"):
        Run(tmp_path, SETTINGS.but(max_error=0.02))
    request = Request(tmp_path / "new", device="recorded", max_error=0.01)
    with pytest.raises(BadInput, match="needs a GPU"), open_session(request):
        pass


def test_max_error_is_a_share_or_a_percentage_and_only_tightens():
    assert {error_share(text) for text in ("0.7%", "0.007", "7e-3", " 0,7 %")} == {0.007}
    for text in ("1", "5%", "0", "-1%", "nan", "small"):
        with pytest.raises(BadInput, match="like 1%"):
            error_share(text)


def test_the_hardwares_limit_is_twice_as_high_in_fp8(tmp_path):
    judge, _ = judged(tmp_path, None)
    lab, baseline = judge.lab, judge.history.baseline
    lab.time = lambda *_: Timings(ms=((3.0, 3.0), (3.0, 3.0)))  # 1,466 TFLOPS
    with pytest.raises(KernelFailed, match="past the hardware's"):
        _compare(lab, baseline.config, baseline, 2)
    lab.workload = FP8
    assert _compare(lab, baseline.config, baseline, 2).ms == 3
