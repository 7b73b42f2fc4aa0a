"""A cubin from another compiler than the CuTe DSL. It has no host code: fa4opt launches it."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from fa4opt.core.records import Record, Stored

ArgumentType = Literal[
    "pointer", "i32", "i64", "u32", "u64", "fp32", "fp64", "tensor_map", "struct"
]


class Tile(Record):
    """What one TMA copy moves."""

    box: tuple[int, ...]  # elements, in the order of the tensor's dimensions
    swizzle: Literal[0, 32, 64, 128] = 0  # bytes


class Signature(Stored):
    """What the driver must be told at a launch, apart from the grid and the arguments."""

    noun = "kernel signature"

    symbol: str
    arguments: tuple[ArgumentType, ...]
    null_pointers: int = 0  # unused parameters that the compiler put after those
    threads: int
    shared_bytes: int  # dynamic
    tiles: tuple[Tile, ...] = ()  # one for each `tensor_map` argument
    cluster: tuple[int, int, int] | None = None  # CTAs

    @model_validator(mode="after")
    def _has_every_tile(self) -> Self:
        if len(self.tiles) != self.arguments.count("tensor_map"):
            raise ValueError("there must be one tile for each tensor_map argument")
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """An identity hashes this file, so fields that a kernel does not use must not show."""
        unused = [name for name in ("tiles", "cluster") if not getattr(self, name)]
        return {name: value for name, value in serialize(self).items() if name not in unused}


class DeviceCode(NamedTuple):
    cubin: bytes
    signature: Signature


def arch_in(options: str) -> str:
    """The architecture in the `options` that a spec's `compile` is given."""
    (arch,) = re.findall(r"--gpu-arch (\w+)", options)
    return str(arch)


def macro_flags(defines: Mapping[str, object] | None) -> list[str]:
    pairs = (defines or {}).items()
    return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in pairs]
