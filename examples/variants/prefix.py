def mask_mod(b, h, q_idx, kv_idx):
    return (kv_idx < 2000) | (q_idx >= kv_idx)
