"""The instruction sequences that are spliced in.

A record is two words: the clock before the wait, shifted left over the site's number, and the clock
after it. The stall counts are the ones that ptxas gives the same dependences.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fa4opt.binary import encode as op
from fa4opt.binary.buffer import HEADER, RECORD_BYTES, Layout, header_offset
from fa4opt.binary.encode import ALL_SCOREBOARDS, NOT, PT, RZ, timed
from fa4opt.binary.program import TILE
from fa4opt.binary.registers import Cursor, Temporaries
from fa4opt.binary.slots import Deferred, at_once
from fa4opt.core.cards import Arch

LONE_PAIRS = (0, 2, 4, 8, 10, 12)  # the registers to use, if all are free


@dataclass(frozen=True)
class WaitProbe:
    site: int
    cursor: Cursor
    temporaries: Temporaries
    scoreboard: int
    registers_busy: bool  # an earlier probe's store may still be reading the temporaries
    target: Arch
    unsettled: int  # a mask of the scoreboards that may stand for a borrowed register

    def before(self) -> list[int]:
        stamp = op.read_clock(self.temporaries.stamps)
        settled = settle(self.unsettled) if self.unsettled else ()
        return [*settled, timed(stamp, 1, wait=self.registers_busy << self.scoreboard)]

    def after(self, named_barrier: bool) -> list[int]:
        stamps, fence = self.temporaries.stamps, []
        if named_barrier:
            # A warp blocks on BAR.SYNC only at its next memory instruction; this one does nothing.
            never = op.guarded(_store(self.cursor, self.target, 0, stamps), NOT + PT)
            fence = [timed(op.nop(), 5), timed(never, 1)]
        return [*fence, timed(op.read_clock(stamps + 1), 1)]

    def commit(self) -> list[Deferred]:
        """Write the record. The clocks are read, so this is in no hurry."""
        return self._write(op.tag(self.temporaries.stamps, self.site))

    def commit_tile(self, address: int, in_cluster: bool = False) -> list[int]:
        """A second record, with the word at that place in shared memory."""
        stamps, board = self.temporaries.stamps, self.scoreboard
        word, own_window = stamps + 1, []
        if in_cluster:  # a CTA's rank is its addresses' top byte, and any other rank's faults
            own_window = [
                timed(op.read_special(word, op.CLUSTER_RANK), 2, wait=1 << board, writes=board),
                timed(op.multiply_add(word, word, 1 << 24, RZ), 6, wait=1 << board),
            ]
        load = op.load_shared(word, address, word if in_cluster else RZ)
        return [
            *own_window,
            timed(load, 1, wait=1 << board, writes=board),
            *at_once(self._write(op.move(stamps, TILE), wait=1 << self.scoreboard)),
        ]

    def give_back(self) -> list[int]:
        """Borrowed registers are the kernel's again once the store has read them."""
        return [timed(op.nop(), 1, wait=1 << self.scoreboard)] if self.temporaries.borrowed else []

    def _write(self, label: int, wait: int = 0) -> list[Deferred]:
        (stamps, offset, _), (base, room, address) = self.temporaries, self.cursor
        overflow, zero = header_offset("overflow"), self.target.zero_uniform
        if address is None:
            store = op.store_pair(base, offset, overflow, stamps)
            steps = [
                Deferred(timed(op.at_least_zero(offset, room), 1)),
                Deferred(timed(op.uniform_add(room, -RECORD_BYTES, zero), 1)),
                Deferred(timed(label, 1), latency=5),
            ]
        else:
            store = op.store_pair_at(address, overflow, stamps, zero)
            steps = [
                Deferred(timed(op.register_at_least_zero(offset, room), 1), latency=2),
                Deferred(timed(op.add(room, room, -RECORD_BYTES), 1), latency=2),
                Deferred(timed(label, 1), latency=2),
                Deferred(timed(op.wide_multiply_add(address, offset, 1, base), 1), latency=6),
            ]
        return [*steps, Deferred(timed(store, 2, wait=wait, reads=self.scoreboard), latency=2)]


def entry_probe(cursor: Cursor, target: Arch, layout: Layout, address: int) -> list[int]:
    """Work out the warp's place in the buffer and stamp its header. Every register is free here."""
    thread, block, place, other, pointer, clock, timer, empty = 0, 1, 2, 3, 4, 8, 10, 12
    room, sm, recorded = 6, clock + 1, 0
    words = [
        timed(op.read_clock(clock), 2),
        timed(op.read_global_timer(timer), 6),
        timed(op.read_special(sm, op.SM_ID), 2, writes=0),
        *_flat_index(thread, other, op.THREAD_ID, layout.block),
        *_flat_index(block, other, op.BLOCK_ID, layout.grid),
        timed(op.read_clock(empty), 2),
        timed(op.read_clock(empty + 1), 2),
        timed(op.move(room, 0), 2),
        *_move_pair(pointer, address),
        timed(op.shift_right(thread, thread, 5), 6, wait=1),
        timed(op.multiply_add(place, block, layout.warps, thread), 2),
        timed(op.add(block, block, -layout.first_cta), 2),
        timed(op.mask(other, thread, (1 << layout.warp_shift) - 1), 2),
        timed(op.shift_right(thread, thread, layout.warp_shift), 2),
        timed(op.wide_multiply_add(pointer, place, HEADER.itemsize), 2),
        timed(op.below(recorded, other, 1), 6),
        timed(op.multiply_add(place, block, len(layout.recorded_warps), thread), 2),
        timed(op.below(recorded, block, layout.recorded_ctas, also=recorded), 13),
    ]
    into_slot = [
        *_move_pair(pointer, address + layout.slots_start),
        timed(op.move(room, layout.capacity * RECORD_BYTES), 6),
        timed(op.wide_multiply_add(pointer, place, layout.slot_bytes), 15),
    ]
    words += [op.guarded(word, recorded) for word in into_slot]
    if cursor.address is None:
        words += _to_uniform(Cursor(pointer, room), cursor)
    else:
        moves = ((cursor.room, room), (cursor.base, pointer), (cursor.base + 1, pointer + 1))
        words += [timed(op.add(new, old, 0), 6) for new, old in moves]
    return words + _stamp(cursor, target, entry_clock=clock, entry_ns=timer, empty_pair=empty)


def exit_probe(cursor: Cursor, target: Arch, pairs: Sequence[int]) -> list[int]:
    """The thread is about to end, so any register will do once nothing is reading it."""
    clock, timer = pairs
    if cursor.address is None:
        room = op.from_uniform(clock + 1, cursor.room)
    else:
        room = op.add(clock + 1, cursor.room, 0)
    return [
        *settle(),
        timed(op.read_clock(clock), 2),
        timed(room, 2),
        timed(op.read_global_timer(timer), 6),
        *_stamp(cursor, target, exit_clock=clock, exit_ns=timer),
    ]


def go_probe(cursor: Cursor, target: Arch, pairs: Sequence[int]) -> list[int]:
    """Stamp the end of the wait for the previous launch, in two pairs of dead registers."""
    clock, timer = pairs
    # As after a named barrier, a store that does nothing makes sure that the warp has blocked.
    never = op.guarded(_store(cursor, target, 0, clock), NOT + PT)
    return [
        *settle(),
        timed(never, 2),
        timed(op.read_clock(clock), 2),
        timed(op.move(clock + 1, 0), 2),
        timed(op.read_global_timer(timer), 6),
        *_stamp(cursor, target, go_clock=clock, go_ns=timer),
    ]


def hand_over(old: Cursor, new: Cursor) -> list[int]:
    """Move the warp's place between uniform registers and ordinary ones."""
    if new.address is None:
        return [*settle(), *_to_uniform(old, new)]
    return [
        *settle(),
        timed(op.from_uniform(new.room, old.room), 2),
        timed(op.from_uniform(new.base, old.base), 2),
        timed(op.from_uniform(new.base + 1, old.base + 1), 6),
    ]


def lone_probe(
    target: Arch, layout: Layout, address: int, entry: bool, pairs: Sequence[int] = LONE_PAIRS
) -> list[int]:
    """An entry or exit stamp that finds the warp's header by itself, and so keeps no register
    while the kernel runs. It writes no predicate and no uniform register."""
    thread, other, pointer, clock, timer, empty = pairs
    block = thread + 1
    second = timed(op.read_special(clock + 1, op.SM_ID), 2, writes=0)
    words = [
        *settle(),
        timed(op.read_clock(clock), 2),
        timed(op.read_global_timer(timer), 6),
        second if entry else timed(op.move(clock + 1, 0), 2),
        *_flat_index(thread, other, op.THREAD_ID, layout.block),
        *_flat_index(block, other, op.BLOCK_ID, layout.grid),
        timed(op.read_clock(empty), 2),
        timed(op.read_clock(empty + 1), 2),
        *_move_pair(pointer, address),
        timed(op.shift_right(thread, thread, 5), 6, wait=1),
        timed(op.multiply_add(thread, block, layout.warps, thread), 6),
        timed(op.wide_multiply_add(pointer, thread, HEADER.itemsize), 6),
    ]
    cursor = Cursor(pointer, RZ, address=pointer)
    if entry:
        return words + _stamp(cursor, target, entry_clock=clock, entry_ns=timer, empty_pair=empty)
    return words + _stamp(cursor, target, exit_clock=clock, exit_ns=timer)


def in_outer_warps(
    words: Sequence[int], layout: Layout, pairs: Sequence[int] = LONE_PAIRS, predicate: int = 0
) -> list[int]:
    """Under `outer_warps`, the other warps jump over a lone probe. That takes a predicate."""
    if not layout.outer_warps:
        return [*words]
    thread, other, *_ = pairs
    return [
        *settle(),
        *_flat_index(thread, other, op.THREAD_ID, layout.block),
        timed(op.add(thread, thread, -32), 6, wait=1),
        timed(op.below(predicate, thread, 32 * (layout.warps - 2)), 13),
        timed(op.guarded(op.skip(len(words)), predicate), 5),
        *words,
    ]


def settle(scoreboards: int = ALL_SCOREBOARDS) -> list[int]:
    """A scoreboard shows an instruction two cycles late, so the first NOP waits for nothing."""
    return [timed(op.nop(), 6), timed(op.nop(), 2, wait=scoreboards)]


def _to_uniform(old: Cursor, new: Cursor) -> list[int]:
    return [
        timed(op.to_uniform(new.room, old.room), 2),
        timed(op.to_uniform(new.base, old.base), 2),
        timed(op.to_uniform(new.base + 1, old.base + 1), 15),
    ]


def _flat_index(into: int, scratch: int, special: int, sizes: tuple[int, int, int]) -> list[int]:
    """x + y * width + z * width * height. The result is ready when scoreboard 0 is."""
    words = [timed(op.read_special(into, special), 2, writes=0)]
    for axis, stride in ((1, sizes[0]), (2, sizes[0] * sizes[1])):
        if sizes[axis] > 1:
            words += [
                timed(op.read_special(scratch, special + axis), 2, writes=0),
                timed(op.multiply_add(into, scratch, stride, into), 6, wait=1),
            ]
    return words


def _move_pair(pair: int, value: int) -> list[int]:
    return [timed(op.move(pair, value), 2), timed(op.move(pair + 1, value >> 32), 2)]


def _store(cursor: Cursor, target: Arch, offset: int, pair: int) -> int:
    if cursor.address is None:
        return op.store_pair(cursor.base, RZ, offset, pair)
    return op.store_pair_at(cursor.base, offset, pair, target.zero_uniform)


def _stamp(cursor: Cursor, target: Arch, **pairs: int) -> list[int]:
    stores = (_store(cursor, target, header_offset(name), pairs[name]) for name in pairs)
    return [*(timed(store, 2, reads=0) for store in stores), timed(op.nop(), 2, wait=1)]
