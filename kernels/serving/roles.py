"""The roles beside the scheduler: a warp each to load Q, K and V, and the consumer warpgroups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from ..lib.blocks import KeyBlocks, KeyRange, KeyWindow
from ..lib.channel import Channel
from ..lib.hardware import ROW_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS
from ..lib.integers import at_least, divide_up
from ..lib.main_loop import MainLoop
from ..lib.memory import zero_shared
from ..lib.softmax import by_row, own_rows
from .epilogue import Epilogue
from .items import Item, ItemRing, ItemRows
from .loaders import Loader
from .merge import Merge, warpgroup_barrier, warpgroup_thread
from .plan import Plan
from .scores import Scores


@dataclass(frozen=True)
class Producer:
    plan: Plan
    items: ItemRing
    demand: Channel
    loader: Loader
    lead: Int32  # K's loader asks for the next item when it has this many blocks left to load

    @cute.jit
    def run(self) -> None:
        while self.items.wait():
            item = self.items.item()
            self.items.release()
            if const_expr(self.loader.name == "Q"):
                self.loader.fill(item, Int32(0))
            else:
                self.load_keys(item)

    @cute.jit
    def load_keys(self, item: Item) -> None:
        self.loader.start(item)
        asking = at_least(item.blocks - self.lead, 0)
        for step in cutlass.range(item.blocks, unroll=1):
            if const_expr(self.plan.tiled and self.loader.name == "K"):  # noqa: SIM102
                if step == asking:
                    self.demand.close()
            self.loader.fill(item, step)


@dataclass(frozen=True)
class Consumer(MainLoop):
    """A warpgroup that owns 64 rows of each tile."""

    plan: Plan
    items: ItemRing
    warp: Int32  # among the consumers' warps
    window: Int32
    scores: Scores
    epilogue: Epilogue
    merge: Merge

    @cute.jit
    def run(self) -> None:
        self.steps.turn.start()
        while self.items.wait():
            item = self.items.item()
            if const_expr(self.plan.consumers == 1):  # noqa: SIM114 (only this is known early)
                self.attend(item)
            elif self.has_rows(item):
                self.attend(item)
            else:
                self.stand_by(item)
            self.items.release()
        self.epilogue.drain()

    def has_rows(self, item: Item) -> Boolean:
        return (self.warp >> 2) * WARPGROUP_ROWS < item.queries * self.plan.group

    def attend(self, item: Item) -> None:
        self.q.wait()
        self.walk(item)

    def key_blocks(self, item: Item) -> KeyBlocks:
        given = self.plan, item.blocks, item.origin, ItemRows(self.plan, item), self.warp
        return KeyWindow(*given, self.window) if self.plan.windowed else KeyRange(*given)

    def walk(self, item: Item) -> None:
        """Go through the item's blocks, once its queries are there."""
        blocks = self.key_blocks(item)
        self.begin(blocks)
        self.zero_tail(item, blocks)
        self.later_steps(blocks)
        self.last_step()

    @cute.jit
    def stand_by(self, item: Item) -> None:
        """The tile has no rows for this warpgroup, so it only keeps the others going."""
        self.q.pass_on()
        for step in cutlass.range(item.blocks, unroll=1):
            self.skip_block(self.takes_turn(step))

    def takes_turn(self, step: Int32) -> Boolean:
        return step > 0

    def change_scores(self, scores: cute.Tensor) -> None:
        if self.plan.capped:
            self.scores.cap(scores)

    @cute.jit
    def zero_tail(self, item: Item, blocks: KeyBlocks) -> None:
        """TMA loads whole boxes, so V may go on past the request's last key. That could be NaN,
        which a weight of zero does not cancel."""
        plan, v = self.plan, self.steps.v
        if const_expr(plan.box_rows > 0):
            keys = item.keys - blocks.first_key(blocks.count - 1)
            loaded = divide_up(keys, plan.box_rows) * plan.box_rows
            if (keys < plan.tile_n) & (keys < loaded):
                v.wait()
                start, own = v.data, keys * ROW_BYTES + 16 * warpgroup_thread()
                for at in cutlass.range(own, loaded * ROW_BYTES, 16 * WARPGROUP_THREADS, unroll=1):
                    for panel in cutlass.range_constexpr(plan.panels("V")):
                        zero_shared(start + at + panel * plan.panel_bytes("V"))
                cute.arch.fence_view_async_shared()
                warpgroup_barrier(self.warp >> 2)

    def last_step(self) -> None:
        self.issue_last_pv()
        item, piece = self.items.item(), self.items.piece()
        normalizers, lse = self.finish(item, piece.piece == 0)
        self.await_output()
        self._store(item, piece, self.normalized(item, normalizers), lse)

    def finish(self, item: Item, has_first_keys: Boolean) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalizer and LSE."""
        heads = [self.epilogue.outputs.head(item, row) for row in own_rows(self.warp * WARP_ROWS)]
        return self.scores.finish(self.steps.softmax, heads, has_first_keys)

    def normalized(self, item: Item, normalizers: Sequence[Float32]) -> list[Float32]:
        return by_row(self.steps.products.output, normalizers)

    @cute.jit
    def _store(self, item: Item, piece: Any, values: Any, lse: Any) -> None:
        if const_expr(not self.plan.splits):  # noqa: SIM114 (only this is known early)
            self.epilogue.store(item, values, lse)
        elif piece.pieces == 1:
            self.epilogue.store(item, values, lse)
        else:
            self.merge.deposit(item, piece, values, lse)
            self.merge.finish(item, piece)
