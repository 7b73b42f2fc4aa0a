"""`fa4opt.flash` with an e4m3 cache, against float64 on the same stored values.

Those that take `device` also run on the CPU, from tests/test_fp8_flash.py.
"""

import pytest
import torch

from fa4opt.flash import Descales, flash_attn_func, flash_attn_varlen_func, quantize, vllm
from fa4opt.worker.gate import run_case
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import FP8_FLOOR, FP8_LSE_LIMIT, FP8_RATIO_LIMIT
from fa4opt.workloads.quantizing import E4M3
from tests.gpu.test_flash import (  # noqa: F401 (`device` is a fixture)
    DECODE,
    HEADS,
    KV_HEADS,
    MIXED,
    SIZE,
    Requests,
    device,
    int32,
    normal,
    with_cache,
    written_out,
)

pytestmark = pytest.mark.gpu

BUDGET = FP8_FLOOR * FP8_RATIO_LIMIT


def error(result, truth):
    return float((result.double() - truth).norm() / truth.norm())


def real(stored, descale):
    """One request's values. Its descale is one number, or one for each KV head."""
    by_head = torch.ones(KV_HEADS) * (1 if descale is None else descale)
    return stored.double() * by_head.repeat_interleave(stored.shape[1] // KV_HEADS)[:, None]


class Fp8Requests(Requests):
    """Every value is one that e4m3 holds."""

    def __init__(self, lengths):
        super().__init__(lengths)
        for each in (*self.qs, *self.ks, *self.vs):
            each.copy_(each.to(E4M3))
        self.q = torch.cat(self.qs)

    def paged(self, held_back=None):
        k, v, table = super().paged(held_back)
        return *torch.cat([k, v], -1).to(E4M3).chunk(2, -1), table

    def assert_within_budget(self, out, lse, descales, **features):
        size = len(self.qs), KV_HEADS
        tables = [torch.ones(size) if each is None else each.expand(size) for each in descales]
        truths = [
            written_out(
                *(real(x, table[n]) for x, table in zip(qkv, tables, strict=True)), **features
            )
            for n, qkv in enumerate(zip(self.qs, self.ks, self.vs, strict=True))
        ]
        assert out.dtype == torch.bfloat16
        assert error(out.view(-1, HEADS, SIZE), torch.cat([each[0] for each in truths])) < BUDGET
        sums = torch.cat([each[1] for each in truths], 1)
        lse = lse.transpose(0, 1).flatten(1) if lse.ndim == 3 else lse
        torch.testing.assert_close(lse.double(), sums, atol=FP8_LSE_LIMIT, rtol=0)


def as_vllm_calls(batch, q, k, v, table, descales, **more):
    names = ("q_descale", "k_descale", "v_descale")
    return vllm.flash_attn_varlen_func(
        *(q, k, v, max(batch.queries), batch.starts, 131072, None, int32(batch.keys)),
        **dict(zip(names, descales, strict=True)),
        **{"causal": True, "block_table": table, "return_softmax_lse": True} | more,
    )


@pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])
def test_descales_are_honoured_whatever_their_strides(device, lengths):  # noqa: F811
    batch = Fp8Requests(lengths)
    size = len(lengths), KV_HEADS
    for descales in (
        [torch.tensor(value).expand(size) for value in (0.6, 1.3, 3.0)],
        [torch.rand(KV_HEADS) + 0.5, torch.tensor(0.7), None],
        [(torch.rand(size[::-1]) + 0.5).T for _ in range(3)],
    ):
        results = as_vllm_calls(batch, batch.q.to(E4M3), *batch.paged(), descales)
        batch.assert_within_budget(*results, descales)


def test_a_descale_that_comes_with_bf16_queries_is_ignored(device):  # noqa: F811
    batch, descales = Fp8Requests(DECODE), [torch.tensor(value) for value in (5.0, 1.3, 3.0)]
    results = as_vllm_calls(batch, batch.q, *batch.paged(), descales)
    batch.assert_within_budget(*results, [None, *descales[1:]])


def test_a_negative_scale_negates_the_scores(device):  # noqa: F811
    batch, none = Fp8Requests(DECODE), Descales()
    results = as_vllm_calls(batch, batch.q.to(E4M3), *batch.paged(), none, softmax_scale=-0.1)
    batch.assert_within_budget(*results, none, scale=-0.1)


def test_decoding_appends_to_an_fp8_cache(device):  # noqa: F811
    batch, descale = Fp8Requests(DECODE), torch.tensor(1.3)
    for starts in (None, batch.starts):
        k, v, table = batch.paged([1] * 4)
        new = [torch.stack([each[-1:] for each in part]).to(E4M3) for part in (batch.ks, batch.vs)]
        results = with_cache(
            *(
                batch.q[:, None].to(E4M3),
                k,
                v,
                *(each if starts is None else each[:, 0] for each in new),
            ),
            cache_seqlens=int32(batch.keys) - 1,
            cu_seqlens_k_new=starts,
            page_table=table,
            k_descale=descale,
        )
        batch.assert_within_budget(*results, [None, descale, None])


@pytest.mark.parametrize("rotate", [False, True])
def test_quantized_dense_tensors_give_nearly_the_16_bit_result(device, rotate):  # noqa: F811
    q, k, v = (normal(2, 150, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    v[1] *= 1e-4  # e4m3 could not hold both requests under one descale
    *operands, scales = quantize(q, k, v, rotate=rotate)
    out, _ = flash_attn_func(*operands, causal=True, scales=scales)
    for row in range(2):
        assert error(out[row], written_out(q[row], k[row], v[row])[0]) < 0.06


@pytest.mark.parametrize("requests", ["4x1over900", "4x150over900"])
@pytest.mark.parametrize(
    "name", ["131,072 keys with a few that matter", "scores that rise and fall"]
)
def test_no_key_is_lost_to_the_accumulator_or_to_a_weight_past_448(requests, name):
    cases = parse_workload(f"{requests}-h{HEADS}kv{KV_HEADS}p16-fp8-lse").hard_cases(False)
    case = next(each for each in cases if each.name == name)

    def launch(q, k, v, out, lse, scale, starts, _, lengths, table, sinks, *descales):
        layout = {"cu_seqlens_q": starts, "seqused_k": lengths, "page_table": table}
        options = {"max_seqlen_q": case.workload.max_queries, "causal": True, "return_lse": True}
        _, sums = flash_attn_varlen_func(
            q, k, v, out=out, scales=Descales(*descales), **layout, **options
        )
        rows = case.workload.total_queries
        lse[:, :rows] = sums[:, :rows]

    assert run_case(case, case.problem(1, "cuda"), launch).failure() is None


def test_a_graph_reads_descales_on_the_device(device):  # noqa: F811
    batch, descale = Fp8Requests(DECODE), torch.ones(())
    (k, v, table), q, lengths = batch.paged(), batch.q[:, None].to(E4M3), int32(batch.keys)
    options = {"cache_seqlens": lengths, "page_table": table, "k_descale": descale}
    with_cache(q, k, v, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_cache(q, k, v, **options)
    descale.fill_(1.7)
    graph.replay()
    batch.assert_within_budget(*results, [None, descale, None])
