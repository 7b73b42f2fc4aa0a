"""The serving kernel's roles, where a list gives each tile's blocks and functions change scores.

With lists, an item's `origin` is where its list starts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from fa4opt.variants.program import TRUE, Node, both, walk

from ..lib.blocks import KeyBlocks
from ..lib.hardware import WARP_ROWS, WARPGROUP_ROWS
from ..lib.integers import at_least, at_most, divide
from ..lib.softmax import own_rows
from ..serving import chain, loaders, roles, schedule
from ..serving.geometry import Span
from ..serving.items import Item, Piece
from .emitter import Emitter, Sum
from .functions import Functions, request_place, scale_place
from .instructions import listed, started, when
from .plan import Plan

# On a key's index, these cost nothing beyond a comparison.
_CHEAP = ("k", "add", "sub", "neg", "lt", "le", "eq", "ne", "and", "or", "not")


class Lists(NamedTuple):
    """What the host makes of a survey."""

    entries: Any  # by slot and KV head, or by slot alone: the blocks in rising order
    counts: Any
    owners: Any
    order: Any  # for each ticket: a KV head times the slots, plus a slot

    def entry(self, index: Int32) -> Int32:
        return listed(self.entries, index)


def first_key(plan: Plan, item: Item, entry: Int32) -> Int32:
    """A tile whose list is empty has one block, which lies past the last key."""
    return at_most((entry >> 1) * plan.tile_n, item.keys)


@dataclass(frozen=True)
class Scheduler(schedule.Scheduler):
    lists: Lists

    @cute.jit
    def run(self) -> None:
        tickets, ticket = self.lists.order.shape[0], cute.arch.block_idx()[0]
        queue = schedule.Queue(self.counters.iterator + 1, tickets, cute.arch.grid_dim()[0])
        while ticket < tickets:
            item = self._item(ticket)
            if item.queries > 0:
                self._post(item, Piece.whole())
            ticket = queue.draw()
        self.items.post_end()

    def _item(self, ticket: Int32) -> Item:
        lists, (slots, heads, blocks) = self.lists, self.lists.entries.shape
        kv_head, slot = divide(lists.order[ticket], slots)
        head, request = at_most(kv_head, heads - 1), self.geometry.request(lists.owners[0, slot])
        span = Span((slot * heads + head) * blocks, at_least(lists.counts[slot, head], 1))
        return Item.of(self.geometry, request, kv_head, lists.owners[1, slot], span)


@dataclass(frozen=True)
class QueryLoader(loaders.QueryLoader):
    gap: Int32  # rows of Q between two requests, which O does not have

    def fill(self, item: Item, step: Int32) -> None:
        super().fill(item._replace(query_start=item.query_start + item.request * self.gap), step)


def listed_loader(loader: loaders.Loader, lists: Lists) -> loaders.Loader:
    """The same loader, for the blocks of the lists."""

    def listed_key(plan: Any, item: Item, step: Int32) -> Int32:
        index = item.origin + at_least(item.blocks - 1 - step, 0)
        return first_key(plan, item, lists.entry(index))

    class Paged(type(loader)):  # type: ignore[misc]
        def _first_key(self, item: Item, step: Int32) -> Int32:
            return listed_key(self.plan, item, step)

    class Packed(type(loader)):  # type: ignore[misc]
        def fill(self, item: Item, step: Int32) -> None:
            """The entry is read ahead of the wait for a slot."""
            block = item._replace(origin=listed_key(self.plan, item, step), blocks=Int32(1))
            super().fill(block, Int32(0))

    return (Paged if loader.plan.paged else Packed)(**vars(loader))


def _sides(mask: Node) -> list[Node]:
    return [side for each in mask.args for side in _sides(each)] if mask.op == "and" else [mask]


def mask_parts(mask: Node) -> tuple[Node, list[Node]]:
    """The mask is the `and` of these. The listed ones are worth a test of a block's corners: each
    does costly work of its own on every key, and reads no tensor."""
    groups: dict[frozenset[Node], list[Node]] = {}
    for side in _sides(mask):
        work = (n for n in walk(side) if "k" in n.inputs and n.op not in _CHEAP)
        groups.setdefault(frozenset(() if "read" in side.inputs else work), []).append(side)
    if len(groups) == 1:
        return mask, []
    rest = reduce(both, groups.pop(frozenset(), [TRUE]))
    return rest, [reduce(both, each) for each in groups.values()]


@dataclass(frozen=True)
class VariantBlocks(KeyBlocks):
    """`ranged` hides what lies past the keys' end, or outside a causal mask or a window."""

    plan: Plan
    ranged: KeyBlocks
    item: Item
    warp: Int32  # among the consumers' warps
    lists: Lists | None
    functions: Functions
    corners: dict[str, Int32]  # the tile's first and last head and query
    entry: Callable[[], Int32] | None = None  # of the block in hand

    @property
    def all_but_last_are_full(self) -> bool:
        return self.ranged.all_but_last_are_full

    def at(self, block: Int32) -> "VariantBlocks":
        """Starts to read the block's entry."""
        if self.lists is None:
            return self
        return replace(self, entry=started(self.lists.entries, self.item.origin + block))

    def first_key(self, block: Int32) -> Int32:
        if self.lists is None:
            return self.ranged.first_key(block)
        entry = self.entry() if self.entry else self.lists.entry(self.item.origin + block)
        return first_key(self.plan, self.item, entry)

    def is_partial(self, first_key: Int32, keys: int) -> Boolean:
        return self.ranged.is_partial(first_key, keys)

    def hide(self, scores: cute.Tensor, first_key: Int32) -> None:
        self.ranged.hide(scores, first_key)

    def sees_only_half(self, block: Int32) -> Boolean:
        if self.lists is None:
            return self.ranged.sees_only_half(block)
        plan, entry = self.plan, self.lists.entry(self.item.origin + block)
        key, top = first_key(plan, self.item, entry), (self.warp >> 2) * WARPGROUP_ROWS
        first, last = (divide(row, plan.group)[0] for row in (top, top + (WARPGROUP_ROWS - 1)))
        corners = {"q": self.corners["q"] + first, "q_last": self.corners["q"] + last}
        corners |= {"k": key + plan.tile_n // 2, "k_last": key + (plan.tile_n - 1)}
        return (entry & 1 == 1) & ~self.functions.may_hold(plan.mask, **self.corners | corners)

    def apply(self, scores: cute.Tensor, block: Int32) -> None:
        plan, key = self.plan, self.first_key(block)
        if plan.score:
            self.functions.change(plan.score, scores, key)
        if plan.mask is not TRUE:
            when(self._needs_mask(key), partial(self._hide_parts, scores, key))

    def _hide_parts(self, scores: cute.Tensor, key: Int32) -> None:
        rest, parts = mask_parts(self.plan.mask)
        if rest is not TRUE:
            self.functions.hide(rest, scores, key)
        for part in parts:
            when(self._may_fail(part, key), partial(self.functions.hide, part, scores, key))

    def _needs_mask(self, key: Int32) -> Boolean:
        if self.entry is not None:
            return self.entry() & 1 == 1
        return self._may_fail(self.plan.mask, key)

    def _may_fail(self, test: Node, key: Int32) -> Boolean:
        keys = {"k": key, "k_last": key + (self.plan.tile_n - 1)}
        return ~self.functions.surely_holds(test, **self.corners, **keys)


@dataclass(frozen=True)
class Consumer(roles.Consumer):
    plan: Plan
    tensors: Any
    scale_log2: Any

    def key_blocks(self, item: Item) -> VariantBlocks:
        plan, added = self.plan, self.tensors.added
        emitter = Emitter(plan, added.values, "k")
        functions = Functions(emitter, self._lines(emitter, item), (plan.score or TRUE, plan.mask))
        ranged = super().key_blocks(item)
        q, h = item.query_start - self._starts[item.request], item.kv_head * plan.group
        corners = {"q": q, "q_last": q + item.queries - 1, "h": h, "h_last": h + (plan.group - 1)}
        given = item, self.warp, added.lists, functions, corners
        return VariantBlocks(plan, item.blocks, ranged, *given)

    @property
    def _starts(self) -> Any:
        return self.tensors.indices.query_starts

    def _lines(self, emitter: Emitter, item: Item) -> list[dict[str, Any]]:
        """The place of each of the thread's two rows."""
        group, starts = self.plan.group, self._starts
        start, end = starts[item.request], starts[item.request + 1]
        queries = at_most(end, self.tensors.mO.shape[0]) - start
        shared = request_place(emitter, item.request, queries, item.keys)
        shared |= scale_place(self.scale_log2)
        lines: list[dict[str, Any]] = []
        # The second row may be of the same head, some queries later. What it then takes from the
        # first is rounded otherwise, so its bits would depend on its place in the tile.
        follows = 8 % group == 0 and not self.plan.batch_invariant
        for row in own_rows(self.warp * WARP_ROWS):
            if lines and follows:
                lines.append(lines[0] | {"q": lines[0]["q"].after(8 // group)})
            else:
                query, head = divide(row, group)
                q, h = item.query_start - start + query, item.kv_head * group + head
                lines.append(shared | {"q": Sum.of(q), "h": Sum.of(h)})
        return lines

    def first_step(self, blocks: Any, block: Int32, half: bool = False) -> None:
        super().first_step(blocks.at(block), block, half)

    def step(self, blocks: Any, block: Int32) -> None:
        super().step(blocks.at(block), block)

    def receive(self, blocks: Any, block: Int32, scores: cute.Tensor, first: bool = False) -> None:
        self.release_queries(block, first)
        self.change_scores(scores)
        blocks.apply(scores, block)
        if first or not blocks.all_but_last_are_full:
            blocks.mask(scores, blocks.first_key(block), self.plan.tile_n)


@dataclass(frozen=True)
class ChainedConsumer(Consumer, chain.ChainedConsumer):
    def crossing_step(self, blocks: Any, half: bool = False) -> None:
        super().crossing_step(blocks.at(blocks.count - 1), half)
