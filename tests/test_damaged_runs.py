"""A run that has lost a line or a file loses nothing more, and is never relabelled."""

import shutil

import pytest

from fa4opt.agent.brief import make_brief
from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import BadInput
from fa4opt.ledger.entries import read_entries
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.report import make_report
from fa4opt.ledger.run import read_run
from fa4opt.render.page import write_page
from fa4opt.search.loop import Budget, search
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS

pytestmark = pytest.mark.usefixtures("small_pools")


def run_search(folder, trials):
    with open_session(Request(folder, [parse_workload("b8s8192")], device="recorded")) as session:
        return search(session, Budget(trials))[0].result()


def test_a_measured_run_with_no_settings_is_refused_and_left_alone(tmp_path):
    ledger = tmp_path / "ledger.jsonl"
    shutil.copy(original := EXPERIMENTS / "runs" / "steered" / ledger.name, ledger)
    with pytest.raises(BadInput, match=r"no run\.json.*Put that file back"):
        run_search(tmp_path, 50)
    assert (list(tmp_path.iterdir()), ledger.read_bytes()) == ([ledger], original.read_bytes())


def test_any_one_line_may_be_damaged_and_then_deleted(tmp_path, caplog):
    best = run_search(tmp_path / "whole", 6).speedup
    lines = (tmp_path / "whole" / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    for lost in range(len(lines)):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(lost))
        ledger, before, after = folder / "ledger.jsonl", lines[:lost], lines[lost + 1 :]
        ledger.write_bytes(b"".join([*before, lines[lost][:99] + b"\xff\0\n", *after]))
        settings, entries = read_run(folder)
        assert [entry.id for entry in entries] == [n for n in range(len(lines)) if n != lost]
        assert caplog.text.count(f"{ledger}, line {lost + 1},") == 1
        histories = histories_by_shape(entries)
        report = make_report(folder, settings, histories.values())
        write_page(report, entries, histories, folder / "a.html")
        assert not lost or "incumbent #" in make_brief(folder).text
        with pytest.raises(BadInput, match=f"line {lost + 1},.*delete that line"):
            run_search(folder, 8)

        ledger.write_bytes(b"".join(before + after))
        assert run_search(folder, 8).speedup > 0.98 * best
        ids = [entry.id for entry in read_entries(ledger)]
        assert ids == sorted(set(ids)) and len(ids) >= len(lines)


def test_log_shows_the_rest_wherever_in_a_line_the_damage_is(inline_cli, caplog):
    cli = inline_cli
    run_search(cli.folder, 6)
    ledger = cli.folder / "ledger.jsonl"
    lines = ledger.read_text().splitlines(keepends=True)
    lost = next(n for n, line in enumerate(lines) if '"verdict":"rejected"' in line)
    lines[lost] = lines[lost].replace('"environment"', '"envir0nment"')
    ledger.write_text("".join(lines))
    done = cli("log", ".")
    assert f"line {lost + 1}," in caplog.text and f"#{len(lines) - 1}" in done.stdout
    assert "incumbent #" in make_brief(cli.folder).text
