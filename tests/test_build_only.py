"""What can be said of a patch with no GPU: its change to the binary, and its barrier protocol."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fa4opt.agent import idea_judge
from fa4opt.agent.change import unpaired_in
from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import _outcome
from fa4opt.agent.prebuild import prebuild
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.protocol import Protocol, check_barriers
from fa4opt.binary.sass import disassemble
from fa4opt.commands import building, tracing
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.lab import Proposal
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.sources import Sources
from fa4opt.render.building import draw_built_ideas
from fa4opt.render.text import console
from fa4opt.runtime import tuned
from fa4opt.spec import Labels
from fa4opt.workloads import parse_workload
from tests.conftest import patch_of

LONG = parse_workload("b8s8192")
RELEASE = "            self.products.wait()\n        self.v.release()\n        weights +="
DEADLOCK = patch_of(("../lib/steps.py", RELEASE, RELEASE.replace("        self.v.release()\n", "")))


@pytest.fixture(scope="module")
def shipped(kernel, builder):
    return builder.build(kernel, LONG, tuned.config_for(kernel, LONG))


def test_a_patch_that_must_deadlock_is_not_reported_as_merely_built(tmp_path, kernel, shipped):
    (built,) = prebuild(tmp_path, kernel, [LONG], "tuned", [Idea(why="x", patch=DEADLOCK)], 1)
    assert [(each.wait, each.fault) for each in built.barriers] == [("wait V", "missing arrival")]
    assert built.cubin.exists() and built.cubin != shipped.cubin
    figures = {each.name: each.after - each.before for each in built.change.figures}
    assert figures["main loop: instructions"] == sum(built.change.opcodes.values()) < 0
    assert figures["main loop: tensor cycles"] == 0 and built.change.opcodes["SYNCS"] == -1
    assert "SYNCS.ARRIVE" in built.change.loop_diff
    with (screen := console()).capture() as captured:
        screen.print(*draw_built_ideas([built]))
    assert "may hang" in captured.get() and "-1 SYNCS" in captured.get()


def test_such_a_patch_never_reaches_the_gpu_unless_that_is_asked_for(
    tmp_path, kernel, builder, monkeypatch
):
    raced = []
    monkeypatch.setattr(idea_judge, "new_race", lambda *given: raced.append(given) or ("", None))
    runner = object.__new__(GpuRunner)  # it can build, and has no GPU to run anything on
    runner.kernel, runner.builder, runner.gpu = kernel, builder, SimpleNamespace(index=0)
    runner.environment = SimpleNamespace(arch="sm_90a")
    config = tuned.config_for(kernel, LONG)
    with closing(Sources(tmp_path, kernel)) as sources:
        judge = SimpleNamespace(
            lab=MeasuredLab(runner, LONG, sources),
            history=SimpleNamespace(incumbent=SimpleNamespace(id=0, config=config, patches=())),
            evaluate=lambda proposal: SimpleNamespace(reason="slower"),
        )
        proposal = Proposal(config=config, proposer="", why="", patches=(sources.store(DEADLOCK),))
        idea = Idea(why="x", patch=DEADLOCK)
        outcome = _outcome(idea, judge, proposal)
        assert outcome.reason == "invalid" and "`wait V`" in outcome.detail and not raced
        assert _outcome(idea.but(check_barriers=False), judge, proposal).reason == "slower"
        assert raced


def test_build_takes_a_patch_and_refuses_one_that_does_not_fit(tmp_path, shipped):
    (patch := tmp_path / "idea.patch").write_text(DEADLOCK)
    built = building.build(["b8s8192"], patch=patch)
    assert built.barriers and built.code_sha256 != shipped.manifest.code_sha256
    with pytest.raises(RunFailed, match="needs a GPU"):
        tracing.trace("b8s8192", patch=patch, device="recorded")
    patch.write_text(DEADLOCK.replace("-        self.v.release()", "-        self.w.release()"))
    with pytest.raises(BadInput, match=r"idea\.patch cannot be used"):
        building.build(["b8s8192"], patch=patch)


def test_each_arrival_of_a_ring_or_a_turn_is_missed_when_it_is_taken_out(kernel, shipped):
    code, labels = disassemble(Cubin.read(shipped.cubin)), shipped.manifest.labels
    releases = [
        at
        for at, each in code.items()
        if each.opcode.startswith(("SYNCS.ARRIVE.TRANS64.RED", "BAR.ARV"))
    ]
    assert len(releases) == 10  # K, V and the turn in three steps each, and the first turn
    for at in releases:
        without = code | {at: replace(code[at], opcode="NOP", operands="")}
        faults = {each.fault for each in Protocol(without, labels, 168).problems()}
        assert faults == {"missing arrival"}, hex(at)


def test_a_sound_binary_passes_and_one_without_labels_is_not_vouched_for(shipped):
    assert unpaired_in(shipped) == ()
    assert check_barriers(Cubin.read(shipped.cubin), Labels()) is None
