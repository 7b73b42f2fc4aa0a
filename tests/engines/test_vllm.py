"""vLLM's own attention layer, configs and metadata, around our backend."""

import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import merge_attention
from fa4opt.workloads.quantizing import E4M3
from fa4opt.workloads.ragged import Batch
from tests.engines.conftest import do_without
from tests.ragged_stand_in import attend

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM; run .ci/engines")

HEADS, SIZE, PAGE = 8, 64, 16
LAYER = "model.layers.0.attn"
MIXED = [(1, 40), (19, 19), (7, 70), (0, 0)]  # the last only pads a graph


@pytest.fixture(scope="module")
def backend(entry_points):
    do_without("xgrammar")
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    return AttentionBackendEnum.CUSTOM.get_class()


@pytest.fixture
def config(backend, bindings, monkeypatch):
    from vllm import _custom_ops
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    declared = inspect.signature(_custom_ops.reshape_and_cache_flash)

    def write(*given):
        key, value, keys, values, slots, kind, *scales = declared.bind(*given).args
        if kind == "fp8":
            pairs = zip((key, value), scales, strict=True)
            key, value = ((x.float() / scale).to(E4M3).view(torch.uint8) for x, scale in pairs)
        place = slots // PAGE, slots % PAGE
        keys[place], values[place] = key[: len(slots)], value[: len(slots)]

    monkeypatch.setattr(_custom_ops, "reshape_and_cache_flash", write)  # it is a CUDA kernel
    made = VllmConfig(device_config=DeviceConfig("cpu"))
    made.cache_config.block_size = PAGE
    made.model_config = SimpleNamespace(dtype=torch.bfloat16, is_mm_prefix_lm=False)
    with set_current_vllm_config(made):
        yield made


def layer_of(backend, config, kv_heads=2, **features):
    from vllm.model_executor.layers.attention.attention import Attention

    shared = {"cache_config": config.cache_config, "prefix": LAYER, "attn_backend": backend}
    return Attention(HEADS, SIZE, 0.2, kv_heads, **shared, **features)


def builder_of(backend, config, layer, dtype=torch.bfloat16):
    from vllm.v1 import kv_cache_interface

    sizes = {"block_size": PAGE, "num_kv_heads": layer.num_kv_heads, "head_size": SIZE}
    spec = kv_cache_interface.AttentionSpec(**sizes, dtype=dtype)
    if not hasattr(spec, "head_size_v"):  # in vLLM 0.26, only its subclasses have that
        spec = kv_cache_interface.FullAttentionSpec(**sizes, dtype=dtype)
    return backend.get_builder_cls()(spec, [LAYER], config, torch.device("cpu"))


def metadata_of(lengths, table, **more):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    queries, keys = zip(*lengths, strict=True)
    starts = torch.tensor([0, *accumulate(queries)], dtype=torch.int32)
    positions = [(row, at) for row, (q, k) in enumerate(lengths) for at in range(k - q, k)]
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(keys, dtype=torch.int32),
        seq_lens_cpu_upper_bound=torch.tensor(keys, dtype=torch.int32),
        num_reqs=len(lengths),
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        max_seq_len=max(keys),
        block_table_tensor=table,
        slot_mapping=torch.tensor([table[r, at // PAGE] * PAGE + at % PAGE for r, at in positions]),
        **more,
    )


@pytest.mark.parametrize(
    "features",
    [{}, {"kv_heads": 1}, {"per_layer_sliding_window": 9, "logits_soft_cap": 3.0, "sinks": True}],
    ids=json.dumps,
)
def test_a_layer_writes_its_cache_and_attends_over_it(
    backend, config, bindings, recorded, features
):
    from vllm.forward_context import ForwardContext, override_forward_context

    sinks = torch.randn(HEADS).bfloat16() if features.get("sinks") else None
    layer = layer_of(backend, config, **features | {"sinks": sinks})
    builder, kv_heads = builder_of(backend, config, layer), layer.num_kv_heads
    prepared = {workload.max_queries > 1: workload for workload, *_ in bindings}
    assert len(prepared) == 2, "decoding and prefill are ready before the first request"
    rows = torch.full((20, PAGE, kv_heads, 2 * SIZE), torch.nan, dtype=torch.bfloat16)
    layer.kv_cache, table = rows.transpose(1, 2), torch.randperm(20).int().view(4, 5)
    q, k, v = (torch.randn(4, 70, n, SIZE).bfloat16() for n in (HEADS, kv_heads, kv_heads))

    def run(lengths):
        step = builder.build(0, metadata_of(lengths, table))
        new = [
            torch.cat([*(t[row, k - q : k] for row, (q, k) in enumerate(lengths)), t[0, :3]])
            for t in (q, k, v)  # with three rows of padding
        ]
        layers = config.compilation_config.static_forward_context
        context = ForwardContext(layers, {LAYER: step}, {LAYER: step.slot_mapping})
        with override_forward_context(context):
            return layer(*(each.flatten(1) for each in new))[:-3].view(-1, HEADS, SIZE)

    run([(keys - queries,) * 2 for queries, keys in MIXED])
    window, softcap = (
        features.get("per_layer_sliding_window", 0),
        features.get("logits_soft_cap", 0),
    )
    asked = Batch(
        ((1, 1),), heads=HEADS, kv_heads=kv_heads, head_dim=SIZE, window=window, softcap=softcap
    )
    expected = [
        attend(asked, q[row, keys - queries : keys], k[row, :keys], v[row, :keys], 0.2, sinks)[0]
        for row, (queries, keys) in enumerate(MIXED)
    ]
    torch.testing.assert_close(run(MIXED), torch.cat(expected).bfloat16())
    (features_text,) = {workload.key.partition("-")[2] for workload, *_ in bindings}
    assert f"1x19over19+1x7over70+1x1over40-{features_text},1" in recorded()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_fp8_cache_is_read_with_the_layers_scales(backend, config, bindings, dtype):
    from vllm.forward_context import ForwardContext, override_forward_context

    config.cache_config.cache_dtype, config.model_config.dtype = "fp8", dtype
    layer = layer_of(backend, config)
    builder = builder_of(backend, config, layer, torch.uint8)
    for scale, value in ((layer._q_scale, 0.02), (layer._k_scale, 0.03), (layer._v_scale, 0.05)):
        scale.fill_(value)
    layer.kv_cache = torch.full((3, PAGE, 2, 2 * SIZE), 255, dtype=torch.uint8).transpose(1, 2)
    q, k, v = (torch.randn(40, n, SIZE).to(dtype) for n in (HEADS, 2, 2))
    step = builder.build(0, metadata_of([(40, 40)], torch.tensor([[2, 0, 1]], dtype=torch.int32)))
    layers = config.compilation_config.static_forward_context
    with override_forward_context(
        ForwardContext(layers, {LAYER: step}, {LAYER: step.slot_mapping})
    ):
        out = layer(*(each.flatten(1) for each in (q, k, v))).view(q.shape)
    truth, _ = attend(Batch(((1, 1),), heads=HEADS, kv_heads=2, head_dim=SIZE), q, k, v, 0.2, None)
    assert out.dtype == dtype and (out - truth).norm() < 0.07 * truth.norm()
    assert {workload.key.partition("-")[2] for workload, *_ in bindings} == {
        "h8kv2d64p16-fp8-causal"
    }


def masked(q, k, v, seen):
    q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, seen, scale=0.2, enable_gqa=True
    )
    return out.transpose(0, 1)


def assert_step(layer, builder, seen_by, lengths=MIXED, **more):
    """The keys are in the cache already. `seen_by` is of a request, its queries and its keys."""
    table = torch.randperm(20).int().view(4, 5)
    cache = torch.randn(20, PAGE, layer.num_kv_heads, 2 * SIZE).bfloat16()
    k, v = cache[table].flatten(1, 2).split(SIZE, -1)
    q, expected = torch.randn(4, 80, HEADS, SIZE).bfloat16(), []
    for row, (queries, keys) in enumerate(lengths[:3]):
        seen = seen_by(row, torch.arange(keys - queries, keys)[:, None], torch.arange(keys))
        expected.append(masked(q[row, keys - queries : keys], k[row, :keys], v[row, :keys], seen))
    new = [
        torch.cat([*(t[row, k - q : k] for row, (q, k) in enumerate(lengths)), t[0, :3]])
        for t in (q, k, v)
    ]
    step = builder.build(0, metadata_of(lengths, table, **more))
    out = layer.impl.forward(layer, *new, cache.transpose(1, 2), step, torch.zeros_like(new[0]))
    torch.testing.assert_close(out[:-3].double(), torch.cat(expected), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("window", [None, 9])
def test_an_image_s_tokens_see_each_other(backend, config, bindings, window):
    config.model_config.is_mm_prefix_lm = True
    layer = layer_of(backend, config, per_layer_sliding_window=window)
    builder, ready = builder_of(backend, config, layer), len(bindings)
    images = {0: [(3, 9)], 1: [(0, 4), (5, 12)], 2: [(60, 66), (68, 74)]}  # the step cuts two

    def seen_by(row, query, key):
        seen = (key <= query) & (query - key < (window or 99))
        for first, last in images[row]:
            seen = seen | (query >= first) & (query <= last) & (key >= first) & (key <= last)
        return seen

    assert_step(layer, builder, seen_by, mm_req_doc_ranges=images)
    features = [workload.features for workload, *_ in bindings]
    assert set(features) == set(features[:ready])


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder_sees_both_ways(backend, config, window):
    layer = layer_of(backend, config, attn_type="encoder_only", per_layer_sliding_window=window)
    lengths = [(1, 1), (19, 19), (7, 7), (0, 0)]
    builder = builder_of(backend, config, layer)
    assert_step(
        layer, builder, lambda _, q, k: (q - k).abs() < (window or 99), lengths, causal=False
    )


def test_alibi_is_ready_at_start_up(backend, config, bindings):
    slopes = 0.5 ** torch.arange(HEADS).double()
    layer = layer_of(backend, config, alibi_slopes=slopes.tolist())
    builder = builder_of(backend, config, layer)
    assert_step(
        layer, builder, lambda _, q, k: (slopes[:, None, None] * (k - q)).where(k <= q, -torch.inf)
    )
    assert len({workload.features for workload, *_ in bindings}) == 1


def test_gemma_4_s_global_layers_keep_its_images_causal(backend, config, monkeypatch):
    """vLLM 0.36 tells the layer. In vLLM 0.26 the model clears a field of each step."""
    config.model_config.is_mm_prefix_lm = True
    layer = layer_of(backend, config)
    builder = builder_of(backend, config, layer)
    build = builder.build

    def cleared(*given):
        step = build(*given)
        assert step.mm_prefix_range is not None
        step.mm_prefix_range = None
        return step

    monkeypatch.setattr(builder, "build", cleared)
    assert_step(layer, builder, lambda _, q, k: k <= q, mm_req_doc_ranges={1: [(2, 12)]})


def test_a_graph_s_step_goes_through_vllm_s_wrappers_unrecorded(backend, config, recorded):
    from vllm.model_executor.layers.attention import chunked_local_attention as local

    layer = layer_of(backend, config)
    builder = builder_of(local.create_chunked_local_attention_backend(backend, 16), config, layer)
    table = torch.zeros(1, 5).int()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
        assert builder.build_for_cudagraph_capture(metadata_of([(1, 40)], table)).seq_lens == 8
        builder.build(0, metadata_of([(1, 37)], table))
    assert recorded() == ["1x1over5-h8kv2d64p16-bf16-causal,1"]


def test_chunked_local_attention_runs_as_vllm_s_virtual_requests(backend, config, monkeypatch):
    from vllm.model_executor.layers.attention import chunked_local_attention as local

    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    layer = layer_of(backend, config)
    builder = builder_of(local.create_chunked_local_attention_backend(backend, 16), config, layer)
    assert_step(layer, builder, lambda _, q, k: (k <= q) & (k // 16 == q // 16), MIXED[:3])


def test_two_gpus_that_share_out_a_cache_give_the_whole_result(backend, config, monkeypatch):
    """Two threads stand for the GPUs, and plain PyTorch for vLLM's exchange of partial results."""
    from vllm.distributed import parallel_state
    from vllm.v1.attention.backends import flash_attn as theirs

    barrier, posted, local = threading.Barrier(2, timeout=60), {}, threading.local()

    def exchanged(value):
        posted[local.rank] = value
        barrier.wait()
        both = posted[0], posted[1]
        barrier.wait()
        return both

    def combine(out, lse, group, return_lse):
        out, lse = merge_attention(*zip(*exchanged((out, lse.T)), strict=True))
        return out.chunk(2, 1)[local.rank], lse.T.chunk(2, 1)[local.rank]

    inspect.signature(theirs.cp_lse_ag_out_rs).bind(0, 0, 0, return_lse=True)
    group = SimpleNamespace(all_gather=lambda q, dim: torch.cat(exchanged(q), dim))
    layer = layer_of(backend, config, kv_heads=1)
    monkeypatch.setattr(parallel_state, "get_dcp_group", lambda: group)
    monkeypatch.setattr(theirs, "cp_lse_ag_out_rs", combine)
    q, rows = (
        torch.randn(4, 80, 2 * HEADS, SIZE).bfloat16(),
        torch.randn(4, 160, 1, 2 * SIZE).bfloat16(),
    )
    k, v = rows.split(SIZE, -1)
    new = [torch.cat([t[row, k - q : k] for row, (q, k) in enumerate(MIXED)]) for t in (q, k, v)]
    steps, layers = [], []
    for rank in (0, 1):
        layer.impl.dcp_world_size, layer.impl.dcp_rank = 2, rank
        table = torch.arange(20).int().view(4, 5)
        steps.append(builder_of(backend, config, layer).build(0, metadata_of(MIXED, table)))
        layers.append(object.__new__(type(layer.impl)))
        vars(layers[-1]).update(vars(layer.impl))

    def run(rank):
        local.rank, cache = rank, rows[:, rank::2].reshape(20, PAGE, 1, -1).transpose(1, 2)
        own = new[0].chunk(2, 1)[rank].contiguous()
        return layers[rank].forward(layer, own, *new[1:], cache, steps[rank], torch.zeros_like(own))

    with ThreadPoolExecutor(2) as pool:
        out = torch.cat(list(pool.map(run, (0, 1))), 1)
    expected = [
        masked(q[row, n - m : n], k[row, :n], v[row, :n], torch.ones(m, n).tril(n - m).bool())
        for row, (m, n) in enumerate(MIXED[:3])
    ]
    torch.testing.assert_close(out.double(), torch.cat(expected), atol=0.02, rtol=0.01)


def test_batch_invariance_follows_vllms_setting(backend, config, bindings, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    builder_of(backend, config, layer_of(backend, config))
    assert [workload.batch_invariant for workload, *_ in bindings] == [True, True]


def test_vllm_refuses_what_the_backend_does_not_declare(backend):
    from vllm.platforms.interface import DeviceCapability

    fine = dict.fromkeys(("use_mla", "use_sparse", "use_mm_prefix"), False)
    fine |= dict.fromkeys(("has_sink", "has_sliding_window", "use_batch_invariant"), True)
    fine |= {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    fine |= {"use_per_head_quant_scales": False, "attn_type": "decoder"}
    fine |= {"device_capability": DeviceCapability(9, 0)}
    assert backend.validate_configuration(**fine) == []
    for change, word in (
        ({"head_size": 1024}, "head_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"use_mla": True}, "MLA"),
        ({"use_non_causal": True}, "non-causal"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"device_capability": DeviceCapability(8, 0)}, "capability"),
    ):
        (reason,) = backend.validate_configuration(**fine | change)
        assert word in reason


def test_a_layers_other_features_are_refused_by_name(backend, config):
    with pytest.raises(BadInput, match="does not support `dual_chunk_attention_config`"):
        layer_of(backend, config, dual_chunk_attention_config={})
    builder = builder_of(backend, config, layer_of(backend, config))
    with pytest.raises(BadInput, match="not causal"):
        builder.build(0, metadata_of(MIXED, torch.zeros(4, 5).int(), causal=False))


def test_the_cache_has_the_layout_of_vllms_flash_attention(backend, config):
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend as theirs

    if hasattr(theirs, "get_kv_cache_shape"):
        assert backend.get_kv_cache_shape(9, 16, 2, 64) == theirs.get_kv_cache_shape(9, 16, 2, 64)
        assert backend.get_kv_cache_block_dim(16, 2, 64) == 0
        assert backend.get_kv_cache_stride_order() == theirs.get_kv_cache_stride_order()
    else:
        assert backend.supported_kv_cache_layouts() == theirs.supported_kv_cache_layouts()
    ours = inspect.signature(backend.get_impl_cls().forward).parameters
    assert list(ours) == list(inspect.signature(theirs.get_impl_cls().forward).parameters)
