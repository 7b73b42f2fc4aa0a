"""The inputs that attention is gated on. They depend on the workload, never on a config.

A case runs on its workload's binaries. So it keeps the family, the type, the head sizes, the page
size, the mask, and which features are present. It may change the lengths, the number of KV heads,
the width of the window and the value of the cap. A ragged forward pass also keeps the heads to a KV
head and the class of `max_queries`, and a backward pass whether heads are grouped.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fa4opt.workloads.attention import Attention
from fa4opt.workloads.gate import NONZERO_MEAN
from fa4opt.workloads.requests import Request
from fa4opt.workloads.setups import Setup

# A batch's class is the first of these that its `max_queries` does not pass, if there is one.
QUERY_CLASSES = (1, 2, 4, 8, 16)
LONG_KEYS = 131_072
LARGE_GROUP = 64  # adding up this many heads in 16 bits goes well past the budget
LEADING_ROWS, SPARE_ROWS = 150, 200  # of packed tensors, before the first start and after the last

_EDGES = [tile + step for tile in range(16, 257, 16) for step in (-1, 0, 1)]
_LONG_EDGES = [size for size in _EDGES if size >= 63]
_MIXED = [(1, 700), (200, 333), (5, 17), (129, 129), (2, 1), (3, 1025), (4, 64), (70, 515)]
_AROUND: dict[str, Any] = {"padding": (LEADING_ROWS, SPARE_ROWS), "layout": "fenced"}


class AttentionCase(Setup):
    def problem(self, seed: int, device: str) -> Any:
        from fa4opt.workloads.problem import AttentionProblem

        return AttentionProblem(self, seed, device)


Make = Callable[..., AttentionCase]
Kind = TypeVar("Kind", bound=Attention)


def hard_cases(target: Attention, thorough: bool) -> list[AttentionCase]:
    case = partial(_case, target)
    listed = _backward if target.backward else _ragged if target.ragged else _dense
    cases = listed(target, case, thorough)
    if thorough:
        cases.append(AttentionCase("repeated launches", target, mode="repeat"))
    return cases + _of_fp8(target, case) if target.dtype == "fp8" else cases


def padding_cases(target: Attention) -> list[AttentionCase]:
    """Spare requests, as a padded graph has them, and the clearing of rows in no request."""
    # The stale requests have lengths and no keys. A start of -1 also ends the request before it.
    case, stale = partial(_case, target), [(1, 0), (3, 900), (2, 70)]
    ending, holed = [*_MIXED, *stale], [*_MIXED[:4], *stale, *_MIXED[4:], *stale[:1]]
    below, fallen = (tuple((index, start) for index in (-3, -2, -1)) for start in (-1, 0))
    hole, none = ((5, -1), (6, -1), (-1, -1)), tuple((i, -1) for i in range(len(_MIXED) + 1))
    beyond: dict[str, Any] = {"starts": ((-1, 2**30),), "padding": (0, 0), "layout": "fenced"}
    cleared = partial(case, clear_padding=True, **_AROUND)
    return [
        case("spare requests whose starts are -1", ending, starts=below),
        case("spare requests whose starts fall back to 0", ending, starts=fallen),
        case("spare requests in the middle", holed, starts=hole, layout="fenced"),
        case("only spare requests", _MIXED, starts=none),
        case("a last start past the rows", _MIXED, **beyond),
        cleared("padding cleared before and after", _MIXED),
        cleared("padding cleared after starts that fall back to 0", ending, starts=fallen),
        cleared("padding cleared between requests", holed, starts=hole),
        cleared("padding cleared where all requests are spare", _MIXED, starts=none),
    ]


def odd_group(target: Kind) -> Kind:
    """A small batch with LSE whose heads to a KV head divide no tile, so that rows wrap around."""
    group = 12 if target.group == 7 else 7
    requests = [(queries, 300 * queries + 7) for queries in range(1, 6)]
    if target.max_queries > QUERY_CLASSES[-1]:
        requests.append((300, 700))
    return target.with_requests(requests, heads=2 * group, kv_heads=2, lse=True)


def _case(
    target: Attention,
    name: str,
    requests: Sequence[Request],
    kv_heads: int = 2,
    group: int = 0,
    window: int = 0,
    softcap: float = 0.0,
    **how: Any,
) -> AttentionCase:
    """A dense case repeats its first request as many times as the list is long."""
    if target.backward:
        group = (group or 2) if target.group > 1 else 1
    elif target.ragged:
        group, requests = target.group, _in_class(requests, target.max_queries)
    hostile = target.ragged and (how.get("layout") == "fenced" or not target.backward)
    if hostile and how.setdefault("unused", "nan") != "finite":
        how.setdefault("padding", (0, SPARE_ROWS))
    workload = target.with_requests(
        requests,
        heads=kv_heads * (group or 1),
        kv_heads=kv_heads,
        window=target.window and (window or target.window),
        softcap=target.softcap and (softcap or target.softcap),
        rising=False,
    )
    return AttentionCase(name, workload, descales="request", **how)


def _in_class(requests: Sequence[Request], max_queries: int) -> list[Request]:
    """Cut the queries down to the class. Every case has a request of over 16, to reach it."""
    top = next((top for top in QUERY_CLASSES if max_queries <= top), None)
    return [
        (queries if top is None or queries <= top else top - index % max(1, top // 2), keys)
        for index, (queries, keys) in enumerate(requests)
    ]


def _lengths(case: Make, edges: bool) -> list[AttentionCase]:
    """Short lengths get a larger batch, so that the error is pooled over at least 64 rows."""
    return [
        case(f"length {size}", [(size, size)] * max(2, 64 // size), layout="fenced")
        for size in dict.fromkeys((1, 129, 193, *(_LONG_EDGES if edges else ())))
    ]


def _windows(case: Make, requests: list[Request], widths: Sequence[int]) -> list[AttentionCase]:
    return [case(f"a window of {width}", requests, window=width) for width in widths]


def _relaunched(case: Make) -> list[AttentionCase]:
    return [case("replayed graph", mode="graph"), case("two streams", mode="streams")]


def _dense(target: Attention, case: Make, thorough: bool) -> list[AttentionCase]:
    # An odd number of query blocks at every tile size, and several times more tiles than SMs.
    crowded = partial(case, requests=[(520, 520)] * 7, kv_heads=9, group=3)
    fenced = partial(case, layout="fenced")
    cases = [
        case("scores that rise and fall", [(192, 1600)] * 3, 10, values="stairs"),
        case("one key far below zero", [(1, 1)] * 32, values="sunken"),
        fenced("more queries than keys", [(5, 2)] * 8),
        case("grouped heads", [(200, 333)] * 2, group=2),
        crowded("more tiles than SMs"),
        *_lengths(case, edges=thorough),
        *_windows(fenced, [(400, 900)] * 2, (1, 100, 128, 2**20) if target.window else ()),
    ]
    if thorough:
        cases += [
            fenced("whole tiles without keys", [(700, 150)] * 2, 1, group=2),
            fenced("one query", [(1, 1000)] * 8, group=4),
            case("long keys", [(64, 32768)], 1, group=2),
            case("packed QKV", [(300, 300)] * 2, group=2, layout="packed"),
            case("transposed", [(300, 260)] * 2, group=2, layout="transposed"),
            case("offsets past 2^31", [(200, 200)] * 2, layout="far"),
            *_relaunched(crowded),
        ]
    return cases


def _ragged(target: Attention, case: Make, thorough: bool) -> list[AttentionCase]:
    chance, fenced = random.Random(0), partial(case, layout="fenced")
    empty = [(0, 0), (3, 0), (0, 90), (1743, 1743), (0, 0), (1559, 1559), (40, 0), (1, 5), (0, 0)]
    many = [(chance.choice((0, 1, 1, 2, 5, 33)), chance.randrange(150)) for _ in range(600)]
    # One key past a power of two leaves the last split with a key that only the last query sees.
    split = [(17, 4097), (1, 3), (17, 513), (2, 1025), (17, 257)]
    cases = [
        case("a few requests", _MIXED, unused="finite"),
        case("NaN in unused keys", _MIXED, kv_heads=3, softcap=2.5, scale=1.5),
        fenced("requests that end in mid-tile", _MIXED),
        fenced("requests with no queries or no keys", empty, kv_heads=1),
        case("padding before and after the starts", _MIXED, **_AROUND),
        case("scores that rise and fall", [(96, 1600)] * 6, 5, window=1500, values="stairs"),
        case("one key far below zero", [*[(1, 1)] * 31, (17, 17)], values="sunken"),
        case("one long request", [(17, 32769)], kv_heads=1, window=20000),
        case("splits with no visible key", split, kv_heads=1, window=3000),
        case("600 requests", many),
    ]
    if target.window:
        widths = (1, 128, 100, 2**20) if thorough else (1, 128)
        cases += _windows(case, [*_MIXED, (40, 2000), (400, 400)], widths)
    if target.page_size:
        cases.append(case("garbage in the page table", _MIXED, window=100, unused="garbage"))
    if target.batch_invariant:
        rearranged, varied = partial(case, mode="rearranged"), [*_MIXED, (17, 9000), (1, 20000)]
        # Scores that jump make a kernel rescale, which must not change the bits of other rows.
        cases += [
            rearranged("requests alone and in other batches", varied),
            rearranged("rising scores alone and in other batches", varied, values="stairs"),
        ]
        if target.causal and target.max_queries > 1:
            prompts = [(330, 4500), (120, 2100), (260, 260)]
            cases.append(rearranged("prompts whole, in chunks and decoded", prompts, window=1500))
    if thorough:
        cases += [
            fenced("lengths around every tile size", [(n, n) for n in _EDGES]),
            fenced("no keys at all", [(17, 0), (1, 0)]),
            fenced("whole tiles without keys", [(700, 150), (3, 2)]),
            case("rising scores with split keys", [(17, 9000)] * 4, values="stairs"),
            case("K and V interleaved", _MIXED, layout="interleaved"),
            case("heads first", _MIXED, layout="transposed"),
            case("offsets past 2^31", _MIXED, layout="far"),
            case("a graph replayed with other lengths", [(150, 3000)] * 12, mode="redrawn"),
            *_relaunched(partial(case, requests=[(130, 520), (1, 2500)] * 8, kv_heads=5)),
        ]
    if thorough and target.page_size:
        keys = 2 * target.page_size + 300
        sharing = [(17, keys), (1, keys + 40), (3, keys), (60, 2 * keys)]
        cases.append(case("shared pages", sharing, shared_pages=True))
    return cases


def _backward(target: Attention, case: Make, thorough: bool) -> list[AttentionCase]:
    mixed = [(200, 333), (1, 700), (5, 17), (129, 129), (2, 1), (515, 70)]
    many = [(520, 520), (130, 700), (700, 700), (1, 300), (520, 520), (257, 257), (520, 520)]
    crowded, fenced = partial(case, requests=many, kv_heads=13), partial(case, layout="fenced")
    widths = (1, 100, 128, 2**20) if target.window else ()
    cases = [
        case("unequal lengths", mixed, group=3),
        fenced("a gradient of LSE", mixed, softcap=2.5, scale=1.5, d_lse=True),
        case("scores that rise and fall", [(192, 1600)] * 3, 10, window=1500, values="stairs"),
        case("one key far below zero", [(1, 1)] * 32, values="sunken"),
        fenced("rows that see no key", [(5, 2)] * 16, d_lse=True),
        case("whole tiles without keys", [(700, 150), (3, 2)], empty_lse=float("inf")),
        crowded("more tiles than SMs", mode="repeat"),
        *_lengths(case, edges=thorough and not target.ragged),
        *_windows(fenced, [(400, 900), (900, 900), (300, 140)], widths),
    ]
    if target.group > 1:
        cases.append(case("a large group", [(130, 130)] * 2, kv_heads=1, group=LARGE_GROUP))
    if target.ragged:
        empty = [(0, 0), (3, 0), (0, 90), (1743, 1743), (0, 0), (1559, 1559), (40, 0), (0, 0)]
        chance = random.Random(0)
        many = [(chance.choice((0, 1, 33, 70)), chance.choice((0, 2, 65, 140))) for _ in range(600)]
        cases += [
            fenced("requests with no queries or no keys", empty, kv_heads=1),
            case("padding before and after the starts", mixed, d_lse=True, **_AROUND),
            case("600 requests", many),
        ]
    if thorough and target.ragged:
        cases += [
            fenced("lengths around every tile size", [(n, n) for n in _LONG_EDGES]),
            fenced("no keys at all", [(17, 0), (1, 0)]),
            case("a graph replayed with other lengths", [(600, 900)] * 8, mode="redrawn"),
        ]
    if thorough:
        square = [(300, 300), (77, 77)]
        cases += [
            fenced("one query", [(1, 1000)] * 16, group=4),
            case("long keys", [(64, 32768)], kv_heads=1, window=20000),
            case("long queries", [(32768, 200)], kv_heads=1),
            case("packed QKV", square, layout="packed"),
            case("transposed", mixed, layout="transposed"),
            case("offsets past 2^31", square, layout="far"),
            *_relaunched(crowded),
        ]
    return cases


def _of_fp8(target: Attention, case: Make) -> list[AttentionCase]:
    """The other cases have a descale for each request and head."""
    small = case("", _MIXED * 4 if target.ragged else [(200, 333)] * 3, kv_heads=3, group=2)
    # There is enough work that, however the keys are split, an SM sums some 16,000 of them.
    long = ([(130, LONG_KEYS)] * 4, 4) if target.ragged else ([(256, LONG_KEYS)], 2)
    needled = case("", *long, group=2, window=LONG_KEYS).workload
    return [
        replace(small, name="descales by tensor, with zero strides", descales="tensor"),
        replace(small, name="descales by head", descales="head"),
        replace(small, name="no descales", descales="none"),
        replace(small, name="sharp scores", values="sharp", descales="tensor"),
        AttentionCase(f"{LONG_KEYS:,} keys with a few that matter", needled, values="needles"),
        AttentionCase(NONZERO_MEAN, target, values="needles"),
    ]
