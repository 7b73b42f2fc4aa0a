"""Diffs by unit of work, at tile boundaries, and from several rounds."""

import random

import pytest

from fa4opt.commands import showing, tracing
from fa4opt.core.stats import compare
from fa4opt.device.messages import Timings
from fa4opt.device.runner import GpuRunner
from fa4opt.render.diff import draw_diff
from fa4opt.trace.diff import OUTSIDE_LOOP, diff
from fa4opt.trace.paired import diff_of_rounds
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.summary import summarize
from tests.conftest import TRACES
from tests.test_self_test import ScriptedGpu, screen
from tests.walker import noting_moves

FAULTS = TRACES / "faults"
REAL = summarize(open_trace(FAULTS / "one-stage.fa4trace"))


def drawn(a, b):
    found, traces = showing.diff(a, b)
    return found, screen(draw_diff(80, traces, found, None))


def test_iterations_of_different_sizes_are_compared_for_the_same_work():
    found, text = drawn(FAULTS / "narrow-blocks.fa4trace", FAULTS / "one-stage.fa4trace")
    assert found.work_ratio == 2
    assert "2,641 cycles an iteration at 1.75 GHz, for 2x the work: 1,320 for A's" in text
    assert "stall (tensor idle) 29.9% → none" in text and "Try kv_stages=2 (expect" in text


def test_time_outside_the_loop_is_divided_into_steps_and_drawn_at_a_boundary():
    found, text = drawn(
        FAULTS / "no-persistence.fa4trace", TRACES / "b32s1024-causal-tuned.fa4trace"
    )
    for role in found.roles:
        whole = next(row for row in role.phases if row.name == OUTSIDE_LOOP)
        assert sum(row.a_us for row in role.boundary) == pytest.approx(whole.a_us, abs=0.02)
    steps = {row.name: row for row in found.roles[-1].boundary}
    assert steps["wait Q"].delta_us < 0 and not steps["wait Q"].within_noise
    assert found.at_boundary and "From a tile's last iteration" in text
    assert not diff(REAL, REAL).at_boundary


def rounds(chance, slower=0.0):
    """Copies of a real summary, with made-up scatter and a change, to test the statistics."""

    def jittered(lane):
        steps = [s.but(cycles=s.cycles * chance.gauss(1, 0.01)) for s in lane.steps]
        extra = slower * lane.iteration_cycles
        return lane.with_steps([s.but(cycles=s.cycles + extra * (s.name == "QK")) for s in steps])

    made = []
    for _ in range(16):
        span = REAL.grid.span_us * (1 + slower) * chance.gauss(1, 0.001)
        clock = chance.gauss(1, 0.01)  # far more than the change
        grid = REAL.grid.but(span_us=span / clock, ghz=REAL.grid.ghz * clock)
        made.append(
            REAL.but(grid=grid, ms=REAL.ms * (1 + slower), roles=tuple(map(jittered, REAL.roles)))
        )
    return made


def marked(seed, slower):
    chance = random.Random(seed)
    ms = [[REAL.ms * k * chance.gauss(1, 0.001) for _ in range(16)] for k in (1, 1 + slower)]
    found = diff_of_rounds(rounds(chance), rounds(chance, slower), compare(Timings(ms=ms)))
    rows = [*found.roles[-1].phases, *found.roles[-1].boundary, *found.scheduling]
    return found, [row for row in rows if not row.within_noise]


def test_half_a_percent_is_put_in_its_phase_and_scatter_in_none():
    found, (row,) = marked(0, 0.005)
    assert row.name == "QK" and 0 < row.interval_us[0] < 5 * REAL.ms < row.interval_us[1]
    assert found.interval_pct[0] > 0 and not found.within_noise
    rows = [*found.roles[-1].phases, *found.scheduling]
    assert sum(row.delta_us for row in rows) == pytest.approx(
        10 * REAL.ms * found.delta_pct, rel=0.02
    )
    assert sum(bool(marked(seed, 0)[1]) for seed in range(20)) <= 2


def test_one_disturbed_sample_does_not_move_the_headline():
    """Two copies of one kernel on an H100, where the last sample was disturbed."""
    ms = [
        [0.056385, 0.0563535, 0.056239, 0.0562286, 0.0562313],
        [0.0562413, 0.0562644, 0.0562144, 0.0562873, 0.0657065],
    ]
    assert compare(Timings(ms=ms)).gain_pct > 3
    assert compare(Timings(ms=ms).undisturbed(4)).reach_pct < 0.5


def test_both_sides_are_recorded_in_each_round_at_a_new_alignment(monkeypatch):
    gpu = ScriptedGpu("hopper", [])
    monkeypatch.setattr(tracing, "uses_gpu", lambda _: True)
    monkeypatch.setattr(tracing, "open_runner", lambda kernel, _: GpuRunner(kernel, gpu))
    monkeypatch.setattr(tracing, "config_of", lambda *_: gpu.config)
    monkeypatch.setattr(tracing, "patched_config", lambda *_: gpu.config)
    with noting_moves():
        found, traces = tracing.diff_change(gpu.workload.key, rounds=4)
    assert len(gpu.loaded) == 2 + 2 * 4 + 2 and len(set(gpu.loaded[2:-2])) == 4
    assert (found.rounds, found.within_noise) == (4, True)
    text = screen(draw_diff(80, traces, found, None))
    assert "the same binary" in text and "in 4 rounds: within noise" in text and "±" in text


def test_a_diff_takes_two_traces_or_a_shape(inline_cli):
    cli = inline_cli
    assert "two traces, or else --shape" in cli.error("diff", "a", "b", "--set", "tile_n=64")
    assert "was not recorded" in cli.error("diff", "--shape", "b8s8192", "--set", "code_shift=3")
