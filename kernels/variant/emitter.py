"""Emits a program's code for all the scores that a thread holds, and does nothing twice.

A thread's scores lie in two lines, at fixed offsets along each. So an index is kept as a sum of
unknowns and a known offset. A comparison then costs one instruction a score, with whatever is the
same along a line worked out once, and a table that is read by distance is read once a distance.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from fa4opt.variants.program import Node, walk

from ..lib import ptx
from . import instructions as do
from .origins import callers
from .parameters import Values
from .rewrites import reach

SUMMED = 2**30  # integers below this may be added in any order, and compared by their difference
_serials = count()


@dataclass(frozen=True, eq=False)
class Atom:
    value: Any
    varies: bool = False  # along a line
    serial: int = field(default_factory=lambda: next(_serials))


class Sum(NamedTuple):
    terms: tuple[tuple[Atom, int], ...]  # each with its factor, in the order of their making
    offset: int = 0

    @staticmethod
    def of(value: Any) -> "Sum":
        return Sum(((Atom(Int32(value)), 1),))

    def after(self, steps: int) -> "Sum":
        return Sum(self.terms, self.offset + steps)

    def plus(self, other: "Sum", times: int) -> "Sum":
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + times * factor
        terms = sorted((each for each in factors.items() if each[1]), key=lambda t: t[0].serial)
        return Sum(tuple(terms), self.offset + times * other.offset)


class Ramp(NamedTuple):
    """A float that is `start + step * offset`. A step of None is 1."""

    start: Atom
    step: Atom | None
    offset: int


Term = Atom | Sum | Ramp
Place = Mapping[str, Term]
NOTHING = Sum(())


def _integer_type(of: Node) -> Any:
    return Int32 if reach(of) < 2**31 else Int64


class Emitter:
    def __init__(self, plan: Any, values: Values, along: str) -> None:
        """`along` is the index that changes along a line."""
        self.parameters, self.values, self.along = plan.parameters, values, along
        self._callers = callers(plan.program)
        self._made: dict[Any, Any] = {}
        self._inside: set[Any] = set()  # indices that are known to lie inside their tensors

    def inner(self, inside: Sequence[Any] = ()) -> "Emitter":
        """For a branch or a loop's body, whose values the code after it cannot use."""
        other = copy(self)
        other._made, other._inside = dict(self._made), {*self._inside, *inside}
        return other

    def hoist(self, root: Node, lines: Sequence[Place], *changing: str) -> None:
        """Work out now what is the same all along these lines."""
        steady = [n for n in walk(root) if not n.inputs & {self.along, "product", *changing}]
        for line in lines:
            seen: dict[Node, Term] = {}
            for each in steady:
                self._term(each, line, seen)

    def value(self, root: Node, place: Place) -> Any:
        return self._atom(self._term(root, place, {})).value

    def bounds(self, root: Node, places: Sequence[Place]) -> tuple[list[Any], list[Boolean]]:
        """The indices that differ along a line only by offsets, and tests of whether all of those
        lie inside their tensors. If they do, `inner` takes them, and reads with no checks."""
        offsets: dict[Any, list[int]] = {}
        for number, axis, index in self._running_indices(root):
            for place in places:
                term = self._term(index, place, {})
                assert isinstance(term, Sum)
                offsets.setdefault((number, axis, term.terms), []).append(term.offset)
        tests = []
        for (number, axis, terms), met in offsets.items():
            start, size = self._atom(Sum(terms)).value, self._table(number).sizes[axis]
            tests.append((start >= -min(met)) & (start < size - max(met)))
        return [(*key, each) for key, met in offsets.items() for each in met], tests

    def _running_indices(self, root: Node) -> Iterator[tuple[int, int, Node]]:
        def runs(of: Node) -> bool:
            if of.op in ("add", "sub", "neg") and reach(of) < SUMMED:
                return all(runs(n) or not n.inputs & {self.along, "product"} for n in of.args)
            return of.op == self.along

        for read in (each for each in walk(root) if each.op == "read"):
            for axis, index in enumerate(read.args):
                if self.along in index.inputs and runs(index):
                    yield read.detail[0], axis, index

    def _once(self, key: Any, make: Any, varies: bool = False) -> Atom:
        if key not in self._made:
            self._made[key] = Atom(make(), varies)
        return self._made[key]

    def _atom(self, term: Term) -> Atom:
        if isinstance(term, Atom):
            return term
        if isinstance(term, Ramp):
            start, step, offset = term.start.value, term.step, Float32(term.offset)
            if step is None:
                return self._once((Ramp, term), lambda: start + offset, True)
            return self._once((Ramp, term), lambda: ptx.fma(step.value, offset, start), True)
        varies = any(atom.varies for atom, _ in term.terms)
        return self._once((Sum, term), lambda: self._add_up(term), varies)

    def _add_up(self, term: Sum) -> Int32:
        if not term.terms:
            return Int32(term.offset)
        if term.offset:
            return self._atom(Sum(term.terms)).value + term.offset
        *rest, (atom, factor) = term.terms
        last = atom.value if factor == 1 else atom.value * factor
        return self._atom(Sum(tuple(rest))).value + last if rest else last

    def _sum(self, term: Term) -> Sum:
        return term if isinstance(term, Sum) else Sum(((self._atom(term), 1),))

    def _term(self, of: Node, place: Place, seen: dict[Node, Term]) -> Term:
        for each in () if of in seen else walk(of):
            if each.op in place:
                seen[each] = place[each.op]
            elif each not in seen:
                make = partial(self._make, each, [seen[arg] for arg in each.args])
                seen[each] = self._callers[each](make) if each in self._callers else make()
        return seen[of]

    def _make(self, of: Node, args: list[Term]) -> Term:
        small = all(n.kind == "int" and reach(n) < SUMMED for n in of.args)
        if of.kind == "int" and small and reach(of) < SUMMED:
            if of.op == "constant":
                return NOTHING.after(of.detail)
            if of.op in ("add", "sub", "neg"):
                first = self._sum(args[0]) if len(args) == 2 else NOTHING
                return first.plus(self._sum(args[-1]), 1 if of.op == "add" else -1)
        if of.op in do.COMPARISONS and small:
            return self._compare(of.op, self._sum(args[0]).plus(self._sum(args[1]), -1))
        if ramp := self._ramp(of, args):
            return ramp
        varies = bool(of.inputs & {self.along, "product"})
        if of.op == "read":
            return self._once((of, *args), lambda: self._read(of, args), varies)
        atoms = [self._atom(each) for each in args]
        return self._once((of, *atoms), lambda: self._compute(of, [a.value for a in atoms]), varies)

    def _compare(self, op: str, difference: Sum) -> Atom:
        """With 0. What varies along a line is on one side, and the rest on the other."""
        varying = tuple(each for each in difference.terms if each[0].varies)
        left = Sum(varying or difference.terms)
        sides = [self._atom(left), self._atom(left.plus(difference, -1))]
        return self._once((op, *sides), lambda: do.COMPARISONS[op](*(s.value for s in sides)), True)

    def _ramp(self, of: Node, args: list[Term]) -> Ramp | None:
        """A distance times a slope takes one instruction a distance, and no conversion."""
        if of.op == "cast" and of.kind == "float" and isinstance(index := args[0], Sum):
            if self.along in of.inputs and not any(atom.varies for atom, _ in index.terms):
                start = self._atom(Sum(index.terms))
                made = self._once(("float", start), lambda: Float32(start.value))
                return Ramp(made, None, index.offset)
        elif of.op == "mul" and of.kind == "float":
            for ramp, factor in (args, args[::-1]):
                steady = isinstance(factor, Atom) and not factor.varies
                if isinstance(ramp, Ramp) and ramp.step is None and steady:
                    step = self._atom(factor)
                    return Ramp(self._product(ramp.start, step), step, ramp.offset)
        return None

    def _product(self, a: Atom, b: Atom) -> Atom:
        return self._once(("product", a, b), lambda: a.value * b.value)

    def _compute(self, of: Node, args: list[Any]) -> Any:
        if of.kind == "int":
            return _integer_type(of)(self._integer(of, args))
        own = Float32 if of.kind == "float" else Boolean
        if not of.args:
            return own(of.detail) if of.op == "constant" else self._number(of)
        if of.op in do.COMPARISONS:
            return do.COMPARISONS[of.op](*self._alike(of.args, args))
        if of.op == "cast":
            return Float32(Int32(args[0]) if of.args[0].kind == "bool" else args[0])
        if of.op == "round":
            return Float32(do.STORED[of.detail](args[0]))
        return own((do.ON_FLOATS if own is Float32 else do.ON_BOOLS)[of.op](*args))

    def _integer(self, of: Node, args: list[Any]) -> Any:
        if not of.args:
            return of.detail if of.op == "constant" else self._number(of)
        if of.op in ("cast", "wrap"):
            return args[0] if of.op == "cast" else do.STORED[of.detail](args[0])
        return do.ON_INTEGERS[of.op](*self._alike((*of.args, of), args))

    def _alike(self, nodes: Sequence[Node], args: list[Any]) -> list[Any]:
        """The integers among them, in the widest type of any of these nodes."""
        types = [_integer_type(each) for each in nodes if each.kind == "int"]
        widest = Int64 if Int64 in types else Int32
        return [widest(a) if n.kind == "int" else a for n, a in zip(nodes, args, strict=False)]

    def _number(self, of: Node) -> Any:
        return self.parameters.number(self.values, of.detail)

    def _table(self, number: int) -> Any:
        return self.parameters.table(self.values, number)

    def _read(self, of: Node, indices: list[Term]) -> Any:
        (number, stored), offset = of.detail, 0
        address = self._once(("start", number), lambda: self._table(number).address)
        for axis, index in enumerate(indices):
            if isinstance(index, Sum) and (number, axis, *index) in self._inside:
                if axis == len(indices) - 1:
                    index, offset = Sum(index.terms), index.offset
                at = self._atom(index)
            else:
                at = self._clamped(self._atom(index), number, axis)
            address = self._advanced(address, at, number, axis)
        found = do.load(address.value, stored, offset)
        if of.kind == "bool":
            return found != 0
        return (Float32 if of.kind == "float" else _integer_type(of))(found)

    def _clamped(self, index: Atom, number: int, axis: int) -> Atom:
        """A negative index counts from the end, and any that is outside reads the last element."""

        def make() -> Int32:
            value = index.value
            size = type(value)(self._table(number).sizes[axis])
            wrapped = do.as_unsigned(ptx.select(value < 0, value + size, value))
            last = do.as_unsigned(size - 1)
            return Int32(ptx.select(wrapped < last, wrapped, last))

        return self._once(("clamped", index, number, axis), make)

    def _advanced(self, address: Atom, index: Atom, number: int, axis: int) -> Atom:
        step = self._table(number).steps[axis]
        return self._once((address, index, axis), lambda: address.value + Int64(index.value) * step)
