"""Delays in the real kernel's binary, what is made of their timings, and the recordings."""

import re
from shutil import copyfile, copytree

import numpy as np
import pytest

from fa4opt.agent.brief import make_brief
from fa4opt.binary import delays
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.delays import Delayed, scratch_at
from fa4opt.binary.jitter import jittered
from fa4opt.binary.sass import disassemble
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.run import entries_in, trace_path
from fa4opt.trace.file import load_trace
from fa4opt.trace.sensitivity import Phase, Point, WhatIf, fit
from fa4opt.trace.summary import summarize
from fa4opt.trace.whatif import effects
from tests.conftest import EXPERIMENTS, TRACES
from tests.test_binary import read
from tests.walker import Spliced, noting_moves

DECODE = TRACES / "whatif" / "decode-small-tuned.fa4trace"


@pytest.fixture(scope="module")
def binary(kernel, builder):
    return read(kernel, builder, {})


def issue_cycles(code, start):
    """Runs one delay as nvdisasm reads it. A taken branch costs a lap less its stalls."""
    at, cycles, left, goes_on = start, 0, None, False
    while at < start + 16 * delays.WORDS:
        each, at = code[at], at + 16
        cycles += each.stall
        if each.name == "UMOV":
            left = int(each.operands.split()[-1], 16)
        elif each.name == "UIADD3":
            left += int(each.operands.split(", ")[2], 16)
        elif each.name == "ISETP":
            goes_on = left > 0
        elif each.name == "BRA" and goes_on:
            at, cycles = each.target, cycles + delays.LAP_CYCLES - 35
    return cycles


def test_a_delay_takes_its_cycles_and_differs_from_its_control_in_one_cache_line(binary):
    turn = next(wait for wait in binary.waits.values() if wait.kind == "barrier")
    at = turn.blocker.next
    copies = Delayed(binary, {at: scratch_at(binary, at)}).copies(at, [0, 60, 5000])
    zero, *others = (disassemble(Cubin(cubin)) for _, cubin in copies)
    assert zero[at + 16].guard == "!PT" and zero[at + 128].word == binary.code[at].word
    for (cycles, _), code, wanted in zip(copies[1:], others, (60, 5000), strict=True):
        assert issue_cycles(code, at) - issue_cycles(zero, at) == cycles
        assert cycles == pytest.approx(wanted, abs=5)
        assert {place // 128 for place in (a - at for a in code if code[a] != zero[a])} == {0}


def test_a_delay_never_takes_a_predicate_that_the_kernel_is_about_to_read(binary):
    guarded = [each for each in binary.code.values() if re.fullmatch(r"!?P\d", each.guard)]
    assert len(guarded) > 50
    for each in guarded:
        scratch = scratch_at(binary, each.offset)
        assert not scratch or f"P{scratch.predicate}" != each.guard.lstrip("!")


def test_random_delays_keep_the_kernel_and_bound_every_try(binary):
    with noting_moves():
        spliced = Spliced(binary, jittered(binary))
    code = spliced.code
    tries = [at for at, each in code.items() if "PHASECHK" in each.opcode]
    assert tries and all(code[at - 16].name == "BPT" for at in tries)
    arrivals = [at for at, each in code.items() if each.opcode.startswith("SYNCS.ARRIVE")]
    assert arrivals and all(code[at - 16].target == at - 48 for at in arrivals)  # a pause's loop
    added = " ".join(each.operands for at, each in code.items() if at not in spliced.origin)
    own = " ".join(each.operands for each in binary.code.values())
    assert set(re.findall(r"UR\d+", added)).isdisjoint(re.findall(r"UR\d+", own))


def site_of(slower, **told):
    """With those effects of delays that add 3%, 12% and 50%."""
    names = {"role": "", "name": "", "after": "", "source": None, "spans": (), "in_loop": True}
    phase = Phase(**names | told, offset=0, cycles=500, share=0.25, wait_share=0, period=2000)
    points = [
        Point(cycles=20 * added, added_pct=added, slower_pct=effect, margin_pct=0.3)
        for added, effect in zip((3, 12, 50), slower, strict=True)
    ]
    return fit(phase, points, splice_pct=0, same_output=True)


@pytest.mark.parametrize(
    ("slower", "slope", "slack"),
    [
        ((3, 12, 50), "1.00", "0"),
        ((1.2, 8, 46), "0.40", "0"),
        ((0.1, 7, 45), "0", "100"),
        ((0, 0.1, 20), "0", "600"),
        ((0.1, -0.1, 0.2), "0", ">1,000"),
        ((-0.9, -0.5, 30), "-0.30", "400"),
    ],
)
def test_slope_and_slack_follow_from_the_delays_effects(slower, slope, slack):
    site = site_of(slower)
    assert (site.slope_text, site.slack_text) == (slope, slack)


@pytest.mark.parametrize("between_copies", [0, 0.002])
def test_noise_alone_seldom_shows_at_any_site_and_a_small_effect_does(between_copies):
    chance, alarms, found = np.random.default_rng(0), 0, []
    for _ in range(200):
        logs = chance.normal(0, 0.0015, (20, 4, 7)) + chance.normal(0, between_copies, (20, 4, 1))
        logs[:, 3] += 0.02
        slower, margins = map(np.array, effects(logs[:, 2:] - logs[:, 1:2], logs[:, 0]))
        alarms += (abs(slower) > margins)[:, 0].any()
        found += (slower > margins)[:, 1].tolist()
    assert alarms <= 15 and np.mean(found) > 0.95


def test_a_finding_whose_phase_the_launch_does_not_wait_for_falls_in_rank():
    trace = load_trace(TRACES / "b8s8192-tuned.fa4trace")
    top, *rest = summarize(trace).findings
    assert (top.cause, top.slope) == ("store", None)
    store = site_of((0, 0, 0), role="consumer", name="store", in_loop=False)
    loop = site_of((1.5, 6, 25), role="consumer", after="wait V")
    whatif = WhatIf(sites=(store, loop), rounds=7, seconds=1, stage_share=1)
    found = {each.cause: each for each in summarize(trace.with_header(whatif=whatif)).findings}
    assert [*found][:3] == ["partial wave", "wait V", "store"]
    assert [each.slope for each in found.values()][:3] == [None, 0.5, 0]
    assert found["store"].bound_pct == top.bound_pct and len(found) == 1 + len(rest)


@pytest.mark.parametrize("shape", ["b8s8192", "decode-small"])
def test_with_no_gpu_a_recording_is_replayed_and_drawn(inline_cli, shape):
    words = ("whatif", "--shape", shape, "--device", "recorded")
    report, screen = inline_cli.json(*words), inline_cli(*words).stdout
    assert report["source"] == "recorded" and "RECORDED" in screen
    assert "  slope " in screen and f"at none of {len(report['sites'])}" in screen
    consumers = [site for site in report["sites"] if site["role"] == "consumer"]
    assert max(site["slope"] for site in consumers) > 0.7
    assert all(site["source"]["line"] and site["slack_cycles"] >= 0 for site in consumers)
    assert "was not recorded" in inline_cli.error(*words, "--from", "plain")


def test_a_brief_names_the_phases_that_the_launch_waits_for(tmp_path):
    run = copytree(EXPERIMENTS / "runs" / "decode-small", tmp_path / "run")
    assert "Delays show" not in make_brief(run).text
    (history,) = histories_by_shape(entries_in(run)).values()
    path = trace_path(run, history.incumbent.shape, history.incumbent.identity)
    path.parent.mkdir(exist_ok=True)
    copyfile(DECODE, path)
    text = make_brief(run).text
    awaited = text.partition("the launch waits for: ")[2].partition("\n")[0]
    assert awaited.startswith("scheduler's") and "consumer's merge" in awaited
    assert "Nothing to gain in:" in text
    assert "slope" not in make_brief(run, traced=False).text
