"""vLLM's own latent layer, configs and metadata, around our backends."""

from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.mla import quantize_cache
from tests.engines.test_vllm import LAYER, PAGE, backend, metadata_of  # noqa: F401

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM; run .ci/engines")

HEADS, TOP_K, SCALE = 2, 128, 0.07
SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


class Expansion(torch.nn.Linear):
    quant_method = None

    def forward(self, latent):
        return super().forward(latent), None


def unpinned(make, *size, pin_memory=False, **more):
    return make(*size, **more)


@pytest.fixture
def start(backend, bindings, monkeypatch):  # noqa: F811
    """Returns a function that makes a layer and its builder, as vLLM does at start-up."""
    from vllm import config as configs
    from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    from fa4opt.engines.vllm_latent import Prefill

    monkeypatch.setattr(current_platform, "get_device_capability", lambda: DeviceCapability(9, 0))
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: Prefill)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for name in ("empty", "zeros"):
        monkeypatch.setattr(torch, name, partial(unpinned, getattr(torch, name)))
    for name, given in (
        ("get_tensor_model_parallel_world_size", lambda: 1),
        ("np_to_pinned_tensor", torch.from_numpy),
    ):
        monkeypatch.setattr(sparse_mla_attention, name, given, raising=False)

    def make(cache="auto", chosen=None):
        keys = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], **SIZES}
        keys |= {"num_attention_heads": HEADS} | ({} if chosen is None else {"index_topk": TOP_K})
        made = configs.VllmConfig(device_config=configs.DeviceConfig("cpu"))
        made.model_config = Model(keys)
        made.attention_config.backend = AttentionBackendEnum.CUSTOM
        made.cache_config.block_size, made.cache_config.cache_dtype = PAGE, cache
        with configs.set_current_vllm_config(made), set_default_torch_dtype(torch.bfloat16):
            layer = mla_attention.MLAAttention(
                **SIZES | {"num_heads": HEADS, "scale": SCALE, "q_lora_rank": None},
                kv_b_proj=Expansion(512, HEADS * 256, bias=False).requires_grad_(False),
                cache_config=made.cache_config,
                prefix=LAYER,
                use_sparse=chosen is not None,
                topk_indices_buffer=chosen,
            )
            layer.impl.dcp_world_size = 1
            kind = layer.attn_backend.get_builder_cls()
            spec = MLAAttentionSpec(
                block_size=PAGE, num_kv_heads=1, head_size=576, dtype=Model.dtype
            )
            return layer, kind(spec, [LAYER], made, torch.device("cpu"))

    return make


class Model:
    """What the builders ask of vLLM's `ModelConfig`, which takes long to make."""

    dtype, max_model_len, is_mm_prefix_lm = torch.bfloat16, 512, False
    model_arch_config = SimpleNamespace(total_num_attention_heads=HEADS)

    def __init__(self, keys):
        self.hf_config = self.hf_text_config = type("Config", (), keys | {"q_lora_rank": None})

    def get_num_attention_heads(self, _):
        return HEADS

    def get_head_size(self):
        return 576

    def __getattr__(self, name):
        return None


def assert_attends(out, q, keys):
    weights = (q.float() @ keys.float().T * SCALE).softmax(-1)
    torch.testing.assert_close(out.float(), weights @ keys[:, :512].float(), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("lengths", [[(2, 40), (2, 70)], [(1, 40), (19, 19), (7, 70)]], ids=str)
@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_short_requests_read_the_latent_cache(start, recorded, lengths, kind):
    layer, builder = start(kind)
    table = torch.randperm(15).int().view(3, 5)[: len(lengths)]
    step = builder.build(0, metadata_of(lengths, table))
    q, cache = torch.randn(step.num_actual_tokens, HEADS, 576), torch.randn(15, PAGE, 576)
    q, cache = (x.to(torch.bfloat16 if kind == "auto" else torch.float8_e4m3fn) for x in (q, cache))
    given = tuple(q.split([512, 64], -1)) if kind == "auto" else q
    out, _ = layer.impl.forward_mqa(given, cache, step, layer)
    rows = [(r, keys - q + 1 + at) for r, (q, keys) in enumerate(lengths) for at in range(q)]
    for row, (request, seen) in enumerate(rows):
        assert_attends(out[row], q[row], cache.float()[table[request]].flatten(0, 1)[:seen])
    (line,) = recorded()
    assert line.endswith(f"-h2p16-{'bf16' if kind == 'auto' else kind}-causal-mla,1")


def test_a_prompt_is_expanded_for_the_serving_kernel(start, bindings):
    layer, builder = start()
    step, loaded = (
        builder.build(0, metadata_of([(130, 130)], torch.arange(9).int()[None])),
        len(bindings),
    )
    q, latent, rotary = (
        torch.randn(130, *size).bfloat16() for size in ((HEADS, 192), (512,), (1, 64))
    )
    out = torch.empty(130, HEADS * 128, dtype=torch.bfloat16)
    layer.impl.forward_mha(q, latent, rotary, torch.empty(9, PAGE, 576), step, None, output=out)
    k, v = layer.kv_b_proj(latent)[0].view(130, HEADS, 256).split(128, -1)
    heads = (
        x.float().transpose(0, 1) for x in (q, torch.cat([k, rotary.expand(-1, 2, -1)], -1), v)
    )
    truth = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=SCALE)
    torch.testing.assert_close(out.float(), truth.transpose(0, 1).flatten(1), atol=0.02, rtol=0)
    assert bindings[-1][0].features in {workload.features for workload, *_ in bindings[:loaded]}


@pytest.mark.parametrize("kind", ["auto", "fp8_ds_mla"])
def test_a_sparse_layer_reads_the_keys_that_the_indexer_chose(start, monkeypatch, kind):
    from vllm.model_executor.layers.attention import sparse_mla_attention as common
    from vllm.v1.attention.backends.mla import sparse_utils

    def to_slots(requests, table, keys, return_valid_counts=False, **sizes):
        slots = (table[requests[:, None], keys // PAGE] * PAGE + keys % PAGE).where(keys >= 0, -1)
        return (slots, (keys >= 0).sum(1).int()) if return_valid_counts else slots

    chosen = torch.full((8, TOP_K), -1, dtype=torch.int32)
    chosen[:, :20] = torch.randint(40, (8, 20))
    layer, builder = start(kind, chosen)
    for module in (sparse_utils, common):  # these are Triton kernels
        monkeypatch.setattr(module, "triton_convert_req_index_to_global_index", to_slots, False)
    requests, table = torch.tensor([0, 1, 1]), torch.randperm(10).int().view(2, 5)
    slots = to_slots(requests, table, chosen[:3], True)
    monkeypatch.setattr(
        layer.impl, "_convert_logical_to_physical_topk", lambda *_, **__: slots, False
    )
    monkeypatch.setattr(builder, "_build_req_id_per_token", lambda _: requests)
    step = builder.build(0, metadata_of([(1, 40), (2, 70)], table))
    q, cache = torch.randn(3, HEADS, 576).bfloat16(), torch.randn(10, PAGE, 576).bfloat16()
    stored = cache if kind == "auto" else quantize_cache(cache[:, :, None])[:, :, 0]
    out, _ = layer.impl.forward_mqa(tuple(q.split([512, 64], -1)), stored, step, layer)
    for row in range(3):
        truth = q[row].float() @ (keys := cache.flatten(0, 1)[slots[0][row, :20]].float()).T * SCALE
        truth = truth.softmax(-1) @ keys[:, :512]
        assert (out[row] - truth).norm() < 0.08 * truth.norm()


def test_what_it_cannot_run_is_refused_at_start_up(start):
    with pytest.raises(BadInput, match="kv_cache_dtype not supported"):
        start("fp8_e5m2")
