"""The scorer fetches its own Q, so a tile may start at any head and Q may have any strides."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from fa4opt.workloads.features import LATENT_CHANNELS, ROTARY_CHANNELS

from ..lib import ptx
from ..lib.hardware import ROW_BYTES, WARP_ROWS, WARP_THREADS
from ..lib.integers import address_of, divide
from ..lib.memory import load_matrices, load_shared, store_shared
from .instructions import bf16_to_fp16, copy_or_zero, load_words, prefetch_line, scorer_barrier
from .plan import LATENT_PANELS, Plan
from .schedule import Item


class Queries(NamedTuple):
    """Both tensors are (rows, heads, channels), and may be the same one."""

    latent: Any  # its first channels count
    rotary: Any  # its last channels count


class _Row(NamedTuple):
    """Eight lanes share a row, and each has 16 bytes of every panel."""

    target: Int32
    latent: Int64
    rotary: Int64
    present: Boolean


@dataclass(frozen=True)
class QueryLoader:
    plan: Plan
    queries: Queries
    start: Int32  # of Q's buffer
    warp: Int32

    def load(self, item: Item, fragment: Any) -> None:
        """The first panels go into `fragment`, and the others to shared memory. Rows of padding
        are zeros."""
        plan, rows, kept = self.plan, self._rows(item), self.plan.q_register_panels
        for panel, chunks in enumerate([self._fetch(rows, panel) for panel in range(kept)]):
            self._keep(rows, chunks, cute.recast_tensor(fragment, Int32), panel)
        others = range(kept, plan.query_panels)
        if self._converts and plan.narrow:
            for panel, chunks in [(each, self._fetch(rows, each)) for each in others]:
                self._store(rows, chunks, panel)
        else:
            self._copy(rows, others)
        cute.arch.fence_view_async_shared()
        scorer_barrier()

    def prefetch(self, item: Item) -> None:
        """Bring the same rows of the next request into L2. Two threads share a row."""
        plan, thread = self.plan, self.warp * WARP_THREADS + cute.arch.lane_idx()
        (latent, rotary), half = self.queries, LATENT_CHANNELS * self._bytes // 2
        query, head = divide(item.first_row + (thread >> 1), plan.heads)
        query += item.query_start + item.queries
        present = (query < latent.shape[0]) & (thread < 2 * plan.tile_m)
        start = address_of(latent, query, head) + Int64(half * (thread & 1))
        for offset in range(0, half, ROW_BYTES):
            prefetch_line(start + offset, present)
        prefetch_line(address_of(rotary, query, head, rotary.shape[2] - 1), present)

    @property
    def _bytes(self) -> int:
        return self.queries.latent.element_type.width // 8

    @property
    def _converts(self) -> bool:
        return self.plan.query_dtype != self.plan.score_dtype

    def _converted(self, pairs: Any) -> list[Int32]:
        return [bf16_to_fp16(pair) if self._converts else pair for pair in pairs]

    def _copy(self, rows: list[_Row], panels: range) -> None:
        size, targets = self.plan.panel_bytes("Q"), []
        for row, panel in product(rows, panels):
            targets.append(row.target + (panel - panels.start) * size)
            copy_or_zero(targets[-1], *self._source(row, panel))
        ptx.run("cp.async.wait_all;")
        for target in targets if self._converts else ():
            store_shared(target, self._converted(load_shared(target)))

    def _rows(self, item: Item) -> list[_Row]:
        """A tile of 8 rows is loaded twice over."""
        plan, lane, (latent, rotary) = self.plan, cute.arch.lane_idx(), self.queries
        count, own, found = max(4, plan.tile_m // 4), 16 * (lane & 7), []
        of_rotary = own % (ROTARY_CHANNELS * self._bytes)
        of_rotary += (rotary.shape[2] - ROTARY_CHANNELS) * self._bytes
        for first in range(0, count, 4):
            row = (self.warp * count + first + (lane >> 3)) & (plan.tile_m - 1)
            query, head = divide(item.first_row + row, plan.heads)
            present = query < item.queries
            query = item.query_start + ptx.select(present, query, Int32(0))
            starts = (
                address_of(latent, query, head) + Int64(own),
                address_of(rotary, query, head) + Int64(of_rotary),
            )
            found.append(_Row(self.start + ptx.swizzled(row, lane & 7), *starts, present))
        return found

    def _source(self, row: _Row, panel: int) -> tuple[Int64, Boolean]:
        is_rotary = self.plan.rotary and panel == self.plan.query_panels - 1
        return row.rotary if is_rotary else row.latent + panel * ROW_BYTES, row.present

    def _fetch(self, rows: list[_Row], panel: int) -> list[Any]:
        sources = (self._source(row, panel) for row in rows)
        return [load_words(address, 0, 4, present) for address, present in sources]

    def _store(self, rows: list[_Row], chunks: list[Any], panel: int) -> None:
        """Of every 16 channels that meet packed keys, the even pairs come first."""
        odd = cute.arch.lane_idx() & 1
        for row, pairs in zip(rows, chunks, strict=True):
            target = row.target + panel * self.plan.panel_bytes("Q")
            if not self.plan.packed:
                store_shared(target, self._converted(pairs))
            elif self.plan.row_scales and panel == LATENT_PANELS:  # these meet keys in bf16
                store_shared(target, pairs)
            else:
                for half in (0, 1):
                    place = (target ^ (16 * (odd ^ half))) + 8 * odd
                    store_shared(place, self._converted(pairs[half::2]))

    def _keep(self, rows: list[_Row], chunks: list[Any], words: cute.Tensor, panel: int) -> None:
        """A warp turns a panel into an operand by way of its own rows of the buffer."""
        lane = cute.arch.lane_idx()
        for row, chunk in zip(rows, chunks, strict=True):
            store_shared(row.target, self._converted(chunk))
        cute.arch.sync_warp()
        for step in range(4):
            place = ptx.swizzled(self.warp * WARP_ROWS + (lane & 15), 2 * step + (lane >> 4))
            for index, word in enumerate(load_matrices(self.start + place)):
                words[16 * panel + 4 * step + index] = word
        cute.arch.sync_warp()
