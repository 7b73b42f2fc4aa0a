"""A copy of a binary whose warps pause at random, and whose waits at mbarriers are bounded.

A right kernel's output cannot depend on when its warps get anywhere. Each warp keeps a number that
it took from the clock at entry, and stirs it at each place where it may pause.
"""

import random
from collections.abc import Iterator

from fa4opt.binary import encode as op
from fa4opt.binary import probes
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.delays import LONGEST_STALL, Scratch, registers_at, scratch_at
from fa4opt.binary.encode import timed
from fa4opt.binary.reader import Binary
from fa4opt.binary.registers import Cursor
from fa4opt.binary.rewrite import Edit
from fa4opt.binary.sass import ARRIVALS
from fa4opt.core.errors import BadInput

# One pause in 16 lasts up to 512 laps, which is about ten iterations of an attention's main loop.
DRAW_BITS, LONGEST_LAPS = 13, 512
MOST_TRIES = 2**16
GOLDEN = 0x9E3779B1


def jittered(binary: Binary, pauses: bool = True) -> Cubin:
    """Without `pauses`, only the waits are bounded. Raises `BadInput` if it cannot be spliced."""
    edit, spare, stirs = Edit(binary.roomy, binary.code), binary.spare, random.Random(0)
    if not (cursor := spare.cursor(0)):
        raise BadInput(f"{binary.cubin.name} has no registers to spare")
    edit.prologue = _start(cursor)
    for at in sorted(set(_places(binary))) if pauses else ():
        if scratch := scratch_at(binary, at):
            edit.at[at].before += _pause(scratch, stirs.getrandbits(32) | 1)
    for wait in (each for each in binary.waits.values() if each.kind == "mbarrier"):
        if wait.problem:
            continue  # it only looks at the barrier, or where it ends is not known
        for at in wait.body:
            is_try = binary.code[at].opcode.startswith("SYNCS.PHASECHK")
            if is_try and (scratch := scratch_at(binary, at)):
                edit.at[at].before += _give_up(scratch)
        for at, taken in wait.exits.items():
            again = timed(registers_at(binary, at)[1].move(MOST_TRIES), 8)
            (edit.at[at].if_taken if taken else edit.at[at].after).append(again)
    for zone in spare.crowded:
        for source, onward in zone.crossings:
            old, new = spare.cursor(source), spare.cursor(onward)
            assert old and new
            edit.on_edge(source, onward, probes.hand_over(old, new))
    return edit.apply()


def _places(binary: Binary) -> Iterator[int]:
    """After each wait, and on both sides of each arrival."""
    for wait in binary.waits.values():
        yield from (at for at in wait.resumes(binary.code) if at is not None and at in binary.code)
    for each in binary.code.values():
        if each.opcode.startswith((*ARRIVALS, "BAR.ARV")):
            yield from (each.offset, each.next)


def _start(cursor: Cursor) -> list[int]:
    """Every register is free here."""
    tries, thread = (0, 2) if cursor.address is None else (cursor.base, cursor.room)
    seed = tries + 1
    words = [
        timed(op.read_special(thread, op.THREAD_ID), 2, writes=0),
        timed(op.read_clock(seed), 6),
        timed(op.move(tries, MOST_TRIES), 6),
        timed(op.multiply_add(seed, thread, 1 << 15, seed), 6, wait=1),
        timed(op.multiply_add(seed, seed, GOLDEN, op.RZ), 6),
    ]
    if cursor.address is None:
        words += probes.hand_over(Cursor(tries, tries, address=tries), cursor)
    return words


def _pause(scratch: Scratch, stir: int) -> list[int]:
    laps, seed = scratch.laps, scratch.seed
    draw = seed.add(stir), laps.shift_right(seed, 32 - DRAW_BITS)
    lottery = laps.add(LONGEST_LAPS - 2**DRAW_BITS)
    return [*(timed(word, LONGEST_STALL) for word in (*draw, lottery)), *scratch.loop()]


def _give_up(scratch: Scratch) -> list[int]:
    go_on = timed(op.guarded(op.skip(1), scratch.predicate), 5)
    return [*scratch.tries.count_down(scratch.predicate), go_on, timed(op.trap(), 5)]
