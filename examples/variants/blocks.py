"""Each head's blocks of 128 queries see a random tenth of the blocks of 32,768 keys."""

import torch

chosen = torch.rand(16, 256, 256) < 0.1


def mask_mod(b, h, q_idx, kv_idx):
    return chosen[h, q_idx // 128, kv_idx // 128]
