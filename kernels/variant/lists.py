"""What the host does to get a call's lists of blocks. None of it waits for the device."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa4opt.core.errors import BadInput
from fa4opt.variants.program import LONGEST, Captured
from fa4opt.variants.steady import is_steady
from fa4opt.workloads.attention import Attention

from ..lib.hardware import ceil_div
from .plan import ABSENT, SurveyPlan

KEPT_LISTS = 32
MOST_ENTRIES = 2**28

_kept: OrderedDict[Any, Any] = OrderedDict()
_in_graphs: list[Any] = []  # a graph may be replayed at any time, so what it reads is never freed


class Lengths(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor | None
    key_lengths: Tensor
    query_rows: int
    key_rows: int  # of a packed K, or the most that a row of the page table holds
    dense: tuple[int, int] | None = None  # every request's queries and keys, if the host knows

    def require_countable(self) -> None:
        if (longest := max(self.dense or (self.query_rows, self.key_rows))) > LONGEST:
            raise BadInput(f"a variant takes up to {LONGEST} queries and keys, not {longest}")


class Surveyed(NamedTuple):
    entries: Tensor  # by slot, head and block
    owners: Tensor


class Lister:
    """Keeps the lists that depend only on numbers, dense lengths and tensors that never change."""

    def __init__(
        self, survey: Any, plan: SurveyPlan, workload: Attention, arrange: Callable[..., Any]
    ) -> None:
        self._survey, self._plan, self._arrange = survey, plan, arrange
        self._parameters, self._by_head = plan.parameters, plan.by_head
        self._window = min(workload.window, 2 * LONGEST)

    def __call__(self, lengths: Lengths, heads: int, kv_heads: int, captured: Captured) -> Any:
        values = self._parameters.values(captured)
        read = [captured.tensors[number] for number in self._parameters.reads]
        if lengths.dense is None or not all(map(is_steady, read)):
            return self._make(lengths, heads, kv_heads, values)
        stream = torch.cuda.current_stream()
        key = self, values, lengths[3:], heads, kv_heads, stream.device_index
        made_on, lists, _ = _kept.get(key, (None, None, None))
        if torch.cuda.is_current_stream_capturing():  # a capture begins with a synchronization
            _in_graphs.append(lists)
            return lists or self._make(lengths, heads, kv_heads, values)
        if lists is None or made_on != stream:
            lists = self._make(lengths, heads, kv_heads, values)
            _kept[key] = stream, lists, read  # so that no other tensor gets their addresses
        _kept.move_to_end(key)
        if len(_kept) > KEPT_LISTS:
            _kept.popitem(last=False)
        return lists

    def _make(self, lengths: Lengths, heads: int, kv_heads: int, values: Any) -> Any:
        plan, requests = self._plan, len(lengths.key_lengths)
        own, other = (lengths.dense or lengths[3:5])[:: -1 if plan.of_keys else 1]
        slots = own // plan.sizes[0] + requests
        if lengths.dense:
            slots = requests * ceil_div(own, plan.sizes[0])
        size = slots, kv_heads if self._by_head else 1, max(1, ceil_div(other, plan.sizes[1]))
        if max(size[1] * size[2], kv_heads) * slots > MOST_ENTRIES or 2 * size[2] > ABSENT:
            raise BadInput(
                f"a mask is surveyed in at most {MOST_ENTRIES} blocks, and this call has "
                f"{slots} x {size[1]} x {size[2]}. Split the batch."
            )
        new = lengths.key_lengths.new_empty
        found = Surveyed(new(size), new((2, slots)))
        self._survey(*lengths[:3], *found, *lengths[3:5], self._window, heads // kv_heads, values)
        return self._arrange(found, requests, kv_heads)
