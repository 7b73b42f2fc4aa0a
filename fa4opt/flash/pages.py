"""A page table beside `cache_batch_idx` or `cache_leftpad`, as one that needs neither."""

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, capacity, given_tensors
from fa4opt.runtime.checks import Checker

_FOLDED = ("cache_rows", "left_padding")


def with_plain_table(call: Call) -> Call:
    table, rows, skipped = call.page_table, call.cache_rows, call.left_padding
    if table is None or rows is skipped is None:
        return call
    Checker(call).check_types()
    given = {name: each for name, each in given_tensors(call).items() if name not in _FOLDED}
    if rows is not None:
        if (table.ndim, rows.ndim, rows.dtype, rows.device) != (2, 1, torch.int32, table.device):
            raise BadInput("`cache_batch_idx` must hold an int32 row of `page_table` a request")
        given["page_table"] = table = table[rows].where(rows[:, None] >= 0, -1)
    plain = Call(call.options, call.scale, **given)
    if skipped is None:
        return plain

    Checker(plain).check()
    lengths, size = call.key_lengths, call.k.shape[1]
    forms = [x is not None and (x.shape, x.dtype, x.device) for x in (lengths, skipped)]
    if lengths is None or forms[0] != forms[1]:
        raise BadInput("beside `page_table`, `cache_leftpad` needs a `cache_seqlens` like itself")
    if any(each.stride(0) != size * each.stride(1) for each in (call.k, call.v)) and size > 1:
        raise BadInput("beside `page_table`, `cache_leftpad` needs pages with no gaps between them")
    room = capacity(plain)
    places = (torch.arange(room, device=table.device) + skipped[:, None]).clamp(0, room - 1)
    given["page_table"] = (table.gather(1, places // size) * size + places % size).int()
    given["key_lengths"] = (lengths - skipped).clamp(min=0).where(lengths >= 0, lengths)
    given |= {name: given[name].flatten(0, 1)[:, None] for name in "kv"}  # pages of 1
    return Call(call.options, call.scale, **given)
