"""Tiny random models of any type in Transformers, and what they compute."""

import copy
import inspect
from itertools import pairwise

import torch
from transformers import (
    CONFIG_MAPPING,
    AlignTextModel,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    DataCollatorWithFlattening,
    LlamaForCausalLM,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fa4opt.flash
from fa4opt.huggingface import attention as huggingface
from fa4opt.variants.tracing import TracedMask

# Transformers renames this argument in the course of version 5.
CACHE = (
    "cache"
    if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
    else "past_key_values"
)
CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
AUTO = {"causal": AutoModelForCausalLM, "encoder": AutoModel, "seq2seq": AutoModelForSeq2SeqLM}
AUTO["images"] = AutoModelForImageTextToText
MOST_PARAMETERS = 30_000_000
VOCABULARY, LENGTH = 128, 20

# Each value replaces the default of every setting that is named with it. Windows and sparse
# selections are shorter than the input, so that ignoring one shows.
_SIZES = {
    0: "pad_token_id pad_index decoder_start_token_id",
    1: """bos_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace
        attn_layer_offset expert_layer_offset n_shared_experts num_dense_layers
        moe_layer_start_index""",
    2: """eos_token_id num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_topk
        moe_k top_k_experts moe_top_k attn_layer_period expert_layer_period encoder_layers
        decoder_layers num_decoder_layers num_encoder_layers depth index_n_heads
        linear_num_key_heads swa_num_key_value_heads num_global_key_value_heads zero_expert_num
        o_groups""",
    4: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads
        attention_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads
        swa_num_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        linear_num_heads""",
    8: """index_topk qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size mamba_num_heads block_size""",
    12: "sliding_window sliding_window_size attention_chunk_size window_size local_attention",
    16: """head_dim d_head d_kv v_head_dim qk_head_dim kv_lora_rank q_lora_rank index_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim
        mamba_d_head mamba_head_dim hidden_size_per_layer_input kv_channels o_lora_rank""",
    64: """hidden_size n_embd d_model dim emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim intermediate_size ffn_dim n_inner d_ff d_inner dff hidden_dim
        ffn_hidden_size encoder_ffn_dim decoder_ffn_dim moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp lru_width
        moe_shared_expert_intermediate_size dense_intermediate_size attention_hidden_size
        hidden_size_global input_embedding_size output_embedding_size entity_vocab_size""",
    128: """vocab_size vocab_size_per_layer_input max_position_embeddings n_positions mamba_d_ssm
        unpadded_vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size""",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What a type needs besides, to be built small or to have an attention layer.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KV |= {"num_kv_shared_layers": 2, "sliding_window": 64}
_SHARED_BLOCK = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPECIAL = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"num_hidden_layers": 6, "n_recurrent_loops": 1},
    "dots3_note_text": {"per_layer_config": {}, "shared_experts_intermediate_size": 64}
    | {"layer_types": ["indexed_attention"] * 4},
    "dots3_note_vision": {"per_layer_config": {}, "adapter_in_dim": 64, "adapter_out_dim": 64},
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV,
    "gemma4_unified_text": _SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 3]}
    | {"layer_types": ["sliding_attention", "indexed_attention", *["sliding_attention"] * 2]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0},
    "xlstm": {"num_blocks": 2, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK | {"attention_hidden_size": 128},
    "t5": {"decoder_start_token_id": 0},
    "zamba2": _SHARED_BLOCK,
    "zaya": {"num_experts_per_tok": 1},
}


# In these uses, real tokens read the rows of padding, which no two attentions need fill alike.
READ_THEIR_PADDING = {"recurrent_gemma": "left padding", "kolibri1_1": "padded prefill"}


def small_settings(config_class):
    default = config_class()
    known = default.to_dict()
    takes = inspect.signature(config_class.__init__).parameters
    settings = {
        name: size
        for name, size in SMALL.items()
        if name in takes and type(known.get(name, 0)) in (int, type(None))
    }
    if "kv_lora_rank" in settings:  # latent attention has a KV head for each head
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    for name in config_class.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = small_settings(type(part))
            if part.model_type in CONFIG_MAPPING:
                settings[name]["model_type"] = part.model_type
    return settings | copy.deepcopy(SPECIAL.get(config_class.model_type, {}))


def from_config(kind, config, **options):
    config = copy.deepcopy(config)
    if config.model_type == "align_text_model":  # no Auto class builds it
        return AlignTextModel._from_config(config, **options)
    return AUTO[kind].from_config(config, **options)


def small_config(kind, model_type, **sizes):
    """`sizes` take the place of those of the same name."""
    config_class = CONFIG_MAPPING[model_type]
    settings = small_settings(config_class)
    for part in (settings, settings.get("text_config") or {}):
        part |= {name: size for name, size in sizes.items() if name in part}
    if kind == "causal" and "is_decoder" in inspect.signature(config_class.__init__).parameters:
        settings["is_decoder"] = True
    config = config_class(**settings)
    with torch.device("meta"):
        size = from_config(kind, config).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"it still has {size} parameters")
    return config


def build(kind, config, implementation):
    """The weights are large enough for each query to prefer some keys."""
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    model = from_config(kind, config, **options)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.numel():
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def uses(kind, model_type):
    """The ways in which a model of this kind is called. Each gives a tensor."""
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    padding = torch.ones_like(tokens)
    padding[0, -5:] = 0
    inputs = {"input_ids": tokens}
    if model_type == "moshi":  # in Transformers 5.17 its eager attention is not causal without one
        inputs["attention_mask"] = torch.ones_like(tokens)
    short = {name: tensor[:, :8] for name, tensor in inputs.items()}
    if kind == "seq2seq":
        inputs["decoder_input_ids"] = tokens[:, :7]

    def decode(model, **options):
        options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.generate(input_ids=tokens, **options).logits)

    found = {
        "prefill": lambda model: model(**inputs)[0],
        "within a window": lambda model: model(**inputs | short)[0],
        "padded prefill": lambda model: model(**inputs | {"attention_mask": padding})[0][:, :-5],
    }
    if kind != "encoder":
        found["cached decoding"] = decode
        found["static cache"] = lambda model: decode(
            model, cache_implementation="static", disable_compile=True
        )
    if kind == "causal":
        found["left padding"] = lambda model: model(tokens, attention_mask=padding.flip(1))[0][
            :, 5:
        ]
        found["last logits"] = lambda model: model(**inputs, logits_to_keep=4)[0]
    found.pop(READ_THEIR_PADDING.get(model_type), None)
    return found


def leaks(model):
    """Whether a packed document changes the next one's result, if only positions mark them."""
    tokens = torch.arange(3, 3 + LENGTH).repeat(2, 1)
    tokens[1, :13] += 50
    first, second = model(tokens, position_ids=torch.arange(LENGTH).repeat(2, 1) % 13)[0][:, 13:]
    return (first - second).norm() > 1e-4 * first.norm()


def packed(lengths, device="cpu", **options):
    """Some documents, and the arguments that hold them all in one row."""
    seed = torch.Generator().manual_seed(2)
    documents = [torch.randint(3, 99, (n,), generator=seed, device="cpu") for n in lengths]
    batch = DataCollatorWithFlattening(**options)([{"input_ids": each} for each in documents])
    batch = {n: each.to(device) if torch.is_tensor(each) else each for n, each in batch.items()}
    return [each[None].to(device) for each in documents], batch


def stand_in(monkeypatch):
    """Plain PyTorch takes the place of the public functions. Returns the shape of each call's q."""
    seen = []

    def attend(
        q, k, v, causal, window, softmax_scale, softcap, sinks, deterministic, mask_mod=None
    ):
        k, v = (each.repeat_interleave(q.shape[-2] // each.shape[-2], -2) for each in (k, v))
        scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (
            softmax_scale or q.shape[-1] ** -0.5
        )
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        queries, keys = scores.shape[-2:]
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        if causal:
            scores = scores.masked_fill((behind < 0) | (behind >= (window or keys)), -1e30)
        if mask_mod is not None:
            b, h, *place = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
            if isinstance(mask_mod, TracedMask):  # the kernels broadcast an axis of 1
                mask_mod = mask_mod.make(mask_mod.tensor.expand(len(q), queries, keys))
            scores = scores.masked_fill(~mask_mod(b, h, *place), -1e30)
        lse = scores.logsumexp(-1)
        lse = lse if sinks is None else lse.logaddexp(sinks[:, None])
        weights = (scores - lse[..., None].clamp(min=-1e20)).exp()
        return torch.einsum("...hqk,...khd->...qhd", weights, v).contiguous(), lse

    def attention(q, k, v, *, causal, window=None, **rest):
        seen.append(q.shape)
        return attend(q, k, v, causal, window, **rest)[0]

    def varlen(q, k, v, *, max_seqlen_k, learnable_sink=None, return_lse=False, **rest):
        seen.append(q.shape)
        left = rest.pop("window_size", [None])[0]
        rest |= {"sinks": learnable_sink, "window": None if left is None else left + 1}
        if (table := rest.pop("page_table", None)) is not None:
            pages = [row[:n] for row, n in zip(table, rest.pop("seqused_k"), strict=True)]
            rows = (attend(q[n], k[at, 0], v[at, 0], **rest)[0] for n, at in enumerate(pages))
            return torch.stack(list(rows)), None
        starts, key_starts = rest.pop("cu_seqlens_q"), rest.pop("cu_seqlens_k")
        lengths = rest.pop("seqused_k", key_starts.diff())
        assert starts.dtype == key_starts.dtype == lengths.dtype == torch.int32
        assert starts.diff().max() <= rest.pop("max_seqlen_q") and lengths.max() <= max_seqlen_k
        out, lse = torch.zeros_like(q), torch.full(q.shape[1::-1], -torch.inf)
        for rows, first, length in zip(pairwise(starts), key_starts, lengths, strict=False):
            rows, keys = slice(*rows), slice(first, first + length)
            out[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], **rest)
        return out, lse

    monkeypatch.setattr(fa4opt, "attention", attention)
    monkeypatch.setattr(fa4opt.flash, "flash_attn_varlen_func", varlen)
    monkeypatch.setattr(huggingface, "refusal", lambda *_: None)
    monkeypatch.setattr(huggingface, "_warned", [])
    return seen
