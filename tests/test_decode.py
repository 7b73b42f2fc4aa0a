"""The buffer's decoder, on buffers written by hand in the probes' format."""

import numpy as np
import pytest

from fa4opt.binary.buffer import HEADER, Layout
from fa4opt.binary.program import TILE, Program, Role, Site, Stretch, Work
from fa4opt.core.errors import RunFailed
from fa4opt.trace.decode import decode, elapsed, resolution
from fa4opt.trace.model import Trace

WRAP = 2**32
PROGRAM = Program(
    roles=(
        Role(
            name="warp",
            registers=32,
            waits=tuple(Site(id=n, name=f"wait {n}", kind="mbarrier", offset=0) for n in (1, 2)),
            stretches=tuple(
                Stretch(start=a, end=b, phase="other", does=(), lines="", work=Work())
                for a, b in ((0, 1), (1, 2), (2, 1), (2, 255))
            ),
            loops=(),
        ),
    )
)
WAITS = [(1, 10, 106), (2, 200, 230), (1, 300, 350), (2, 400, 410)]


def decoded(ctas, capacity=8):
    return decode(*written(ctas, capacity), PROGRAM, [1, 2], max_events=1000)


def written(ctas, capacity=8):
    """Each CTA is (SM, clock at entry, ns at entry, waits), and runs 1,000 cycles in 512 ns."""
    layout = Layout(
        grid=(len(ctas), 1, 1), block=(32, 1, 1), capacity=capacity, recorded_ctas=len(ctas)
    )
    buffer = np.zeros(layout.size, np.uint8)
    for slot, (sm, clock, ns, waits) in zip(
        buffer[layout.slots_start :].reshape(len(ctas), -1), ctas, strict=True
    ):
        room = 8 * capacity
        for site, before, after in waits:
            words = [TILE, after] if site == TILE else [(clock + before) << 8 | site, clock + after]
            slot[56 + max(room, 0) :][:8] = np.array([w % WRAP for w in words], "<u4").view(
                np.uint8
            )
            room -= 8
        header = slot[:64].view(HEADER)
        header["sm"], header["room"], header["empty_pair"] = sm, room, (5, 7)
        header["entry_clock"], header["exit_clock"] = clock, (clock + 1000) % WRAP
        header["entry_ns"], header["exit_ns"] = ns, ns + 512
    return buffer, layout


def test_a_stamp_that_wraps_gives_96_ticks():
    assert elapsed(np.array([64], "<u4"), np.array([WRAP - 32], "<u4")).tolist() == [96]
    events = decoded([(0, WRAP - 42, 64, WAITS)]).events
    assert events["site"].tolist() == [0, 1, 2, 1, 2, 255]
    assert events["start"].tolist() == [0, 10, 200, 300, 400, 1000]
    assert events["cycles"].tolist() == [0, 96, 30, 50, 10, 0]


def test_sms_with_unrelated_clocks_are_anchored_to_the_global_timer():
    result = decoded(ctas := [(0, 7, 3200, WAITS), (5, 50_000_007, 3232, WAITS)])
    trace = Trace(None, result.ctas, result.tiles, result.events)
    assert trace.to_ns(np.array([0, 1]), np.array([500, 500])).tolist() == [256, 288]
    assert (*resolution(*written(ctas)), result.corrupt) == (2, 32, 0)


def test_threads_that_leave_a_wait_one_by_one_make_one_wait():
    found = decoded([(0, 0, 64, [*WAITS[:3], (2, 400, 410), (2, 400, 600), (2, 400, 900)])])
    assert not found.corrupt
    assert found.events["cycles"].tolist() == [0, 96, 30, 50, 500, 0]


def test_a_full_buffer_keeps_its_first_records_and_counts_the_rest():
    result = decoded([(0, 0, 64, WAITS), (1, 0, 64, WAITS[:2])], capacity=3)
    assert (result.records, result.dropped, result.corrupt) == (6, 1, 0)
    assert result.events["site"].tolist() == [0, 1, 2, 1, 255, 0, 1, 2, 255]


@pytest.mark.parametrize("wrong", [(1, 360, 370), (77, 360, 370), (2, 320, 410)])
def test_a_record_that_cannot_be_is_counted_and_left_out(wrong):
    result = decoded([(0, 0, 64, [*WAITS[:3], wrong])])
    assert result.corrupt >= 1
    assert wrong[1] not in result.events["start"]


def test_tile_records_become_tiles():
    waits = [WAITS[0], (TILE, 0, 7), *WAITS[1:3], (TILE, 0, 3), WAITS[3]]
    tiles = decoded([(0, 0, 64, waits)]).tiles
    assert [tiles[name].tolist() for name in ("tile", "start", "cycles")] == [
        [7, 3],
        [106, 350],
        [244, 650],
    ]


def test_no_records_is_an_error_with_the_remedy():
    with pytest.raises(RunFailed, match=r"no records.*fa4opt inspect"):
        decoded([(0, 0, 64, [])])
