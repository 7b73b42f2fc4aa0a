"""What a user's function computes with while it is traced: values that stand for graph nodes."""

import linecache
import sys
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from traceback import walk_stack
from typing import Any, NoReturn

import torch

from fa4opt.core.errors import BadInput
from fa4opt.variants.program import LONGEST, Kind, Node, Origin, constant, node

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
READABLE = {
    getattr(torch, name): name for name in (*_INTEGERS, "float16", "bfloat16", "float32", "float64")
}
DTYPES: dict[Kind, torch.dtype] = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
OPERATIONS: dict[str, Callable[..., Any]] = {}  # by PyTorch's names; `operations.py` fills it in

_LIBRARIES = (str(Path(__file__).parents[1]) + "/", str(Path(torch.__file__).parent))


def refuse(what: str) -> NoReturn:
    file, number, text = _users_line()
    raise BadInput(f"fa4opt cannot compile {what}, at {file}:{number}{text and f': {text}'}")


def _users_line() -> Origin:
    places = [(frame.f_code.co_filename, number) for frame, number in walk_stack(sys._getframe())]
    file, number = next((each for each in places if not each[0].startswith(_LIBRARIES)), places[-1])
    return file, number, linecache.getline(file, number).strip()


def _note_origin(top: Node, line: Origin, origins: dict[Node, Origin]) -> None:
    if top not in origins:
        origins[top] = line
        for each in top.args:
            _note_origin(each, line, origins)


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype not in READABLE:
        refuse(f"values of type {dtype}")
    return "bool" if dtype is torch.bool else "float" if dtype.is_floating_point else "int"


class Trace:
    """The numbers and tensors that have been met so far. Each use of a number is one of its own,
    so that the program does not depend on which of them are equal."""

    def __init__(self, device: torch.device, origins: dict[Node, Origin] | None = None) -> None:
        """`origins` is told which line first needs each node."""
        self.device, self.origins = device, origins
        self.numbers: list[int | float] = []
        self.tensors: list[torch.Tensor] = []
        self._has_gradients = torch.is_grad_enabled()

    def apply(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The slope comes from the operations, so nothing else may have a say in it."""
        made = operation(self, *args, **kwargs)
        hidden = self._has_gradients and not torch.is_grad_enabled()
        if hidden and type(made) is Value and "score" in made.node.inputs:
            refuse("a score's use in an autograd.Function or under no_grad. Use `detach`")
        return made

    def value(self, given: Any) -> "Value":
        if type(given) is Value:
            return given
        if isinstance(given, (torch.Tensor, Rows)):
            return self._scalar(given)
        if isinstance(given, bool):
            return Value(self, node("ne", "bool", self.value(int(given)).node, constant(0)))
        if isinstance(given, (int, Integral)):
            if not -(2**63) <= (whole := int(given)) < 2**63:
                refuse(f"the integer {given}, which does not fit in 64 bits")
            return self._number("number" if abs(whole) <= LONGEST else "wide", "int", whole)
        if isinstance(given, (float, Real)):
            return self._number("number", "float", float(given))
        refuse(f"an operand of type {type(given).__name__}")

    def _number(self, op: str, kind: Kind, number: int | float) -> "Value":
        self.numbers.append(number)
        return Value(self, node(op, kind, detail=len(self.numbers) - 1), weak=True)

    def _scalar(self, given: Any) -> "Value":
        if isinstance(given, Rows) or given.numel() != 1:
            refuse("a whole tensor as an operand. Index it down to one element")
        if given.device != self.device and given.is_cpu and not given.requires_grad:
            return self.value(given.item())
        return self.read(given, [0] * given.ndim)

    def read(self, tensor: torch.Tensor, indices: list[Any]) -> "Value":
        if not tensor.numel():
            refuse("a read of an empty tensor")
        nodes = [self._index(*pair) for pair in zip(indices, tensor.shape, strict=True)]
        number = next((n for n, known in enumerate(self.tensors) if known is tensor), None)
        if number is None:
            number = len(self.tensors)
            self.tensors.append(tensor)
        kind = kind_of(tensor.dtype)
        made = node("read", kind, *nodes, detail=(number, READABLE[tensor.dtype]))
        return Value(self, made, tensor.dtype if kind == "int" else None)

    def _index(self, given: Any, size: int) -> Node:
        if isinstance(given, int) and not -size <= given < size:
            refuse(f"the index {given}, for an axis of {size}")
        if (index := self.value(given).node).kind != "int":
            refuse(f"an index of type {index.kind}")
        return index


def _dispatch(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function is torch.Tensor.where:  # its first two are the other way round
        args = args[1], args[0], *args[2:]
    name = function.__name__.split(".")[0]  # as in torch.ops.aten.add.Tensor
    return _apply(name, *args, **kwargs or {})


def _apply(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if (operation := OPERATIONS.get(name.strip("_") if name[0] == "_" else name)) is None:
        refuse(f"`{name}`")
    indices = args[1] if len(args) > 1 and type(args[1]) in (tuple, list) else ()
    given = (*args, *kwargs.values(), *indices)
    trace = next(each.trace for each in given if type(each) in (Value, Rows))
    try:
        return trace.apply(operation, *args, **kwargs)
    except TypeError:
        refuse(f"`{name}` with these arguments")


class Rows:
    """A captured tensor, of which only the first axes have been indexed."""

    __torch_function__ = classmethod(_dispatch)  # type: ignore[var-annotated]

    def __init__(self, trace: Trace, tensor: torch.Tensor, indices: list[Any]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, index: Any) -> "Rows | Value":
        indices = [*self.indices, *(index if isinstance(index, (tuple, list)) else [index])]
        if len(indices) > self.tensor.ndim:
            refuse(f"{len(indices)} indices into a tensor with {self.tensor.ndim} axes")
        if len(indices) < self.tensor.ndim:
            return Rows(self.trace, self.tensor, indices)
        return self.trace.read(self.tensor, indices)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse(f"`{name}` of a whole row of a tensor")

    def __matmul__(self, other: Any) -> NoReturn:
        refuse("`@`")


class Value:
    """Behaves as a tensor with no axes. A weak one, which is a number, takes the other's type."""

    __slots__ = ("dtype", "node", "trace", "weak")
    __torch_function__ = classmethod(_dispatch)  # type: ignore[var-annotated]
    __array_ufunc__ = None  # so that NumPy's numbers leave an operator to this class
    shape, ndim = torch.Size(), 0

    def __init__(
        self, trace: Trace, node: Node, dtype: torch.dtype | None = None, weak: bool = False
    ) -> None:
        self.trace, self.node, self.dtype, self.weak = trace, node, dtype or DTYPES[node.kind], weak
        if trace.origins is not None:
            _note_origin(node, _users_line(), trace.origins)

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _apply(name, self, *args, **kwargs)

    def where(self, condition: Any, other: Any) -> Any:
        return _apply("where", condition, self, other)

    def __bool__(self) -> NoReturn:
        refuse("`if`, `and`, `or` or `not` on an index or a score. Use torch.where, &, | and ~")

    def __matmul__(self, other: Any) -> NoReturn:
        refuse("`@`")

    def __getitem__(self, index: Any) -> NoReturn:
        refuse("an index into a single value")

    def __index__(self) -> NoReturn:
        refuse("an index or a score as a Python number. Use torch's functions, and index tensors")

    __float__ = __int__ = __index__

    def __hash__(self) -> int:
        return id(self)


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    def method(own: Value | Rows, *other: Any) -> Any:
        return own.trace.apply(OPERATIONS[name], *((*other, own) if swapped else (own, *other)))

    return method


BINARY: tuple[str, ...] = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
BINARY += ("and", "or", "xor", "lshift", "rshift")
UNSWAPPED = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
for _class in (Value, Rows):
    for _name in (*BINARY, *UNSWAPPED):
        setattr(_class, f"__{_name}__", _operator(_name))
    for _name in BINARY:
        setattr(_class, f"__r{_name}__", _operator(_name, swapped=True))
