"""Masks and scores that are given as functions, against attention in float64."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

import fa4opt
from fa4opt import flash
from fa4opt.core.errors import BadInput
from fa4opt.flash import fa2, fa3
from fa4opt.flex import flex_attention, spans, tree
from fa4opt.runtime import launchers
from fa4opt.workloads.gate import RATIO_LIMIT
from tests import flex_compositions as drawn
from tests.flex_reference import error_ratios, in_pytorch, reference

pytestmark = pytest.mark.gpu

REQUESTS = [(300, 300), (1, 700), (0, 9), (130, 515), (40, 0), (77, 77)]


def operands(queries=333, keys=333, batch=2, heads=4, kv_heads=4, size=64, dtype=torch.bfloat16):
    """Q, K, V and dO, as (batch, heads, length, size)."""
    torch.manual_seed(0)
    sizes = (heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)
    return [torch.randn(batch, *each, size, dtype=dtype, device="cuda") for each in sizes]


def both_passes(function, q, k, v, d_out):
    given = [each.detach().requires_grad_() for each in (q, k, v)]
    out = function(*given)
    return [out.detach(), *torch.autograd.grad(out, given, d_out)]


def by_position(function, **options):
    """A function of (batch, length, heads, size), as one of tensors whose heads come first."""

    def turned(*given):
        out = function(*(each.transpose(1, 2) for each in given), **options)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)

    return turned


def assert_right(results, given, score_mod=None, mask_mod=None, **how):
    ratios = error_ratios(results, *given, score_mod, mask_mod, **how)
    assert all(ratio <= RATIO_LIMIT for ratio in ratios), ratios


def check(given, score_mod=None, mask_mod=None, **options):
    ours = by_position(fa4opt.attention, score_mod=score_mod, mask_mod=mask_mod, **options)
    assert_right(results := both_passes(ours, *given), given, score_mod, mask_mod)
    return results


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def within(left, right):
    return lambda b, h, q, k: (q - k <= left) & (k - q <= right)


@pytest.mark.parametrize("seed", range(50))
def test_a_random_composition_matches_flex_attention_in_float64(seed):
    score_mod, mask_mod = drawn.composition(seed, "cuda")
    queries, keys = [(700, 700), (333, 650), (513, 260)][seed % 3]
    dtype = torch.float16 if seed % 5 == 0 else torch.bfloat16
    size, kv_heads = 128 if seed % 7 < 3 else 64, [4, 2, 1, 4, 4][seed // 4 % 5]
    given = operands(queries, keys, drawn.BATCH, drawn.HEADS, kv_heads, size, dtype)
    blocks = mask_mod and theirs.create_block_mask(
        mask_mod, drawn.BATCH, drawn.HEADS, queries, keys
    )
    options = {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": True}
    if seed % 8 < 4:
        check(given, score_mod, mask_mod)
    else:
        results = both_passes(lambda *qkv: flex_attention(*qkv, **options), *given)
        assert_right(results, given, score_mod, mask_mod)
    wide = [each.double() for each in given]
    expected = both_passes(partial(in_pytorch, score_mod, mask_mod), *wide)
    found = both_passes(lambda *qkv: reference(*qkv, score_mod, mask_mod)[0], *wide)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("queries", "kv_heads"), [(700, 4), (333, 2), (3, 1)])
def test_a_part_of_a_mask_is_left_out_only_where_it_holds(queries, kv_heads):
    given = operands(queries, 700, kv_heads=kv_heads, size=128)
    out = by_position(fa4opt.attention, mask_mod=drawn.nearby)(*given[:3])
    assert_right([out], given, mask_mod=drawn.nearby)


def test_hidden_rows_and_first_blocks_give_zeros_and_no_nan():
    def mask_mod(b, h, q, k):
        return (q % 100 != 7) & (q >= 128) & (k >= 256)

    def score_mod(score, b, h, q, k):
        return torch.where(mask_mod(b, h, q, k), score, -torch.inf)

    given = operands(400, 400)
    for functions in ({"mask_mod": mask_mod}, {"score_mod": score_mod}):
        out, dq, dk, _ = check(given, **functions)
        assert not (out[:, :, 207].any() or dq[:, :, :128].any() or dk[:, :, :256].any())
        turned = (each.transpose(1, 2) for each in given[:3])
        lse = fa4opt.attention(*turned, return_lse=True, **functions)[1]
        torch.testing.assert_close(
            lse.double(), reference(*given[:3], **functions)[1], rtol=0, atol=1e-3
        )


def test_a_table_is_not_read_past_its_ends():
    given, fenced = operands(131, 197), torch.full((3, 131, 197), torch.nan, device="cuda")
    table = fenced[1].normal_()
    check(given, lambda score, b, h, q, k: score + table[q, k])


def test_captured_values_may_change_between_calls_and_replays(monkeypatch):
    given, ends, width = operands(), int32([100, 300]), 50

    def mask_mod(b, h, q, k):
        return (k < ends[b]) & (q - k < width)

    ours = by_position(fa4opt.attention, mask_mod=mask_mod)
    check(given, mask_mod=mask_mod)
    monkeypatch.setattr(launchers, "Builder", None)
    width = 170
    check(given, mask_mod=mask_mod)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes(ours, *given)
    for new in ([333, 0], [5, 200]):
        ends.copy_(int32(new))
        graph.replay()
        assert_right(results, given, mask_mod=mask_mod)


def test_a_captured_tensor_that_needs_a_gradient_is_refused():
    bias = torch.zeros(4, device="cuda", requires_grad=True)
    with pytest.raises(BadInput, match="no gradient"):
        flex_attention(*operands()[:3], lambda score, b, h, q, k: score + bias[h])


@pytest.mark.parametrize(
    ("size", "batch", "heads"), [(128, None, None), (48, 2, 4), (256, 2, None)]
)
def test_a_block_mask_of_any_size_may_be_broadcast(size, batch, heads):
    def mask_mod(b, h, q, k):
        return (k - q) // 70 % 5 <= (b if batch else 0) + (h % 2 if heads else 0)

    given = operands(300, 700, kv_heads=2)
    blocks = theirs.create_block_mask(mask_mod, batch, heads, 300, 700, BLOCK_SIZE=size)
    results = both_passes(lambda *qkv: flex_attention(*qkv, None, blocks, None, True), *given)
    assert_right(results, given, mask_mod=mask_mod)
    with pytest.raises(BadInput, match="was created for 300 queries"):
        flex_attention(*operands()[:3], block_mask=blocks)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_runs_under_torch_compile(backend):
    torch.compiler.reset()
    given, slopes = operands(), torch.rand(4, device="cuda") / 20

    def score_mod(score, b, h, q, k):
        return score - slopes[h] * (q - k).abs()

    blocks = theirs.create_block_mask(within(90, 40), None, None, 333, 333)
    ours = torch.compile(
        lambda *qkv: flex_attention(*qkv, score_mod, blocks), fullgraph=True, backend=backend
    )
    assert_right(both_passes(ours, *given), given, score_mod, within(90, 40))
    ours = by_position(fa4opt.attention, window=(90, 40), alibi_slopes=slopes)
    ours = torch.compile(ours, backend=backend, fullgraph=True)
    assert_right(both_passes(ours, *given), given, score_mod, within(90, 40))


def test_deterministic_gradients_repeat_under_a_mask():
    given = operands(1500, 1500)
    first, second = (check(given, mask_mod=within(600, 200), deterministic=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def packed(requests, kv_heads=2):
    totals = (sum(each) for each in zip(*requests, strict=True))
    given = [t[0].transpose(0, 1).contiguous() for t in operands(*totals, 1, 4, kv_heads)]
    return given, *(int32(accumulate(each, initial=0)) for each in zip(*requests, strict=True))


def assert_each_right(results, given, requests, score_mod=None, mask_mod=None):
    """The functions take the index of a query's own key, and not the query's."""
    starts = [list(accumulate(each, initial=0)) for each in zip(*requests, strict=True)]
    for b, (queries, keys) in enumerate(requests):
        rows = [slice(*starts[side][b : b + 2]) for side in (0, 1, 1, 0)]

        def part(tensor, rows):
            return tensor[rows].transpose(0, 1)[None]

        def shifted(function, by=keys - queries):
            return function and (lambda *args: function(*args[:-2], args[-2] + by, args[-1]))

        own = list(map(part, results, [rows[0], *rows[:3]]))
        if queries and keys:
            functions = shifted(score_mod), shifted(mask_mod)
            assert_right(own, list(map(part, given, rows)), *functions, first=(b, 0))
        else:
            assert not any(each.any() for each in own)


def paged(k, v, requests, size):
    """The caches and their table. Whatever holds no key is NaN."""
    width = max(keys for _, keys in requests) // size + 1
    table = torch.randperm(len(requests) * width, device="cuda").int().view(-1, width)
    caches = [each.new_full((table.numel(), size, *each.shape[1:]), torch.nan) for each in (k, v)]
    for cache, rows in zip(caches, (k, v), strict=True):
        for pages, own in zip(table, rows.split([keys for _, keys in requests]), strict=True):
            at = torch.arange(len(own), device="cuda")
            cache[pages[at // size], at % size] = own
    return *caches, table


def test_two_sided_windows_and_alibi_train_on_packed_requests():
    given, *starts = packed(REQUESTS)
    slopes = torch.rand(len(REQUESTS), 4, device="cuda") / 20
    options = {"window_size": (150, 30), "alibi_slopes": slopes}
    results = both_passes(
        lambda *qkv: fa2.flash_attn_varlen_func(*qkv, *starts, 300, 700, **options), *given
    )

    def alibi(score, b, h, q, k):
        return score - slopes[b, h] * (q - k).abs()

    assert_each_right(results, given, REQUESTS, alibi, within(150, 30))


@pytest.mark.parametrize("causal", [True, False])
def test_chunks_train_on_packed_requests(causal):
    given, *starts = packed(REQUESTS)
    options = {"causal": causal, "attention_chunk": 200}
    results = both_passes(
        lambda *qkv: fa3.flash_attn_varlen_func(*qkv, *starts, 300, 700, **options), *given
    )

    def mask_mod(b, h, q, k):
        return (q // 200 == k // 200) & ((k <= q) | (not causal))

    assert_each_right(results, given, REQUESTS, mask_mod=mask_mod)


def over_pages(requests, size, **options):
    given, starts, key_starts = packed(requests)
    k, v, table = paged(*given[1:3], requests, size)
    layout = {"cu_seqlens_q": starts, "seqused_k": key_starts.diff(), "page_table": table}
    longest = max(queries for queries, _ in requests)
    return (
        flash.flash_attn_varlen_func(given[0], k, v, max_seqlen_q=longest, **layout, **options)[:1],
        given,
        requests,
    )


@pytest.mark.parametrize("size", [1, 16])
def test_image_spans_over_pages(size):
    ids = torch.full((len(REQUESTS), 700), -1, device="cuda")
    ids[:, 20:70], ids[0, 100:290], ids[3, 400:500] = 0, 1, 1

    def mask_mod(b, h, q, k):
        return (k <= q) | ((ids[b, q] == ids[b, k]) & (ids[b, k] >= 0))

    assert_each_right(*over_pages(REQUESTS, size, mask_mod=spans(ids)), mask_mod=mask_mod)


@pytest.mark.parametrize("drafts", [7, 40])
def test_trees_of_drafts_over_pages(drafts):
    requests = [(drafts, keys) for keys in (5000, drafts, 131, 1030)]
    visible = (torch.rand(4, drafts, drafts, device="cuda") < 0.4).tril()
    before = int32(keys - drafts for _, keys in requests)

    def mask_mod(b, h, q, k):
        return (k < before[b]) | visible[b, q - before[b], (k - before[b]).clamp(min=0)]

    found = over_pages(requests, 16, mask_mod=tree(visible), causal=True)
    assert_each_right(*found, mask_mod=mask_mod)


def test_a_decoding_step_with_alibi_and_chunks():
    requests, slopes = [(1, 5000), (2, 1025), (1, 1), (3, 2049)], torch.rand(4, device="cuda") / 99
    found = over_pages(requests, 16, causal=True, alibi_slopes=slopes, attention_chunk=1024)
    assert_each_right(
        *found,
        lambda score, b, h, q, k: score + slopes[h] * (k - q),
        lambda b, h, q, k: (k <= q) & (q // 1024 == k // 1024),
    )


def test_flash_attn_4s_own_functions_and_blocks():
    sparsity = pytest.importorskip("flash_attn.cute.block_sparsity")
    from tests import flex_in_cute as cute_form

    given, ids = operands(600, 600), (torch.arange(600, device="cuda") // 250).int()
    bias = torch.randn(4, 600, device="cuda")
    score_mod, mask_mod = cute_form.in_pytorch(ids, bias)
    mask = theirs.create_block_mask(mask_mod, None, None, 600, 600)
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    ours = by_position(
        flash.flash_attn_func,
        score_mod=cute_form.score_mod,
        score_mod_bwd=cute_form.score_mod_bwd,
        mask_mod=cute_form.mask_mod,
        aux_tensors=[ids, bias],
        block_sparse_tensors=sparsity.BlockSparseTensorsTorch(*lists, block_size=(128, 128)),
    )
    assert_right(both_passes(ours, *given), given, score_mod, mask_mod)
