"""How patches stack, spread over shapes and come out again.

The lab here is a script: each patch multiplies recorded samples by a factor that the test chose.
"""

import subprocess
from contextlib import closing
from shutil import copytree

import pytest

from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import IdeaJudge
from fa4opt.agent.onto import on_incumbent
from fa4opt.commands.export import export_patch
from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.stats import compare
from fa4opt.device.messages import Timings
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.replay import RecordedLab
from fa4opt.judge.session import Session
from tests.conftest import patch_of

FIRST = patch_of(("plan.py", "MAX_STAGES = 4", "MAX_STAGES = 4  # first"))
SECOND = patch_of(("../lib/steps.py", "\nInspect = ", "\nSECOND = 2  # second\nInspect = "))


class ScriptedLab(RecordedLab):
    def __init__(self, pool, factors, patches=()):
        super().__init__(pool)
        self.factors, self.patches = factors, patches

    def patched(self, patches):
        return ScriptedLab(self.pool, self.factors, patches)

    def identity(self, config):
        return super().identity(config) + "".join(self.patches)

    def gate(self, config, thorough):
        if any(self.factors[name] == "wrong" for name in self.patches):
            raise KernelFailed("incorrect", "scripted")
        return super().gate(config, thorough)

    def time(self, config, reference, rounds, regime):
        def scaled(samples, patches):
            for name in patches:
                samples = tuple(ms * self.factors[name] for ms in samples)
            return samples

        mine, theirs = super().time(config, reference, rounds, regime).ms
        return Timings(ms=(scaled(mine, self.patches), scaled(theirs, reference.patches)))

    def time_aligned(self, config, reference):
        """As if layout were all of the gain."""
        return compare(super().time(config, reference, 8, "burst"))

    def audit(self, config, reference, claimed):
        return "audited"


@pytest.fixture
def court(tmp_path, kernel, small_pools):
    with (
        open_session(Request(tmp_path / "run", device="recorded")) as real,
        closing(Sources(tmp_path / "run", kernel)) as sources,
    ):
        labs = [ScriptedLab(lab.pool, {}) for lab in real.labs]
        session = Session(real.run, sources, labs, real.tell)
        idea_judge = IdeaJudge(session, "test")

        def judge(patch=None, factors=(), **idea):
            for lab, factor in zip(labs, factors, strict=False):
                lab.factors[sources.store(patch)] = factor
            answer = idea_judge.try_idea(Idea(why="test", patch=patch, **idea))
            return answer, *answer.other_shapes

        judge.rivals = idea_judge.try_batch
        yield judge, session


def test_accepted_patches_stack_export_and_drop(court, tmp_path, kernel):
    judge, session = court
    first, second = judge(FIRST, (0.9, 0.9))[0], judge(SECOND, (0.9, 1))[0]
    assert (second.detail, second.parent) == ("audited", first.id)
    assert session.patches == (first.patch, second.patch)

    home = copytree(kernel.folder.parent, tmp_path / "repo" / "kernels")
    export_patch(
        session.run.folder, session.run.settings, session.run.ledger.entries, tmp_path / "all"
    )
    subprocess.run(["git", "apply", tmp_path / "all"], cwd=tmp_path / "repo", check=True)
    assert "# first" in (home / "hopper" / "plan.py").read_text()
    assert "# second" in (home / "lib" / "steps.py").read_text()

    dropped = judge(drop=first.patch)
    assert [(e.verdict, e.timing.gain_pct < -5) for e in dropped] == [("baseline", True)] * 2
    assert session.patches == (second.patch,)


@pytest.mark.parametrize(("harm", "reason"), [(1.1, "slower"), ("wrong", "incorrect")])
def test_a_patch_that_harms_one_shape_is_rejected_for_all(court, harm, reason):
    judge, session = court
    gained, harmed = judge(FIRST, (0.9, harm))
    assert (gained.reason, harmed.reason, session.patches) == (reason, reason, ())
    assert harmed.shape in gained.detail


def test_a_knob_that_comes_with_a_patch_is_accepted_only_where_it_pays(court):
    judge, session = court
    judge(set={"overlap": True})
    short, long = judge(FIRST, (0.7, 1), set={"overlap": False})
    assert (short.verdict, long.reason) == ("accepted", "slower")
    assert session.patches == (short.patch,)


def test_a_small_gain_that_layout_explains_is_not_accepted(court):
    judge, session = court
    entry, _ = judge(FIRST, (0.988, 1))
    assert entry.timing.low_pct > entry.noise_floor_pct
    assert (entry.reason, "alignments" in entry.detail, session.patches) == (
        "inconclusive",
        True,
        (),
    )


def test_of_rivals_only_the_best_is_accepted_and_a_runner_up_can_go_on_top(court):
    judge, session = court
    for lab in session.labs:
        lab.factors |= {session.sources.store(FIRST): 0.9, session.sources.store(SECOND): 0.8}
    rivals = [Idea(why="first", patch=FIRST), Idea(why="second", patch=SECOND)]
    first, second = judge.rivals(rivals)
    assert (first.verdict, second.verdict, first.parent) == ("rejected", "accepted", second.parent)
    assert first.timing.gain_pct > 5 and "another idea of its batch" in first.detail
    assert session.patches == (second.patch,)

    again, _ = judge(onto=first.id)
    assert (again.verdict, again.parent) == ("accepted", second.id)
    files = session.sources.files(session.patches)
    assert "# first" in files["plan.py"] and "# second" in files["../lib/steps.py"]


def test_an_idea_onto_a_rejected_one_has_both_their_patches_and_knobs(court):
    judge, session = court
    lost, _ = judge(FIRST, (2, 2), set={"overlap": True})
    idea = Idea(why="more", onto=lost.id, patch=SECOND, set={"pingpong": True})
    whole = on_incumbent(idea, session.run.ledger.entries, session.sources)
    assert whole.set == {"overlap": True, "pingpong": True}
    assert "# first" in whole.patch and "# second" in whole.patch
    for number in (lost.parent, 99):
        with pytest.raises(BadInput, match="not a rejected entry"):
            judge(onto=number)
    with pytest.raises(BadInput, match=f"does not apply on top of #{lost.id}"):
        judge(FIRST, onto=lost.id)
