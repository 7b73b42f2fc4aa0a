"""A kernel for the CPU that takes what a ragged kernel takes, and checks that it was given that."""

from functools import partial

import torch

from fa4opt.runtime import lasting, launchers, layouts
from fa4opt.variants.store import program_named
from fa4opt.workloads.ragged import Batch
from tests import backward_stand_in, fp8_stand_in, latent_stand_in
from tests.flex_evaluation import evaluate


def install(monkeypatch, usual):
    """CPU tensors then pass for CUDA ones. Returns the arguments of each binding, as it is made."""
    bindings = []

    def bound(choice, sms, exactly):
        kernel, workload, config, _ = choice
        kernel.check(workload, config)
        bindings.append((workload, config, sms))
        if workload.backward:
            return partial(run_backward, workload)
        if workload.latent:
            return partial(run_latent, workload)
        if workload.dtype == "fp8":
            return partial(run_fp8, workload)
        return partial(run_ragged if isinstance(workload, Batch) else run_dense, workload)

    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda t: t.device.type == "cpu"))
    monkeypatch.setattr(lasting, "KEPT_PROGRESSIONS", 0)
    monkeypatch.setattr(launchers, "card_of", lambda _: launchers.Card(usual, "H100", 132))
    monkeypatch.setattr(launchers, "_bound", bound)
    for name in ("_dense_launcher", "ragged_launcher", "backward_launcher"):
        monkeypatch.setattr(launchers, name, getattr(launchers, name).__wrapped__)
    monkeypatch.setattr(layouts, "_kept", {})
    monkeypatch.setattr(layouts, "_latest", {})
    return bindings


def run_dense(shape, q, k, v, out, lse, scale, sinks=None, captured=None):
    require_addressable(q, k, v, out)
    for row in range(shape.batch):
        out[row], sums = attend(shape, q[row], k[row], v[row], scale, sinks, row, captured)
        if shape.lse:
            lse[row] = sums


def run_ragged(batch, q, k, v, out, lse, scale, starts, key_starts, lengths, table, sinks, *rest):
    require_addressable(q, k, v, out)
    requests, captured = len(lengths), None
    if batch.variant:
        *rest, captured = rest
    for index in (starts, lengths, key_starts if table is None else table):
        assert index.dtype == torch.int32 and (index.stride(-1) == 1 or index.shape[-1] == 1)
    assert scale > 0 and requests and len(starts) == requests + 1
    assert q.shape[1:] == (batch.heads, batch.head_dim) and len(out) == len(q)
    assert v.shape[-2:] == (batch.kv_heads, batch.head_dim_v)
    assert sinks.dtype == torch.float32 if batch.sinks else sinks is None
    assert lse.shape == (batch.heads, len(q)) and lse.is_contiguous() if batch.lse else lse is None
    if batch.page_size:
        assert key_starts is None and k.shape[1] == batch.page_size and len(table) == requests
    else:
        assert table is None and k.ndim == 3
    clear_padding(out, lse, rest)
    for request, length in enumerate(lengths.tolist()):
        rows = slice(*starts[request : request + 2].tolist())
        if not 0 <= rows.start < rows.stop:
            continue
        assert len(q[rows]) <= batch.max_queries
        place = torch.arange(
            length if batch.page_size else min(length, len(k) - key_starts[request])
        )
        if batch.page_size:
            place = table[request, place // batch.page_size], place % batch.page_size
        else:
            place = place + key_starts[request]
        out[rows], sums = attend(
            batch, q[rows], k[place], v[place], scale, sinks, request, captured
        )
        if batch.lse:
            lse[:, rows] = sums


def run_backward(workload, q, k, v, out, lse, d_out, d_lse, dq, dk, dv, scale, *rest):
    require_addressable(q, k, v, out, d_out, dq, dk, dv)
    assert scale > 0 and all(each is None or each.is_contiguous() for each in (lse, d_lse, *rest))
    assert all(starts.dtype == torch.int32 and (starts.diff() >= 0).all() for starts in rest[2:])
    for gradient in (dq, dk, dv):
        gradient.fill_(torch.nan)
    tensors = q, k, v, out, lse, d_out, d_lse, dq, dk, dv
    backward_stand_in.backward(workload, None, *tensors, scale, *rest)


def run_fp8(batch, *arguments):
    require_addressable(*arguments[:4])
    for descale in filter(torch.is_tensor, arguments[11:]):
        assert descale.shape == (len(arguments[8]), batch.kv_heads)
        assert descale.dtype == torch.float32 and not descale.requires_grad
    clear_padding(*arguments[3:5], arguments[11:])
    fp8_stand_in.StandIn().run(batch, *arguments[:14])


def run_latent(batch, q, k, v, out, *others):
    require_addressable(q, out, *([] if batch.page_scales else [k]))
    assert others[1] > 0 and q.shape[1] == batch.heads and k.numel()
    for table in filter(torch.is_tensor, others[2:7]):
        assert table.dtype == torch.int32 and table.numel() and table.stride(-1) == 1
    latent_stand_in.latent_attention(batch.causal, q, k, v, out, *others)


def clear_padding(out, lse, last_arguments):
    *_, clears = last_arguments
    if clears:
        out.zero_()
    if clears and lse is not None:
        lse.fill_(-torch.inf)


def require_addressable(*tensors):
    for tensor in tensors:
        *outer, last = tensor.stride()
        assert last == 1 and all(stride and stride * tensor.itemsize % 16 == 0 for stride in outer)
        assert tensor.data_ptr() % 16 == 0
        assert not (tensor.requires_grad and torch.is_grad_enabled())


def attend(features, q, k, v, scale, sinks, request=0, captured=None):
    k, v = (each.double().repeat_interleave(features.group, 1) for each in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", q.double(), k)
    if features.softcap:
        scores = features.softcap * (scores / features.softcap).tanh()
    if features.variant:
        program = program_named(features.variant)
        places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        given = dict(zip("hqk", places, strict=True), score=scores, b=torch.tensor(request))
        given |= {"queries": torch.tensor(len(q)), "keys": torch.tensor(len(k))}
        changed, seen = (evaluate(x, captured, given) for x in (program.score, program.visible))
        scores = changed.where(seen, -torch.inf)
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if features.causal:
        scores[:, (behind < 0) | (behind >= (features.window or len(k)))] = -torch.inf
    sums = scores.logsumexp(-1)
    if sinks is not None:
        sums = torch.logaddexp(sums, sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - sums[..., None]).exp().nan_to_num(), v), sums
