"""An FP8 kernel for the CPU that rounds as Hopper does, with faults that can be switched on."""

import math
from dataclasses import dataclass

import torch

from fa4opt.runtime.packing import dense_launch
from fa4opt.workloads.ragged import Batch

E4M3 = torch.float8_e4m3fn
STEP = 32  # keys in one tensor instruction


@dataclass(frozen=True)
class StandIn:
    fault: str = ""
    largest_weight: float = 256  # what a row's maximum becomes in e4m3
    flush_keys: int | None = None  # None sums exactly

    def bind(self, workload):
        def run(*arguments):
            self.run(workload, *arguments)

        return run if isinstance(workload, Batch) else dense_launch(run)

    def run(self, batch, q, k, v, out, lse, scale, starts, key_starts, lengths, table, sinks, *of):
        assert (k.dtype, v.dtype, out.dtype) == (E4M3, E4M3, torch.bfloat16)
        assert q.dtype == (torch.bfloat16 if batch.wide_queries else E4M3)
        for request, keys in enumerate(lengths.tolist()):
            rows = slice(*starts[request : request + 2].tolist())
            queries = rows.stop - rows.start
            if not queries:
                continue
            positions = torch.arange(batch.first_visible_key(queries, keys), keys)
            if table is None:
                slots = key_starts[request] + positions
            else:
                slots = table[request, positions // k.shape[1]].long(), positions % k.shape[1]
            of_q, of_k, of_v = (self.descale(each, request, batch) for each in of)
            mine = q[rows].to(E4M3) if self.fault == "Q rounded" else q[rows]
            mine_k, mine_v = (x[slots].float().repeat_interleave(batch.group, 1) for x in (k, v))
            scores = mine.float().transpose(0, 1) @ mine_k.permute(1, 2, 0) * (scale * of_q * of_k)
            if batch.softcap:
                scores = batch.softcap * (scores / batch.softcap).tanh()
            if batch.causal:
                behind = torch.arange(keys - queries, keys)[:, None] - positions
                scores[:, (behind < 0) | (behind >= (batch.window or keys))] = -math.inf
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks[:, None, None])
            peak = (scores.amax(-1, keepdim=True) if keys else total).nan_to_num(neginf=0)
            weights = ((scores - peak).exp() * self.largest_weight).clamp(max=448).to(E4M3)
            sums = self.product(weights.float(), mine_v.transpose(0, 1))
            factor = (peak - total).exp().nan_to_num(posinf=0) / self.largest_weight
            out[rows] = (sums * factor * of_v).transpose(0, 1)
            if lse is not None:
                lse[:, rows] = total[..., 0]

    def descale(self, table, request, batch):
        if table is None:
            return 1
        if self.fault == "strides ignored":
            memory = table.new_empty(0).set_(table.untyped_storage())
            place = table.storage_offset() + request * batch.kv_heads + torch.arange(batch.kv_heads)
            row = memory[place % len(memory)]
        else:
            row = table[0 if self.fault == "first request's descales" else request]
        return row.repeat_interleave(batch.group)[:, None, None]

    def product(self, weights, v):
        """The tensor core cuts each product off 13 bits below the accumulator's leading one."""
        if self.flush_keys is None:
            return weights @ v
        runs = weights.unflatten(2, (-1, self.flush_keys)), v.unflatten(1, (-1, self.flush_keys))
        sums = weights.new_zeros((*runs[0].shape[:3], 1, v.shape[2]))
        for some, values in zip(runs[0].split(STEP, 3), runs[1].split(STEP, 2), strict=True):
            terms = torch.cat([sums, some[..., None] * values[:, None]], 3)
            unit = (terms.abs().amax(3, keepdim=True).clamp(min=1e-9).log2().floor() - 13).exp2()
            sums = (terms / unit).trunc().sum(3, keepdim=True) * unit
        return sums.sum((2, 3))
