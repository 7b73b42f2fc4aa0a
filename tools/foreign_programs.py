"""Small programs that launch other people's kernels, for foreign_kernels.py to trace.

python tools/foreign_programs.py NAME
"""

import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BATCH, LENGTH, HEADS, HEAD_DIM = 4, 4096, 16, 128
LATENT = 576
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": HEAD_DIM,
    "vocab_size": 4096,
    "max_position_embeddings": 4096,
}


def drawn(*sizes: int) -> torch.Tensor:
    return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)


def numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cuda", dtype=torch.int32)


def operands() -> list[torch.Tensor]:
    return [drawn(BATCH, LENGTH, HEADS, HEAD_DIM) for _ in range(3)]


def heads_first() -> list[torch.Tensor]:
    return [each.transpose(1, 2) for each in operands()]


def fa3_forward() -> None:
    import_module("flash_attn_3._C")
    torch.ops.flash_attn_3.fwd(*operands(), is_causal=True)


def fa4_backward() -> None:
    from flash_attn.cute import flash_attn_func

    q, k, v = (each.requires_grad_() for each in operands())
    out, _ = flash_attn_func(q, k, v)
    out.backward(torch.randn_like(out))


def cudnn_backward() -> None:
    q, k, v = (each.requires_grad_() for each in heads_first())
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = scaled_dot_product_attention(q, k, v)
    out.backward(torch.randn_like(out))


def cudnn_decode() -> None:
    q, k, v = drawn(32, 32, 1, HEAD_DIM), *(drawn(32, 8, 2048, HEAD_DIM) for _ in range(2))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        scaled_dot_product_attention(q, k, v, enable_gqa=True)


def flex() -> None:
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = heads_first()
    torch.compile(flex_attention)(q, k, v)


def gemm() -> None:
    drawn(4096, 4096) @ drawn(4096, 4096)


def vllm_decode() -> None:
    """Sixteen requests of 3,000 tokens decode together, in a Llama with dummy weights."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1"
    )
    from vllm import LLM, SamplingParams

    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16]}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(LLAMA))
        engine = LLM(
            model,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            attention_backend="FLASH_ATTN",
            max_num_seqs=32,  # its warm-up has this many short requests, and must miss the graph
            max_num_batched_tokens=48_000,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=2**29,
            compilation_config=graphs,
        )
        prompts = [{"prompt_token_ids": row} for row in torch.randint(4096, (16, 3000)).tolist()]
        engine.generate(prompts, SamplingParams(max_tokens=4, ignore_eos=True, detokenize=False))


def fp8_gemm() -> None:
    a, b = (drawn(4096, 4096).to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")
    torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16)


def flex_backward() -> None:
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (each.requires_grad_() for each in heads_first())
    out = torch.compile(flex_attention)(q, k, v)
    out.backward(torch.randn_like(out))


def flashinfer_decode() -> None:
    decoder = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    requests, pages, page = 32, 256, 16
    workspace = torch.zeros(2**27, dtype=torch.uint8, device="cuda")
    wrapper = decoder(workspace, use_tensor_cores=True, backend="fa2")
    starts, last = pages * numbers(requests + 1), page + 0 * numbers(requests)
    table = starts, numbers(requests * pages), last
    wrapper.plan(*table, 16, 4, HEAD_DIM, page, q_data_type=torch.bfloat16)
    wrapper.run(drawn(requests, 16, HEAD_DIM), drawn(requests * pages, 2, page, 4, HEAD_DIM))


def streaming() -> None:
    drawn(16384, 8192).softmax(dim=-1)


def efficient() -> None:
    q, k, v = heads_first()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        scaled_dot_product_attention(q, k, v)


def mla_prefill() -> None:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    chosen = torch.randint(8192, (1024, 1, 2048), device="cuda", dtype=torch.int32)
    flash_mla_sparse_fwd(drawn(1024, 128, LATENT), drawn(8192, 1, LATENT), chosen, LATENT**-0.5)


def mla_decode() -> None:
    from vllm.third_party.flashmla import flash_mla_interface as mla

    requests, pages, page = 64, 64, 64
    q, cache = drawn(requests, 1, 128, LATENT), drawn(requests * pages, page, 1, LATENT)
    table, lengths = (
        numbers(requests * pages).view(requests, -1),
        pages * page + 0 * numbers(requests),
    )
    mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata())


PROGRAMS = (
    *(fa3_forward, fa4_backward, cudnn_backward, cudnn_decode, flex, gemm, vllm_decode),
    *(fp8_gemm, flex_backward, flashinfer_decode, streaming, efficient, mla_prefill, mla_decode),
)

if __name__ == "__main__":
    {program.__name__: program for program in PROGRAMS}[sys.argv[1]]()
    torch.cuda.synchronize()
