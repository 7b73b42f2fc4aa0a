"""Ragged and paged attention, with the functions that FlashAttention's users already call."""

from fa4opt.flash.fa3 import flash_attn_with_kvcache
from fa4opt.flash.fa4 import Plan, flash_attn_func, flash_attn_varlen_func
from fa4opt.workloads.quantizing import Descales, Quantized, hadamard, quantize

__all__ = [
    "Descales",
    "Plan",
    "Quantized",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "hadamard",
    "quantize",
]
