"""The variants that other libraries' arguments stand for. They are traced like any other, once."""

from functools import cache
from typing import Any

import torch

from fa4opt.variants.program import LONGEST, Program, both, node
from fa4opt.variants.store import name_of, program_named
from fa4opt.variants.tracing import position, trace


def _alibi(by_request: bool, causal: bool) -> str:
    slopes = torch.empty((2, 2) if by_request else (2,), dtype=torch.float32, device="meta")

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        slope, ahead = slopes[b, h] if by_request else slopes[h], kv_idx - position(q_idx)
        return score + slope * ahead if causal else score - slope * abs(ahead)

    return trace(score_mod, None, slopes.device)[0]


# By whether each request has its own slopes, and whether the mask is causal.
ALIBI = {(a, b): _alibi(a, b) for a in (False, True) for b in (False, True)}


@cache
def within_window(name: str, first: int) -> str:
    """The variant that also has a window around a query's own key. It has two more numbers, from
    index `first` on, which `window_numbers` gives."""
    program = program_named(name) if name else Program()
    left, right = (node("number", "int", detail=first + side) for side in range(2))
    q, k, queries, keys = (node(each, "int") for each in ("q", "k", "queries", "keys"))
    ahead = node("sub", "int", node("add", "int", k, queries), node("add", "int", q, keys))
    sides = node("le", "bool", node("neg", "int", ahead), left), node("le", "bool", ahead, right)
    return name_of(Program(program.score, both(program.mask, both(*sides))))


def window_numbers(left: int, right: int) -> tuple[int, int]:
    return min(left, LONGEST), min(right, LONGEST)
