"""Which tile of queries a CTA works on next. Only the producer schedules; it mails the answer."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Uint32, const_expr

from ..lib import ptx
from ..lib.integers import divide
from ..lib.memory import atomic
from .geometry import Sizes, Tile, count_key_blocks
from .plan import MAX_STAGES, RELAY, Plan


@dataclass(frozen=True)
class Relay:
    """Hands words from a cluster's first producer to all of its producers.

    No slot is ever released: they share K, so none gets more than two tiles ahead of another.
    """

    plan: Plan
    shared: cute.Pointer
    position: cute.Tensor

    @staticmethod
    def open(plan: Plan, shared: cute.Pointer) -> "Relay":
        return Relay(plan, shared, ptx.variable(Uint32(0)))

    def initialize(self) -> None:
        for slot in range(MAX_STAGES if self.plan.cluster > 1 else 0):
            cute.arch.mbarrier_init(ptx.aligned(self.shared + RELAY + 8 * slot, cute.Int64, 8), 1)

    def share(self, value: Int32) -> Int32:
        """The first producer's `value`."""
        lap, slot = Int32(self.position[0] // MAX_STAGES), Int32(self.position[0] % MAX_STAGES)
        self.position[0] += Uint32(1)
        base, lane = self.shared + 8 * slot, cute.arch.lane_idx()
        full = ptx.aligned(base + RELAY, cute.Int64, 8)
        word = ptx.aligned(base + RELAY + 8 * MAX_STAGES, Int32, 4)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, 4)
        sending = (cute.arch.block_idx_in_cluster() == 0) & (lane < self.plan.cluster)
        ptx.send_to_peer(word.toint(), value, full.toint(), lane, sending)
        ptx.wait_parity(base.toint(), RELAY, lap & 1, self.plan.bounded_waits)
        return cute.arch.make_warp_uniform(cute.make_tensor(word, cute.make_layout(1))[0])


@dataclass(frozen=True)
class Schedule:
    """Tiles have ranks in `tile_order`. A ticket buys one rank, or two in a row when `paired`."""

    plan: Plan
    sizes: Sizes
    counter: cute.Tensor
    relay: Relay

    @property
    def tiles(self) -> Int32:
        return self.sizes.query_blocks * self.sizes.all_heads

    def first(self) -> Int32:
        return cute.arch.block_idx()[0] * self.plan.ranks_per_ticket

    @cute.jit
    def after(self, rank: Int32) -> Int32:
        following = rank + 1
        if const_expr(self.plan.ranks_per_ticket == 1):
            following = self._next_ticket(rank)
        elif ((rank & 1) == 1) | (following == self.tiles):
            following = 2 * self._next_ticket(rank >> 1)
        return following

    def _next_ticket(self, ticket: Int32) -> Int32:
        if self.plan.persistence == "dynamic":
            ticket = self._draw()
        return ticket + cute.arch.grid_dim()[0]

    @cute.jit
    def _draw(self) -> Int32:
        """A cluster's first CTA draws for all of them. Every ticket ends in exactly one draw, so
        the launch's last draw wraps the counter to zero for the next launch."""
        cluster, drawn = self.plan.cluster, Int32(0)
        member = cute.arch.block_idx_in_cluster() if const_expr(cluster > 1) else 0
        if (cute.arch.lane_idx() | member) == 0:
            last = divide(self.tiles - 1, self.plan.ranks_per_ticket * cluster)[0]
            drawn = atomic("inc", self.counter.iterator.toint(), last)
        drawn = cute.arch.make_warp_uniform(drawn)
        if const_expr(cluster > 1):
            drawn = self.relay.share(drawn) * cluster + member
        return drawn

    def tile(self, rank: Int32) -> Tile:
        if self.plan.cluster > 1 and self.plan.tile_order != "linear":
            flat_head, pair = self._place(rank >> 1, self.sizes.query_blocks >> 1)
            query_block = 2 * pair + (rank & 1)
        else:
            flat_head, query_block = self._place(rank, self.sizes.query_blocks)
        batch, head = divide(flat_head, self.sizes.heads)
        tile_id = flat_head * self.sizes.query_blocks + query_block
        key_blocks = count_key_blocks(self.plan, self.sizes, query_block)
        return Tile(tile_id, query_block, head, batch, key_blocks)

    def _place(self, rank: Int32, blocks: Int32) -> tuple[Int32, Int32]:
        """A rank's head (counted across the batch), and which of the head's `blocks` it is. Late
        blocks are long."""
        sizes = self.sizes
        if self.plan.tile_order == "linear":
            return divide(rank, blocks)
        if self.plan.tile_order == "paired":
            head, step = divide(rank, blocks)
            # An odd count leaves the middle block over; reversing every other head pairs those.
            step = ptx.select((head & blocks & 1) == 1, blocks - 1 - step, step)
            return head, ptx.select((step & 1) == 1, step >> 1, blocks - 1 - (step >> 1))
        if self.plan.tile_order == "lpt_global":
            step, head = divide(rank, sizes.all_heads)
            return head, blocks - 1 - step
        group, within = divide(rank, sizes.group_heads * blocks)
        first_head = group * sizes.group_heads
        step, head = divide(within, cute.min(sizes.group_heads, sizes.all_heads - first_head))
        return first_head + head, blocks - 1 - step
