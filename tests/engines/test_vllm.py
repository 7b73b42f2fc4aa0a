"""vLLM's own attention layer, configs and metadata, around our backend."""

import inspect
import json
from importlib.util import find_spec
from itertools import accumulate

import pytest
import torch

from fa4opt.core.errors import BadInput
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
    from types import SimpleNamespace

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


def test_an_fp8_cache_is_read_with_the_layers_scales(backend, config, bindings):
    from vllm.forward_context import ForwardContext, override_forward_context

    config.cache_config.cache_dtype = "fp8"
    layer = layer_of(backend, config)
    builder = builder_of(backend, config, layer, torch.uint8)
    for scale, value in ((layer._q_scale, 0.02), (layer._k_scale, 0.03), (layer._v_scale, 0.05)):
        scale.fill_(value)
    layer.kv_cache = torch.full((3, PAGE, 2, 2 * SIZE), 255, dtype=torch.uint8).transpose(1, 2)
    q, k, v = (torch.randn(40, n, SIZE).bfloat16() for n in (HEADS, 2, 2))
    step = builder.build(0, metadata_of([(40, 40)], torch.tensor([[2, 0, 1]], dtype=torch.int32)))
    layers = config.compilation_config.static_forward_context
    with override_forward_context(
        ForwardContext(layers, {LAYER: step}, {LAYER: step.slot_mapping})
    ):
        out = layer(*(each.flatten(1) for each in (q, k, v))).view(q.shape)
    truth, _ = attend(Batch(((1, 1),), heads=HEADS, kv_heads=2, head_dim=SIZE), q, k, v, 0.2, None)
    assert (out - truth).norm() < 0.07 * truth.norm()
    assert {workload.key.partition("-")[2] for workload, *_ in bindings} == {
        "h8kv2d64p16-fp8-causal"
    }
    config.model_config.dtype = torch.float16
    with pytest.raises(BadInput, match=r"an FP8 cache with a model of torch\.float16"):
        builder_of(backend, config, layer, torch.uint8)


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
        ({"head_size": 512}, "head_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"use_mla": True}, "MLA"),
        ({"use_non_causal": True}, "non-causal"),
        ({"attn_type": "encoder"}, "encoder"),
        ({"device_capability": DeviceCapability(8, 0)}, "capability"),
    ):
        (reason,) = backend.validate_configuration(**fine | change)
        assert word in reason


def test_a_layers_other_features_are_refused_by_name(backend, config):
    with pytest.raises(BadInput, match="does not support ALiBi, `dual_chunk_attention_config`"):
        layer_of(backend, config, alibi_slopes=[1.0] * HEADS, dual_chunk_attention_config={})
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
