"""Traces a user's functions under `torch.compile`, with no break in its graph.

TorchDynamo cannot follow the making of a program. It can follow this: the functions only note their
operations on a tape, beside the tensors that they meet. The tape is a constant, and is played back
to the real tracer while the graph is compiled.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import AutogradFunctionContextVariable
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from fa4opt.core.errors import BadInput
from fa4opt.variants.tracing import Blocks, Function, Traced, lengths, trace
from fa4opt.variants.values import BINARY, UNSWAPPED, Value

Tensor = torch.Tensor


def trace_by_tape(
    score_mod: Function | None, mask_mod: Function | None, device: Any, blocks: Blocks | None
) -> Traced | None:
    """None if a function is refused. Only the real tracer can say at which line."""
    tensors: list[Tensor] = []
    applied, of_score = _applied(), _taped(score_mod, 5, tensors, device)
    if torch.is_grad_enabled() and _applied() != applied:
        return None
    tapes = of_score, _taped(mask_mod, 4, tensors, device)
    forms = [(each.dtype, each.ndim, bool(each.numel() == 1)) for each in tensors]
    of_blocks = None
    if blocks is not None:
        heads = 2 if blocks.kinds.shape[1] > 1 else 1
        of_blocks = heads, (guard_scalar(blocks.size[0]), guard_scalar(blocks.size[1]))
        tensors.append(blocks.kinds)
    name, numbers, order = _played(tapes, tuple(forms), of_blocks)
    if name is None:
        return None
    read = [tensors[number] for number in order]
    return name, numbers, tuple(each.to(device) if each.ndim == 0 else each for each in read)


@torch.compiler.assume_constant_result
def _applied() -> int:
    """How many of `autograd.Function` TorchDynamo has met. With no tensor among the arguments, it
    follows their `forward` as any other code, and their contexts are the only sign."""
    objects = InstructionTranslator.current_tx().output.side_effects.id_to_variable.values()
    return sum(type(each) is AutogradFunctionContextVariable for each in objects)


class _Tape:
    def __init__(self, tensors: list[Tensor], device: Any) -> None:
        self.tensors, self.device = tensors, device
        self.steps: list[Any] = []

    def note(self, what: Any, args: Any, kwargs: Any) -> "_Noted":
        """`what` is one of PyTorch's functions, or the name of the first argument's attribute."""
        recorded = torch.is_grad_enabled()
        self.steps.append((what, recorded, self.code(args), self.code(list(kwargs.items()))))
        return _Noted(self, "step", len(self.steps) - 1)

    def code(self, given: Any) -> Any:
        if isinstance(given, _Noted):
            return given.source, given.number
        if isinstance(given, Tensor):
            for number, known in enumerate(self.tensors):
                if known is given:
                    return "tensor", number
            self.tensors.append(given)
            return "tensor", len(self.tensors) - 1
        if isinstance(given, (tuple, list)):
            return "tuple", tuple(self.code(each) for each in given)
        return "plain", guard_scalar(given) if isinstance(given, (int, float)) else given


def _taped(function: Function | None, count: int, tensors: list[Tensor], device: Any) -> Any:
    if function is None:
        return None
    tape = _Tape(tensors, device)
    with _Noting():
        result = function(*[_Noted(tape, "argument", number) for number in range(count)])
    return tape.code(result), tuple(tape.steps)


class _Noting(TorchFunctionMode):
    """Without a mode, TorchDynamo does not look into a tuple of indices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _noted_in(args, kwargs or {}):
            return _Noted.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def _noted_in(args: Any, kwargs: Any) -> list["_Noted"]:
    indices = args[1] if len(args) > 1 and isinstance(args[1], (tuple, list)) else ()
    return [each for each in [*args, *kwargs.values(), *indices] if isinstance(each, _Noted)]


class _Noted:
    shape, ndim = torch.Size(), 0
    __bool__, __index__ = Value.__bool__, Value.__index__

    def __init__(self, tape: _Tape, source: str, number: int) -> None:
        self.tape, self.source, self.number, self.device = tape, source, number, tape.device

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _noted_in(args, kwargs or {})[0].tape.note(function, args, kwargs or {})

    @property
    def dtype(self) -> "_Noted":
        return self.tape.note("dtype", (self,), {})

    @property
    def request_lengths(self) -> tuple["_Noted", "_Noted"]:
        return _Noted(self.tape, "length", 0), _Noted(self.tape, "length", 1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tape.note(name, (self, *args), kwargs)

    def __hash__(self) -> int:
        return id(self)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *given: given[0].tape.note(name, given, {})


for _name in (*BINARY, *(f"r{each}" for each in BINARY), *UNSWAPPED, "getitem"):
    setattr(_Noted, f"__{_name}__", _operator(f"__{_name}__"))


@torch.compiler.assume_constant_result
def _played(tapes: Any, forms: Any, of_blocks: Any) -> tuple[Any, str, tuple[int, ...]]:
    """The name, the numbers, and which of the tensors the program reads."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        tensors = [_stand_in(*form) for form in forms]
        blocks = of_blocks and Blocks.stand_in(*of_blocks)
        functions = (tape and _player(tape[0], tape[1], tensors) for tape in tapes)
        try:
            name, captured = trace(next(functions), next(functions), torch.device("meta"), blocks)
        except (BadInput, TypeError):
            return None, "", ()
    places = [*map(id, tensors), blocks and id(blocks.kinds)]
    return name, json.dumps(captured.numbers), tuple(places.index(id(t)) for t in captured.tensors)


def _stand_in(dtype: torch.dtype, axes: int, is_single: bool) -> Tensor:
    return torch.empty((1 if is_single else 2 ** (56 // axes),) * axes, dtype=dtype, device="meta")


def _player(result: Any, steps: Any, tensors: list[Tensor]) -> Function:
    def play(*arguments: Value) -> Any:
        made: list[Any] = []
        known = {"argument": arguments, "length": lengths(arguments[0]), "tensor": tensors}

        def read(source: str, detail: Any) -> Any:
            if source == "tuple":
                return tuple(read(*each) for each in detail)
            return detail if source == "plain" else known.get(source, made)[detail]

        for what, recorded, *coded in steps:
            args, kwargs = read(*coded[0]), dict(read(*coded[1]))
            with torch.set_grad_enabled(recorded):
                if isinstance(what, str):
                    found = getattr(args[0], what)
                    made.append(found if what == "dtype" else found(*args[1:], **kwargs))
                else:
                    made.append(Value.__torch_function__(what, (), args, kwargs))
        return read(*result)

    return play
