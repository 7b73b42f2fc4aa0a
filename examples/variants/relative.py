"""A bias for each head and distance, over 4,096 tokens."""

import torch

table = torch.randn(16, 8191)


def score_mod(score, b, h, q_idx, kv_idx):
    return score + table[h, kv_idx - q_idx + 4095]
