"""`fa4opt view`, driven by Textual's pilot on real recordings."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console, Group
from typer.testing import CliRunner

from fa4opt.binary.program import ENTRY, EXIT, ends_only
from fa4opt.cli import app
from fa4opt.commands.viewing import Viewed, view
from fa4opt.core.errors import BadInput
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import WAIT
from fa4opt.trace.summary import summarize
from fa4opt.trace.tables import take
from fa4opt.viewer.app import Viewer
from fa4opt.viewer.details import describe_span, draw_details
from fa4opt.viewer.navigator import Navigator
from fa4opt.viewer.rows import draw_rows, draw_track
from fa4opt.viewer.scene import Scene
from tests.conftest import RELEASED, ROOT, TRACES
from tools import viewer_benchmark

OLD = RELEASED / "0.1.0" / "plain.fa4trace"
TUNED = RELEASED / "b8s8192.fa4trace"
UNEVEN = TRACES / "faults" / "linear-order.fa4trace"
opened = cache(view)


def screen(viewer):
    return "\n".join(strip.text for strip in viewer.screen._compositor.render_strips())


def drive(script, viewed, size=(80, 24)):
    async def run():
        viewer = Viewer(viewed)
        async with viewer.run_test(size=size) as pilot:
            await script(pilot, viewer.navigator, lambda: screen(viewer))

    asyncio.run(run())


def navigator_of(*paths):
    viewed = opened(*paths)
    return Navigator(list(map(Scene, viewed.traces, viewed.summaries)), 80)


@pytest.mark.parametrize("size", [(80, 24), (200, 50)])
def test_two_traces_their_spans_and_every_key_fit_the_screen(size):
    async def script(pilot, navigator, shown):
        words = "pan zoom fit row span SM finding boundary slowest SASS grid info A/B step quit"
        assert [word for word in words.split() if word not in shown()] == []
        assert shown().count("\nconsumer 2") == shown().count("\nproducer") == 2
        assert "A  consumer 1: " in shown() and "B  consumer 1: " in shown()
        assert ("Findings" in shown()) == (size[0] == 200)
        await pilot.press("tab")
        assert navigator.active.name == "B"
        await pilot.press("q")
        assert pilot.app.return_code == 0

    drive(script, opened(OLD, TUNED), size)


def test_keys_zoom_about_the_cursor_pan_and_step_through_spans():
    async def script(pilot, navigator, shown):
        side, length = navigator.active, navigator.length
        time, before = side.time, shown()
        await pilot.press("plus")
        assert (side.time, navigator.length) == (time, length / 2) and shown() != before
        await pilot.press("minus", "right")
        assert side.time == pytest.approx(time + length / 5)
        span = side.track.span_at(side.time)
        await pilot.press("full_stop")
        assert side.track.span_at(side.time) == span + 1
        name, cycles = side.track.kind(span + 1).name, side.track.cycles[span + 1]
        assert f"consumer 1: {name}  {cycles:,} cycles" in shown().replace("about ", "")
        assert "RECORDED" in shown()
        await pilot.press("up", "0")
        assert side.track.name == "producer"
        assert navigator.window_start(side) == pytest.approx(0, abs=1e-6)
        assert navigator.length == side.scene.trace.ctas["end_ns"].max()

    drive(script, opened(UNEVEN))


def test_jumps_reach_a_finding_the_slowest_sm_and_the_grid():
    async def script(pilot, navigator, shown):
        ctas = navigator.active.scene.trace.ctas
        slowest = ctas["sm"][ctas["end_ns"].argmax()]
        await pilot.press("f")
        assert "1. pairing" in shown() and navigator.active.sm == slowest
        await pilot.press("f")
        assert "2. " in shown() and navigator.active.sm in opened(UNEVEN).summaries[0].sampled_sms
        await pilot.press("s")
        assert f"SM {slowest} finishes at {ctas['end_ns'].max() / 1000:,.1f} µs" in shown()
        await pilot.press("g")
        assert "in order of finishing" in shown() and "Length of the tile" in shown()
        await pilot.press("escape", "i")
        assert "output bit-identical" in shown()

    drive(script, opened(UNEVEN))


def test_a_click_inspects_the_span_under_it_and_an_old_trace_says_what_it_lacks():
    async def script(pilot, navigator, shown):
        line = next(n for n, row in enumerate(shown().split("\n")) if row.startswith("consumer 2"))
        await pilot.click(offset=(shown().split("\n")[line].index("softmax") + 2, line))
        assert "consumer 2: softmax" in shown() and "softmax.py:" in shown()
        await pilot.press("enter")
        assert "holds no instructions or source text" in shown()
        await pilot.press("escape")
        await pilot.resize_terminal(30, 8)
        await pilot.press("down", "g")

    drive(script, opened(OLD))


def test_a_span_shows_its_source_and_enter_lists_its_instructions():
    async def script(pilot, navigator, shown):
        side = navigator.active
        while "exp" not in getattr(
            side.track.kind(side.track.span_at(side.time)).stretch, "does", ()
        ):
            await pilot.press("full_stop")
        assert "steps.py:" in shown() and "MUFU.EX2" in shown()
        assert "in order of finishing" in shown()  # beside it, as there is room
        await pilot.press("enter")
        assert "stall counts" in shown() and "MUFU.EX2 R" in shown()

    drive(script, opened(TRACES / "b8s8192-tuned.fa4trace"), (200, 120))


def test_a_trace_cannot_put_markup_or_control_codes_on_the_screen():
    trace = opened(UNEVEN).traces[0]
    trace = replace(trace, header=trace.header.but(kernel="[red]k[/x]\x1b[2J"))

    async def script(pilot, navigator, shown):
        for key in ("i", "escape"):
            await pilot.press(key)
            assert "[red]k[/x]" in shown() and "\x1b" not in shown()

    drive(script, Viewed(summaries=(summarize(trace),), traces=(trace,)))


def test_traces_in_step_pan_alike_and_line_up_on_their_own_boundaries():
    navigator = navigator_of(OLD, TUNED)
    a, b = navigator.sides
    navigator.jump_to_boundary(1)
    assert a.time in a.scene.boundaries(a.sm) and b.time in b.scene.boundaries(b.sm)
    apart = b.time - a.time
    navigator.pan(0.2)
    navigator.step_span(1)
    assert b.time - a.time == pytest.approx(apart)
    navigator.toggle_step()
    start = navigator.window_start(b)
    navigator.pan(1)
    navigator.step_span(1)
    assert navigator.window_start(b) == pytest.approx(start)
    assert b.time - a.time == pytest.approx(apart - navigator.length)


def test_a_stall_leads_to_the_wait_that_it_names():
    navigator = navigator_of(TRACES / "faults" / "one-stage.fa4trace")
    navigator.jump_to_finding()
    side = navigator.active
    assert navigator.finding.cause.startswith("wait ")
    assert side.track.kind(side.track.span_at(side.time)).name == navigator.finding.cause


def test_a_span_that_is_a_share_of_an_iteration_is_not_called_measured():
    trace = opened(TUNED).traces[0]
    for launches, estimated in ((trace, False), (replace(trace, later=(trace,)), True)):
        side = Navigator([Scene(launches, summarize(launches))], 80).active
        assert ("about" in describe_span(side).plain) == estimated


def test_a_trace_of_entries_and_exits_alone_can_be_viewed():
    trace = opened(OLD).traces[0]
    events = take(
        trace.events, (trace.events["warp"] == 0) & np.isin(trace.events["site"], (ENTRY, EXIT))
    )
    header = trace.header.but(program=ends_only(168), probed=(), lanes={0: 0}, level="grid")
    trace = Trace(header, trace.ctas, take(trace.tiles, np.arange(0)), events)

    async def script(pilot, navigator, shown):
        assert "warp: running" in shown() or "warp: nothing" in shown()
        await pilot.press("f", "s", "right_square_bracket", "B", "down", "comma", "enter")
        assert "warp: running" in shown()

    drive(script, Viewed(summaries=(summarize(trace),), traces=(trace,)))


def test_the_tensor_cores_row_says_that_it_is_inferred():
    navigator = navigator_of(TUNED)
    side = navigator.active
    side.row = len(side.tracks) - 1
    navigator.step_span(1)
    assert side.track.name == "tensor (inf.)" and "inferred" in describe_span(side).plain


def test_a_crowded_row_shows_the_share_of_time_at_work():
    side = navigator_of(UNEVEN).active
    trace, track = side.scene.trace, side.tracks[1]
    spans = next(trace.only(np.unique(track.cta)).warps()).spans
    share = spans["cycles"][spans["key"] < WAIT].sum() / spans["cycles"].sum()
    edges = np.array([track.start[0], track.end[-1]])
    assert track.busy(edges) == pytest.approx(share, rel=0.01)
    assert draw_track(track, edges).plain == " ▁▂▃▄▅▆▇█"[max(1, round(8 * share))]


def test_ctas_that_share_an_sm_get_rows_of_their_own():
    side = navigator_of(TRACES / "others" / "flash-attention-2.fa4trace").active
    assert {"CTAs/1", "CTAs/2"} <= {track.name for track in side.tracks}
    assert all((track.start[1:] >= track.end[:-1] - 1e-6).all() for track in side.tracks)


MOVES = [("pan", 3), ("pan", -1e6), ("zoom", 1e9), ("zoom", 0.01), ("fit",), ("switch",)]
MOVES += [("toggle_step",), ("jump_to_slowest",), ("jump_to_finding",)]
MOVES += [(n, d) for n in ("step_row", "step_span", "step_sm", "jump_to_boundary") for d in (1, -1)]


@settings(max_examples=25)
@given(
    st.sampled_from([OLD, *sorted((TRACES / "others").iterdir())]),
    st.lists(st.sampled_from(MOVES), min_size=4, max_size=12),
)
def test_no_run_of_keys_loses_the_cursor_or_overflows_the_screen(path, moves):
    navigator = navigator_of(path, UNEVEN)
    for name, *arguments in moves:
        navigator.finding = None
        getattr(navigator, name)(*arguments)
        rows = draw_rows(navigator, 80, 17)
        assert len(rows) <= 17 and max(row.text.cell_len for row in rows) <= 80
        assert sum("┃" in row.text.plain for row in rows) == 2 and 0 <= navigator.anchor <= 1
    assert Console(width=80).render_lines(Group(*draw_details(navigator, 80)))


def test_with_no_terminal_it_gives_json_or_names_the_commands_that_print():
    result = CliRunner().invoke(app, ["view", str(OLD), str(UNEVEN), "--json"])
    assert [each["path"] for each in json.loads(result.stdout)["summaries"]] == [
        str(OLD),
        str(UNEVEN),
    ]
    with pytest.raises(BadInput, match="needs a terminal; `fa4opt show`"):
        CliRunner().invoke(app, ["view", str(OLD)], catch_exceptions=False)


def test_no_other_command_imports_textual():
    program = (
        "import sys; from fa4opt.cli import app; "
        f"app(['show', {str(OLD)!r}, '--grid'], standalone_mode=False); "
        "sys.exit('textual' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.timed
def test_a_million_events_open_in_two_seconds_and_redraw_in_a_tenth():
    """By the viewer's own CPU time, and the best of three, as other programs share the machine."""
    for _ in range(3):
        took = viewer_benchmark.measure()
        if quick := took["open_cpu_s"] <= 2 and took["worst_redraw_cpu_ms"] <= 100:
            break
    assert took["events"] >= 1_000_000 and quick, took


def test_slopes_are_drawn_under_the_tracks_and_listed():
    async def script(pilot, _, shown):
        assert "  slope " in shown() and "slack  worth" not in shown()
        await pilot.press("i")
        assert "slack  worth" in shown()

    drive(script, opened(TRACES / "whatif" / "decode-small-tuned.fa4trace"), (120, 70))
