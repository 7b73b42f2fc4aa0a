"""FlashMLA's functions and `qv`, against the formulas. tests/test_latent.py runs them on a CPU."""

import pytest
import torch

from fa4opt.flash import flash_attn_with_kvcache, mla
from fa4opt.workloads.latent_rows import read_scaled
from fa4opt.workloads.quantizing import E4M3

pytestmark = pytest.mark.gpu

HEADS, PAGE, LENGTHS = 8, 64, (150, 0, 64)


@pytest.fixture
def device():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield "cuda"


def normal(*size):
    return torch.randn(size).bfloat16()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def truth(q, keys, scale=None, sinks=None):
    """For one query's heads."""
    scores = q.double() @ keys.double().T * (q.shape[-1] ** -0.5 if scale is None else scale)
    out, lse = scores.softmax(-1) @ keys[:, :512].double(), scores.logsumexp(-1)
    return out if sinks is None else out * (lse - sinks).sigmoid().nan_to_num()[:, None], lse


def assert_near(out, lse, expected, share=0.01):
    assert (out - expected[0]).norm() <= share * expected[0].norm()
    torch.testing.assert_close(lse.double(), expected[1], atol=share, rtol=0)


def paged(queries):
    cache, table = normal(10, PAGE, 1, 576), torch.randperm(9).int().view(3, 3)
    return normal(3, queries, HEADS, 576), cache, table, int32(LENGTHS)


def assert_paged(out, lse, q, cache, table, lengths=LENGTHS, scale=None, share=0.01):
    for request, length in enumerate(lengths):
        keys = cache.float()[table[request]].flatten(0, 2)
        for query in range(q.shape[1]):
            seen = keys[: max(0, length - q.shape[1] + 1 + query)]
            expected = truth(q[request, query].float(), seen, scale)
            assert_near(out[request, query], lse[request, :, query], expected, share)


@pytest.mark.parametrize("scale", [None, -0.03])
def test_dense_decoding_has_flashmlas_results(device, scale):
    q, cache, table, lengths = paged(2)
    plan = mla.get_mla_metadata(lengths, 2 * HEADS, 1)
    out, lse = mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, scale, True)
    assert out.shape == (3, 2, HEADS, 512) and lse.shape == (3, HEADS, 2) and lse.is_contiguous()
    assert_paged(out, lse, q, cache, table, scale=scale)


def test_descales_apply_to_a_cache_of_bytes(device):
    q, cache, table, lengths = paged(1)
    q, cache, of_q, of_k = (q * 4).to(E4M3), (cache * 8).to(E4M3), *torch.tensor([[0.25], [0.125]])
    out, lse = mla.flash_mla_with_kvcache_fp8(
        q, cache.view(torch.uint8), table, lengths, 512, None, None, None, True, of_q, of_k
    )
    assert_paged(out, lse, q.float() / 4, cache.float() / 8, table, share=0.02)


def test_qv_attends_to_the_new_keys_too(device):
    q, cache, table, lengths = paged(2)
    new, (latent, rotary) = normal(3, 2, 1, 576), cache.split([512, 64], -1)
    out, lse = flash_attn_with_kvcache(
        *(q[..., 512:], rotary, latent, new[..., 512:], new[..., :512], q[..., :512].clone()),
        cache_seqlens=lengths,
        page_table=table,
        causal=True,
        return_softmax_lse=True,
    )
    assert torch.equal(cache[table[2, 1], :2], new[2])
    assert_paged(out, lse, q, cache, table, [length + 2 for length in LENGTHS])


def test_qv_takes_packed_queries_over_rows_of_a_cache(device):
    q, rotary, latent = normal(5, HEADS, 576), normal(4, 128, 1, 64), normal(4, 128, 1, 512)
    out, lse = flash_attn_with_kvcache(
        *(q[..., 512:], rotary, latent, None, None, q[..., :512]),
        cache_seqlens=int32([100, 7]),
        cache_batch_idx=int32([3, 1]),
        cu_seqlens_q=int32([0, 1, 3]),
        max_seqlen_q=2,
        return_softmax_lse=True,
    )
    keys = torch.cat([latent, rotary], -1)[:, :, 0]
    for row, seen in enumerate([keys[3, :100], keys[1, :7], keys[1, :7], keys[0, :0], keys[0, :0]]):
        assert_near(out[row], lse[:, row], truth(q[row], seen))


def rows_at(cache, slots):
    slots = slots[slots >= 0].long()
    return read_scaled(cache, (slots // cache.shape[1], slots % cache.shape[1], slots * 0))


def test_chosen_keys_come_from_a_cache_with_scales(device):
    real = normal(6, PAGE, 1, 576)
    q, cache = normal(2, 2, HEADS, 576), mla.quantize_cache(real)
    indices, counts = torch.randint(-9, 6 * PAGE, (2, 2, 90)).int(), int32([90, 31])
    out, lse = mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, is_fp8_kvcache=True, indices=indices, topk_length=counts
    )
    assert (rows_at(cache, torch.arange(PAGE)) - real[0, :, 0]).norm() < 0.03 * real[0].norm()
    for request, query in ((0, 0), (0, 1), (1, 0), (1, 1)):
        keys = rows_at(cache, indices[request, query, : counts[request]])
        assert_near(out[request, query], lse[request, :, query], truth(q[request, query], keys))


def test_deepseek_v4_reads_two_caches_beside_its_sinks(device):
    q, sinks = normal(2, 1, HEADS, 512), torch.linspace(-2, 9, HEADS)
    sinks[0], sinks[-1] = -torch.inf, torch.inf
    window, others = (mla.quantize_cache(normal(256 // size, size, 1, 512)) for size in (64, 2))
    near, far = (torch.randint(-9, 256, (2, 1, count)).int() for count in (128, 70))
    out, lse = mla.flash_mla_with_kvcache(
        *(q, window, None, None, 512, None, None, None, False, True, near, sinks, others, far),
        extra_topk_length=int32([70, 3]),
    )
    for request, count in enumerate((70, 3)):
        keys = torch.cat([rows_at(window, near[request]), rows_at(others, far[request, 0, :count])])
        assert_near(out[request, 0], lse[request, :, 0], truth(q[request, 0], keys, None, sinks))


def test_sparse_prefill_skips_keys_outside_the_cache(device):
    q, kv, given = normal(3, HEADS, 576), normal(100, 1, 576), normal(3, HEADS, 512)
    indices = torch.randint(-20, 120, (3, 1, 70)).int()
    out, _, lse = mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, out=given)
    for row, slots in enumerate(indices[:, 0]):
        keys = kv[slots[(slots >= 0) & (slots < 100)], 0]
        assert_near(given[row], lse[row], truth(q[row], keys, 0.05))
    assert out.data_ptr() == given.data_ptr()


def test_no_keys_give_zeros_and_no_queries_nothing(device):
    q, cache, table, lengths = paged(1)
    for out, *_, lse in (
        mla.flash_mla_with_kvcache(q, cache[:0], table, lengths),
        mla.flash_mla_with_kvcache(q, cache, table[:, :0], lengths),
        mla.flash_mla_sparse_fwd(q[:, 0], cache[0], table[:, None, :0], 1.0),
    ):
        assert not out.any() and lse.isneginf().all()
    assert not mla.flash_mla_with_kvcache(q[:0], cache, table[:0], lengths[:0])[0].numel()


def test_a_compiled_call_and_a_replayed_graph_read_new_lengths(device):
    q, cache, table, lengths = paged(2)
    attend = torch.compile(mla.flash_mla_with_kvcache, fullgraph=True, backend="aot_eager")
    with torch.device("cpu"):
        attend(q, cache, table, lengths, causal=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, lse = attend(q, cache, table, lengths, causal=True)
    lengths.copy_(int32([3, 190, 1]))
    graph.replay()
    assert_paged(out, lse, q, cache, table, (3, 190, 1))
