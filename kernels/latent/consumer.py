"""The consumers: two warpgroups that each run PV for half of the channels, and store them."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from fa4opt.workloads.features import LATENT_CHANNELS

from ..lib.channel import Channel, Mailbox
from ..lib.memory import store_global
from .instructions import consumer_barrier, consumer_thread, read_floats, write_floats
from .merge import Merge
from .narrow import NarrowValues
from .outputs import Outputs, Tile
from .packed import PackedValues
from .plan import OWN_CHANNELS, Plan
from .wide import WideValues


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    kv: Channel
    p: Channel
    items: Mailbox
    sums: Channel
    outputs: Outputs
    merge: Merge
    values: NarrowValues | WideValues
    warp: Int32  # among the consumers' warps

    @staticmethod
    def create(channels: Any, merge: Merge, warp: Int32) -> "Consumer":
        plan = merge.plan
        kind = PackedValues if plan.packed else NarrowValues if plan.narrow else WideValues
        values = kind.create(plan, warp & 3)
        kv, p, items, sums = channels
        return Consumer(plan, kv, p, items, sums, merge.outputs, merge, values, warp)

    @cute.jit
    def run(self) -> None:
        while self._wait_for_item():
            self._clear()
            for _ in cutlass.range(self.items.read(0)[0], unroll=1):
                self._step()
            self._finish(self._close_item())

    def _wait_for_item(self) -> Boolean:
        self.items.channel.wait()
        return self.items.read(0)[0] > 0

    def _clear(self) -> None:
        for part in self.values.parts:
            part.fill(0.0)

    @cute.jit
    def _step(self) -> None:
        self.p.wait()  # the scorer has seen the keys arrive
        factors = self._table("factors") + 4 * self.plan.tile_m * self.p.slot
        if _any_moved(self.values.sample(factors)):
            self.values.multiply(factors)
        self.values.issue(self._own_part(self.p), self._own_part(self.kv))
        warpgroup.wait_group(0)
        self.kv.release()
        self.p.release()

    def _own_part(self, channel: Channel) -> Int32:
        """Of a slot: this consumer's half of the latent channels, or of the copies of P."""
        plan, name = self.plan, channel.name
        return channel.data + (self.warp >> 2) * (plan.panels(name) // 2 * plan.panel_bytes(name))

    def _close_item(self) -> Tile:
        tile = Tile(*self.items.read(0, len(Tile._fields)))
        cute.arch.sync_warp()
        self.items.channel.release()
        return tile

    @cute.jit
    def _finish(self, tile: Tile) -> None:
        self.sums.wait()
        self._take_lse(tile)
        self.values.multiply(self._table("normalizers"))
        cute.arch.sync_warp()
        self.sums.release()
        if tile.pieces == 1:
            self.values.store(self.outputs, tile, (self.warp >> 2) * OWN_CHANNELS)
        else:
            self.values.deposit(self.outputs, tile, (self.warp >> 2) * OWN_CHANNELS)
            self.merge.join(tile)

    def _table(self, name: str) -> Int32:
        return self.kv.shared.toint() + self.plan.row_table(name)

    def _take_lse(self, tile: Tile) -> None:
        """One thread for each row stores it. The sinks of a split tile wait for the merge."""
        outputs, whole, thread = self.outputs, tile.pieces == 1, consumer_thread()
        row, when = thread & (self.plan.tile_m - 1), thread < tile.rows
        (lse,) = read_floats(self._table("lse") + 4 * row)
        outputs.store_lse(tile, row, lse, when & whole)
        store_global(outputs.partial(tile, tile.piece, row, LATENT_CHANNELS), [lse], when & ~whole)
        if self.plan.sinks:
            place = self._table("normalizers") + 4 * row
            lowered = read_floats(place)[0] * outputs.beside_sink(tile, row, lse)
            write_floats(place, [lowered], when & whole)
            consumer_barrier()


def _any_moved(factors: list[Float32]) -> Boolean:
    return Boolean(cute.arch.vote_any_sync(reduce(or_, (each != 1.0 for each in factors))))
