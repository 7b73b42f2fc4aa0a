"""`fa4opt.flash` against attention written out in float64.

The tests share heads, type and mask, so that few binaries are built. Those that take `device` also
run on the CPU, from tests/test_flash.py.
"""

from itertools import accumulate

import pytest
import torch

import fa4opt
from fa4opt.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, vllm

pytestmark = pytest.mark.gpu

HEADS, KV_HEADS, SIZE, PAGE, ROOM = 8, 2, 128, 16, 320
DECODE = [(1, 300), (1, 1), (1, 16), (1, 33)]
MIXED = [(0, 5), (150, 200), (1, 300), (3, 0), (5, 2), (40, 40), (0, 0)]


@pytest.fixture
def device():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield "cuda"


def normal(*size):
    return torch.randn(*size, dtype=torch.bfloat16)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def starts_of(lengths):
    return int32([0, *accumulate(lengths)])


def written_out(q, k, v, causal=True, window=0, softcap=0, sinks=None, scale=None):
    """One request, one query at a time, each on a slice of the keys."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    out, lse = v.new_zeros(*q.shape[:2], v.shape[2]), v.new_empty(q.shape[1], len(q))
    for row, query in enumerate(q.double()):
        end = max(0, len(k) - (len(q) - 1 - row)) if causal else len(k)
        seen = slice(max(0, end - window) if window else 0, end)
        scores = (query * k[seen]).sum(-1) * (q.shape[2] ** -0.5 if scale is None else scale)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        lse[:, row] = (scores if sinks is None else torch.cat([scores, sinks[None]])).logsumexp(0)
        out[row] = ((scores - lse[:, row]).exp()[..., None] * v[seen]).sum(0)
    return out, lse


class Requests:
    """A batch in each layout. NaN lies wherever a layout has no key."""

    def __init__(self, lengths, size=SIZE, size_v=SIZE):
        self.queries, self.keys = map(list, zip(*lengths, strict=True))
        self.qs = [normal(count, HEADS, size) for count in self.queries]
        self.ks = [normal(count, KV_HEADS, size) for count in self.keys]
        self.vs = [normal(count, KV_HEADS, size_v) for count in self.keys]
        self.q, self.starts = torch.cat(self.qs), starts_of(self.queries)

    def dense(self, held_back=None):
        """Each request without its last `held_back` keys. K and V interleave in each row."""
        cache = torch.full((len(self.ks), ROOM, KV_HEADS, 2 * SIZE), torch.nan).bfloat16()
        for row, (k, v) in enumerate(zip(self.ks, self.vs, strict=True)):
            count = len(k) - (held_back[row] if held_back else 0)
            cache[row, :count] = torch.cat([k, v], -1)[:count]
        return cache

    def paged(self, held_back=None):
        pages = self.dense(held_back).view(-1, PAGE, KV_HEADS, 2 * SIZE)
        order = torch.randperm(len(pages))
        return *pages[order].chunk(2, -1), order.argsort().int().view(len(self.ks), -1)

    def assert_right(self, out, lse, **features):
        parts = zip(self.qs, self.ks, self.vs, strict=True)
        outs, sums = zip(*(written_out(*part, **features) for part in parts), strict=True)
        if out.ndim == 4:
            assert lse.shape == (len(out), HEADS, out.shape[1]) and lse.is_contiguous()
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        torch.testing.assert_close(out.double(), torch.cat(outs), atol=0.015, rtol=0.01)
        torch.testing.assert_close(lse.double(), torch.cat(sums, 1), atol=0.005, rtol=0)


def with_cache(q, k, v, *new, **options):
    return flash_attn_with_kvcache(q, k, v, *new, causal=True, return_softmax_lse=True, **options)


def test_packed_requests(device):
    batch = Requests(MIXED)
    operands = batch.q, torch.cat(batch.ks), torch.cat(batch.vs), None
    lengths = batch.starts, starts_of(batch.keys), 150, 300
    batch.assert_right(*flash_attn_varlen_func(*operands, *lengths, causal=True, return_lse=True))


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
def test_a_call_as_vllm_makes_it_leaves_padding_rows_alone(device, lengths):
    batch = Requests(lengths)
    (k, v, table), rows = batch.paged(), len(batch.q)
    q = torch.cat([batch.q, normal(3, HEADS, SIZE)])
    given, descale = torch.full_like(q, 7), torch.full((1,), 3.0).expand(len(table), KV_HEADS)
    out, lse = vllm.flash_attn_varlen_func(
        q=q, k=k, v=v, out=given, cu_seqlens_q=batch.starts, max_seqlen_q=max(batch.queries),
        seqused_k=int32(batch.keys), max_seqlen_k=131072, softmax_scale=0.05, causal=True,
        alibi_slopes=None, window_size=[-1, -1], block_table=table, softcap=0,
        scheduler_metadata=None, fa_version=3, q_descale=descale, k_descale=descale,
        v_descale=descale, num_splits=0, s_aux=None, return_softmax_lse=True,
    )  # fmt: skip
    assert out is given and (out[rows:] == 7).all()
    batch.assert_right(out[:rows], lse[:, :rows], scale=0.05)


@pytest.mark.parametrize("layout", ["dense", "indexed", "left-padded", "paged"])
def test_decoding_appends_to_the_cache(device, layout):
    batch, ones = Requests(DECODE), [1] * len(DECODE)
    before, options = int32(batch.keys) - 1, {}
    if layout == "paged":
        *caches, options["page_table"] = batch.paged(ones)
    else:
        cache = batch.dense(ones)
        if layout == "indexed":
            cache, options["cache_batch_idx"] = cache.flip(0), int32([3, 2, 1, 0])
        if layout == "left-padded":
            cache, before, options["cache_leftpad"] = cache.roll(9, 1), before + 9, int32([9] * 4)
        caches = cache.chunk(2, -1)
    new = [torch.stack([each[-1:] for each in part]) for part in (batch.ks, batch.vs)]
    q = batch.q[:, None]
    batch.assert_right(*with_cache(q, *caches, *new, cache_seqlens=before, **options))
    batch.assert_right(*with_cache(q, *caches, cache_seqlens=before + 1, **options))
    assert [each[..., 0, 0].isfinite().sum() for each in caches] == [sum(batch.keys)] * 2


@pytest.mark.parametrize("added", [[2, 150, 1, 0, 2, 40, 0], [0] * 7], ids=["some", "none"])
def test_ragged_new_keys_are_appended_and_their_padding_is_not(device, added):
    batch = Requests(MIXED)
    k, v, table = batch.paged(added)
    padding = normal(5, KV_HEADS, SIZE)
    new = [
        torch.cat([*(each[len(each) - n :] for each, n in zip(part, added, strict=True)), padding])
        for part in (batch.ks, batch.vs)
    ]
    options = {"cu_seqlens_q": batch.starts, "cu_seqlens_k_new": starts_of(added)}
    options |= {"cache_seqlens": int32(batch.keys) - int32(added), "max_seqlen_q": 150}
    batch.assert_right(*with_cache(batch.q, k, v, *new, page_table=table, **options))
    assert k[..., 0, 0].isfinite().sum() == sum(batch.keys)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("index", ["page_table", "cache_batch_idx"])
@pytest.mark.parametrize("spare", [[1], [0, 3], [0, 1, 2, 3]], ids=str)
def test_nothing_is_appended_for_a_spare_request(device, index, spare, ragged):
    cache = normal(4, PAGE, KV_HEADS, 2 * SIZE)
    places, lengths = int32([2, 0, 1, 3]), int32([5, 3, 3, 3])
    places[spare] = -1
    new, expected = normal(4, 1, KV_HEADS, 2 * SIZE), cache.clone()
    for request in {0, 1, 2, 3}.difference(spare):
        expected[places[request], lengths[request]] = new[request, 0]
    options = {index: places[:, None] if index == "page_table" else places}
    if ragged:
        new, options["cu_seqlens_k_new"] = new[:, 0], starts_of([1] * 4)
    q = normal(4, 1, HEADS, SIZE)
    out, _ = with_cache(q, *cache.chunk(2, -1), *new.chunk(2, -1), cache_seqlens=lengths, **options)
    assert torch.equal(cache, expected) and out.isfinite().all()


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("index", ["page_table", "cache_batch_idx", None])
def test_nothing_is_appended_after_a_negative_length(device, index, ragged):
    cache, new = normal(2, PAGE, KV_HEADS, 2 * SIZE), normal(2, 2, KV_HEADS, 2 * SIZE)
    expected, places = cache.clone(), int32([0, 0])  # the spare request points at the live one
    expected[0, 5:7] = new[0]
    options = {index: places[:, None] if index == "page_table" else places} if index else {}
    if ragged:
        new, options["cu_seqlens_k_new"] = new.flatten(0, 1), starts_of([2, 2])
    q, lengths = normal(2, 2, HEADS, SIZE), int32([5, -1])
    with_cache(q, *cache.chunk(2, -1), *new.chunk(2, -1), cache_seqlens=lengths, **options)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
def test_rows_in_no_request_are_zero_in_an_output_that_we_allocate(device, lengths):
    batch = Requests(lengths)
    (k, v, table), rows = batch.paged(), slice(5, 5 + len(batch.q))
    q = torch.cat([normal(5, HEADS, SIZE), batch.q, normal(300, HEADS, SIZE)])
    layout = {"cu_seqlens_q": batch.starts + 5, "seqused_k": int32(batch.keys), "page_table": table}
    options = {"max_seqlen_q": max(batch.queries), "causal": True, "return_lse": True}
    torch.full_like(q, torch.nan)  # the allocator hands this memory out next
    out, lse = flash_attn_varlen_func(q, k, v, **layout, **options)
    batch.assert_right(out[rows], lse[:, rows])
    out[rows], lse[:, rows] = 0, -torch.inf
    assert not out.any() and lse.isneginf().all()


def test_a_bound_on_the_queries_that_is_too_low_costs_only_time(device):
    batch = Requests(MIXED)
    k, v, table = batch.paged()
    layout = {"cu_seqlens_q": batch.starts, "cache_seqlens": int32(batch.keys), "page_table": table}
    batch.assert_right(*with_cache(batch.q, k, v, **layout, max_seqlen_q=1))


def test_a_page_table_with_room_for_over_2_to_the_31_keys(device):
    batch = Requests([(1, 1500)])
    k, v = (
        torch.cat([each[0], each[0][:548]]).view(2, 1024, KV_HEADS, SIZE)
        for each in (batch.ks, batch.vs)
    )
    for pages in (2**21, 2**22 + 1):
        table = torch.zeros(1, pages, dtype=torch.int32)
        table[0, 1] = 1
        layout = {"cache_seqlens": int32(batch.keys), "page_table": table}
        batch.assert_right(*with_cache(batch.q[None], k, v, **layout))


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (128, torch.bfloat16, {}),
        (64, torch.bfloat16, {"window_size": (700, 0), "learnable_sink": True}),
        (256, torch.float16, {"softcap": 5.0}),
        (128, torch.float8_e4m3fn, {}),
    ],
    ids=["plain", "window and sinks", "cap", "fp8"],
)
def test_a_row_has_the_same_bits_decoded_and_prefilled_in_any_chunks(device, size, dtype, options):
    def rows(*spans):
        """Each span of the prompt is a request over the keys up to its end."""
        layout = {"cu_seqlens_q": starts_of([b - a for a, b in spans])}
        layout |= {
            "seqused_k": int32([b for _, b in spans]),
            "max_seqlen_q": max(b - a for a, b in spans),
        }
        index = torch.cat([torch.arange(*span) for span in spans])
        out, lse = flash_attn_varlen_func(
            q[index].to(dtype), k, v, page_table=table.repeat(len(spans), 1), **layout, **options
        )
        return index, out, lse

    length = 3008
    q, table = 2 * normal(length, HEADS, size), torch.randperm(length // PAGE).int()
    k, v = normal(2, length // PAGE, PAGE, KV_HEADS, size).to(dtype)
    options = options | {"causal": True, "return_lse": True, "batch_invariant": True}
    if "learnable_sink" in options:
        options["learnable_sink"] = 3 * torch.randn(HEADS)
    _, whole, whole_lse = rows((0, length))
    for chunk, step in ((1, 37), (5, 211), (16, 400), (17, 400), (333, 333)):
        spans = [(start, min(start + chunk, length)) for start in range(0, length, step)]
        for batch in (spans, spans[-1:], [(0, 200), *spans]):
            index, out, lse = rows(*batch)
            assert torch.equal(out, whole[index]) and torch.equal(lse, whole_lse[:, index]), chunk


def test_dense_decoding_reads_a_cache_whose_heads_come_first(device):
    batch = Requests([(1, 77)] * 3)
    k, v = (
        torch.stack(part).transpose(1, 2).contiguous().transpose(1, 2)
        for part in (batch.ks, batch.vs)
    )
    batch.assert_right(*fa4opt.attention(batch.q[:, None], k, v, causal=True, return_lse=True))


def test_windows_caps_sinks_and_odd_head_sizes_on_dense_tensors(device):
    batch, sinks = Requests([(150, 200)] * 2, 96, 64), normal(HEADS) * 3
    operands = [torch.stack(part) for part in (batch.qs, batch.ks, batch.vs)]
    features = {"window": 50, "softcap": 2.0, "sinks": sinks}
    out, lse = fa4opt.attention(*operands, causal=True, return_lse=True, **features)
    batch.assert_right(out, lse, **features)
    options = {"window_size": (49, 0), "softcap": 2.0, "learnable_sink": sinks}
    assert torch.equal(flash_attn_func(*operands, return_lse=True, **options)[0], out)


def test_a_request_has_the_same_bits_alone_and_in_a_batch(device):
    batch = Requests(MIXED)
    (k, v, table), lengths = batch.paged(), int32(batch.keys)
    options = {"cu_seqlens_q": batch.starts, "max_seqlen_q": 150, "batch_invariant": True}
    out, lse = with_cache(batch.q, k, v, cache_seqlens=lengths, page_table=table, **options)
    batch.assert_right(out, lse)
    alone = {"cache_seqlens": lengths[2:3], "page_table": table[2:3], "batch_invariant": True}
    assert torch.equal(
        with_cache(batch.qs[2][None], k, v, **alone)[0].flatten(), out[150].flatten()
    )


def test_one_graph_appends_and_serves_any_lengths(device):
    def inputs(batch):
        k, v, table = batch.paged([1] * 4)
        new = [torch.stack([each[-1:] for each in part]) for part in (batch.ks, batch.vs)]
        return batch.q[:, None], k, v, *new, int32(batch.keys) - 1, table

    *operands, lengths, table = static = inputs(Requests([(1, ROOM)] * 4))
    with_cache(*operands, cache_seqlens=lengths, page_table=table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_cache(*operands, cache_seqlens=lengths, page_table=table)
    for batch in (Requests(DECODE), Requests(DECODE[::-1])):
        for tensor, values in zip(static, inputs(batch), strict=True):
            tensor.copy_(values)
        graph.replay()
        batch.assert_right(*results)


@torch.no_grad()
def test_dense_decoding_runs_in_inductors_graphs():
    def model(q, k, v):
        return flash_attn_func(q, k, v, causal=True, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # Inductor warms up, records and then replays
        with torch.device("cuda"):
            batch = Requests([(1, 91)] * 3)
        operands = [torch.stack(part) for part in (batch.qs, batch.ks, batch.vs)]
        batch.assert_right(*compiled(*operands))
