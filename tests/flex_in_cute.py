"""A mask and a score function in flash-attn-4's form, and the same two in FlexAttention's."""

import cutlass
import cutlass.cute as cute
import torch
from flash_attn.cute import utils


@cute.jit
def looked_up(table, index):
    held = cute.make_rmem_tensor(1, table.element_type)
    held[0] = table[index]
    return held.load()


@cute.jit
def score_mod(score, b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    bias = looked_up(aux_tensors[1], (h[0], kv_idx[0]))
    return score * cute.full_like(score, 0.5) + bias + ((q_idx - kv_idx) % 3).to(cutlass.Float32)


@cute.jit
def score_mod_bwd(grad, score, b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    return grad * 0.5


@cute.jit
def mask_mod(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
    ahead = utils.scalar_to_ssa(seqlen_info.seqlen_k - seqlen_info.seqlen_q + 9, cutlass.Int32)
    same = looked_up(aux_tensors[0], q_idx[0]) == looked_up(aux_tensors[0], kv_idx[0])
    return same & (kv_idx <= q_idx + ahead)


def in_pytorch(ids, bias):
    """For as many queries as keys."""
    return (
        lambda score, b, h, q, k: score / 2 + bias[h, k] + torch.fmod(q - k, 3),
        lambda b, h, q, k: (ids[q] == ids[k]) & (k <= q + 9),
    )
