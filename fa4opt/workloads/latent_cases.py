"""The inputs that latent attention is gated on.

A case keeps its workload's heads, types and page size, and whether keys are chosen. It may change
the lengths, the mask and the number of chosen keys.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fa4opt.workloads.attention import Attention
from fa4opt.workloads.cases import LEADING_ROWS, LONG_KEYS, SPARE_ROWS, AttentionCase
from fa4opt.workloads.gate import NONZERO_MEAN
from fa4opt.workloads.requests import Request

ODD_HEADS, EXTRA_KEYS = 20, 70  # they divide no tile

_MIXED = [(1, 700), (8, 333), (5, 17), (2, 129), (2, 1), (3, 1025), (4, 64), (7, 515)]
_EDGES = [size + step for size in (32, 64, 96, 128, 192, 256) for step in (-1, 0, 1)]


@dataclass(frozen=True)
class LatentCase(AttentionCase):
    apart: bool = False  # the latent and the rotary channels have tensors of their own
    awkward: bool = False  # some chosen keys are repeated, absent or outside the cache
    counted: bool = False  # each query has a count of its chosen keys, and the rest point to NaN

    def problem(self, seed: int, device: str) -> Any:
        from fa4opt.workloads.latent_problem import LatentProblem

        return LatentProblem(self, seed, device)


Make = Callable[..., AttentionCase]


def hard_cases(target: Attention, thorough: bool) -> list[AttentionCase]:
    case, chance = partial(_case, target), random.Random(0)
    fenced = partial(case, layout="fenced")
    empty = [(0, 0), (3, 0), (0, 90), (8, 1743), (0, 0), (2, 1559), (4, 0), (1, 5), (0, 0)]
    many = [(chance.choice((0, 1, 1, 2, 3)), chance.randrange(150)) for _ in range(600)]
    cases = [
        case("a few requests", _MIXED, unused="finite"),
        fenced("NaN in unused keys", _MIXED, scale=1.5),
        fenced("requests with no queries or no keys", empty),
        case("scores that rise and fall", [(2, 1600)] * 30, 1600, values="stairs"),
        case("one key far below zero", [(1, 1)] * 32, values="sunken"),
        case("one long request", [(1, 32769)], 32768),
        case("one long request among short ones", [(1, 90), (2, 20000), (1, 300)], 4096),
        case("600 requests", many, 64),
        *(_of_chosen(case) if target.top_k else _of_all_keys(case)),
    ]
    if target.head_dim > target.head_dim_v and not (target.row_scales or target.extra_keys):
        cases.append(fenced("latent and rotary channels apart", _MIXED, apart=True))
    if thorough:
        crowded = partial(case, requests=[(3, 520), (1, 2500)] * 40)
        cases += [
            fenced("lengths around every block size", [(2, keys) for keys in _EDGES]),
            fenced("no keys at all", [(3, 0), (1, 0)]),
            case("prompts", [(150, 400), (1, 90), (70, 70), (40, 20)]),
            case("heads first", _MIXED, layout="transposed"),
            case("offsets past 2^31", _MIXED, layout="far"),
            case("shared pages", [(2, 900), (1, 940), (3, 700), (6, 1400)], shared_pages=True),
            case("a graph replayed with other lengths", [(4, 3000)] * 12, mode="redrawn"),
            crowded("replayed graph", mode="graph"),
            crowded("two streams", mode="streams"),
            LatentCase("repeated launches", target, mode="repeat"),
        ]
    if target.dtype == "fp8":
        long = [(1, LONG_KEYS)] * 2
        cases += [
            case("no descales", _MIXED, descales="none"),
            case("sharp scores", _MIXED * 4, values="sharp"),
            case(f"{LONG_KEYS:,} keys with a few that matter", long, LONG_KEYS, values="needles"),
            LatentCase(NONZERO_MEAN, target, values="needles"),
        ]
    return cases


def _of_all_keys(case: Make) -> list[AttentionCase]:
    # One key past a power of two leaves the last piece with a key that only the last query sees.
    split, spare = [(8, 4097), (1, 3), (3, 513), (2, 1025)], [*_MIXED, (1, 0), (3, 900), (2, 70)]
    around = {"padding": (LEADING_ROWS, SPARE_ROWS), "layout": "fenced"}
    return [
        case("splits with no visible key", split, causal=True),
        case("no mask", _MIXED, causal=False),
        case("garbage in the page table", _MIXED, unused="garbage"),
        case("padding before and after the starts", _MIXED, **around),
        case("spare requests whose starts are -1", spare, starts=((-3, -1), (-2, -1), (-1, -1))),
    ]


def _of_chosen(case: Make) -> list[AttentionCase]:
    requests = [(8, 3000), (8, 700), (8, 40)]
    return [
        case("chosen keys that are repeated or absent", requests, 512, awkward=True),
        case("the same, with no keys split", requests * 12, 130, awkward=True),
        case("counts of chosen keys", requests, 300, counted=True),
        case("one chosen key", _MIXED, 1),
    ]


def _case(
    target: Attention,
    name: str,
    requests: Sequence[Request],
    top_k: int = 200,
    causal: bool | None = None,
    **how: Any,
) -> AttentionCase:
    causal = target.causal if causal is None else causal
    features = {"top_k": target.top_k and top_k, "causal": causal, "rising": False, "lse": True}
    features["extra_keys"] = target.extra_keys and min(top_k, EXTRA_KEYS)
    how.setdefault("unused", "nan")
    return LatentCase(name, target.with_requests(requests, **features), **how)
