"""Latent attention without a GPU: its shapes, its gate, its functions, and what it compiles to."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.core.errors import BadInput
from fa4opt.flash import flash_attn_with_kvcache, mla
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.worker.gate import run_case
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.operators import describe_call
from fa4opt.workloads.profiles import read_profile
from fa4opt.workloads.table import parse_table
from tests import ragged_stand_in
from tests.gpu.test_mla import (  # noqa: F401 (pytest collects these here too)
    int32,
    normal,
    paged,
    test_chosen_keys_come_from_a_cache_with_scales,
    test_deepseek_v4_reads_two_caches_beside_its_sinks,
    test_dense_decoding_has_flashmlas_results,
    test_descales_apply_to_a_cache_of_bytes,
    test_no_keys_give_zeros_and_no_queries_nothing,
    test_qv_attends_to_the_new_keys_too,
    test_qv_takes_packed_queries_over_rows_of_a_cache,
    test_sparse_prefill_skips_keys_outside_the_cache,
)
from tests.latent_stand_in import latent_attention

LATENT = Kernel.named("latent")
V4 = "2x1over99-h2d512p64-fp8ds-mla-top64-extra32-sinks"


@pytest.fixture
def device(monkeypatch, kernel):
    torch.manual_seed(0)
    ragged_stand_in.install(monkeypatch, kernel)


def test_every_format_has_a_default_at_every_size():
    formats = ("bf16", "fp16", "fp8", "fp8kv", "fp8ds")
    for heads, queries, size, page, kind, chosen in product(
        (1, 16, 20, 128), (1, 8), (512, 576), (2, 64), formats, ("", "-top99")
    ):
        workload = parse_workload(f"2x{queries}over99-h{heads}d{size}p{page}-{kind}-mla{chosen}")
        assert LATENT.takes(workload) and parse_workload(workload.key) == workload, workload.key
    assert kernel_for([workload]).info.name == "latent"


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("4x1over99-mla", "needs a page size"),
        ("4x1over99-p64-top64", "for a latent cache"),
        ("4x1over99-d128p64-mla", "size 576 or 512"),
        ("4x1over99-h129p64-mla", "up to 128 heads"),
        ("4x1over99-p64w50-mla", "does not support window"),
        ("4x1over99-p64-mla-invariant", "does not support batch_invariant"),
    ],
)
def test_a_refusal_names_the_limit(shape, message):
    with pytest.raises(BadInput, match=message):
        LATENT.require_supported(parse_workload(shape))


@pytest.mark.parametrize(
    ("shape", "case", "faults"),
    [
        ("2x1over99-h2p16-fp8-mla", "NaN in unused keys", ["no mask"]),
        (V4, "chosen keys that are repeated", ["no repeats", "absent keys are the first"]),
        (V4, "counts of chosen keys", ["no counts", "no second cache", "no sinks"]),
    ],
)
def test_the_gate_passes_the_formulas_and_finds_faults(shape, case, faults):
    (case,) = (c for c in parse_workload(shape).hard_cases(False) if c.name.startswith(case))
    problem = case.problem(0, "cpu")
    for fault in ("", *faults):
        result = run_case(case, problem, partial(latent_attention, True, fault=fault))
        assert bool(result.failure()) == bool(fault), fault


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim_v": 256}, "512 channels for V"),
        ({"q": normal(3, 1, 8, 128)}, "576 or 512, not 128"),
        ({"k_cache": normal(9, 64, 2, 576)}, "kv heads = 1"),
        ({"k_cache": torch.zeros(9, 64, 1, 656).byte()}, "`is_fp8_kvcache` is False"),
        ({"k_cache": torch.zeros(9, 64, 1, 584).byte(), "is_fp8_kvcache": True}, "656 bytes"),
        ({"indices": torch.zeros(3, 1, 9).long()}, "indices must be int32"),
        ({"indices": torch.zeros(2, 1, 9).int()}, r"indices must be \(batch = 3"),
        ({"indices": torch.zeros(3, 1, 9).int(), "causal": True}, "`causal` must be False"),
        ({"topk_length": int32([1, 2, 3])}, "`topk_length` needs `indices`"),
        ({"block_table": None}, "`block_table` and `cache_seqlens` are needed"),
        ({"kv_format": "V32"}, "does not support `kv_format`"),
        ({"q": normal(3, 1, 8, 576).requires_grad_()}, "forward-only"),
    ],
)
def test_a_bad_call_is_refused_in_flashmlas_words(device, change, message):
    given = dict(zip(("q", "k_cache", "block_table", "cache_seqlens"), paged(1), strict=True))
    with pytest.raises(BadInput, match=message):
        mla.flash_mla_with_kvcache(**given | change)


@pytest.mark.parametrize(
    "more",
    [
        {"softcap": 9.0},
        {"cache_leftpad": int32([0] * 3)},
        {"attention_chunk": 16},
        {"window_size": (-1, 1)},
    ],
    ids=str,
)
def test_qv_ignores_no_argument(device, more):
    q, cache = normal(3, 4, 8, 576), normal(3, 64, 1, 576)
    with pytest.raises(BadInput, match=next(iter(more))):
        flash_attn_with_kvcache(
            q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512], **more
        )


def test_a_profile_shows_our_calls_and_flashmlas(device, tmp_path):
    q, cache, table, lengths = paged(2)
    with torch.profiler.profile(record_shapes=True) as profile:
        mla.flash_mla_with_kvcache(q, cache, table, lengths, causal=True)
        mla.flash_mla_sparse_fwd(q[0], cache[0], table[:2, None], 1.0)
    profile.export_chrome_trace(str(tmp_path / "profile.json"))
    found = {each.features.text(True) for each in read_profile(tmp_path / "profile.json").workloads}
    assert found == {"h8p64-bf16-causal-lse-mla", "h8p1-bf16-causal-lse-mla-top3"}
    theirs = {"Input Dims": [[4, 2, 64, 576], [99, 64, 1, 656], [4, 2, 2048]]}
    theirs |= {"Input type": ["c10::BFloat16", "unsigned char"], "Concrete Inputs": [""] * 3}
    call = describe_call("_flashmla_C::sparse_decode_fwd", theirs)
    assert call.key.startswith("4x2over") and call.key.endswith("h64p64-fp8ds-causal-mla-top2048")


def test_a_table_names_the_cache_and_the_chosen_keys(tmp_path):
    (table := tmp_path / "rows.csv").write_text(
        "heads,cache,top_k,page_size,requests\n"
        "16,fp8,0,64,128 x 1 over 1000..16000\n8,fp8_ds_mla,2048,64,8 x 1 over 16384\n"
    )
    assert read_mix([], [table]).workloads == read_mix(["latent-fp8", "sparse-few-fp8"]).workloads


@pytest.mark.parametrize(
    "table",
    [
        'requests,page_size,dtype,top_k\n4x1over512,64,fp8ds,"2,048"',
        "shape,dtype\n4x1over512-p64-mla-fp8ds-top2k,fp8ds",
    ],
)
def test_a_table_takes_a_shapes_own_words_and_a_spreadsheets_numbers(table):
    assert parse_table(table, "it").workloads == [
        parse_workload("4x1over512-p64-mla-fp8ds-top2048")
    ]


def test_a_column_that_denies_what_its_shape_has_is_refused():
    with pytest.raises(BadInput, match="mla is 'no', and shape is"):
        parse_table("shape,mla\n4x1over512-p64-mla,no", "it")


def test_one_binary_serves_all_lengths_and_its_products_overlap(builder):
    (workload,) = read_mix(["latent-h128-draft-fp8"]).workloads
    config, other = LATENT.default(workload), replace(workload, requests=((1, 9),), lse=True)
    assert LATENT.code_parameters(workload, config) == LATENT.code_parameters(other, config)
    artifact = builder.build(LATENT, workload, config)
    code = disassemble(Cubin.read(artifact.cubin)).values()
    # ptxas may choose to wait after every product, and says so only in its log.
    products = [each for each in code if "GMMA" in each.opcode]
    assert 2 * sum("gsb0" in each.operands for each in products) < len(products)
    assert not artifact.manifest.spill_bytes
