"""Rounds Q, K and V to e4m3, with a descale for each KV head."""

import random
from typing import NamedTuple

import torch

from fa4opt.core.errors import BadInput

Tensor = torch.Tensor
E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max


class Descales(NamedTuple):
    """A value is the stored one times its descale.

    Each is float32 of shape (requests, kv_heads) with any strides, or None for 1.
    """

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


class Quantized(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    descales: Descales


def quantize(
    q: Tensor, k: Tensor, v: Tensor, *, rotate: bool = False, wide_queries: bool = False
) -> Quantized:
    """Scale each KV head's largest value to 448, the largest in e4m3, and round.

    Dense tensors, as (batch, length, heads, size), get descales of shape (batch, KV heads). Packed
    ones, as (rows, heads, size), get one for each KV head. Query heads that share a KV head share
    a descale. With `wide_queries`, Q becomes bf16 and has none.

    With `rotate`, Q and K are first passed through `hadamard`.
    """
    _check(q, k, v)
    if rotate:
        q, k = hadamard(q.float()), hadamard(k.float())
    (k, of_k), (v, of_v) = (_by_head(each, each.shape[-2]) for each in (k, v))
    q, of_q = (q.detach().bfloat16(), None) if wide_queries else _by_head(q, k.shape[-2])
    return Quantized(q, k, v, Descales(of_q, of_k, of_v))


def hadamard(x: Tensor) -> Tensor:
    """Rotate the last axis by a Hadamard matrix with random signs, which is always the same one.

    If Q and K are both rotated, no score changes, and a channel of outliers is spread over all the
    others. A size that is no power of two is rotated in blocks of the largest that divides it.
    """
    size = x.shape[-1]
    block, chance = size & -size, random.Random(0)
    signs = torch.tensor([chance.choice((-1.0, 1.0)) for _ in range(size)], device=x.device)
    matrix = signs.new_ones((1, 1))
    while len(matrix) < block:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    blocks = (x.float() * signs).unflatten(-1, (size // block, block))
    return (blocks @ (matrix * block**-0.5)).flatten(-2).to(x.dtype)


def _by_head(x: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Values that are not finite take no part in choosing the descale, and become NaN."""
    grouped = x.detach().float().unflatten(-2, (kv_heads, x.shape[-2] // kv_heads))
    grouped = grouped.nan_to_num(torch.nan, torch.nan, torch.nan)
    largest = grouped.new_zeros((*x.shape[:-3], kv_heads))
    if x.numel():
        largest = grouped.abs().nan_to_num_().amax((-4, -2, -1))
    descale = (largest / LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    descale = torch.where(largest > 0, descale, 1)
    stored = (grouped / descale[..., None, :, None, None]).clamp_(-LARGEST, LARGEST)
    return stored.flatten(-3, -2).to(E4M3), descale


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1):
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise BadInput(f"{name} must be a floating-point tensor of 16 bits or more, not {kind}")
    if not (
        q.ndim == k.ndim in (3, 4)
        and k.shape[:-1] == v.shape[:-1]
        and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
        and k.shape[-2] * k.shape[-1]
        and q.shape[-2] % k.shape[-2] == 0
    ):
        raise BadInput(
            "q, k and v must be (batch, length, heads, size) or (rows, heads, size) of one "
            f"attention call; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
