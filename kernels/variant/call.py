"""What the host does for each call: the serving kernel's part, after it has the lists."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fa4opt.runtime.lasting import progression
from fa4opt.runtime.packing import packed_keys
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention

from ..serving import call as serving
from .lists import Lengths, Lister, Surveyed
from .plan import ABSENT, Plan, SurveyPlan

SHORT_SHARE = 8  # a short tile has at most one part in this many of the longest one's work


def _in_order(found: Surveyed, requests: int, kv_heads: int, sorted_tiles: int) -> Any:
    """Tiles go out head by head, so that L2 holds their keys. Short ones wait for the end, to fill
    its gaps. The last go by their work, longest first, so that the SMs end together. They have
    the work of `sorted_tiles` of the longest."""
    entries, counts = (
        found.entries.sort().values,
        (found.entries < ABSENT).sum(-1, dtype=torch.int32),
    )
    work = (counts + (found.owners[0, :, None] < requests)).expand(-1, kv_heads).T.flatten()
    most = work.max()
    is_short, room = work * SHORT_SHARE <= most, sorted_tiles * most.long()
    is_short &= 2 * (work * is_short).cumsum(0) <= room
    after = (work * is_short).sum() + (work * ~is_short).cumsum(0)
    rank = work.where(is_short | (after <= room), most + 1)
    return entries, counts, found.owners, rank.argsort(stable=True).flip(0).int()


def bind_call(
    main: Any, plan: Plan, workload: Attention, launch: Launch, survey: Any, of_survey: SurveyPlan
) -> Callable[..., None]:
    """The result takes the workload's usual arguments, and then the captured values."""
    parameters, added = plan.parameters, threading.local()
    usual = serving.bind_call(lambda *given: main(given, *added.now), plan, workload, launch)
    arrange = partial(_in_order, sorted_tiles=launch.arguments["sorted_tiles"])
    lister = Lister(survey, of_survey, workload, arrange) if plan.listed else None

    def run(given: Any, captured: Any, dense: Any = None, gap: int = 0) -> None:
        q, k, _, out, _, _, query_starts, key_starts, key_lengths, table, *_ = given
        keys = len(k) if table is None else k.shape[1] * table.shape[1]
        lengths = Lengths(query_starts, key_starts, key_lengths, len(out), keys, dense)
        lengths.require_countable()
        lists = lister and lister(lengths, q.shape[1], k.shape[-2], captured)
        added.now = parameters.values(captured), lists, gap
        usual(*given)
        del added.now

    def run_dense(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, *rest: Any) -> None:
        """Q is read where it lies, even if its heads come before its positions."""
        (batch, queries, heads, _), keys, device = q.shape, k.shape[1], q.device
        q, (k, v, key_starts) = packed_keys(q, q, batch)[0], packed_keys(k, v, batch)
        rows, gap = out.flatten(0, 1), (len(q) - batch * queries) // max(1, batch - 1)
        packed_lse = None if lse is None else lse.new_empty((heads, batch * queries))
        starts, lengths = (
            progression(device, 0, queries, batch + 1),
            progression(device, keys, 0, batch),
        )
        sinks, captured = (None, *rest)[-2:]
        given = q, k, v, rows, packed_lse, scale, starts, key_starts, lengths, None, sinks
        run(given, captured, (queries, keys), gap)
        if rows.data_ptr() != out.data_ptr():  # its strides allowed no view
            out.copy_(rows.view(out.shape))
        if packed_lse is not None:
            lse.copy_(packed_lse.view(heads, batch, queries).transpose(0, 1))

    return (lambda *given: run(given[:-1], given[-1])) if workload.ragged else run_dense
