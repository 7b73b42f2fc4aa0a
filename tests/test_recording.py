"""Recording a pool with several workers, on a pretend card."""

import json
import threading
import time
from itertools import islice

import pytest
from typer.testing import CliRunner

from fa4opt.cli import app
from fa4opt.core.sharing import share_out
from fa4opt.device.card_lock import CardLock
from fa4opt.judge.pool import Pool
from fa4opt.judge.replay import RecordedLab
from fa4opt.search.benchmark import STRATEGIES
from tests import pretend


def test_workers_record_a_grid_whose_idle_knobs_are_measured_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    pretend.install(monkeypatch)
    axes = ["--axis", "exp_emu_ratio=0.25", "--axis", "exp_emu_degree=4"]
    arguments = ["record", "--shape", "b1s64h2", *axes, "--workers", "2", "--json"]
    result = CliRunner().invoke(app, [*arguments, "-o", str(tmp_path / "pool.json")])
    assert result.exit_code == 0, result.output
    assert "traced 3 of 3" in result.stderr
    said, pool = json.loads(result.stdout), Pool.read(tmp_path / "pool.json")
    assert (said["configs"], said["timed"], said["traced"]) == (3, 3, 0)  # it has no binaries
    assert [len(point.ms) for point in pool.points] == [14, 0, 14, 14]
    assert not (tmp_path / "pool.json.gated").exists()

    lab, idle = RecordedLab(pool), pool.baseline | {"exp_emu_degree": 4}
    assert lab.canonical(idle) == pool.baseline
    assert lab.identity(idle) == lab.identity(pool.baseline)
    for strategy in STRATEGIES.values():
        first = islice(filter(None, strategy(pool, 0)), 2)
        assert [config["exp_emu_ratio"] for config in first] == [0.25] * 2


def test_a_worker_has_one_item_at_a_time_and_a_slow_one_holds_up_no_other():
    def work(worker, seconds):
        worker.append(seconds)
        time.sleep(seconds)
        assert worker == [seconds]
        return worker.pop()

    done = [item for item, _ in share_out([[], []], work, [1, 0.01, 0.02, 0.03])]
    assert done == [0.01, 0.02, 0.03, 1]
    with pytest.raises(ZeroDivisionError):
        list(share_out([1], lambda worker, item: worker / item, [1, 0]))


def test_a_turn_alone_waits_for_the_others_work_and_is_not_overtaken(tmp_path):
    order = []

    def take(name, how):
        with how(CardLock(str(tmp_path), lambda: order.append(f"{name} ends"))):
            order.append(name)

    def started(*arguments):
        (thread := threading.Thread(target=take, args=arguments)).start()
        thread.join(0.5)
        return thread

    with CardLock(str(tmp_path), lambda: order.append("first ends")).together():
        started("beside", CardLock.together).join()
        waiting = [started("alone", CardLock.alone), started("late", CardLock.together)]
    for thread in waiting:
        thread.join()
    ends = ["beside ends", "first ends", "alone", "alone ends", "late", "late ends"]
    assert order == ["beside", *ends]
