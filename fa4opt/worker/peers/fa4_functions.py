"""A variant as flash-attn-4's users would write it: in CuTe DSL, with 32-bit indices, its numbers
compiled in, and no checks of bounds."""

import operator
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32

from fa4opt.core.errors import RunFailed
from fa4opt.variants.program import SCORE, TRUE, Captured, Node, walk
from fa4opt.variants.slopes import slope
from fa4opt.variants.store import program_named

_TYPES = {"bool": Boolean, "int": Int32, "float": Float32}
_PLAIN = ("add", "sub", "mul", "neg", "xor", "floordiv", "mod", "lt", "le", "eq", "ne")
_OPERATIONS: dict[str, Any] = {name: getattr(operator, name) for name in _PLAIN} | {
    "and": operator.and_,
    "low": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": operator.truediv,
    "shr": operator.rshift,
    "abs": lambda a: cutlass.max(a, -a),
    "min": cutlass.min,
    "max": cutlass.max,
    "where": cutlass.select_,
    "cast": lambda a: a,
    "wrap": lambda a: a,
    "exp2": lambda a: cute.math.exp2(a, fastmath=True),
    "log2": lambda a: cute.math.log2(a, fastmath=True),
    "tanh": lambda a: cute.math.tanh(a, fastmath=True),
}


def functions(variant: str, captured: Captured) -> dict[str, Any]:
    """Keywords for its backward pass. Those that the variant has no use for are None."""
    program = program_named(variant)

    def values(root: Node, given: dict[str, Any], info: Any, tensors: Any) -> Any:
        size = max(cute.size(each.shape) for each in given.values())
        made = cute.make_rmem_tensor(size, _TYPES[root.kind])
        for i in range(size):
            place = {name: each[i % cute.size(each.shape)] for name, each in given.items()}
            place |= {"queries": info.seqlen_q, "keys": info.seqlen_k}
            made[i] = _value(root, place, captured.numbers, tensors)
        return made.load()

    def of_score(root: Node) -> Any:
        def run(
            score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
        ) -> Any:
            given = {"score": score, "b": b, "h": h, "q": q_idx, "k": kv_idx}
            return values(root, given, seqlen_info, aux_tensors)

        return run

    def score_mod_bwd(gradient: Any, *given: Any, **named: Any) -> Any:
        return gradient * of_score(slope(program.score))(*given, **named)

    def mask_mod(*given: Any) -> Any:
        return values(program.mask, dict(zip("bhqk", given, strict=False)), *given[4:])

    made: dict[str, Any] = {"score_mod": of_score(program.score), "score_mod_bwd": score_mod_bwd}
    made = dict.fromkeys(made) if program.score is SCORE else made
    made["mask_mod"] = None if program.mask is TRUE else mask_mod
    for name, function in made.items():
        if function:
            function.__cute_hash__ = f"{variant} {name}"  # by which it keeps what it has compiled
    tensors = [t.view(torch.uint8) if t.dtype == torch.bool else t for t in captured.tensors]
    return made | {"aux_tensors": tensors or None}


def _value(root: Node, place: dict[str, Any], numbers: Any, tensors: Any) -> Any:
    known: dict[Node, Any] = {}
    for each in walk(root):
        args = [known[arg] for arg in each.args]
        if each.op in place:
            found = place[each.op]
        elif each.op in ("constant", "number"):
            found = each.detail if each.op == "constant" else numbers[each.detail]
        elif each.op == "read":
            found = tensors[each.detail[0]][tuple(args)]
            found = found != 0 if each.kind == "bool" else found
        elif each.op in _OPERATIONS:
            found = _OPERATIONS[each.op](*args)
        else:
            raise RunFailed(f"fa4opt cannot give flash-attn-4 a function that has `{each.op}`")
        known[each] = _TYPES[each.kind](found)
    return known[root]
