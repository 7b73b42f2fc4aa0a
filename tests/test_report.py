"""The morning report and the exports."""

import csv
import json
import os
import re
import shutil
import subprocess
import time
from itertools import cycle

import optuna
import pytest

from fa4opt.commands.export import export_studies
from fa4opt.knobs import spell
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.report import make_report
from fa4opt.ledger.run import read_run
from fa4opt.render.page import write_page
from fa4opt.render.search import draw_report
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, InlineCli

WHY = '=1+1 </td><script>document.title="ran"</script>'
LONG = parse_workload("b8s8192").key
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


def browse(page, profile, *more_flags):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *flags.split(), *more_flags, f"--user-data-dir={profile}", page]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A replayed sweep over a table of shapes, with every export written."""
    cli = InlineCli(tmp_path_factory.mktemp("night"))
    (cli.folder / "model.csv").write_text(
        "batch,seqlen,causal,head_dim,calls\n8,8192,0,128,1\n32,1024,1,128,60\n8,8192,0,32,1\n"
    )
    place = ("--out", "run", "--device", "recorded")
    cli("try", *place, "--shape", LONG, "--set", "overlap=on", "--why", WHY)
    progress = cli("search", *place, "--shapes", "model.csv", "--trials", 12).stderr
    found = cli.json("log", "run", "--html", "a.html", "--csv", "a.csv", "--optuna", "a?.db")
    return cli, progress, found


def test_a_sweep_first_says_what_it_covers_and_ends_with_a_weighted_gain(swept):
    _, progress, found = swept
    # By the roofline: 5.17 ms, 60 memory-bound calls of 0.173 ms, and 1.29 ms that is refused.
    assert progress.startswith("2 shapes: 92.3% of the attention time")
    assert "not 32" in progress
    calls, results = found["calls"], found["results"]
    after = sum(calls[r["shape"]] * r["ms"] for r in results)
    before = sum(calls[r["shape"]] * r["ms"] * r["speedup"] for r in results)
    assert sorted(calls.values()) == [1, 60]
    assert found["overall"]["speedup"] == pytest.approx(before / after, abs=1e-4)
    assert found["overall"]["joules"] is None  # a recording has none, and none is made up


def test_the_page_is_self_contained_and_users_text_stays_text(swept):
    page = (swept[0].folder / "a.html").read_text()
    assert not re.search(r'<script|<link(?! rel="icon" href="data:,")|src=|url\(|href="[^#d]', page)
    assert "&lt;/td&gt;&lt;script&gt;" in page
    for part in ("RECORDED on", "What each knob is worth", "Rejections", "not supported", "<svg"):
        assert part in page


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_builds_the_page_as_it_was_meant(swept, tmp_path):
    cli, _, found = swept
    dom = browse(cli.folder / "a.html", tmp_path)
    assert "<title>fa4opt: run</title>" in dom
    assert dom.count("<circle") == sum(1 + result["trials"] for result in found["results"])


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_table_of_gains_fits_a_window_of_1200_pixels(tmp_path):
    settings, entries = read_run(folder := EXPERIMENTS / "runs" / "upstream")
    histories = histories_by_shape(entries)
    report = make_report(folder, settings, histories.values())
    gain, peers = report.results[0].sustained, ("upstream", "cudnn", "fa3", "flashinfer")
    surveys = {k: s.but(against=dict.fromkeys(peers, gain)) for k, s in report.surveys.items()}
    write_page(report.but(surveys=surveys), entries, histories, page := tmp_path / "a.html")
    measure = (
        "<script>document.title = [document.documentElement, gains.parentElement]"
        ".map(box => box.scrollWidth - box.clientWidth) + ' at ' + innerWidth</script>"
    )
    page.write_text(re.sub('<meta http-equiv="Content.*', "", page.read_text()) + measure)
    assert "<title>0,0 at 1200</title>" in browse(page, tmp_path, "--window-size=1200,900")


def test_a_rise_in_energy_is_called_more_energy():
    settings, entries = read_run(folder := EXPERIMENTS / "runs" / "upstream")
    report = make_report(folder, settings, histories_by_shape(entries).values())
    for joules, words in ((100.6, ", 0.6% more energy"), (99.4, ", 0.6% less energy")):
        overall = report.overall.but(baseline_joules=100, joules=joules)
        assert draw_report(report.but(overall=overall))[-1].plain.endswith(words)


def test_the_page_of_a_measured_run_has_timelines_before_and_after(inline_cli):
    inline_cli("log", EXPERIMENTS / "runs" / "steered", "--html", "a.html")
    page = (inline_cli.folder / "a.html").read_text()
    assert all(part in page for part in ("Before (A) and after (B)", "B is faster", ">seconds<"))


def test_a_decode_batch_is_shown_by_the_bytes_that_it_moves(inline_cli):
    words = ("--shape", "decode-small", "--device", "recorded", "--trials", 1, "--out", "run")
    searched, logged = inline_cli("search", *words), inline_cli("log", "run", "--html", "a.html")
    stored = inline_cli("log", EXPERIMENTS / "runs" / "decode-small")
    for text in (searched.stdout, searched.stderr, logged.stdout, stored.stdout):
        assert re.search(r"\d µs, \d\.\d\d TB/s", text) and "TFLOPS" not in text
    (result,) = inline_cli.json("log", "run")["results"]
    rate = parse_workload("decode-small").bytes / result["ms"] / 1e9
    assert result["tb_per_s"] == pytest.approx(rate, abs=0.001)
    page = (inline_cli.folder / "a.html").read_text()
    assert f"{rate:.2f} TB/s" in page and "TFLOPS" not in page


def test_the_csv_has_every_entry_and_no_formula(swept):
    cli, _, found = swept
    with (cli.folder / "a.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["id"]) for row in rows] == [entry["id"] for entry in found["entries"]]
    assert (rows[1]["why"], rows[1]["overlap"]) == (f"'{WHY}", "on")
    assert min(float(row["gain_pct"]) for row in rows) < 0


def test_optuna_reads_the_exported_studies(swept):
    cli, _, found = swept
    storage = f"sqlite:///{shutil.copy(cli.folder / 'a?.db', cli.folder / 'plain.db')}"
    for result in found["results"]:
        study = optuna.load_study(study_name=result["shape"], storage=storage)
        assert len(study.trials) == 1 + result["trials"]
        assert study.best_value == pytest.approx(result["speedup"], rel=0.01)


@pytest.mark.timed
def test_3000_entries_are_exported_to_optuna_in_seconds(tmp_path):
    first, *rest = read_run(EXPERIMENTS / "runs" / "steered")[1]
    trials = [entry for entry in rest if entry.stage == "trial" and entry.shape == first.shape]
    entries = [first, *(each.but(id=n) for n, each in zip(range(1, 3000), cycle(trials)))]
    start = time.process_time()
    export_studies(histories_by_shape(entries).values(), tmp_path / "a.db")
    assert time.process_time() - start < 5
    study = optuna.load_study(study_name=first.shape, storage=f"sqlite:///{tmp_path / 'a.db'}")
    for entry, trial in zip(entries, study.get_trials(deepcopy=False), strict=True):
        assert trial.params and all(spell(entry.config[k]) == v for k, v in trial.params.items())
        assert (trial.number, trial.user_attrs["why"]) == (entry.id, entry.why)
        assert trial.datetime_complete


@pytest.mark.parametrize("option", ["--csv", "--html", "--optuna"])
def test_a_full_disk_under_an_export_is_named(swept, option):
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        swept[0]("log", "run", option, "/dev/full")


def test_an_export_cannot_overwrite_the_ledger(swept):
    cli = swept[0]
    assert "own record" in cli.error("log", "run", "--csv", "run/ledger.jsonl")
    assert json.loads((cli.folder / "run" / "ledger.jsonl").read_text().splitlines()[0])["id"] == 0


def test_a_run_with_no_entry_yet_has_a_report(swept, tmp_path):
    shutil.copy(swept[0].folder / "run" / "run.json", tmp_path)
    swept[0]("log", tmp_path, "--html", tmp_path / "a.html")
    assert "No baseline has been measured yet" in (tmp_path / "a.html").read_text()
