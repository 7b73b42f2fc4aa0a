"""Findings on recordings of the serving kernel, made on an H100."""

from functools import cache

import pytest
from rich.console import Console, Group

from fa4opt.render.trace import SCREEN_LINES, View, draw_trace
from fa4opt.trace.file import load_trace
from fa4opt.trace.summary import summarize
from tests.conftest import TRACES


@cache
def recording(name):
    trace = load_trace(TRACES / f"{name}-tuned.fa4trace")
    return trace, summarize(trace)


def screen(name, everything=False, footer=()):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(
            Group(*draw_trace(View(console, everything=everything), *recording(name), footer))
        )
    return captured.get().splitlines()


def test_decode_gets_the_findings_of_memory_and_none_of_the_main_loop():
    _, summary = recording("decode-small")
    kinds = {finding.kind for finding in summary.findings}
    assert summary.stream.memory_bound
    assert kinds - {"launch"} == {"ramp", "bandwidth", "splits", "merge"}
    assert all(finding.cause != "cannot tell" for finding in summary.findings)


def test_decodes_losses_and_what_its_bytes_need_add_up_to_the_timed_launch():
    _, summary = recording("decode-small")
    stream = summary.stream
    lost = sum(each.bound_pct / (100 + each.bound_pct) for each in summary.findings)
    assert stream.least_us + lost * stream.total_us == pytest.approx(stream.total_us, rel=0.01)
    assert stream.total_us == pytest.approx(1000 * summary.ms, rel=0.05)
    assert stream.bytes / stream.flowing_us / 1e6 < stream.peak_tb_per_s


def test_a_mixed_batch_keeps_its_decode_tiles_out_of_the_main_loop():
    _, summary = recording("mixed-chunk")
    assert not summary.stream.memory_bound
    first, second = (lane for lane in summary.roles if lane.computes)
    assert first.iteration_cycles == pytest.approx(second.iteration_cycles, rel=0.02)
    (standby,) = (finding for finding in summary.findings if finding.kind == "standby")
    assert standby.cause == "wait K" and standby.suggestions
    assert 0 < standby.bound_pct < 100 * first.standby_share
    assert first.standby_waits["wait K"] > 2 * first.by_phase()["wait K"]


@pytest.mark.parametrize("name", ["decode-small", "mixed-chunk"])
def test_a_serving_trace_fits_one_screen(name):
    lines = screen(name, footer=["Saved to a file."])
    assert len(lines) <= SCREEN_LINES and any(line.startswith("1. ") for line in lines)


def test_a_config_that_was_cut_short_says_so_and_is_whole_with_all():
    assert any(line.startswith("overlap=") and line.endswith("…") for line in screen("mixed-chunk"))
    whole = " ".join(screen("mixed-chunk", everything=True))
    assert all(f"{knob}=" in whole for knob in recording("mixed-chunk")[1].turned)
