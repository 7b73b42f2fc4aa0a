"""The morning report and the exports."""

import csv
import json
import os
import re
import shutil
import subprocess

import optuna
import pytest

from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, Cli

WHY = '=1+1 </td><script>document.title="ran"</script>'
LONG = parse_workload("b8s8192").key
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A replayed sweep over a table of shapes, with every export written."""
    cli = Cli(tmp_path_factory.mktemp("night"))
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
    assert progress.startswith("2 shapes: 92.0% of the attention time")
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
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path}", cli.folder / "a.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>fa4opt: run</title>" in dom
    assert dom.count("<circle") == sum(1 + result["trials"] for result in found["results"])


def test_the_page_of_a_measured_run_has_timelines_before_and_after(cli):
    shutil.copytree(EXPERIMENTS / "runs" / "steered", cli.folder / "run")
    cli("log", "run", "--html", "a.html")
    page = (cli.folder / "a.html").read_text()
    assert all(part in page for part in ("Before (A) and after (B)", "B is faster", ">seconds<"))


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


def test_an_export_cannot_overwrite_the_ledger(swept):
    cli = swept[0]
    assert "own record" in cli.error("log", "run", "--csv", "run/ledger.jsonl")
    assert json.loads((cli.folder / "run" / "ledger.jsonl").read_text().splitlines()[0])["id"] == 0


def test_a_run_with_no_entry_yet_has_a_report(swept, tmp_path):
    shutil.copy(swept[0].folder / "run" / "run.json", tmp_path)
    swept[0]("log", tmp_path, "--html", tmp_path / "a.html")
    assert "No baseline has been measured yet" in (tmp_path / "a.html").read_text()
