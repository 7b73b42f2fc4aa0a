"""Attention forward in CUDA Tile: one block for each tile of queries."""
# ruff: noqa: ANN001, ANN201, ANN202 (CUDA Tile reads annotations as part of the program)

import math

import cuda.tile as ct

ZERO = ct.PaddingMode.ZERO


def _attend(queries, k, v, where, block, state, limit, scale_log2, tile_n):
    """Add one block of keys to the running softmax. With no `limit`, every row sees all of it."""
    batch, kv_head = where
    row_max, row_sum, result = state
    tile_m, head_dim = queries.shape
    index, shape = (batch, block, kv_head, 0), (1, tile_n, 1, head_dim)
    keys = ct.load(k, index, shape, padding_mode=ZERO).reshape((tile_n, head_dim))
    scores = ct.mma(queries, keys.transpose(), ct.zeros((tile_m, tile_n), ct.float32))
    if limit is not None:
        positions = block * tile_n + ct.arange(tile_n, dtype=ct.int32)
        scores = ct.where(positions[None, :] < limit, scores, -math.inf)
    new_max = ct.maximum(row_max, ct.max(scores, 1, keepdims=True))
    base = ct.where(new_max == -math.inf, 0.0, new_max)  # no key seen yet
    weights = ct.exp2((scores - base) * scale_log2, flush_to_zero=True)
    shrink = ct.exp2((row_max - base) * scale_log2, flush_to_zero=True)
    values = ct.load(v, index, shape, padding_mode=ZERO)
    result = ct.mma(weights.astype(v.dtype), values.reshape((tile_n, head_dim)), result * shrink)
    return new_max, row_sum * shrink + ct.sum(weights, 1, keepdims=True), result


@ct.kernel
def tile_attention(
    q, k, v, out, scale_log2,
    HEAD_DIM: ct.Constant[int], CAUSAL: ct.Constant[bool],
    TILE_M: ct.Constant[int], TILE_N: ct.Constant[int],
):  # fmt: skip
    tile = ct.num_blocks(0) - 1 - ct.bid(0)  # under a causal mask, the longest first
    head, batch = ct.bid(1), ct.bid(2)
    seqlen_q, seqlen_k = ct.astype(q.shape[1], ct.int32), ct.astype(k.shape[1], ct.int32)
    where = batch, head // ct.astype(q.shape[2] // k.shape[2], ct.int32)
    index, shape = (batch, tile, head, 0), (1, TILE_M, 1, HEAD_DIM)
    queries = ct.load(q, index, shape, padding_mode=ZERO).reshape((TILE_M, HEAD_DIM))

    # A row sees the keys before its `limit`. The causal mask is aligned bottom-right.
    limit = ct.full((TILE_M, 1), seqlen_k, ct.int32)
    seen_by_all = seen_by_any = seqlen_k
    if CAUSAL:
        first = tile * TILE_M + 1 + seqlen_k - seqlen_q
        limit = ct.minimum(limit, first + ct.arange(TILE_M, dtype=ct.int32)[:, None])
        seen_by_all, seen_by_any = max(first, 0), max(min(first + TILE_M - 1, seqlen_k), 0)

    state = (
        ct.full((TILE_M, 1), -math.inf, ct.float32),
        ct.zeros((TILE_M, 1), ct.float32),
        ct.zeros((TILE_M, HEAD_DIM), ct.float32),
    )
    whole = seen_by_all // TILE_N
    for block in range(whole):
        state = _attend(queries, k, v, where, block, state, None, scale_log2, TILE_N)
    for block in range(whole, ct.cdiv(seen_by_any, TILE_N)):
        state = _attend(queries, k, v, where, block, state, limit, scale_log2, TILE_N)

    _, row_sum, result = state
    result *= 1 / ct.where(row_sum == 0, 1.0, row_sum)  # a row with no keys gives 0
    ct.store(out, index, result.astype(out.dtype).reshape(shape))
