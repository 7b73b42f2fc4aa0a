"""A small backward kernel for the CPU, with faults that can be switched on."""

import math
from itertools import pairwise

import torch

TILE = 16


def backward(work, fault, q, k, v, out, lse, d_out, d_lse, dq, dk, dv, scale, *rest):
    """It works in float32, and rounds P and dS as a real kernel does."""
    sinks, d_sinks, *starts = rest
    if fault == "d_lse ignored" or d_lse is None:
        d_lse = torch.zeros_like(lse)
    if fault == "starts from 0":
        starts = [each - each[0] for each in starts]
    if fault == "padding cleared":
        dq.zero_()
    if starts:
        bounds = zip(*(pairwise(each.tolist()) for each in starts), strict=True)
        requests = [(slice(*rows), slice(*keys)) for rows, keys in bounds]
    else:
        requests = [(index, index) for index in range(len(q))]
    if sinks is not None and fault != "d_sinks left dirty":
        d_sinks.zero_()
    for rows, keys in requests[: 512 if fault == "512 requests" else None]:
        mine = [each[rows].float().transpose(0, 1) for each in (q, out, d_out, lse.mT, d_lse.mT)]
        theirs = [each[keys].float().transpose(0, 1) for each in (k, v)]
        *gradients, delta = _request(work, fault, q.dtype, scale, *mine, *theirs)
        if not (fault == "keys without queries unwritten" and not delta.numel()):
            dq[rows], dk[keys], dv[keys] = (each.transpose(0, 1) for each in gradients)
        if sinks is not None:
            sign = 1 if fault == "d_sinks negated" else -1
            terms = (sinks[:, None] - mine[3]).exp() * delta
            d_sinks += sign * terms.where(mine[3].isfinite(), 0).sum(1)
    if fault == "d_sinks of all rows":
        d_sinks += 0 * d_out.float().sum((0, 2))
    if fault == "a stray write" and dk.storage_offset():
        dk.as_strided((1,), (1,), dk.storage_offset() - 1).zero_()


def _request(work, fault, dtype, scale, q, out, d_out, lse, d_lse, k, v):
    def rounded(values, bits=None):
        if bits is None:
            return values.to(dtype).float()
        mantissa, exponent = values.frexp()
        return ((mantissa * 2**bits).round() / 2**bits).ldexp(exponent)

    group, queries, keys = len(q) // len(k), q.shape[1], k.shape[1]
    k, v = (each.repeat_interleave(group, 0) for each in (k, v))
    scores, slope = q @ k.mT * scale, 1
    if work.softcap:
        capped = (scores / work.softcap).tanh()
        scores = work.softcap * capped
        slope = 1 if fault == "no derivative of the cap" else 1 - capped**2
    diagonal = 0 if fault == "mask aligned top-left" else keys - queries
    behind = torch.arange(queries)[:, None] + diagonal - torch.arange(keys)
    width = work.window + (fault == "window off by one") if work.window else math.inf
    hidden = ((behind < 0) | (behind >= width)) & work.causal
    if fault == "16-bit LSE":
        lse = rounded(lse)
    if fault != "NaN from rows without keys":
        lse = lse.nan_to_num(math.nan, neginf=0)
    p = (scores.masked_fill(hidden, -math.inf) - lse[..., None]).exp()
    delta = (out * d_out).sum(-1) - d_lse
    ds = p * (d_out @ v.mT - delta[..., None]) * slope
    p, ds = rounded(p, 5 if fault == "coarse P" else None), rounded(ds)
    if fault == "coarse dS":
        ds = rounded(ds, 5)
    dq = ds @ k * scale
    if fault == "dQ added up in 16 bits":
        dq = torch.zeros_like(dq)
        for first in range(0, keys, TILE):
            block = slice(first, first + TILE)
            dq = rounded(dq + ds[..., block] @ k[:, block] * scale)
    if fault == "last query left out of dK":
        ds[:, -1:] = 0
    sums = []
    for each in (ds.mT @ q * scale, p.mT @ d_out):
        total = 0
        for head in each.unflatten(0, (-1, group)).unbind(1):
            total = rounded(total + head) if fault == "group added up in 16 bits" else total + head
        sums.append(total)
    return dq, *sums, delta
