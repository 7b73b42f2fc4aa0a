"""The warp that draws tiles and loads their operands, and the tensor maps that it uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr
from cutlass.experimental import cuda

from ..hopper.channel import Channel
from ..hopper.plan import ELEMENT_BYTES
from ..serving.tma import EVICT_FIRST, EVICT_NORMAL, copy_box
from .geometry import Geometry, Place, Scratch
from .instructions import copy_bulk, draw_ticket, prefetch_box
from .plan import MAIN_TICKETS, PANEL_COLUMNS, ROW_BYTES, STATISTICS, VALUE_TICKETS, Plan
from .schedule import Order, TileRing

# The rows after a packed request's last must arrive as zeros, but TMA only knows where a tensor
# ends. So the map claims FAR rows, and a request is addressed as the last of them. A second axis
# moves on to the request's end, and FAR steps along a third move back by FAR rows: its stride is
# WRAP less one row, and FAR * WRAP bytes are 2^64.
FAR, WRAP = 2**30, 2**34
STRIDE_UNIT = 16  # bytes


def tensor_map(plan: Plan, name: str, tensor: cute.Tensor) -> cuda.TensorMap:
    """For a tensor of ([request,] position, head, column)."""
    *_, rows, heads, columns = tensor.shape
    *outer, row, head = (each // (STRIDE_UNIT // ELEMENT_BYTES) for each in tensor.stride[:-1])
    if plan.packed:
        sizes = [columns, FAR, heads, rows + 1, FAR + 1]
        strides = [row, head, row, WRAP // STRIDE_UNIT - row]
    else:
        sizes, strides = [columns, rows, heads, tensor.shape[0]], [row, head, *outer]
    return cuda.create_tensor_map_tiled(
        tensor.iterator.toint(),
        tensor.element_type,
        global_dims=sizes,
        global_strides=strides,
        box_dims=[PANEL_COLUMNS, plan.rows(name), *(1 for _ in sizes[2:])],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion(2),
    )


class Operands(NamedTuple):
    """Something for each operand: its channel, or the address of its tensor map."""

    Q: Channel | Int64
    K: Channel | Int64
    V: Channel | Int64
    dO: Channel | Int64


@dataclass(frozen=True)
class Loader:
    plan: Plan
    geometry: Geometry
    scratch: Scratch
    order: Order
    tiles: TileRing
    channels: Operands
    maps: Operands

    @cute.jit
    def run(self) -> None:
        ticket = self._draw()
        while ticket < self.order.count:
            tile = self.order.place(ticket)
            if self.order.exists(tile):
                self.tiles.post(tile)
                self._load(tile)
            ticket = self._draw()
        self.tiles.post_end()

    def _draw(self) -> Int32:
        word = MAIN_TICKETS if self.plan.makes_dk else VALUE_TICKETS
        return draw_ticket(self.scratch.counter(word))

    @cute.jit
    def _load(self, tile: Place) -> None:
        """Load in the order in which the tile before this one gives up its slots."""
        steps = self.geometry.steps(tile)
        if steps > 0:
            self._prefetch(self.plan.residents, tile)
            self._load_queries(tile, Int32(0))
            self._load_keys(tile)
            for step in cutlass.range(1, steps, unroll=1):
                if const_expr(self.plan.prefetch_steps > 0):
                    self._look_ahead(tile, step + self.plan.prefetch_steps, steps)
                self._load_queries(tile, step)

    @cute.jit
    def _look_ahead(self, tile: Place, step: Int32, steps: Int32) -> None:
        """The other tiles follow the first, and find what it has loaded in L2."""
        if (tile.block == 0) & (step < steps):
            self._prefetch(("Q", "dO"), Place(tile.request, *self.geometry.visit(tile, step)))

    def _prefetch(self, names: Sequence[str], place: Place) -> None:
        with cute.arch.elect_one():
            for name in names:
                for panel in range(self.plan.panels(name)):
                    prefetch_box(getattr(self.maps, name), self._coordinates(name, place, panel))

    def _load_keys(self, tile: Place) -> None:
        for name in self.plan.residents:
            self._fill(name, tile)

    def _load_queries(self, tile: Place, step: Int32) -> None:
        chunk = Place(tile.request, *self.geometry.visit(tile, step))
        for name in ("dO", "Q") if self.plan.dp_first else ("Q", "dO"):
            self._fill(name, chunk)

    def _fill(self, name: str, place: Place) -> None:
        """A chunk's statistics come with its Q."""
        plan, channel = self.plan, getattr(self.channels, name)
        shared, full = channel.shared.toint(), channel.full
        start = shared + plan.offset(name) + channel.slot * plan.slot_bytes(name)
        extra = plan.statistics_bytes if name == "Q" else 0
        policy = Int64(EVICT_FIRST if name in plan.residents else EVICT_NORMAL)
        channel.acquire()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, plan.slot_bytes(name) + extra)
            for panel in range(plan.panels(name)):
                target = start + panel * plan.rows(name) * ROW_BYTES
                coordinates = self._coordinates(name, place, panel)
                copy_box(target, getattr(self.maps, name), coordinates, full.toint(), policy)
            if extra:
                source = self.scratch.statistics + Int64(self.geometry.chunk(*place)) * extra
                copy_bulk(shared + STATISTICS + channel.slot * extra, source, extra, full.toint())
        channel.advance()

    def _coordinates(self, name: str, place: Place, panel: int) -> tuple[Int32 | int, ...]:
        request, row = place.request, place.block * self.plan.rows(name)
        if not self.plan.packed:
            return panel * PANEL_COLUMNS, row, place.head, request.number
        of_keys = name in ("K", "V")
        start = request.key_start if of_keys else request.query_start
        length = request.keys if of_keys else request.queries
        return panel * PANEL_COLUMNS, FAR - length + row, place.head, start + length, FAR
