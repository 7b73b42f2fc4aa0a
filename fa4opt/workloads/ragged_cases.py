"""The inputs that ragged batches are gated on. They depend on the batch, never on a config.

A case runs on its workload's binary. So it keeps the type, the head sizes, the page size, the heads
to a KV head, the mask, which features are present, and the class of `max_queries`. It may change
the lengths, the number of KV heads, the width of the window and the value of the cap.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from fa4opt.workloads import Mode, Problem
from fa4opt.workloads.fp8_cases import LONG_KEYS, Granularity, with_descales
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import Request

# A batch's class is the first of these that its `max_queries` does not pass, if there is one.
QUERY_CLASSES = (1, 2, 4, 8, 16)

Values = Literal["normal", "stairs", "sunken", "needles", "sharp"]  # the last two in FP8 only
Layout = Literal["dense", "fenced", "interleaved", "transposed", "far"]
# What lies where no request looks. With "nan", unused keys and values are NaN and the unused
# entries of the page table point to them. With "garbage", those entries point to no page at all.
Unused = Literal["finite", "nan", "garbage"]


@dataclass(frozen=True)
class RaggedCase:
    name: str
    workload: Batch
    values: Values = "normal"
    layout: Layout = "dense"
    mode: Mode = "once"
    unused: Unused = "finite"
    shared_pages: bool = False  # every second request begins with the pages of the one before
    kept_keys: int = 0  # before the window, whose pages are not freed
    scale: float = 1.0  # times the usual one
    descales: Granularity = "tensor"

    def problem(self, seed: int, device: str) -> Problem:
        from fa4opt.workloads.fp8_problem import Fp8RaggedProblem
        from fa4opt.workloads.ragged_problem import RaggedProblem

        kind = Fp8RaggedProblem if self.workload.dtype == "fp8" else RaggedProblem
        return kind(self, seed, device)


def hard_cases(target: Batch, thorough: bool) -> list[RaggedCase]:
    def case(
        name: str,
        requests: Iterable[Request],
        kv_heads: int = 2,
        window: int = 0,
        softcap: float = 0.0,
        **how: Any,
    ) -> RaggedCase:
        batch = replace(
            target,
            requests=_in_class(requests, target.max_queries),
            heads=kv_heads * target.group,
            kv_heads=kv_heads,
            rising=False,
            window=target.window and (window or target.window),
            softcap=target.softcap and (softcap or target.softcap),
        )
        how.setdefault("unused", "nan")
        return RaggedCase(name, batch, **how)

    def windowed(width: int) -> RaggedCase:
        return case(f"a window of {width}", [*mixed, (40, 2000), (400, 400)], window=width)

    chance = random.Random(0)
    mixed = [(1, 700), (200, 333), (5, 17), (129, 129), (2, 1), (3, 1025), (4, 64), (70, 515)]
    empty = [(0, 0), (3, 0), (0, 90), (1743, 1743), (0, 0), (1559, 1559), (40, 0), (1, 5), (0, 0)]
    many = [(chance.choice((0, 1, 1, 2, 5, 33)), chance.randrange(150)) for _ in range(600)]
    # One key past a power of two leaves the last split with a key that only the last query sees.
    split = [(17, 4097), (1, 3), (17, 513), (2, 1025), (17, 257)]
    cases = [
        case("a few requests", mixed, unused="finite"),
        case("NaN in unused keys", mixed, kv_heads=3, softcap=2.5, scale=1.5),
        case("requests that end in mid-tile", mixed, layout="fenced"),
        case("requests with no queries or no keys", empty, kv_heads=1, layout="fenced"),
        case("scores that rise and fall", [(96, 1600)] * 6, 5, window=1500, values="stairs"),
        case("one key far below zero", [*[(1, 1)] * 31, (17, 17)], values="sunken"),
        case("one long request", [(17, 32769)], kv_heads=1, window=20000),
        case("splits with no visible key", split, kv_heads=1, window=3000),
        case("600 requests", many),
    ]
    if target.window:
        cases += map(windowed, (1, 128, 100, 2**20) if thorough else (1, 128))
    if target.page_size:
        cases.append(case("garbage in the page table", mixed, window=100, unused="garbage"))
    if target.batch_invariant:
        # Scores that jump make a kernel rescale, which must not change the bits of other rows.
        cases += [
            case(name, [*mixed, (17, 9000), (1, 20000)], values=values, mode="rearranged")
            for name, values in (
                ("requests alone and in other batches", "normal"),
                ("rising scores alone and in other batches", "stairs"),
            )
        ]
    if thorough:
        edges = [tile + step for tile in range(16, 257, 16) for step in (-1, 0, 1)]
        crowded = [(130, 520), (1, 2500)] * 8
        cases += [
            case("lengths around every tile size", [(n, n) for n in edges], layout="fenced"),
            case("no keys at all", [(17, 0), (1, 0)], layout="fenced"),
            case("whole tiles without keys", [(700, 150), (3, 2)], layout="fenced"),
            case("rising scores with split keys", [(17, 9000)] * 4, values="stairs"),
            case("K and V interleaved", mixed, layout="interleaved"),
            case("heads first", mixed, layout="transposed"),
            case("offsets past 2^31", mixed, layout="far"),
            case("a graph replayed with other lengths", [(150, 3000)] * 12, mode="redrawn"),
            case("replayed graph", crowded, kv_heads=5, mode="graph"),
            case("two streams", crowded, kv_heads=5, mode="streams"),
            RaggedCase("repeated launches", target, mode="repeat"),
        ]
        if target.page_size:
            keys = 2 * target.page_size + 300
            sharing = [(17, keys), (1, keys + 40), (3, keys), (60, 2 * keys)]
            cases.append(case("shared pages", sharing, shared_pages=True))
    if target.dtype == "fp8":
        # There is enough work that, however the keys are split, an SM sums some 16,000 of them.
        long = case("", [(130, LONG_KEYS)] * 4, kv_heads=4, window=LONG_KEYS).workload
        return with_descales(cases, case("", mixed * 4, kv_heads=3), long, target)
    return cases


def odd_group(target: Batch) -> Batch:
    """A small batch with LSE whose heads to a KV head divide no tile, so that rows wrap around."""
    group = 12 if target.group == 7 else 7
    requests = [(queries, 300 * queries + 7) for queries in range(1, 6)]
    if target.max_queries > QUERY_CLASSES[-1]:
        requests.append((300, 700))
    return replace(target, requests=tuple(requests), heads=2 * group, kv_heads=2, lse=True)


def _in_class(requests: Iterable[Request], max_queries: int) -> tuple[Request, ...]:
    """Cut the queries down to the class. Every case has a request of over 16, to reach it."""
    top = next((top for top in QUERY_CLASSES if max_queries <= top), None)
    return tuple(
        (queries if top is None or queries <= top else top - index % max(1, top // 2), keys)
        for index, (queries, keys) in enumerate(requests)
    )
