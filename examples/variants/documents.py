"""Causal attention within each of 16 documents, which share 16,384 tokens."""

import torch

LENGTHS = [120, 3000, 512, 1800, 256, 900, 2400, 350, 700, 1500, 128, 640, 2000, 200, 1000, 878]
document = torch.repeat_interleave(torch.tensor(LENGTHS)).int()


def mask_mod(b, h, q_idx, kv_idx):
    return (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])
