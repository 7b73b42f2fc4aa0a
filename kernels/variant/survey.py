"""The launch that finds which blocks a mask leaves empty, partial and full.

A lane first tries a block by its corners. Only if that settles nothing does the warp evaluate the
mask all over the block, until it has met both a visible and a hidden score.
"""

from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..lib import ptx
from ..lib.entry import Entry, fake_words, own_warp
from ..lib.hardware import WARP_THREADS, ceil_div
from ..lib.integers import at_most, divide, divide_up, warp_running_sum, warp_sum
from ..serving.geometry import Geometry, Indices, Sizes
from .emitter import Emitter, Sum
from .functions import fake_values, request_place
from .intervals import interval
from .plan import ABSENT, SURVEY_WARPS, WARP_BLOCKS, SurveyPlan

ROWS_AT_ONCE = 4


class Corners(NamedTuple):
    q: Int32
    q_last: Int32
    k: Int32
    k_last: Int32


class Survey(Entry[SurveyPlan]):
    symbol = "survey"

    def fake_arguments(self) -> tuple[Any, ...]:
        starts, key_starts, lengths = (fake_words(Int32, cute.sym_int()) for _ in range(3))
        slots = cute.sym_int()
        return (
            *(starts, None if self.plan.paged else key_starts, lengths),
            fake_words(Int32, slots, cute.sym_int(), cute.sym_int()),
            fake_words(Int32, 2, slots),
            *(Int32(1) for _ in range(4)),
            fake_values(self.plan.parameters),
        )

    @cute.jit
    def __call__(
        self,
        query_starts: cute.Tensor,
        key_starts: cute.Tensor | None,
        key_lengths: cute.Tensor,
        entries: cute.Tensor,  # by slot, KV head and block
        owners: cute.Tensor,  # each slot's request, and then its number within that
        query_rows: Int32,
        max_keys: Int32,
        window: Int32,
        group: Int32,
        values: tuple,
        stream: Any,
    ) -> None:
        indices = Indices(query_starts, key_starts, key_lengths, None)
        sizes = Sizes(key_lengths.shape[0], Int32(1), query_rows, max_keys, max_keys, window)
        slots, heads, blocks = entries.shape
        self.survey(indices, sizes, entries, owners, group, values).launch(
            grid=(slots * heads * divide_up(blocks, SURVEY_WARPS * WARP_BLOCKS), 1, 1),
            block=(SURVEY_WARPS * WARP_THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def survey(
        self,
        indices: Indices,
        sizes: Sizes,
        entries: cute.Tensor,
        owners: cute.Tensor,
        group: Int32,
        values: tuple,
    ) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        geometry = Geometry(plan, sizes, indices)  # type: ignore[arg-type]
        parts = divide_up(entries.shape[2], SURVEY_WARPS * WARP_BLOCKS)
        row, part = divide(cute.arch.block_idx()[0], parts)
        slot, head = divide(row, entries.shape[1])
        number, own = self._owner(geometry, slot)
        request = geometry.request(number)
        if (part == 0) & (head == 0) & (cute.arch.thread_idx()[0] == 0):
            owners[0, slot] = number
            owners[1, slot] = own
        # A warp's blocks lie far apart, since the dear ones tend to lie together.
        block = (lane * parts + part) * SURVEY_WARPS + own_warp()
        surveyor = Surveyor.create(plan, values, request, sizes.window, head * group, group)
        entry = surveyor.entry(own, block, (lane < WARP_BLOCKS) & (number < sizes.requests))
        if (lane < WARP_BLOCKS) & (block < entries.shape[2]):
            entries[slot, head, block] = entry

    @cute.jit
    def _owner(self, geometry: Geometry, slot: Int32) -> tuple[Int32, Int32]:
        """A slot's request and its number there. Spare slots are of the one after the last."""
        number, own, before = geometry.sizes.requests, Int32(0), Int32(0)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            slots = self._slots(geometry, first + cute.arch.lane_idx())
            ends = before + warp_running_sum(slots)
            lane = cute.arch.popc(cute.arch.vote_ballot_sync(ends <= slot))
            start = cute.arch.shuffle_sync(ends - slots, lane)
            if (slot >= before) & (lane < WARP_THREADS):
                number, own = first + lane, slot - start
            before += warp_sum(slots)
        return number, own

    def _slots(self, geometry: Geometry, number: Int32) -> Int32:
        request = geometry.request(number)
        slots = divide_up(
            request.keys if self.plan.of_keys else request.queries, self.plan.sizes[0]
        )
        return ptx.select(number < geometry.sizes.requests, slots, Int32(0))


@dataclass(frozen=True)
class Surveyor:
    """For one slot of one KV head."""

    plan: SurveyPlan
    emitter: Emitter
    place: dict[str, Any]
    queries: Int32
    keys: Int32
    first_head: Int32
    heads: Int32 | int

    @staticmethod
    def create(
        plan: SurveyPlan, values: Any, request: Any, window: Int32, head: Int32, group: Int32
    ) -> "Surveyor":
        emitter = Emitter(plan, values, "q")
        place = request_place(emitter, request.number, request.queries, request.keys)
        place["window"] = Sum.of(window)
        heads = group if plan.by_head else 1
        return Surveyor(plan, emitter, place, request.queries, request.keys, head, heads)

    @cute.jit
    def entry(self, own: Int32, block: Int32, active: Boolean) -> Int32:
        corners = self._corners(own, block)
        exists = active & (corners.q < self.queries) & (corners.k < self.keys)
        wanted, full, settled = self._by_corners(corners)
        left = cute.arch.vote_ballot_sync(exists & ~settled)
        for lane in cutlass.range(WARP_BLOCKS, unroll=1):
            if (left >> lane) & 1 == 1:
                found = self._by_scores(self._corners(own, cute.arch.shuffle_sync(block, lane)))
                if lane == cute.arch.lane_idx():
                    wanted, full = found
        return ptx.select(exists & wanted, 2 * block + Int32(~full), Int32(ABSENT))

    def _corners(self, own: Int32, block: Int32) -> Corners:
        plan = self.plan
        row, column = (block, own) if plan.of_keys else (own, block)
        q, k = row * plan.queries, column * plan.keys
        ends = at_most(q + plan.queries, self.queries), at_most(k + plan.keys, self.keys)
        return Corners(q, ends[0] - 1, k, ends[1] - 1)

    def _by_corners(self, corners: Corners) -> tuple[Boolean, Boolean, Boolean]:
        """Whether the block may be wanted, whether it surely is full, and whether that is all."""
        given = corners._asdict() | {"h": self.first_head}
        given["h_last"] = self.first_head + self.heads - 1
        place = self.place | {name: Sum.of(value) for name, value in given.items()}
        emitter, (wanted, full) = self.emitter.inner(), map(interval, self.plan.tests)
        may, must = emitter.value(wanted.high, place), emitter.value(full.low, place)
        return may, must, ~may | must

    @cute.jit
    def _by_scores(self, corners: Corners) -> tuple[Boolean, Boolean]:
        columns = self._columns(corners)
        wanted, full, q, head = Boolean(False), Boolean(True), corners.q, Int32(0)
        while (head < self.heads) & (~wanted | full):
            wanted, full = self._rows(columns, corners, q, head, wanted, full)
            q += ROWS_AT_ONCE
            if q > corners.q_last:
                q, head = corners.q, head + 1
        return wanted, full

    def _columns(self, corners: Corners) -> Any:
        """A function of a row's place, which gives both tests for each of this lane's keys."""
        steps = range(ceil_div(self.plan.keys, WARP_THREADS))
        keys = (corners.k + step * WARP_THREADS + cute.arch.lane_idx() for step in steps)
        lines = [self.place | {"k": Sum.of(at_most(key, corners.k_last))} for key in keys]
        emitter = Emitter(self.plan, self.emitter.values, "q")
        for test in self.plan.tests:
            emitter.hoist(test, lines, "h")

        def tests(row: dict[str, Any]) -> list[list[Boolean]]:
            inner = emitter.inner()
            return [[inner.value(test, line | row) for line in lines] for test in self.plan.tests]

        return tests

    def _rows(
        self, columns: Any, corners: Corners, q: Int32, head: Int32, wanted: Boolean, full: Boolean
    ) -> tuple[Boolean, Boolean]:
        for step in range(ROWS_AT_ONCE):
            row = Sum.of(at_most(q + step, corners.q_last))
            found = columns({"q": row, "h": Sum.of(self.first_head + head)})
            wanted, full = reduce(or_, found[0], wanted), reduce(and_, found[1], full)
        return Boolean(cute.arch.vote_any_sync(wanted)), Boolean(cute.arch.vote_all_sync(full))
