"""Q, K and V that a user captured from a model, in a safetensors file."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.workloads.cases import AttentionCase
from fa4opt.workloads.dense import Shape, parse_shape
from fa4opt.workloads.gate import CAPTURED
from fa4opt.workloads.interfaces import Case, Workload

if TYPE_CHECKING:
    import torch

_DTYPES = {dtype.safetensors: dtype.name for dtype in SIXTEEN_BIT}
_OPERANDS = ("q|query", "k|key", "v|value")
_CAUSAL = {"true": True, "1": True, "false": False, "0": False}
# The same Q, K and V serve any value of these.
_ANY_VALUES = ("causal", "lse", "window", "softcap", "backward", "deterministic", "wide_queries")


class SavedInputs(Record):
    shape: str
    path: Path
    sha256: str
    names: tuple[str, ...]  # of Q, K and V in the file
    heads_first: bool  # they are (batch, heads, length, head size), as PyTorch's attention takes

    @property
    def content(self) -> tuple[str, str]:
        return self.shape, self.sha256

    def case(self) -> Case:
        return AttentionCase(CAPTURED, parse_shape(self.shape), capture=self.load, descales="head")

    def load(self) -> list["torch.Tensor"]:
        """As (batch, length, heads, head size), on the CPU."""
        from safetensors import safe_open

        if _digest(self.path) != self.sha256:
            raise BadInput(f"{self.path} has changed since the run began")
        with safe_open(self.path, "pt") as file:
            tensors = [file.get_tensor(name) for name in self.names]
        for name, tensor in zip(self.names, tensors, strict=True):
            if not tensor.isfinite().all():
                raise BadInput(f"{name} in {self.path} holds NaN or infinity")
        return [tensor.transpose(1, 2) if self.heads_first else tensor for tensor in tensors]


def read_saved_inputs(
    paths: Sequence[Path], workloads: Sequence[Workload]
) -> tuple[SavedInputs, ...]:
    """Each file serves the workloads that it fits. With no workloads it names its own, in the
    layout that has fewer heads than positions."""
    captures: dict[str, SavedInputs] = {}
    for path in paths:
        names, readings, causal = _read_header(path)
        if not workloads and causal is None:
            raise BadInput(
                f'{path} does not say whether it is causal. Give --shape, or metadata {{"causal": '
                '"true"}'
            )
        own = replace(min(readings, key=lambda each: each.heads), causal=bool(causal))
        fitting = {
            each.key: heads_first
            for each in workloads or [own]
            for reading, heads_first in readings.items()
            if isinstance(each, Shape)
            and _captured_as(each, reading.dtype) == reading
            and causal in (None, each.causal)
        }
        if not fitting:
            held = " or ".join(replace(each, causal=bool(causal)).key for each in readings)
            raise BadInput(f"{path} holds {held}, which is none of the run's shapes")
        found = {"path": path.absolute(), "sha256": _digest(path), "names": names}
        for shape, heads_first in fitting.items():
            if shape in captures:
                raise BadInput(f"{captures[shape].path} and {path} are both for {shape}; give one")
            captures[shape] = SavedInputs(shape=shape, heads_first=heads_first, **found)
    return tuple(captures[shape] for shape in sorted(captures))


def _captured_as(shape: Shape, dtype: str) -> Shape:
    """What a file of this type must hold. An FP8 shape takes either type, and quantizes it."""
    dtype = dtype if shape.dtype == "fp8" else shape.dtype
    return replace(shape, dtype=dtype, **{name: getattr(Shape, name) for name in _ANY_VALUES})


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read the inputs {path}: {error.strerror}") from None


def _read_header(path: Path) -> tuple[tuple[str, ...], dict[Shape, bool], bool | None]:
    """The operands' names; the shape in each layout that makes sense; and the mask, if it says."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            names = tuple(_name(path, list(file.keys()), operand) for operand in _OPERANDS)
            parts = [file.get_slice(name) for name in names]
            sizes, dtypes = [part.get_shape() for part in parts], {p.get_dtype() for p in parts}
            causal = (file.metadata() or {}).get("causal")
    except (SafetensorError, OSError) as error:
        raise BadInput(f"cannot read {path} as safetensors: {error}") from None
    if len(dtypes) > 1 or not dtypes <= _DTYPES.keys():
        raise BadInput(f"{path} holds {' and '.join(sorted(dtypes))}; save all as bf16 or fp16")
    if causal is not None and causal.lower() not in _CAUSAL:
        raise BadInput(f"{path} says that causal is {causal!r}, not true or false")
    (dtype,) = dtypes
    readings: dict[Shape, bool] = {}
    for heads_first in (False, True):
        if shape := _shape(sizes, _DTYPES[dtype], heads_first):
            readings.setdefault(shape, heads_first)
    if not readings:
        raise BadInput(
            f"{path} holds q {sizes[0]}, k {sizes[1]} and v {sizes[2]}, which are not "
            "(batch, length, heads, head size) of one attention call"
        )
    return names, readings, None if causal is None else _CAUSAL[causal.lower()]


def _name(path: Path, names: list[str], operand: str) -> str:
    pattern = re.compile(rf"(.*[._/])?({operand})(_states)?", re.IGNORECASE)
    if len(found := [name for name in names if pattern.fullmatch(name)]) != 1:
        raise BadInput(
            f"{path} must hold one tensor named {operand.replace('|', ' or ')}; "
            f"it has {', '.join((found or names)[:6]) or 'none'}"
        )
    return found[0]


def _shape(sizes: list[Any], dtype: str, heads_first: bool) -> Shape | None:
    if any(len(size) != 4 or not all(size) for size in sizes):
        return None
    q, k, v = ([b, y, x, d] if heads_first else [b, x, y, d] for b, x, y, d in sizes)
    if k != v or (q[0], q[3]) != (k[0], k[3]) or q[2] % k[2]:
        return None
    return Shape(q[0], q[1], k[1], heads=q[2], kv_heads=k[2], head_dim=q[3], dtype=dtype)
