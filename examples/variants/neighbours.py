"""Each pixel of an image of 128 x 128 sees the 33 x 33 around it."""


def mask_mod(b, h, q_idx, kv_idx):
    rows, columns = q_idx // 128 - kv_idx // 128, q_idx % 128 - kv_idx % 128
    return (rows.abs() <= 16) & (columns.abs() <= 16)
