"""Ragged and paged attention, with the functions that FlashAttention's users already call."""

from fa4opt.flash.fa3 import flash_attn_with_kvcache
from fa4opt.flash.fa4 import Plan, flash_attn_func, flash_attn_varlen_func
from fa4opt.flash.passes import attention_backward, attention_forward, merge_attention
from fa4opt.workloads.quantizing import Descales, Quantized, hadamard, quantize

__all__ = [
    "Descales",
    "Plan",
    "Quantized",
    "attention_backward",
    "attention_forward",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "hadamard",
    "merge_attention",
    "quantize",
]
