"""How the roles wait for each other: rings of shared-memory slots, and turns at the tensor core."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int16, Int32, Uint32

from . import ptx
from .plan import BARRIERS, EMPTY_ROW, MAX_STAGES, RELAY, WARPGROUP_THREADS, Plan, Staffed


@dataclass(frozen=True)
class Channel:
    """One thread's end of a ring that TMA fills and the consumers drain.

    The producer calls `acquire`, then `fill`. A consumer calls `wait`, then `release`.
    """

    plan: Staffed
    shared: cute.Pointer  # the start of dynamic shared memory, in bytes
    offset: int
    stages: int
    position: cute.Tensor  # slots that this thread has passed on so far
    ctas: int  # each loads a part of every slot into all of them
    empty_row: int = EMPTY_ROW  # from a slot's "full" mbarrier to its "empty" one

    @staticmethod
    def open(plan: Plan, shared: cute.Pointer, name: str) -> "Channel":
        stages, ctas = (1, 1) if name == "Q" else (plan.kv_stages, plan.cluster)
        return Channel(plan, shared, BARRIERS[name], stages, ptx.variable(Uint32(0)), ctas)

    def initialize(self, writers: int = 1, readers: int | None = None) -> None:
        """One thread calls this. A slot is full after `writers` arrivals, and empty when `readers`
        warps have released it: every consumer warp, unless that is given."""
        readers = readers or 4 * self.plan.consumers * self.ctas
        for slot in range(self.stages):
            cute.arch.mbarrier_init(self._barrier(8 * slot), writers)
            cute.arch.mbarrier_init(self._barrier(8 * slot + self.empty_row), readers)

    @property
    def full(self) -> cute.Pointer:
        """The mbarrier at which the current slot's data arrives."""
        return self._barrier(8 * self.slot)

    @property
    def slot(self) -> Int32:
        return Int32(self.position[0] % Uint32(self.stages))

    def acquire(self) -> None:
        # A new mbarrier counts as having finished an odd phase, so the first lap does not block.
        self._wait(self.empty_row, self._lap_parity() ^ 1)

    def fill(self, atom: cute.CopyAtom, source: cute.Tensor, slots: cute.Tensor, size: int) -> None:
        full = self.full
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size)
        everyone = {"mcast_mask": Int16(2**self.ctas - 1)} if self.ctas > 1 else {}
        cute.copy(atom, source, slots[None, self.slot], tma_bar_ptr=full, **everyone)
        self.advance()

    def outlast(self) -> None:
        """A CTA must not exit while another may still arrive at its barriers."""
        for _ in range(self.stages if self.ctas > 1 else 0):
            self.acquire()
            self.advance()

    def close(self) -> None:
        """Wake the consumers with an acquired slot that holds no data."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.full)

    def wait(self) -> None:
        self._wait(0, self._lap_parity())

    def release(self, when: Any = True) -> None:
        when = Boolean(when)
        base, empty, lane = self._slot_base(), self.offset + self.empty_row, cute.arch.lane_idx()
        if self.ctas > 1:
            ptx.arrive_at_peer(base, empty, lane, when & (lane < self.ctas))
        else:
            ptx.arrive(base, empty, when & (lane == 0))
        self.position[0] += Uint32(when)

    def advance(self) -> None:
        self.position[0] += Uint32(1)

    def _lap_parity(self) -> Int32:
        return Int32(self.position[0] // Uint32(self.stages)) & 1

    def _slot_base(self) -> Int32:
        return self.shared.toint() + 8 * self.slot

    def _wait(self, row: int, parity: Int32) -> None:
        ptx.wait_parity(self._slot_base(), self.offset + row, parity, self.plan.bounded_waits)

    def _barrier(self, offset: Any) -> cute.Pointer:
        return ptx.aligned(self.shared + (self.offset + offset), cute.Int64, 8)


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
class Turn:
    """Ping-pong: consumers issue their products in rotation, so one's softmax hides in another's.

    Named barrier `1 + i` opens when consumer `i` and the consumer before it have both reached it.
    """

    plan: Staffed
    consumer: Int32

    @cute.jit
    def start(self) -> None:
        if self.consumer == self.plan.consumers - 1:
            self.give()

    def take(self) -> None:
        if self.plan.pingpong:
            cute.arch.barrier(barrier_id=1 + self.consumer, number_of_threads=2 * WARPGROUP_THREADS)

    def give(self) -> None:
        if self.plan.pingpong:
            following = (Uint32(self.consumer) + 1) % Uint32(self.plan.consumers)
            cute.arch.barrier_arrive(
                barrier_id=1 + Int32(following), number_of_threads=2 * WARPGROUP_THREADS
            )
