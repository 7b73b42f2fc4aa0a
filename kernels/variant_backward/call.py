"""What the host does for each call: the backward kernel's part, after it has the lists."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from fa4opt.runtime.lasting import progression
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention

from ..backward import call as backward
from ..variant.lists import Lengths, Lister, Surveyed
from ..variant.plan import ABSENT, SurveyPlan
from .plan import Plan


def _with_visitors(found: Surveyed, requests: int, kv_heads: int) -> Any:
    present = found.entries < ABSENT
    entries = found.entries.where(present, -1).sort(descending=True).values
    earlier = pad(present.cumsum(0, dtype=torch.int32), (0, 0, 0, 0, 1, 0))
    numbers = progression(earlier.device, 0, 1, requests + 1)
    first_slots = torch.searchsorted(found.owners[0], numbers, out_int32=True)
    return entries, present.sum(-1, dtype=torch.int32), earlier, first_slots


def _lengths(q: Any, k: Any, query_starts: Any = None, key_starts: Any = None) -> Lengths:
    if query_starts is not None:
        return Lengths(query_starts, key_starts, key_starts.diff(), len(q), len(k))
    (batch, queries), keys, device = q.shape[:2], k.shape[1], q.device
    starts = progression(device, 0, queries, batch + 1), progression(device, 0, 0, batch + 1)
    return Lengths(
        *starts, progression(device, keys, 0, batch), batch * queries, keys, (queries, keys)
    )


def bind_call(
    main: Any, plan: Plan, workload: Attention, launch: Launch, of_survey: SurveyPlan, **stages: Any
) -> Callable[..., None]:
    """The result takes the workload's usual arguments, and then the captured values."""
    parameters, added = plan.parameters, threading.local()

    def with_added(function: Any) -> Callable[..., None]:
        return lambda *given: function(given, *added.now)

    lister = plan.listed and Lister(stages.pop("survey"), of_survey, workload, _with_visitors)
    stages |= {"dv": with_added(stages["dv"])} if "dv" in stages else {}
    usual = backward.bind_call(with_added(main), plan, workload, launch, **stages)

    def run(q: Any, k: Any, *others: Any) -> None:
        *others, captured = others  # type: ignore[assignment]
        lengths = _lengths(q, k, *others[-2:] if plan.packed else ())
        lengths.require_countable()
        lists = lister(lengths, q.shape[-2], k.shape[-2], captured) if lister else None
        added.now = parameters.values(captured), lists
        usual(q, k, *others)
        del added.now

    return run
