"""Losses that one line of source causes, each with the gain to expect from putting it right."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from fa4opt.binary.program import MERGE, other_side
from fa4opt.binary.work import slowness
from fa4opt.trace.executed import Executed, Op, Span, place_of
from fa4opt.trace.findings import Kind, Loss
from fa4opt.trace.lanes import OPEN_BARRIER_CYCLES
from fa4opt.trace.sensitivity import SourcePlace
from fa4opt.trace.signals import signals_of
from fa4opt.trace.source import Part
from fa4opt.trace.stakes import Stakes
from fa4opt.trace.surplus import CONTENTION, Task, surplus

LEAST = 0.005  # of the launch, that a finding must be likely to win
BESIDE_STALL = 1.35  # in place of `CONTENTION`, since the other warps stall there too
HELD_CYCLES = 100  # a shorter wait or delay is the usual friction
SERIAL_STEPS = 8  # with fewer, each may be a whole product
REPEATED = 1.5  # passes for each visit, from which code is a loop of its own
_SPILLS = ("LDL", "STL")
_UNITS: dict[Part, str] = {"loop": "an iteration", "outside": "a tile outside the loop"}


def culprits(roles: Mapping[str, Executed], stakes: Stakes, task: Task) -> Iterator[Loss]:
    found: list[Loss] = []
    for ran in roles.values():
        search = _Search(ran, roles, stakes)
        own = {part: [*search.slow_code(part)] for part in ran.parts}
        if ran.computes and not stakes.memory_bound:
            for part in ran.parts:
                own[part] += search.surplus(part, task)
            own["loop"] += (*search.early_waits(), *search.early_meetings())
            for serial in search.serial_products():
                own["loop"] = _behind_serial(own["loop"], serial)
            own["loop"] += search.late_signals()
        found += (loss for losses in own.values() for loss in losses)
    best: dict[SourcePlace | None, Loss] = {}
    for loss in sorted(found, key=lambda each: -(each.likely or 0)):
        best.setdefault(loss.source, loss)
    return (loss for loss in best.values() if (loss.likely or 0) >= LEAST)


def _behind_serial(suspects: Sequence[Loss], serial: Loss) -> list[Loss]:
    """One line in a loop can make the compiler serialize all its products."""
    if not suspects:
        return [serial]
    first, *others = sorted(suspects, key=lambda each: -(each.likely or 0))
    if (first.likely or 0) < LEAST:
        return [serial]
    both = first._replace(
        evidence=f"{first.evidence} It may also be why this loop's products are serial, which "
        "these gains include.",
        share=max(first.share, serial.share),
        likely=1 - (1 - (first.likely or 0)) * (1 - (serial.likely or 0)),
    )
    return [both, serial, *others]


class _Search:
    def __init__(self, ran: Executed, roles: Mapping[str, Executed], stakes: Stakes) -> None:
        self._ran, self._roles, self._stakes, self._name = ran, roles, stakes, ran.role.name

    def _loss(
        self,
        named: tuple[Kind, str],
        evidence: str,
        source: SourcePlace | None,
        shares: tuple[float, float],
        *keys: int,
    ) -> Loss:
        spans = tuple((self._name, key) for key in keys)
        return Loss(*named, shares[0], evidence, source, shares[1], spans)

    def surplus(self, part: Part, task: Task) -> Iterator[Loss]:
        for each in surplus(self._ran, part, task):
            mix = ", ".join(f"{n:,.0f} {name}" for name, n in each.opcodes.items())
            evidence = (
                f"In {_UNITS[part]}, a {self._name} runs {mix} beyond what plain attention needs. "
                f"They take {each.cycles:,.0f} cycles."
            )
            named: tuple[Kind, str] = "surplus", next(iter(each.opcodes))
            spills = self._spills(part) if "STL" in each.opcodes and named[1] not in _SPILLS else 0
            if spills:
                evidence += f" Its values spill, and spills cost {spills:,.0f} more."
            shares = self._stakes.of(self._ran, part, each.cycles + spills)
            yield self._loss(named, evidence, place_of(each.line), shares, *each.keys)

    def _spills(self, part: Part) -> float:
        held = filter(None, map(self._slowest, self._ran.parts[part]))
        return sum(cycles for _, op, cycles in held if op.name in _SPILLS)

    def slow_code(self, part: Part) -> Iterator[Loss]:
        """Stretches that take long for what they issue, and hold an instruction that explains it.
        Waits for the role's own copies count too."""
        for span in self._ran.parts[part]:
            if found := self._own_copy(span, part) or self._slowest(span):
                what, op, cycles = found
                trips = op.passes / span.visits
                loop = _closing_branch(span, op) if trips > REPEATED else None
                often = f" in each of {trips:.0f} trips round a loop" if loop else ""
                evidence = (
                    f"In {_UNITS[part]}, the {self._name} is held up for {cycles:,.0f} cycles "
                    f"in {span.kind.name}, by {what} ({op.opcode}){often}."
                )
                if span.kind.name == MERGE and self._stakes.memory_bound:
                    shares = self._stakes.at_the_end(cycles / span.visits)
                else:
                    shares = self._stakes.of(self._ran, part, cycles)
                source = self._ran.place((loop or op).offset)
                cause = what.removeprefix("a ").removeprefix("an ")
                yield self._loss(("latency", cause), evidence, source, shares, span.key)

    def _slowest(self, span: Span) -> tuple[str, Op, float] | None:
        """Every use of a fence or a sleep stalls. Loads in one run of code share one trip."""
        slow = [op for op in span.ops if slowness(op.opcode) and op.passes >= span.visits / 2]
        excess = span.cycles - CONTENTION * span.issue - span.visits * span.kind.tensor
        if not slow or excess < HELD_CYCLES * span.visits:
            return None
        op = max(slow, key=lambda op: (op.passes, op.name in ("MEMBAR", "NANOSLEEP"), op.offset))
        return str(slowness(op.opcode)), op, excess + (CONTENTION - BESIDE_STALL) * span.issue

    def _own_copy(self, span: Span, part: Part) -> tuple[str, Op, float] | None:
        if not span.ops or span.cycles < HELD_CYCLES * span.visits:
            return None
        if span.kind.wait == "store" and self._ran.computes:
            return "a wait for its store", span.ops[0], span.cycles
        waits = {each.kind.name for each in self._ran.parts[part]}
        if span.kind.wait == "mbarrier" and not self._ran.computes:
            fills = not span.kind.name.endswith(" slot") and other_side(span.kind.name) in waits
            return ("a wait for its own load", span.ops[0], span.cycles) if fills else None
        return None

    def serial_products(self) -> Iterator[Loss]:
        """Where ptxas cannot keep a product's registers apart, it waits after each of its steps."""
        waits = [span for span in self._ran.parts["loop"] if span.kind.wait == "product"]
        steps = [op for op in self._ran.ops("loop") if op.name.endswith("GMMA")]
        if len(waits) >= len(steps) >= SERIAL_STEPS:
            cycles = sum(span.cycles for span in waits)
            evidence = (
                f"A {self._name} waits after each of an iteration's {len(steps)} WGMMAs, for "
                f"{cycles:,.0f} cycles in all. The compiler does that when it is short of "
                "registers, or cannot tell that an accumulator is left alone while a product runs."
            )
            # Meanwhile the others wait for their turn, for a part of which it would run anyway.
            turns = sum(e.cycles for e in self._ran.parts["loop"] if e.kind.wait == "barrier")
            shares = self._stakes.of(self._ran, "loop", cycles + turns / len(self._ran.lanes))
            source, keys = self._ran.heaviest(waits), (span.key for span in waits)
            yield self._loss(("order", "serial products"), evidence, source, shares, *keys)

    def early_waits(self) -> Iterator[Loss]:
        """Waits for a product, ahead of work that does not use its result."""
        lap = self._ran.parts["loop"]
        for index, wait in enumerate(lap):
            if wait.kind.wait != "product" or wait.cycles < HELD_CYCLES or not wait.ops:
                continue
            around = lap[index + 1 :] + lap[:index]
            if (free := _independent(around, wait.ops[0])) >= HELD_CYCLES:
                evidence = (
                    f"A {self._name} spends {wait.cycles:,.0f} cycles an iteration at "
                    f"{wait.kind.name}, though the next {free:,.0f} cycles of its work do not "
                    "use that product."
                )
                shares = self._stakes.of(self._ran, "loop", min(wait.cycles, free))
                source = self._ran.place(wait.ops[0].offset)
                yield self._loss(("order", "early wait"), evidence, source, shares, wait.key)

    def early_meetings(self) -> Iterator[Loss]:
        """Waits for what the role's other warps share, ahead of products of a warp's own data."""
        lap = self._ran.parts["loop"]
        for index, wait in enumerate(lap):
            # For a part of that time, another warpgroup has the tensor core anyway.
            lost = (wait.cycles - OPEN_BARRIER_CYCLES) / len(self._ran.lanes)
            if wait.kind.wait != "mbarrier" or not wait.ops or wait.kind.name.endswith(" slot"):
                continue
            arrivals = [
                e.op for e in signals_of(wait, self._ran, self._roles) if e.ran is self._ran
            ]
            around = [op for span in lap[index + 1 :] + lap[:index] for op in span.ops]
            since = [*takewhile(lambda op: "MMA" not in op.name, reversed(around))]
            own = takewhile(_from_registers, (op for op in around if "MMA" in op.name))
            products = sum("gsb0" in op.text for op in own)
            if products and lost > 0 and any(op in since for op in arrivals):
                evidence = (
                    f"A {self._name} spends {wait.cycles:,.0f} cycles an iteration at "
                    f"{wait.kind.name}, straight after its own arrival there. It could first issue "
                    f"the next {'product' if products == 1 else f'{products} products'}, whose "
                    "left side is in its own registers."
                )
                shares = self._stakes.of(self._ran, "loop", lost)
                source = self._ran.place(wait.ops[0].offset)
                yield self._loss(("order", "early wait"), evidence, source, shares, wait.key)

    def late_signals(self) -> Iterator[Loss]:
        """Slots and turns that are handed over long after the last product that needs them."""
        for waiter in self._roles.values():
            for wait in waiter.parts["loop"]:
                name, turn = wait.kind.name, wait.kind.wait == "barrier"
                if not turn and (waiter.computes or not name.endswith(" slot")):
                    continue
                lost = wait.cycles if turn else self._stakes.starved(other_side(name))
                for signal in signals_of(wait, waiter, self._roles):
                    after = "HGMMA" if turn else "WARPGROUP.DEPBAR"
                    delay = signal.since(after) if signal.ran is self._ran else 0
                    if delay < 2 * HELD_CYCLES:
                        continue
                    evidence = (
                        f"A {self._name} ends {name} {delay:,.0f} cycles after its last product "
                        f"{'is issued' if turn else 'is done'}. That costs {lost:,.0f} cycles an "
                        f"iteration at {name if turn else other_side(name)}."
                    )
                    shares = self._stakes.of(self._ran, "loop", lost)
                    cause = "late turn" if turn else "late release"
                    source = self._ran.place(signal.op.offset)
                    yield self._loss(("order", cause), evidence, source, shares, signal.span.key)


def _from_registers(product: Op) -> bool:
    return product.text.split(", ")[1].startswith("R")


def _closing_branch(span: Span, op: Op) -> Op | None:
    later = (each for each in span.ops if each.name == "BRA" and each.offset > op.offset)
    return next((each for each in later if int(each.text.split()[-1], 16) <= op.offset), None)


def _independent(around: Sequence[Span], wait: Op) -> float:
    """The cycles from a wait for a product to the first use of its result. `around` is the rest of
    the loop, from the wait on."""
    groups = [op for span in around for op in span.ops if "gsb0" in op.text and "MMA" in op.name]
    left = int(wait.text.split()[-1], 16)
    if left >= len(groups) or not (shape := re.search(r"x(\d+)x\S+ R(\d+)", groups[~left].text)):
        return 0
    result, cycles = range(int(shape[2]), int(shape[2]) + int(shape[1]) // 2), 0.0
    for span in (each for each in around if not each.kind.site):
        for op in span.ops:
            if "MMA" in op.name or any(int(n) in result for n in re.findall(r"\bR(\d+)", op.text)):
                return cycles
            cycles += min(CONTENTION, span.cycles / span.issue) * op.issue
    return cycles
