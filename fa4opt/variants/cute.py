"""Traces functions in flash-attn-4's form, which are written in CuTe DSL.

A function is run as plain Python, with stand-ins for the DSL's modules and types. Its vectors have
one element. Whatever has no stand-in is refused by name.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from fa4opt.variants.operations import as_kind
from fa4opt.variants.program import constant, node
from fa4opt.variants.tracing import Function, lengths
from fa4opt.variants.values import BINARY, OPERATIONS, UNSWAPPED, Trace, Value, refuse

_PACKAGES = ("cutlass", "flash_attn")
_TYPES = {"Boolean": torch.bool, "Uint8": torch.uint8}
_TYPES |= {f"Int{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_TYPES |= {"BFloat16": torch.bfloat16, "Float16": torch.float16, "Float32": torch.float32}


class Extras(NamedTuple):
    """What such functions get beside the score and its place."""

    query_starts: Any
    key_starts: Any
    tensors: Any
    scalars: Any


def score_function(score_mod: Function, score_mod_bwd: Function | None, extras: Extras) -> Function:
    def traced(score: Value, *place: Value) -> Value:
        given = Vector(score), *(Vector(each.int()) for each in place)
        result = _run(score_mod, given, extras, place[0]).float()
        if score_mod_bwd is None:
            return result
        gradient = Vector(Value(score.trace, constant(1.0)))
        slope = _run(score_mod_bwd, (gradient, *given), extras, place[0])
        return Value(
            score.trace, node("sloped", "float", result.node, as_kind(slope.node, "float"))
        )

    return traced


def mask_function(mask_mod: Function, extras: Extras) -> Function:
    def traced(*place: Value) -> Value:
        return _run(mask_mod, [Vector(each.int()) for each in place], extras, place[0]).bool()

    return traced


def _run(function: Function, given: Any, extras: Extras, b: Value) -> Any:
    trace, info = b.trace, dict[str, Any]()
    for side, length, starts in zip("qk", lengths(b), extras[:2], strict=True):
        info[f"seqlen_{side}"] = Vector(length.int())
        info[f"offset_{side}"] = 0 if starts is None else Vector(starts[b])
    more = [_Known("seqlen_info", info), [_Table(trace, each) for each in extras.tensors or ()]]
    more += [tuple(getattr(x, "value", x) for x in extras.scalars)] if extras.scalars else []
    try:
        inspect.signature(function).bind(*given, *more)
    except TypeError as error:
        refuse(f"a function with neither FlexAttention's arguments nor flash-attn-4's ({error})")
    return trace.value(_plain(_StandIns(trace).of(function)(*given, *more)))


def _plain(given: Any) -> Any:
    return given.value if isinstance(given, Vector) else given


class _Known:
    """An object with only these attributes."""

    def __init__(self, title: str, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _title=title)

    def __getattr__(self, name: str) -> Any:
        refuse(f"`{name}` of {vars(self)['_title']}")


class _Type(NamedTuple):
    trace: Trace
    dtype: torch.dtype

    def __call__(self, given: Any) -> "Vector":
        return Vector(self.trace.value(_plain(given)).to(self.dtype))

    @property
    def inf(self) -> float:
        return float("inf")


class _Table(_Known):
    def __init__(self, trace: Trace, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            refuse(f"a {type(tensor).__name__} in aux_tensors")
        known = {"shape": tuple(tensor.shape), "element_type": _Type(trace, tensor.dtype)}
        super().__init__("an auxiliary tensor", known | {"_read": partial(trace.read, tensor)})

    def __getitem__(self, index: Any) -> "Vector":
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self.shape):
            refuse(f"{len(indices)} indices into a tensor with {len(self.shape)} axes")
        return Vector(self._read([_plain(each) for each in indices]))


class Vector:
    """A scalar, a `TensorSSA` or a tensor in registers."""

    shape = (1,)

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def dtype(self) -> _Type:
        return _Type(self.value.trace, self.value.dtype)

    element_type = dtype

    def to(self, dtype: _Type) -> "Vector":
        return dtype(self)

    def load(self, *_: Any) -> "Vector":
        return Vector(self.value)

    broadcast_to = load

    def store(self, given: Any) -> None:
        self.value = self.dtype(given).value

    fill = store

    def __getitem__(self, index: Any) -> "Vector":
        return self.load() if index == 0 else refuse(f"element {index} of a vector")

    def __setitem__(self, index: Any, given: Any) -> None:
        self[index]
        self.store(given)

    def __bool__(self) -> bool:
        refuse("`if`, `and`, `or` or `not` on an index or a score. Use cute.where, & and |")

    def __index__(self) -> int:
        return self.value.__index__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse(f"`{name}` of a vector")


def _operator(name: str, swapped: bool = False) -> Callable[..., Vector]:
    def method(own: Vector, *other: Any) -> Vector:
        given = [own.value, *map(_plain, other)]
        return Vector(OPERATIONS[name](own.value.trace, *(given[::-1] if swapped else given)))

    return method


for _name in BINARY:
    _own = "fmod" if _name == "mod" else _name  # the DSL's remainder has its dividend's sign
    setattr(Vector, f"__{_name}__", _operator(_own))
    setattr(Vector, f"__r{_name}__", _operator(_own, swapped=True))
for _name in UNSWAPPED:
    setattr(Vector, f"__{_name}__", _operator(_name))


class _StandIns:
    def __init__(self, trace: Trace) -> None:
        def maths(name: str, *given: Any, fastmath: Any = None, approx: Any = None) -> Vector:
            return Vector(OPERATIONS[name](trace, *(trace.value(_plain(x)) for x in given)))

        def registers(shape: Any, dtype: _Type) -> Vector:
            return dtype(0) if shape in (1, (1,)) else refuse(f"registers of shape {shape}")

        plain = "where exp exp2 log log2 tanh sqrt rsqrt sin cos floor ceil min max abs"
        own: dict[str, Any] = {name: partial(maths, name) for name in plain.split()}
        own |= {name: _Type(trace, dtype) for name, dtype in _TYPES.items()}
        own |= {"absi": own["abs"], "absf": own["abs"], "fmax": own["max"], "fmin": own["min"]}
        own |= dict.fromkeys(("make_rmem_tensor", "make_fragment"), registers)
        own |= dict.fromkeys(("range", "range_constexpr"), lambda *bounds, **_: range(*bounds))
        own |= {
            "scalar_to_ssa": lambda value, dtype: dtype(value),
            "ssa_to_scalar": Vector.load,
            "TensorSSA": lambda value, shape, dtype: dtype(value),
            "full_like": lambda like, value, dtype=None: (dtype or like.dtype)(value),
            "zeros_like": lambda like, dtype=None: (dtype or like.dtype)(0),
            "const_expr": lambda value: value,
            "size": lambda of: math.prod(of.shape if hasattr(of, "shape") else of),
        }
        self._module = _Known("CuTe DSL or flash-attn-4", own)
        self._own = own
        vars(self._module).update(dict.fromkeys(("cute", "math", "arch", "utils"), self._module))
        self._copies: dict[Any, Any] = {}

    def of(self, given: Any) -> Any:
        """What a function finds in place of something that it refers to."""
        if isinstance(given, ModuleType):
            return self._module if _is_theirs(given.__name__) else given
        if isinstance(given, partial):
            return partial(self.of(given.func), *given.args, **given.keywords)
        if callable(given) and _is_theirs(getattr(given, "__module__", None) or ""):
            if (name := getattr(given, "__name__", "")) in self._own:
                return self._own[name]
            if not hasattr(given, "__wrapped__"):
                return lambda *_, **__: refuse(f"`{name}`")
        return self._copy(inspect.unwrap(given)) if isinstance(given, FunctionType) else given

    def _copy(self, function: Any) -> Any:
        if function not in self._copies:
            code = getattr(function, "_original_code", function.__code__)  # the DSL rewrites it
            cells = [CellType() for _ in function.__closure__ or ()]
            names = dict(function.__globals__)
            made = FunctionType(code, names, None, function.__defaults__, tuple(cells))
            made.__kwdefaults__, self._copies[function] = function.__kwdefaults__, made
            names.update({name: self.of(names[name]) for name in _names(code) & names.keys()})
            for cell, old in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self.of(old.cell_contents)
        return self._copies[function]


def _names(code: Any) -> set[str]:
    inner = (_names(each) for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*inner)


def _is_theirs(module: str) -> bool:
    return any(part in _PACKAGES for part in module.split("."))
