"""How a call's captured numbers and tensors reach a launch: as a row of scalars."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from fa4opt.variants.program import Captured, Node, walk

Values = tuple[Any, ...]
ELEMENT_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "float16": 2, "bfloat16": 2}
ELEMENT_BYTES |= {"int32": 4, "float32": 4, "int64": 8, "float64": 8}


class Table(NamedTuple):
    address: Any
    sizes: Values
    steps: Values  # in bytes; the last is the size of an element


class Parameters:
    """Those that some nodes read. The row starts with the two that number the requests."""

    def __init__(self, *roots: Node) -> None:
        nodes = list(walk(*roots))
        self.numbers = {n.detail: n for n in nodes if n.op in ("number", "wide")}
        self.reads = {n.detail[0]: n for n in nodes if n.op == "read"}
        self._starts, at = {}, 2 + len(self.numbers)
        for number, read in self.reads.items():
            self._starts[number], at = at, at + max(1, 2 * len(read.args))

    def types(self) -> Iterator[str]:
        """The DSL's name for the type of each scalar."""
        yield from ("Int32", "Int32")
        for each in self.numbers.values():
            yield "Float32" if each.kind == "float" else "Int64" if each.op == "wide" else "Int32"
        for read in self.reads.values():
            yield from ("Int64", *["Int32"] * len(read.args), *["Int64"] * (len(read.args) - 1))

    def values(self, captured: Captured) -> Values:
        """The tensors must be contiguous along their last axis."""
        row = [captured.skipped, captured.halvings, *(captured.numbers[n] for n in self.numbers)]
        for number in self.reads:
            tensor = captured.tensors[number]
            steps = (stride * tensor.element_size() for stride in tensor.stride()[:-1])
            row += (tensor.data_ptr(), *tensor.shape, *steps)
        return tuple(row)

    def request(self, values: Values, number: Any) -> Any:
        """What the functions get as `b`."""
        return (number - values[0]) >> values[1]

    def number(self, values: Values, number: int) -> Any:
        return values[2 + list(self.numbers).index(number)]

    def table(self, values: Values, number: int) -> Table:
        read, at = self.reads[number], self._starts[number]
        middle, end = at + 1 + len(read.args), at + 2 * len(read.args)
        steps = *values[middle:end], ELEMENT_BYTES[read.detail[1]]
        return Table(values[at], values[at + 1 : middle], steps)


parameters_of = cache(Parameters)
