"""The attention operators whose arguments are known, and what each argument is for.

A signature is the layout of Q, K and V when they have four dimensions, and a role for each
argument after them. `_` changes nothing about the work. `causal` is aligned bottom-right, and
`corner` top-left. `left` and `right` bound a window, and `window` counts its keys.
`same_k` is the number of keys of every request, and a role that is named for a flag of `Features`
sets it. A `!` says that the list is whole, so a call with more in it is of a version that is not
known. Other people's backward operators take dO first, and then Q, K and V.
"""

import re
from functools import lru_cache

_FUSED = "aten::_scaled_dot_product_"
_FA3 = (
    "new_keys _ latent _ starts_q starts_k _ _ used_k max_q max_k pages _ left_pad rotary _ _ _ _ "
    "_ _ causal left right chunk cap _ _ _ _ _ sinks ranks _ _ !"
)
_OURS = "sinks starts_q starts_k used_k _ causal window cap max_q deterministic"
_FA3_BACKWARD = "starts_q starts_k _ used_k max_q max_k {}_ causal left right cap deterministic"
D_OUT_FIRST = {
    f"{_FUSED}flash_attention_backward": ("bhsd", "_ _ _ _ _ _ dropout causal"),
    f"{_FUSED}flash_attention_for_cpu_backward": ("bhsd", "_ _ dropout corner mask"),
    f"{_FUSED}efficient_attention_backward": ("bhsd", "mask _ _ _ _ dropout _ corner"),
    f"{_FUSED}cudnn_attention_backward": ("bhsd", "_ _ _ _ mask _ _ _ _ dropout corner"),
    "aten::_flash_attention_backward": (
        "bshd",
        "_ _ starts_q starts_k max_q max_k dropout causal _ _ _ left right",
    ),
    "flash_attn::_flash_attn_backward": (
        "bshd",
        "_ _ _ _ _ dropout _ causal left right cap bias deterministic",
    ),
    "flash_attn::_flash_attn_varlen_backward": (
        "bshd",
        "_ _ _ _ _ starts_q starts_k max_q max_k dropout _ causal left right cap bias "
        "deterministic",
    ),
    "flash_attn_3::bwd": ("bshd", f"_ _ _ _ _ {_FA3_BACKWARD.format('')}"),
    "flash_attn_3::_flash_attn_backward": ("bshd", f"_ _ {_FA3_BACKWARD.format('_ _ _ ')}"),
}
SIGNATURES = {
    **D_OUT_FIRST,
    "aten::scaled_dot_product_attention": ("bhsd", "mask dropout corner"),
    f"{_FUSED}attention_math": ("bhsd", "mask dropout corner"),
    f"{_FUSED}flash_attention": ("bhsd", "dropout causal"),
    f"{_FUSED}flash_attention_for_cpu": ("bhsd", "dropout corner mask"),
    f"{_FUSED}efficient_attention": ("bhsd", "mask _ dropout corner"),
    f"{_FUSED}cudnn_attention": ("bhsd", "mask _ dropout corner"),
    "aten::_flash_attention_forward": (
        "bshd",
        "starts_q starts_k max_q max_k dropout causal _ _ left right used_k bias pages",
    ),
    "flash_attn::_flash_attn_forward": ("bshd", "dropout _ causal left right cap bias"),
    "flash_attn::_flash_attn_varlen_forward": (
        "bshd",
        "starts_q starts_k max_q max_k dropout _ causal left right cap bias _ pages left_pad "
        "used_k _ _ !",
    ),
    "_vllm_fa2_C::varlen_fwd": (
        "bshd",
        "_ starts_q starts_k used_k left_pad pages bias max_q max_k dropout _ _ causal left right "
        "cap _ _ _ !",
    ),
    "flash_attn_3::fwd": ("bshd", _FA3),
    "flash_attn_3::_flash_attn_forward": ("bshd", _FA3),
    "_vllm_fa3_C::fwd": ("bshd", _FA3),
    "sgl_kernel::fwd": ("bshd", _FA3.replace(" ranks _ _", "")),
    # FA4 has no operators, but the profiler records its autograd functions.
    "FlashAttnFunc": (
        "bshd",
        "latent gather _ causal unseen_window sinks cap _ _ deterministic _ _ _ _ _ _ _ "
        "lse _ _ _ _ !",
    ),
    "FlashAttnVarlenFunc": (
        "bshd",
        "latent starts_q starts_k _ used_k max_q max_k _ gather pages _ causal unseen_window sinks "
        "cap _ _ deterministic _ _ _ _ _ _ lse _ _ _ _ _ _ _ !",
    ),
    "fa4opt::attention": ("bshd", "causal _ lse _ window cap sinks"),
    "fa4opt::trainable": ("bshd", f"{_OURS} batch_invariant"),
    "fa4opt::trainable_backward": ("bshd", f"{_OURS} _ _ _ d_lse"),
    "fa4opt::ragged": (
        "bshd",
        "starts_q starts_k used_k pages sinks max_q max_k same_k causal left right cap lse "
        "batch_invariant",
    ),
}

OUR_LATENT = "fa4opt::latent"
# These have one cache in place of K and V, and no layout.
LATENT_SIGNATURES = {
    OUR_LATENT: "starts table chosen extra sinks max_q causal lse",
    "_flashmla_C::dense_decode_fwd": "_ _ table _ causal",
    "_flashmla_extension_C::fwd_kvcache_mla_fp8": "_ _ table _ causal",
    "_flashmla_C::sparse_decode_fwd": "chosen _ sinks _ _ _ extra",
    "_flashmla_C::sparse_prefill_fwd": "chosen _ _ sinks",
}

# FlashInfer 0.2 makes operators for each variant, and has two workspaces and a plan before Q.
FLASHINFER_LEADING = 3
_FLASHINFER = {
    r"batch_prefill\w+::paged_run": "starts_q starts_k page_list _ _ _ mask_mode layout left",
    r"batch_prefill\w+::ragged_run": "starts_q starts_k _ _ mask_mode layout left",
    r"batch_decode_with_kv_cache\w+::run": "starts_k page_list _ _ _ layout left",
}


@lru_cache(maxsize=4096)
def flashinfer_roles(name: str) -> str | None:
    return next((roles for form, roles in _FLASHINFER.items() if re.fullmatch(form, name)), None)
