"""The benchmark for agents, apart from what needs a GPU. Its times and verdicts are made up."""

import json
import sys
from shutil import copyfile

import pytest

from fa4opt.core.stats import Comparison
from tests import pretend
from tests.conftest import TRACES
from tools import agent_benchmark
from tools import agent_rounds as rounds
from tools import agent_tasks as tasks

FAULT = "dense-drained"


def loss_of(gain_pct, low_pct):
    times = {"candidate_ms": (1,), "reference_ms": (1 + gain_pct / 100,)}
    return Comparison(**times, gain_pct=gain_pct, low_pct=low_pct, high_pct=gain_pct + 1)


def test_the_goal_is_a_share_of_the_lost_time_and_a_small_loss_is_no_task():
    assert tasks.goal_of(2) == pytest.approx(2 / 1.2)
    assert [tasks.won_back(each, 2) for each in (1, 2 / 1.2, 2)] == [0, 0.8, 1]
    assert not tasks.too_small(loss_of(5, 4))
    assert tasks.too_small(loss_of(2, 1.9)) and tasks.too_small(loss_of(5, -1))


def test_each_arm_is_told_only_its_own_and_is_scored_on_an_equal_budget(tmp_path):
    home = tmp_path / "tasks" / tasks.code_of(FAULT)
    rounds.Prepared(
        **dict.fromkeys(("digest", "device", "shape", "config"), ""),
        fault=FAULT,
        home="kernels/hopper",
        files={"roles.py": "slow\n", "../lib/steps.py": "wait()\n"},
        sound_over_faulty=loss_of(10, 9),
    ).write(home / "task.json")
    (home / "counters.txt").write_text("Nsight's words")
    copyfile(TRACES / "whatif" / "decode-small-tuned.fa4trace", home / "trace.fa4trace")

    rounds.ask(tmp_path)
    turns = {arm: rounds.rounds_of(tmp_path, FAULT, arm)[0] for arm in tasks.ARMS}
    prompts = {arm: (turn / "prompt.txt").read_text() for arm, turn in turns.items()}
    assert [arm for arm, text in prompts.items() if "Nsight's words" in text] == ["counters"]
    assert [arm for arm, text in prompts.items() if "slope" in text] == ["trace"]
    assert FAULT not in f"{prompts}{[each.name for each in turns.values()]}"

    (turns["timing"] / "kernels/lib/steps.py").write_text("wait(1)\n")
    rounds.Verdict(gain_pct=1, won_back=0.1).write(turns["timing"] / "verdict.json")
    rounds.Verdict(gain_pct=9, won_back=0.9).write(turns["trace"] / "verdict.json")
    rounds.ask(tmp_path)
    first, again = rounds.rounds_of(tmp_path, FAULT, "timing")
    assert len(rounds.rounds_of(tmp_path, FAULT)) == 4  # one is solved, and one awaits its verdict
    assert "gained +1.0%" in (told := (again / "prompt.txt").read_text()) and "+wait(1)" in told
    assert (again / "kernels/lib/steps.py").read_text() == "wait()\n" and first == turns["timing"]

    for turn in (again, turns["counters"]):
        rounds.Verdict(failure="it is wrong").write(turn / "verdict.json")
    with pytest.raises(SystemExit, match="budgets are not equal"):
        rounds.score(tmp_path, "a script")
    rounds.ask(tmp_path)
    last = rounds.rounds_of(tmp_path, FAULT, "counters")[-1]
    rounds.Verdict(gain_pct=10, won_back=1).write(last / "verdict.json")
    rounds.score(tmp_path, "a script")
    arms = json.loads((tmp_path / "agent-benchmark.json").read_text())["arms"]
    assert [(each["solved"], each["mean_rounds"]) for each in arms.values()] == [
        (0, 2),
        (1, 2),
        (1, 1),
    ]
    assert arms["trace"]["solved_interval"] == [0.21, 1]


def test_an_agent_takes_a_task_until_it_has_won_the_time_back(tmp_path, monkeypatch):
    """On the pretend card, where only knobs change the time."""
    pretend.install(monkeypatch)
    monkeypatch.setitem(tasks.FAULTS, FAULT, tasks.FAULTS[FAULT]._replace(shape="b1s128h2"))
    monkeypatch.setattr(tasks, "config_for", lambda kernel, _: kernel.info.plain)
    loss = agent_benchmark.Loss(device="pretend", sound_over_faulty=loss_of(20, 19))
    loss.write(tmp_path / tasks.code_of(FAULT) / "loss.json")
    agent = f"""
import sys
assert "{FAULT}" not in sys.stdin.read()
assert "wait(leave)" not in open("kernels/lib/steps.py").read()
print('{{"why": "hide the softmax", "set": {{"overlap": true}}}}')
"""
    words = [tmp_path, "--tasks", FAULT, "--arms", "timing", "--", sys.executable, "-c", agent]
    monkeypatch.setattr(sys, "argv", ["agent_benchmark", *map(str, words)])
    agent_benchmark.main()
    (attempt,) = tasks.Study.read(tmp_path / "agent-benchmark.json").attempts
    assert (attempt.solved, attempt.rounds, attempt.failed_rounds) == (True, 1, 0)
