"""Compiles a Triton kernel ahead of time, with no GPU, for a spec's `compile`."""

import os
import re
import tempfile
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from fa4opt.build.device_code import DeviceCode, Signature, Tile, arch_in
from fa4opt.core.cards import ARCHS

_UNSUPPORTED = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")


def compile_triton(
    kernel: Any,
    options: str,
    types: Mapping[str, str],
    constants: Mapping[str, object],
    multiples: Mapping[str, int],
    **settings: Any,
) -> DeviceCode:
    """Compile a `triton.jit` function for the architecture in the `options` that a spec is given.

    Each argument is in `types` ("*bf16", "i32", ...) or in `constants`. `multiples` promises that
    some are multiples of a number, which for a pointer is in bytes. `settings` are Triton's own,
    such as `num_warps`.

    For an argument of type "tensordesc<bf16[128, 64]>", the loaded function takes the tensor, then
    its sizes and then its strides. With `num_ctas`, the grid's first size counts every CTA.
    """
    triton, names = import_module("triton"), kernel.arg_names
    if stray := set(names) ^ {*types, *constants}:
        raise ValueError(
            f"the types and constants do not match {kernel.__name__}'s arguments: {sorted(stray)}"
        )
    source = triton.compiler.ASTSource(
        kernel,
        {name: "constexpr" if name in constants else types[name] for name in names},
        dict(constants),
        {(names.index(name),): [["tt.divisibility", n]] for name, n in multiples.items()},
    )
    arch = ARCHS[arch_in(options)]
    target = triton.backends.compiler.GPUTarget("cuda", arch.capability, 32)
    cache, tools = triton.knobs.cache, triton.knobs.nvidia
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder, cache.scope(), tools.scope():
        cache.dir = folder  # a night's variants would be kept twice
        # Before 3.9, Hopper gets the older of Triton's two assemblers, whose format is CUDA 12's.
        if hasattr(tools, "ptxas_blackwell") and "TRITON_PTXAS_PATH" not in os.environ:
            tools.ptxas = tools.ptxas_blackwell.path
        compiled = triton.compile(source, target, settings)
    made = compiled.metadata
    if any(getattr(made, name, 0) for name in _UNSUPPORTED):
        raise ValueError(
            "fa4opt cannot launch a Triton kernel that needs a cooperative launch or scratch "
            "memory (as tl.make_tensor_descriptor does; pass a tensordesc argument instead)"
        )
    if made.shared > arch.shared_bytes:
        raise ValueError(
            f"the kernel needs {made.shared} bytes of shared memory; "
            f"a CTA can have {arch.shared_bytes}"
        )
    passed = [kind for name in names if name not in constants for kind in _parameters(types[name])]
    (declared,) = re.findall(r"\.entry [^(]*\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    signature = {
        "symbol": made.name,
        "arguments": passed,
        "null_pointers": declared.count(".param ") - len(passed),
        "threads": 32 * made.num_warps,
        "shared_bytes": made.shared,
        "tiles": [*map(_tile, getattr(made, "tensordesc_meta", None) or ())],
        "cluster": (made.num_ctas, 1, 1) if made.num_ctas > 1 else None,
    }
    return DeviceCode(compiled.asm["cubin"], Signature.model_validate(signature))


def _parameters(kind: str) -> list[str]:
    """What Triton turns one argument into."""
    if descriptor := re.match(r"tensordesc<\w+\[(.*?)\]", kind):
        rank = len(descriptor[1].split(","))
        return ["tensor_map", *["i32"] * rank, *["i64"] * rank]
    return ["pointer" if kind.startswith("*") else kind]


def _tile(described: Mapping[str, Any]) -> Tile:
    swizzle = (0, 32, 64, 128)[described["swizzle"]]  # Triton gives the driver's enumeration
    return Tile.model_validate({"box": described["block_size"], "swizzle": swizzle})
