"""flash-attn 2's and FA3's functions, and the separate passes, against attention in float64.

They also run on the CPU, from tests/test_drop_in.py.
"""

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import attention_backward, attention_forward, fa2, fa3, merge_attention
from tests.gpu import test_flash
from tests.gpu.test_flash import DECODE, Requests, int32, normal, starts_of
from tests.gpu.test_training import (
    HEADS,
    KV_HEADS,
    SIZE,
    assert_same_gradients,
    leaves,
    slices,
    written_out,
)

pytestmark = pytest.mark.gpu

device = test_flash.device


@pytest.mark.parametrize("size", [SIZE, 123])
def test_flash_attn_2s_dense_functions_train_at_any_head_size(device, size):
    q, k, v = inputs = leaves(size=size, size_v=size)
    out = fa2.flash_attn_func(q, k, v, 0.0, None, True)
    assert_same_gradients(out, written_out(q, k, v)[0], inputs)
    kv = torch.stack([k, v], 2)
    out, lse, probabilities = fa2.flash_attn_kvpacked_func(q, kv, 0, 0.1, 1, return_attn_probs=1)
    assert_same_gradients((out, lse), written_out(q, k, v, scale=0.1), inputs)
    assert not probabilities.numel()


def test_fa3s_packed_heads_are_split(device):
    inputs = leaves(keys=(2, 70))
    out = fa3.flash_attn_qkvpacked_func(torch.cat(inputs, 2), None, True, num_heads_q=HEADS)
    assert_same_gradients(out, written_out(*inputs)[0], inputs)


def test_flash_attn_2_takes_the_lengths_of_paged_keys_from_their_starts(device):
    batch = Requests(DECODE)
    k, v, table = batch.paged()
    lengths = batch.starts, starts_of(batch.keys), 1, 300
    options = {"causal": True, "block_table": table, "return_attn_probs": True}
    batch.assert_right(*fa2.flash_attn_varlen_func(batch.q, k, v, *lengths, **options)[:2])


def test_unused_queries_get_zeros_and_move_the_mask(device):
    q, k, v = inputs = leaves((90,), (200,))
    starts, used = (int32([0, 50, 60, 90]), int32([0, 70, 100, 200])), ([40, 0, 30], [70, 9, 33])
    out = fa3.flash_attn_varlen_func(q, k, v, *starts, 50, 100, *map(int32, used), causal=True)
    truth = torch.zeros(out.shape, dtype=torch.float64)
    for rows, keys in zip(*map(slices, starts, used), strict=True):
        truth[rows] = written_out(q[rows], k[keys], v[keys])[0]
    assert_same_gradients(out, truth, inputs)


def turned(rows, angles, interleaved):
    """Each pair of channels is a complex number."""
    pairs, result = angles.shape[-1], rows.double()
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    numbers = torch.complex(result[..., first], result[..., second]) * (1j * angles[:, None]).exp()
    result[..., first], result[..., second] = numbers.real, numbers.imag
    return result.bfloat16()


@pytest.mark.parametrize(
    ("layout", "interleaved"), [("fa2", True), ("fa2", False), ("packed", True), ("moved", False)]
)
def test_queries_and_new_keys_are_turned_to_their_positions(device, layout, interleaved):
    counts = [3, 1, 2] if layout == "packed" else [3] * 3
    batch = Requests(list(zip(counts, [300, 3, 35], strict=True)))
    cache, before = batch.dense(counts), int32(batch.keys) - int32(counts)
    new = [[each[-len(q) :] for each, q in zip(part, batch.qs)] for part in (batch.ks, batch.vs)]  # noqa: B905
    angles = torch.rand(320, 24, dtype=torch.float64) * 6
    options = {"causal": True, "return_softmax_lse": True, "rotary_interleaved": interleaved}
    options |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
    join, function, offsets = torch.stack, fa3.flash_attn_with_kvcache, before
    if layout == "fa2":
        function = fa2.flash_attn_with_kvcache
    elif layout == "packed":
        join, options["cu_seqlens_q"] = torch.cat, batch.starts
        options |= {"cu_seqlens_k_new": batch.starts, "max_seqlen_q": 3}
    else:
        cache, before = cache.roll(9, 1).flip(0), before + 9
        options |= {"cache_leftpad": int32([9] * 3), "cache_batch_idx": int32([2, 1, 0])}
        options["rotary_seqlens"] = offsets
    q = join(batch.qs)
    results = function(q, *cache.chunk(2, -1), *map(join, new), cache_seqlens=before, **options)
    for index, (offset, count) in enumerate(zip(offsets.tolist(), counts, strict=True)):
        at = angles[offset : offset + count]
        batch.qs[index] = turned(batch.qs[index], at, interleaved)
        batch.ks[index][-count:] = turned(new[0][index], at, interleaved)
    batch.assert_right(*results)


def test_a_cache_of_an_odd_head_size_is_appended_to(device):
    batch = Requests([(1, 20)] * 2, size=123, size_v=123)
    q, k, v = (torch.stack(part) for part in (batch.qs, batch.ks, batch.vs))
    caches, out = [each.roll(1, 0) for each in (k, v)], torch.empty_like(q)
    for cache, whole in zip(caches, (k, v), strict=True):
        cache[:, :19] = whole[:, :19]
    options = {"cache_seqlens": 19, "causal": True, "return_softmax_lse": True, "out": out}
    _, lse = fa3.flash_attn_with_kvcache(q, *caches, k[:, 19:], v[:, 19:], **options)
    batch.assert_right(out, lse)
    assert torch.equal(caches[0], k) and torch.equal(caches[1], v)


def test_a_ring_of_two_parts_gives_the_results_and_gradients_of_the_whole(device):
    q, k, v = inputs = leaves(keys=(2, 200))
    parts = [(k[:, :130], v[:, :130], False), (k[:, 130:], v[:, 130:], True)]
    results = [attention_forward(q, keys, values, causal=mask) for keys, values, mask in parts]
    out, lse = merge_attention(*zip(*results, strict=True))
    d_out = normal(*out.shape)
    shares = [attention_backward(d_out, q, *kv, out, lse, causal=mask) for *kv, mask in parts]
    dq, dk, dv = zip(*shares, strict=True)
    truth = written_out(q, k, v)
    exact = *truth, *torch.autograd.grad(truth[0], inputs, d_out.double())
    ours = out, lse, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)
    for result, expected in zip(ours, exact, strict=True):
        assert (result.double() - expected.double()).norm() < 0.01 * expected.double().norm()
    assert dk[0].shape[-2] == KV_HEADS and not out.requires_grad


def scores_of(q, k):
    k = k.double().repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * q.shape[-1] ** -0.5


def assert_weighs(out, scores, v):
    v = v.double().repeat_interleave(scores.shape[1] // v.shape[2], 2)
    truth = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
    torch.testing.assert_close(out.double(), truth, atol=0.02, rtol=0.02)


def test_alibi_follows_a_soft_cap(device):
    (q, k, v), slopes = (normal(2, 40, heads, 64) for heads in (4, 2, 2)), torch.rand(4)
    ahead = torch.arange(40) - torch.arange(40)[:, None]
    scores = 2 * (scores_of(q, k) / 2).tanh() - slopes[:, None, None] * ahead.abs()
    options = {"softcap": 2.0, "alibi_slopes": slopes, "window_size": torch.tensor([9, 3])}
    out = fa2.flash_attn_func(q, k, v, **options)
    assert_weighs(out, scores.where((ahead >= -9) & (ahead <= 3), -torch.inf), v)


def test_a_page_table_is_indexed_and_padded_as_a_dense_cache_is(device):
    q, cache, new = normal(2, 3, 4, 64), normal(2, 3, 48, 2, 64), normal(2, 2, 3, 2, 64)
    table, pages = torch.randperm(9).int().view(3, 3), normal(2, 9, 16, 2, 64)
    pages[:, table] = cache.unflatten(2, (3, 16))
    turns = {"rotary_cos": normal(48, 16), "rotary_sin": normal(48, 16), "causal": True}
    rows = {"cache_batch_idx": int32([2, 0]), "cache_seqlens": int32([40, 15])}
    for more in (rows, rows | {"cache_leftpad": int32([19, 0])}):
        paged = fa3.flash_attn_with_kvcache(q, *pages, *new, page_table=table, **turns, **more)
        dense = fa3.flash_attn_with_kvcache(q, *cache, *new, **turns, **more)
        torch.testing.assert_close(paged, dense, atol=0.02, rtol=0.01)
        assert torch.equal(pages[:, table].flatten(2, 3), cache)


def test_fp8_under_chunks_is_appended_to_and_descaled(device):
    q, k, v = (normal(2, n, h, 64).to(torch.float8_e4m3fn) for n, h in ((9, 4), (40, 2), (40, 2)))
    of_q, of_k, of_v = torch.rand(3, 2, 2) + 0.5
    options = {"q_descale": of_q, "k_descale": of_k, "v_descale": of_v, "attention_chunk": 12}
    caches = [x.float().index_fill(1, torch.arange(31, 40), 9).to(x.dtype) for x in (k, v)]
    out = fa3.flash_attn_with_kvcache(q, *caches, k[:, 31:], v[:, 31:], cache_seqlens=31, **options)
    together = torch.arange(31, 40)[:, None] // 12 == torch.arange(40) // 12
    scores = scores_of(q, k.double() * (of_q * of_k)[:, None, :, None])
    assert_weighs(out, scores.where(together, -torch.inf), v.double() * of_v[:, None, :, None])
    assert torch.equal(caches[1].float(), v.float())

    traced = fa3.flash_attn_func(q.requires_grad_(), k, v, **options)
    torch.testing.assert_close(traced, out, atol=0.02, rtol=0.01)
    with pytest.raises(BadInput, match="forward-only"):
        traced.sum().backward()
