import torch

slope = torch.exp2(-torch.arange(1, 17) / 2)


def score_mod(score, b, h, q_idx, kv_idx):
    return score + slope[h] * (kv_idx - q_idx)


def mask_mod(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx
