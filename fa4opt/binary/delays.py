"""Delays of a known number of cycles, for `whatif`.

Every delay is one cache line of instructions, whatever its length. So the code after it keeps its
alignment, and a delay of zero cycles is the control for the others at its place. A short delay is
made of stall counts alone. A long one is a counted loop, which issues three instructions a lap.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fa4opt.binary import encode as op
from fa4opt.binary.encode import INSTRUCTION, NOT, PT, timed
from fa4opt.binary.flow import reach
from fa4opt.binary.reader import Binary
from fa4opt.binary.rewrite import Edit

WORDS = 8
LONGEST_STALL = 15
LAP_CYCLES = 41  # two stalls and a taken branch
LOOP_CYCLES = 43  # of a loop that ends after its first lap, with the start of its count
_SET_PREDICATES = ("FSETP", "ISETP", "PLOP3", "SYNCS")  # their first operand is only written


class Register(NamedTuple):
    """A uniform register or an ordinary one, with the instructions that delays need of it."""

    number: int
    zero: int | None  # URZ, if it is uniform

    def move(self, value: int) -> int:
        return (op.move if self.zero is None else op.uniform_move)(self.number, value)

    def add(self, value: int) -> int:
        if self.zero is None:
            return op.add(self.number, self.number, value)
        return op.uniform_add(self.number, value, self.zero)

    def shift_right(self, source: "Register", bits: int) -> int:
        if self.zero is None:
            return op.shift_right(self.number, source.number, bits)
        return op.uniform_shift_right(self.number, source.number, bits, self.zero)

    def count_down(self, predicate: int) -> list[int]:
        """Take one off, and set the predicate if any is left."""
        test = op.positive(predicate, self.number, uniform=self.zero is not None)
        return [timed(self.add(-1), LONGEST_STALL), timed(test, LONGEST_STALL)]


class Scratch(NamedTuple):
    """What may be overwritten at some place."""

    laps: Register
    tries: Register
    seed: Register
    predicate: int

    def loop(self) -> list[int]:
        back = op.guarded(op.skip(-3), self.predicate)
        return [*self.laps.count_down(self.predicate), timed(back, 5)]


class Delay(NamedTuple):
    words: list[int]
    cycles: int  # beyond those of a delay of zero


def registers_at(binary: Binary, at: int) -> list[Register]:
    """Those of the probes' cursor, which the kernel never touches. It may have none."""
    if not (cursor := binary.spare.cursor(at)):
        return []
    zero = binary.target.zero_uniform if cursor.address is None else None
    return [Register(number, zero) for number in (cursor.room, cursor.base, cursor.base + 1)]


def scratch_at(binary: Binary, at: int) -> Scratch | None:
    predicate = next((n for n in range(PT) if _is_dead(binary, f"P{n}", at)), None)
    if predicate is None or not (registers := registers_at(binary, at)):
        return None
    laps, tries, seed = registers
    return Scratch(laps, tries, seed, predicate)


def _is_dead(binary: Binary, predicate: str, start: int) -> bool:
    """Whether every way on from `start` sets it before anything may read it."""
    mention = re.compile(rf"\b(?:{predicate}|PR)\b")

    def minds(at: int) -> bool:
        each = binary.code[at]
        return each.name in ("CALL", "RET") or bool(mention.search(f"{each.guard} {each.operands}"))

    def sets(at: int) -> bool:
        each = binary.code[at]
        result, _, sources = each.operands.partition(",")
        plain = each.name in _SET_PREDICATES and not each.guard
        return plain and result == predicate and not mention.search(sources)

    return all(map(sets, filter(minds, reach(binary.graph.succ, [start], minds))))


def delay(cycles: int, scratch: Scratch, zero: int, after_barrier: bool = False) -> Delay:
    """As near to that many cycles as can be had. `zero` is URZ."""
    words = _fence(zero) if after_barrier else []
    room = WORDS - len(words)
    spent = -room  # what a delay of zero takes
    if cycles > room * (LONGEST_STALL - 1):
        laps = (cycles - spent - LOOP_CYCLES) // LAP_CYCLES
        words += [timed(scratch.laps.move(1 + laps), 8), *scratch.loop()]
        spent += LOOP_CYCLES + laps * LAP_CYCLES
    for left in range(WORDS - len(words), 0, -1):
        stall = max(1, min(LONGEST_STALL, (cycles - spent) // left))
        words.append(timed(op.nop(), stall))
        spent += stall
    return Delay(words, spent)


def _fence(zero: int) -> list[int]:
    """A warp blocks on BAR.SYNC only at its next memory instruction; this one does nothing."""
    return [timed(op.nop(), 5), timed(op.guarded(op.store_pair_at(0, 0, 0, zero), NOT + PT), 1)]


class Delayed:
    """Makes the copies of a binary that have a delay ahead of one of these instructions."""

    def __init__(self, binary: Binary, scratches: dict[int, Scratch]) -> None:
        self._binary, self._scratches = binary, scratches
        self._edit({at: self._delay(at, 10 * LAP_CYCLES) for at in scratches}).apply()

    def copies(self, at: int, lengths: Sequence[int]) -> list[tuple[int, bytes]]:
        """For each length, the cycles that it comes to and its cubin."""
        edit = self._edit({at: self._delay(at, 0)})
        cubin, copies = edit.apply(check=False), []
        start = cubin.data.index(cubin.code) + edit.landing[at]
        for words, cycles in (self._delay(at, length) for length in lengths):
            code = b"".join(word.to_bytes(INSTRUCTION, "little") for word in words)
            copies.append((cycles, cubin.data[:start] + code + cubin.data[start + len(code) :]))
        return copies

    def _delay(self, at: int, cycles: int) -> Delay:
        binary = self._binary
        barrier = any(binary.code[each].name == "BAR" for each in binary.graph.pred[at])
        return delay(cycles, self._scratches[at], binary.target.zero_uniform, barrier)

    def _edit(self, delays: dict[int, Delay]) -> Edit:
        edit = Edit(self._binary.roomy, self._binary.code)
        retries = {at: wait.body for wait in self._binary.waits.values() for at in wait.heads}
        for at, each in delays.items():
            edit.at[at].before, edit.at[at].bypassed_from = each.words, retries.get(at, set())
        return edit
