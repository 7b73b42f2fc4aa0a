"""Ideas outlive their run: the shipped ones, and the user's."""

import shutil

import pytest

from fa4opt.agent.brief import MAX_CHARACTERS, make_brief
from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import IdeaJudge
from fa4opt.agent.memory import recall, repeats
from fa4opt.commands.session import Request, open_session
from fa4opt.judge.session import Session
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS
from tests.test_idea_judge import FIRST, SECOND, ScriptedLab

PREFETCH = EXPERIMENTS / "runs" / "model-driven" / "patches" / "3b0c6ccd8d.patch"
SHORT = parse_workload("b32s1024-causal")


@pytest.fixture(autouse=True)
def ideas(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_IDEAS", str(tmp_path / "ideas"))
    return tmp_path / "ideas"


def judged(folder, idea, source="measured"):
    """The answer and the warnings of a run in which every patch loses a tenth."""
    warnings = []
    with open_session(Request(folder, [SHORT], device="recorded")) as opened:
        lab = ScriptedLab(opened.labs[0].pool, {})
        lab.source = source
        if idea.patch:
            lab.factors[opened.sources.store(idea.patch)] = 1.1
        session = Session(opened.run, opened.sources, [lab], opened.tell, warn=warnings.append)
        return IdeaJudge(session, "test").try_idea(idea), warnings


@pytest.mark.parametrize(
    ("why", "patch"),
    [
        ("prefetch Q into L2", FIRST),
        ("Q arrives late from DRAM; prefetching the next tile's Q into L2 hides that", FIRST),
        ("a hunch", PREFETCH.read_text().replace("+    ", "+  ")),
    ],
)
def test_a_shipped_rejection_is_known_by_its_words_or_by_its_lines(why, patch):
    first, *_ = repeats(Idea(why=why, patch=patch), recall("hopper"), [])
    assert first.patch_file == PREFETCH and not first.accepted
    assert len(first.verdicts) == 2


def test_a_new_idea_and_another_kernels_are_no_repeats():
    new = Idea(why="Write LSE with wider stores in the epilogue", patch=FIRST)
    assert repeats(new, recall("hopper"), [SHORT.key]) == []
    assert repeats(Idea(why="prefetch Q into L2", patch=FIRST), recall("upstream"), []) == []


def test_a_users_verdict_outlives_its_run_and_is_told_in_the_next(tmp_path):
    why = "Rename the stages, for luck"
    answer, warnings = judged(tmp_path / "a", Idea(why=why, patch=SECOND))
    assert (answer.reason, answer.repeats, warnings) == ("slower", (), [])
    assert why not in [each.why for each in make_brief(tmp_path / "a").remembered]
    shutil.rmtree(tmp_path / "a")

    answer, (warning,) = judged(tmp_path / "b", Idea(why="once more", patch=SECOND))
    assert answer.repeats[0].patch_file.read_text() == SECOND
    assert (
        why in warning
        and f"slower {answer.repeats[0].verdicts[0].gain_pct:.1f}% at {SHORT.key}" in warning
    )
    assert why in [each.why for each in make_brief(tmp_path / "b").remembered]


def test_knob_values_are_a_repeat_only_where_they_lost(tmp_path):
    idea = Idea(why="order", set={"tile_order": "lpt"})
    assert judged(tmp_path / "a", idea)[0].verdict == "rejected"
    assert [each.why for each in repeats(idea, recall("hopper"), [SHORT.key])] == ["order"]
    assert repeats(idea, recall("hopper"), ["b8s8192h16kv16d128-bf16"]) == []


def test_a_replay_is_not_remembered(tmp_path, ideas):
    judged(tmp_path / "a", Idea(why="order", set={"tile_order": "lpt"}), source="recorded")
    assert not ideas.exists()


def test_a_memory_that_is_damaged_or_cannot_be_written_costs_no_verdict(tmp_path, ideas, caplog):
    ideas.mkdir()
    (ideas / "torn.json").write_text('{"why": "to')
    assert recall("hopper") and "torn.json" in caplog.text
    shutil.rmtree(ideas)
    ideas.touch()
    answer, (warning,) = judged(tmp_path / "a", Idea(why="luck", patch=SECOND))
    assert answer.reason == "slower" and "not in the memory" in warning


def test_a_brief_lists_the_rejections_that_bear_on_its_findings_first(tmp_path):
    brief = make_brief(shutil.copytree(EXPERIMENTS / "runs" / "leads-short", tmp_path / "run"))
    assert len(brief.text) <= MAX_CHARACTERS
    assert brief.remembered[0].why[:40] in brief.text.partition("Judged in other runs")[2]
    assert any("Prefetch it into L2" in each.why for each in brief.remembered)
    assert [each.accepted for each in brief.remembered] == sorted(
        each.accepted for each in brief.remembered
    )
