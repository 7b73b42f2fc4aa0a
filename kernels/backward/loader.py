"""The warp that draws tiles and loads their operands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr

from ..lib.channel import Channel
from ..lib.hardware import PANEL_COLUMNS
from ..lib.tma import EVICT_FIRST, EVICT_NORMAL, copy_box, copy_bulk, prefetch_box
from .geometry import Geometry, Place, Scratch
from .instructions import draw_ticket
from .maps import acquire_map, request_maps
from .plan import MAIN_TICKETS, STATISTICS, VALUE_TICKETS, Plan
from .schedule import Order, TileRing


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
        while ticket < self.order.count + self._more_tickets:
            tile, split_ticket = self._place(ticket)
            if self.order.exists(tile):
                self.tiles.post(tile, *split_ticket)
                self._for_request(tile.request.number)._load(tile)
            ticket = self._draw()
        self.tiles.post_end()

    @property
    def _more_tickets(self) -> Int32 | int:
        splits = self.tiles.splits
        return cute.min(splits.tiles, self.order.count) * (splits.parts - 1) if splits else 0

    def _place(self, ticket: Int32) -> tuple[Place, tuple[Int32, ...]]:
        """The tile, and the ticket as `Splits` counts it."""
        if not (splits := self.tiles.splits):
            return self.order.place(ticket), ()
        whole = cute.max(self.order.count - splits.tiles, Int32(0))
        part = splits.part(ticket - whole)
        tile = self.order.place(cute.min(ticket, whole) + part.tile)
        return tile._replace(part=part), (ticket - whole,)

    def _draw(self) -> Int32:
        word = MAIN_TICKETS if self.plan.makes_dk else VALUE_TICKETS
        return draw_ticket(self.scratch.counter(word))

    def _for_request(self, number: Int32) -> "Loader":
        if not self.plan.packed:
            return self
        maps = request_maps(self.scratch.counters, number)
        for address in maps:
            acquire_map(address)
        return replace(self, maps=Operands(*maps))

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
        start = channel.data
        extra = plan.statistics_bytes if name == "Q" else 0
        policy = Int64(EVICT_FIRST if name in plan.residents else EVICT_NORMAL)
        channel.acquire()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, plan.slot_bytes(name) + extra)
            for panel in range(plan.panels(name)):
                target = start + panel * plan.panel_bytes(name)
                coordinates = self._coordinates(name, place, panel)
                copy_box(target, getattr(self.maps, name), coordinates, full.toint(), policy)
            if extra:
                source = self.scratch.statistics + Int64(self.geometry.chunk(*place[:3])) * extra
                copy_bulk(shared + STATISTICS + channel.slot * extra, source, extra, full.toint())
        channel.advance()

    def _coordinates(self, name: str, place: Place, panel: int) -> tuple[Int32 | int, ...]:
        request, row = place.request, place.block * self.plan.rows(name)
        head = self.geometry.kv_head(place)[0] if name in ("K", "V") else place.head
        if not self.plan.packed:
            return panel * PANEL_COLUMNS, row, head, request.number
        start = request.key_start if name in ("K", "V") else request.query_start
        return panel * PANEL_COLUMNS, start + row, head
