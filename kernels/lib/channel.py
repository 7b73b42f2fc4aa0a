"""How the roles wait for each other: rings of slots, their mail, and turns at the tensor core."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from . import ptx
from .hardware import WARPGROUP_THREADS
from .roles import CtaPlan


@dataclass(frozen=True)
class Channel:
    """One thread's end of a ring that TMA fills and the consumers drain.

    The producer calls `acquire`, `expect` and `advance`. A consumer calls `wait`, then `release`.
    """

    plan: CtaPlan
    shared: cute.Pointer  # the start of dynamic shared memory, in bytes
    name: str
    position: cute.Tensor  # slots that this thread has passed on so far
    ctas: int  # each loads a part of every slot into all of them

    @classmethod
    def open(cls, plan: CtaPlan, shared: cute.Pointer, name: str, ctas: int = 1) -> Self:
        return cls(plan, shared, name, ptx.variable(Uint32(0)), ctas)

    def initialize(self, writers: int = 1, readers: int | None = None) -> None:
        """One thread calls this. A slot is full after `writers` arrivals, and empty when `readers`
        warps have released it: every consumer warp, unless that is given."""
        readers = readers or 4 * self.plan.consumers * self.ctas
        for slot in range(self.stages):
            cute.arch.mbarrier_init(self._barrier(8 * slot), writers)
            cute.arch.mbarrier_init(self._barrier(8 * slot + self.plan.empty_row), readers)

    @property
    def stages(self) -> int:
        return self.plan.stages(self.name)

    @property
    def offset(self) -> int:
        return self.plan.barriers[self.name]

    @property
    def data(self) -> Int32:
        """The address of the current slot in the ring of the same name."""
        plan, name = self.plan, self.name
        return self.shared.toint() + plan.offset(name) + self.slot * plan.slot_bytes(name)

    @property
    def full(self) -> cute.Pointer:
        """The mbarrier at which the current slot's data arrives."""
        return self._barrier(8 * self.slot)

    @property
    def slot(self) -> Int32:
        return Int32(self.position[0] % Uint32(self.stages))

    def acquire(self) -> None:
        # A new mbarrier counts as having finished an odd phase, so the first lap does not block.
        self._wait(self.plan.empty_row, self._lap_parity() ^ 1)

    def expect(self, size: int) -> cute.Pointer:
        """Announce copies of `size` bytes in all, and return the mbarrier that counts them."""
        full = self.full
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, size)
        return full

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
        base, lane = self._slot_base(), cute.arch.lane_idx()
        empty = self.offset + self.plan.empty_row
        if self.ctas > 1:
            ptx.arrive_at_peer(base, empty, lane, when & (lane < self.ctas))
        else:
            ptx.arrive(base, empty, when & (lane == 0))
        self.position[0] += Uint32(when)

    def pass_on(self) -> None:
        """Let a slot go by unread."""
        self.wait()
        self.release()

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
class Mailbox:
    """A few words for each slot of a channel, by which one warp tells the others what comes next.

    A reader may read them again until it releases the slot, which spares it registers.
    """

    channel: Channel
    offset: int
    slot_bytes: int

    def post(self, *values: Int32) -> None:
        """Fill a slot of a channel that carries only mail."""
        self.channel.acquire()
        with cute.arch.elect_one():
            self._write(values)
            cute.arch.mbarrier_arrive(self.channel.full)
        self.channel.advance()

    def enclose(self, *values: Int32) -> None:
        """Add mail to a slot that has been acquired, ahead of the copy that fills it."""
        with cute.arch.elect_one():
            self._write(values)

    def read(self, first: int, count: int = 1) -> list[Int32]:
        return [cute.arch.make_warp_uniform(self._words()[first + i]) for i in range(count)]

    def _write(self, values: Sequence[Int32]) -> None:
        for index, value in enumerate(values):
            self._words()[index] = value

    def _words(self) -> cute.Tensor:
        start = self.channel.shared + (self.offset + self.channel.slot * self.slot_bytes)
        return ptx.shared_words(start, self.slot_bytes // 4, alignment=16)


@dataclass(frozen=True)
class Turn:
    """Ping-pong: consumers issue their products in rotation, so one's softmax hides in another's.

    Named barrier `1 + i` opens when consumer `i` and the consumer before it have both reached it.
    """

    plan: CtaPlan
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

    def pass_on(self) -> None:
        self.take()
        self.give()
