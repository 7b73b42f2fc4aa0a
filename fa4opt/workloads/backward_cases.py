"""The inputs that a backward pass is gated on, for dense shapes and for packed batches.

A case runs on its workload's binaries. So it keeps the family, the type, the head sizes, the mask,
which features are present, and whether heads are grouped. It may change the lengths, the number of
heads, the size of a group, the width of the window and the value of the cap.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from fa4opt.workloads import Mode, Problem
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import Request

if TYPE_CHECKING:
    from fa4opt.workloads.saved_inputs import SavedInputs

Values = Literal["normal", "stairs", "sunken"]
Layout = Literal["dense", "fenced", "packed", "transposed", "far"]
EDGES = [tile + step for tile in range(64, 257, 16) for step in (-1, 0, 1)]
LARGE_GROUP = 64  # adding up this many heads in 16 bits goes well past the budget


@dataclass(frozen=True)
class BackwardCase:
    name: str
    workload: Shape | Batch
    values: Values = "normal"
    layout: Layout = "dense"
    mode: Mode = "once"
    d_lse: bool = False  # LSE has a gradient, as it always does where the workload says `-lse`
    empty_lse: float = -float("inf")  # of a row that sees nothing; some forward kernels give +inf
    scale: float = 1.0  # times the usual one
    capture: "SavedInputs | None" = None  # the user's Q, K and V, in place of drawn ones

    def problem(self, seed: int, device: str) -> Problem:
        from fa4opt.workloads.backward_problem import BackwardProblem

        return BackwardProblem(self, seed, device)


def hard_cases(target: Shape | Batch, thorough: bool) -> list[BackwardCase]:
    def case(
        name: str,
        requests: Iterable[Request],
        kv_heads: int = 2,
        group: int = 2,
        window: int = 0,
        softcap: float = 0.0,
        **how: Any,
    ) -> BackwardCase:
        changed: dict[str, Any] = {
            "heads": kv_heads * (group if target.group > 1 else 1),
            "kv_heads": kv_heads,
            "window": target.window and (window or target.window),
            "softcap": target.softcap and (softcap or target.softcap),
            "rising": False,
        }
        first, *others = requests
        if isinstance(target, Batch):
            changed["requests"] = (first, *others)
        else:
            changed |= {"batch": 1 + len(others), "seqlen_q": first[0], "seqlen_k": first[1]}
        return BackwardCase(name, replace(target, **changed), **how)

    def length(size: int) -> BackwardCase:
        return case(f"length {size}", [(size, size)] * max(2, 64 // size), layout="fenced")

    # A dense case repeats its first request as many times as the list is long.
    mixed = [(200, 333), (1, 700), (5, 17), (129, 129), (2, 1), (515, 70)]
    crowded = [(520, 520), (130, 700), (700, 700), (1, 300), (520, 520), (257, 257), (520, 520)]
    cases = [
        case("unequal lengths", mixed, group=3),
        case("a gradient of LSE", mixed, softcap=2.5, scale=1.5, d_lse=True, layout="fenced"),
        case("scores that rise and fall", [(192, 1600)] * 3, 10, window=1500, values="stairs"),
        case("one key far below zero", [(1, 1)] * 32, values="sunken"),
        case("rows that see no key", [(5, 2)] * 16, d_lse=True, layout="fenced"),
        case("whole tiles without keys", [(700, 150), (3, 2)], empty_lse=float("inf")),
        case("more tiles than SMs", crowded, kv_heads=13, mode="repeat"),
        *map(length, (1, 129, 193)),
    ]
    if target.group > 1:
        cases.append(case("a large group", [(130, 130)] * 2, kv_heads=1, group=LARGE_GROUP))
    if target.window:
        long = [(400, 900), (900, 900), (300, 140)]
        cases += [
            case(f"a window of {width}", long, window=width, layout="fenced")
            for width in (1, 100, 128, 2**20)
        ]
    if isinstance(target, Batch):
        empty = [(0, 0), (3, 0), (0, 90), (1743, 1743), (0, 0), (1559, 1559), (40, 0), (0, 0)]
        chance = random.Random(0)
        many = [(chance.choice((0, 1, 33, 70)), chance.choice((0, 2, 65, 140))) for _ in range(600)]
        cases += [
            case("requests with no queries or no keys", empty, kv_heads=1, layout="fenced"),
            case("600 requests", many),
        ]
    if not thorough:
        return cases

    if isinstance(target, Batch):
        cases += [
            case("lengths around every tile size", [(n, n) for n in EDGES], layout="fenced"),
            case("no keys at all", [(17, 0), (1, 0)], layout="fenced"),
            case("a graph replayed with other lengths", [(600, 900)] * 8, mode="redrawn"),
        ]
    else:
        cases += [edge for edge in map(length, EDGES) if edge not in cases]
    square = [(300, 300), (77, 77)]
    return [
        *cases,
        case("one query", [(1, 1000)] * 16, group=4, layout="fenced"),
        case("long keys", [(64, 32768)], kv_heads=1, window=20000),
        case("long queries", [(32768, 200)], kv_heads=1),
        case("packed QKV", square, layout="packed"),
        case("transposed", mixed, layout="transposed"),
        case("offsets past 2^31", square, layout="far"),
        case("replayed graph", crowded, kv_heads=13, mode="graph"),
        case("two streams", crowded, kv_heads=13, mode="streams"),
        BackwardCase("repeated launches", target, mode="repeat"),
    ]
