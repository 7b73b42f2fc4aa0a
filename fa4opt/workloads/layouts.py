"""Where the tensors of a case lie in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa4opt.core.dtypes import DTYPES
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.setups import Setup

FENCE = 256  # rows on either side; no tile is larger
SPARE_BYTES = 16  # after each head, in the fenced layout
SPARE_KEYS = 5  # after each request's, where keys are packed and have lengths of their own
SPARE_PAGES = 3  # in the cache and in each row of the page table. Page 0 is one of them.
# Elements between the first and the last index of the far layout's first axis. A cache's is larger,
# so that a third of its pages lie past 2^31.
FAR, FAR_CACHE = 2**31 + 2**27, 3 * 2**30

Sizes = dict[str, tuple[int, ...]]  # by the name of the argument


def key_padding(case: Setup) -> tuple[int, int, int]:
    """The rows of a packed K that are in no request: before all, after each, and after all."""
    before, after = case.padding
    if case.workload.backward:
        return before // 2, 0, after
    return before // 2, 0 if case.unused == "finite" else SPARE_KEYS, 0


def allocate(case: Setup, device: str) -> Arguments:
    work, count = case.workload, case.workload.request_count
    fence = FENCE if case.layout == "fenced" else 0

    def floats(*size: int) -> Tensor:
        memory = torch.full((math.prod(size) + 2 * fence,), torch.nan, device=device)
        return memory[fence : len(memory) - fence].view(size)

    queries: tuple[int, ...] = count, work.max_queries
    keys: tuple[int, ...] = count, work.max_keys
    tables: Sizes = {}
    if work.ragged:
        before, between, after = key_padding(case)
        queries = (sum(case.padding) + work.total_queries,)
        keys = (before + work.total_keys + count * between + after,)
        tables = {"query_starts": (count + 1,), "key_starts": (count + 1,)}
        tables |= {} if work.backward else {"key_lengths": (count,)}
    if work.page_size:
        pages = [-(-length // work.page_size) for _, length in work.requests]
        spare = 0 if case.unused == "finite" else SPARE_PAGES
        keys = sum(pages) + spare, work.page_size
        tables["page_table"] = count, max(pages) + spare
        del tables["key_starts"]

    operands: Sizes = {
        "q": (*queries, work.heads, work.head_dim),
        "k": (*keys, work.kv_heads, work.key_width),
        "v": (*keys, work.kv_heads, work.head_dim_v),
        "out": (*queries, work.heads, work.head_dim_v),
    }
    *batch, rows = queries
    given: dict[str, Any] = {
        name: torch.zeros(size, dtype=torch.int32, device=device) for name, size in tables.items()
    }
    if work.backward:
        operands |= zip(("dq", "dk", "dv", "d_out"), [*operands.values()], strict=True)
        for name in ("lse", "d_lse") if case.d_lse or work.lse else ("lse",):
            given[name] = floats(*batch, work.heads, rows)
    elif work.lse:
        given["lse"] = floats(*batch, work.heads, rows + 2 * fence)[..., fence : fence + rows]
    given |= _lay_out(case, operands, device)
    scale = case.scale * work.head_dim**-0.5
    made = Arguments(**given, scale=scale, clear_padding=case.clear_padding)
    return made.with_parameters(work, floats)


def _lay_out(case: Setup, sizes: Sizes, device: str) -> dict[str, Tensor]:
    work, layout = case.workload, case.layout
    names = dict.fromkeys(sizes, work.dtype) | {"q": work.query_dtype, "out": work.output_dtype}
    dtypes = {name: getattr(torch, DTYPES[dtype].torch) for name, dtype in names.items()}

    def alone(name: str) -> Tensor:
        *outer, rows, heads, size = sizes[name]
        if layout == "transposed":
            turned = torch.empty((*outer, heads, rows, size), dtype=dtypes[name], device=device)
            return turned.transpose(-2, -3)
        if layout != "fenced":
            return torch.empty(sizes[name], dtype=dtypes[name], device=device)
        axis, fence = (0, 1) if work.page_size and outer else (-3, FENCE)
        padded = [*sizes[name]]
        padded[axis] += 2 * fence
        if work.ragged or work.backward:
            padded[-1] += SPARE_BYTES // dtypes[name].itemsize
        memory = torch.empty(padded, dtype=dtypes[name], device=device).fill_(torch.nan)
        return memory.narrow(axis, fence, sizes[name][axis])[..., :size]

    def side_by_side(group: list[str], axes: int, span: int) -> dict[str, Tensor]:
        """Tensors of one type whose first axes are shared. A `span` stretches the very first."""
        shared = sizes[group[0]][:axes]
        widths = [math.prod(sizes[name][axes:]) for name in group]
        room = max(sum(widths), span // max(1, shared[0] - 1) // 64 * 64)
        length = (math.prod(shared) - 1) * room + sum(widths)
        memory = torch.empty(length, dtype=dtypes[group[0]], device=device)
        parts = memory.unfold(0, sum(widths), room).unflatten(0, shared).split(widths, -1)
        return {name: parts[at].unflatten(-1, sizes[name][axes:]) for at, name in enumerate(group)}

    groups: Sequence[tuple[str, ...]] = ()
    axes, span = 1, 0
    if layout == "packed":
        groups, axes = [("q", "k", "v"), ("dq", "dk", "dv"), ("out", "d_out")], -2
    elif layout == "interleaved":
        groups, axes = [("k", "v")], -1
    elif layout == "far":
        cached = work.ragged and not work.backward
        groups, span = ([("k", "v")], FAR_CACHE) if cached else ([(*sizes,)], FAR)
    placed: dict[str, Tensor] = {}
    for group in groups:
        for dtype in dict.fromkeys(dtypes.values()):
            if alike := [name for name in group if dtypes.get(name) == dtype]:
                placed |= side_by_side(alike, axes, span)
    return {name: placed[name] if name in placed else alone(name) for name in sizes}
