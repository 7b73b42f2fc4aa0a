"""`torch.compile` and Transformers. A reference takes the place of the launch."""

import warnings
from functools import partial

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import fa4opt
from fa4opt.huggingface import attention as huggingface
from tests import ragged_stand_in, tiny_models
from tests.gpu.test_attention import written_out
from tests.tiny_models import CACHE


@pytest.fixture
def launches(monkeypatch, kernel):
    """The workload and config of each binary that is bound."""
    monkeypatch.setattr(huggingface, "_warned", [])
    monkeypatch.setattr(huggingface, "refusal", lambda *_: None)
    return ragged_stand_in.install(monkeypatch, kernel)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_compiles_into_one_graph(launches, dynamic):
    def model(q, k):
        out, lse = fa4opt.attention(
            q * 2, k, k, causal=True, return_lse=True, config={"tile_n": 64}
        )
        return fa4opt.attention(out, k, k, softmax_scale=0.2) + lse.mT[..., None]

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length in (9, 14):
        q, k = (torch.randn(2, length, heads, 64).bfloat16() for heads in (4, 2))
        assert torch.equal(compiled(q, k), model(q, k))
    assert launches[0][1]["tile_n"] == 64


@pytest.fixture
def llamas():
    def make(implementation):
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "vocab_size": 99,
        }
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.06}
        config = LlamaConfig(**sizes, **heads, attn_implementation=implementation)
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()

    return make(fa4opt.register_transformers()), make("sdpa")


def tokens(length):
    return torch.randint(99, (2, length), generator=torch.Generator().manual_seed(1))


def assert_close(ours, theirs):
    assert (ours.float() - theirs.float()).norm() < 0.02 * theirs.float().norm()


@torch.no_grad()
def test_prefill_and_cached_decoding_use_the_kernel_and_agree(launches, llamas):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        cached = [partial(model, **{CACHE: DynamicCache()}) for model in llamas]
        first, after = ([model(tokens(length)) for model in cached] for length in (20, 1))
    assert_close(*(each.logits for each in first))
    assert_close(*(each.logits for each in after))
    assert len(launches) == 2


@torch.no_grad()
def test_padding_runs_on_the_kernel_and_is_not_ignored(launches, llamas):
    mask = torch.ones_like(tokens(20))
    mask[0, :8] = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        ours, theirs = (model(tokens(20), attention_mask=mask).logits for model in llamas)
    assert_close(ours[:, 8:], theirs[:, 8:])
    assert not torch.allclose(ours[0, 8:], llamas[0](tokens(20)).logits[0, 8:], atol=0.1)


@torch.no_grad()
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_mask_with_gaps_runs_on_the_kernel_in_prefill_and_decoding(launches, llamas, cache):
    mask = torch.ones_like(tokens(20))
    mask[0, 5:8] = 0
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    options |= {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        results = [model.generate(tokens(20), **options).logits for model in llamas]
    assert_close(*map(torch.stack, results))
    assert {workload.page_size for workload, *_ in launches} == {0, 1}


@torch.no_grad()
def test_a_mask_for_each_head_falls_back_with_one_warning(launches, llamas):
    mask = torch.rand(2, llamas[0].config.num_attention_heads, 20, 20) > 0.3
    with pytest.warns(UserWarning, match="attention mask") as caught:
        ours, theirs = (model(tokens(20), attention_mask=mask).logits for model in llamas)
    assert (len(caught), launches) == (1, [])
    assert torch.equal(ours, theirs)


def test_dropout_falls_back(launches, llamas):
    for layer in llamas[0].train().model.layers:
        layer.self_attn.attention_dropout = 0.1
    with pytest.warns(UserWarning, match="dropout"):
        llamas[0](tokens(5), labels=tokens(5)).loss.backward()
    assert llamas[0].model.layers[0].self_attn.q_proj.weight.grad.any()


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ({"softcap": 30.0, "position_bias": torch.zeros(1)}, "position bias together with"),
        ({"sinks": torch.zeros(1)}, "sinks"),
        ({"indices": torch.zeros(1, 4, 2)}, "sparse attention"),
        ({"alibi_slopes": torch.ones(1)}, "does not know the argument `alibi_slopes`"),
        ({"normalize": False}, "does not know the argument `normalize`"),
    ],
)
@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 4, 4, dtype=torch.bool)])
def test_what_neither_kernel_can_do_is_an_error(argument, cause, mask):
    q = torch.zeros(1, 1, 4, 64)
    with pytest.raises(ValueError, match=cause):
        huggingface.attention_forward(torch.nn.Identity(), q, q, q, mask, **argument)


@torch.no_grad()
def test_asking_for_attention_weights_is_an_error(launches, llamas):
    assert llamas[0](tokens(5), output_attentions=False).attentions is None
    with pytest.raises(ValueError, match=r"attention weights.*eager"):
        llamas[0](tokens(5), output_attentions=True)


def test_one_query_is_broadcast_over_a_batch_of_keys(launches):
    q, k, v = (torch.randn(batch, 2, 4, 64).bfloat16() for batch in (1, 3, 3))
    with pytest.warns(UserWarning, match="broadcast"):
        out, _ = huggingface.attention_forward(torch.nn.Identity(), q, k, v, None, is_causal=False)
    q, k, v = (each.transpose(1, 2) for each in (q.expand_as(k), k, v))
    assert_close(out, written_out(q, k, v)[0])


@torch.no_grad()
def test_a_padded_and_packed_batch_compiles_into_one_graph_of_our_kernels(launches, llamas):
    torch.compiler.reset()
    compiled = torch.compile(llamas[0], fullgraph=True, backend="aot_eager")
    real, positions = torch.arange(9) < torch.tensor([[9], [7]]), torch.arange(9).repeat(2, 1) % 5
    ours = compiled(tokens(9), real, positions, use_cache=False).logits
    assert_close(ours[real], llamas[1](tokens(9), None, positions, use_cache=False).logits[real])
    assert launches


@torch.no_grad()
def test_a_compiled_model_takes_documents_by_their_starts_and_refuses_them_by_positions(
    launches, llamas
):
    torch.compiler.reset()
    compiled = torch.compile(llamas[0], fullgraph=True, backend="eager")
    documents, batch = tiny_models.packed([7, 13], return_flash_attn_kwargs=True)
    alone = torch.cat([llamas[1](each).logits for each in documents], 1)
    assert_close(compiled(**batch).logits, alone)
    assert launches
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(**tiny_models.packed([13, 7], return_flash_attn_kwargs=True)[1])
    with pytest.raises(RuntimeError, match="packed documents need `cu_seq_lens_q`"):
        compiled(batch["input_ids"], position_ids=batch["position_ids"])


@pytest.mark.parametrize(
    ("capability", "size", "gradients", "ragged", "cause"),
    [
        ((9, 0), 128, True, True, None),
        ((9, 0), 96, False, False, None),
        ((9, 0), 512, False, True, None),
        ((9, 0), 512, True, True, "gradients for heads of size 512 on sm_90a"),
        ((8, 0), 128, False, False, "heads of size 128 on sm_80"),
    ],
)
def test_the_kernels_say_which_tensors_they_take(
    capability, size, gradients, ragged, cause, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    call = torch.device("cuda"), torch.bfloat16, size, gradients, ragged
    assert huggingface.refusal.__wrapped__(*call) == cause
