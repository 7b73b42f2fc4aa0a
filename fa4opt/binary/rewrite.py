"""Inserts instructions into a cubin, and proves by disassembly that the rest is as it was."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from fa4opt.binary import encode as op
from fa4opt.binary.cubin import GROWTH_STEP, Cubin
from fa4opt.binary.encode import INSTRUCTION
from fa4opt.binary.flow import Code, failed_checks
from fa4opt.binary.sass import Instruction, disassemble
from fa4opt.core.errors import BadInput, RunFailed

_RELATIVE = ("BRA", "BSSY", "CALL", "WARPSYNC")
_FROM_START = ("BRX", "BRXU", "RET")  # they add a register to the kernel's first address
_JUMPS = ("BRX", "BRXU", "CALL", "JMP", "JMX", "JMXU", "LEPC", "RET")
MAX_CALL_SETUP = 32  # instructions between a call and the move of its return address


@dataclass
class Insertion:
    """Words to put around one instruction. A branch to that instruction lands on `before`."""

    before: list[int] = field(default_factory=list)
    if_taken: list[int] = field(default_factory=list)  # run only when its guard holds
    after: list[int] = field(default_factory=list)  # run when it falls through
    bypassed_from: set[int] = field(default_factory=set)  # branches that land past `before`
    stall: int | None = None  # in place of its own, when `after` makes up the rest


class Edit:
    def __init__(self, cubin: Cubin, code: Code) -> None:
        # A failed check never comes back. Its return address is a distance that nothing changes.
        fatal = failed_checks(code)
        returns = {at for at, each in code.items() if each.name == "LEPC" and each.next in fatal}
        self._unchanged = fatal | returns
        for each in (each for at, each in code.items() if at not in self._unchanged):
            if ("`" in each.operands or each.name in _JUMPS) and not _can_follow(code, each):
                raise BadInput(
                    f"{cubin.name} cannot be spliced: it has {each.opcode} at {each.offset:#x}, "
                    "whose target cannot be followed"
                )
        cubin.require_movable()
        calls = (each for at, each in code.items() if each.name == "CALL" and at not in fatal)
        self._returns = {_return_move(cubin, code, call): call.offset for call in calls}
        self._cubin, self._code = cubin, code
        self.prologue: list[int] = []
        self.at: defaultdict[int, Insertion] = defaultdict(Insertion)
        self.landing: dict[int, int] = {}  # once applied: where each instruction's `before` starts

    def on_edge(self, source: int, target: int, words: list[int]) -> None:
        """Run `words` on the way from one instruction to another."""
        each = self._code[source]
        if each.name == "BRA" and each.target == target:
            self.at[source].if_taken += words
        if each.next == target:
            self.at[source].after += words

    def apply(self, check: bool = True) -> Cubin:
        """The check takes a second. Leave it out only for a part of an edit that has passed it."""
        words = list(self.prologue)
        moved, landing, bypass = {}, {}, {}
        for offset, each in self._code.items():
            insertion = self.at.get(offset) or Insertion()
            landing[offset] = len(words) * INSTRUCTION
            _insert(words, insertion.before)
            bypass[offset] = len(words) * INSTRUCTION
            if insertion.if_taken and each.name == "BRA" and each.operands != "`":
                # Its condition is an operand, so a copy of it makes the choice.
                skip = op.timed(op.skip(len(insertion.if_taken)), 5)
                _insert(words, [op.retarget(each.word, each.name, 0, 2 * INSTRUCTION), skip])
            elif insertion.if_taken and each.guard:
                skip = op.guarded(op.skip(len(insertion.if_taken)), op.guard_of(each.word) ^ op.NOT)
                _insert(words, [op.timed(skip, 5, wait=op.wait_mask(each.word))])
            _insert(words, insertion.if_taken)
            moved[offset] = len(words) * INSTRUCTION
            stall = insertion.stall
            words.append(op.with_stall(each.word, stall) if stall else each.word)
            _insert(words, insertion.after)

        targets = {}
        for offset, each in self._code.items():
            if each.target is not None:
                past = each.target in self.at and offset in self.at[each.target].bypassed_from
                targets[offset] = (bypass if past else landing)[each.target]
                if each.name in _FROM_START:
                    targets[offset] = 0
                index = moved[offset] // INSTRUCTION
                if offset not in self._unchanged:
                    words[index] = op.retarget(
                        words[index], each.name, moved[offset], targets[offset]
                    )
        expected = dict(self._code)
        for move, call in self._returns.items():
            index, back = moved[move] // INSTRUCTION, moved[call] + INSTRUCTION
            words[index] = op.with_immediate(words[index], back)
            register = expected[move].operands.partition(",")[0]
            expected[move] = replace(expected[move], operands=f"{register}, {back:#x}")

        words += padding((len(self._code) - len(words)) % (GROWTH_STEP // INSTRUCTION))
        code = b"".join(word.to_bytes(INSTRUCTION, "little") for word in words)
        result = self._cubin.with_code(code, moved, landing)
        self.landing = landing
        if not check:
            return result
        new = disassemble(result)
        for offset, old in expected.items():
            found, table = new[moved[offset]], tuple(landing[target] for target in old.table)
            wanted = (old.guard, old.opcode, old.operands, targets.get(offset), table)
            if (found.guard, found.opcode, found.operands, found.target, found.table) != wanted:
                raise RunFailed(
                    f"splicing changed {old.opcode} {old.operands} at {offset:#x} "
                    f"into {found.opcode} {found.operands}"
                )
        return result


def padding(instructions: int) -> list[int]:
    return [op.timed(op.nop(), 1)] * instructions


def shifted(cubin: Cubin, code: Code, instructions: int) -> Cubin:
    """The same kernel at another alignment."""
    edit = Edit(cubin, code)
    edit.prologue = padding(instructions)
    return edit.apply()


def _can_follow(code: Code, each: Instruction) -> bool:
    """Whether its target is known, and held in the bits that `retarget` writes."""
    if each.target is None or each.target not in code:
        return False
    known = each.target == 0 if each.name in _FROM_START else each.name in _RELATIVE
    return known and op.retarget(each.word, each.name, each.offset, each.target) == each.word


def _return_move(cubin: Cubin, code: Code, call: Instruction) -> int:
    """A caller puts the offset to return to in a register, as a plain number."""
    setup = range(max(0, call.offset - MAX_CALL_SETUP * INSTRUCTION), call.offset, INSTRUCTION)
    back = f", {call.next:#x}"
    moves = [at for at in setup if code[at].opcode == "MOV" and code[at].operands.endswith(back)]
    if len(moves) != 1:
        raise BadInput(
            f"{cubin.name} cannot be spliced: the return address of the call at "
            f"{call.offset:#x} cannot be found"
        )
    return moves[0]


def _insert(words: list[int], more: list[int]) -> None:
    if more and words:
        words[-1] = op.without_reuse(words[-1])  # the operand cache will not survive
    words += more
