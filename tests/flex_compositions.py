"""Seeded random masks and scores, put together from parts that users write."""

from random import Random

import torch

BATCH, HEADS, LONGEST = 2, 4, 700


def composition(seed, device):
    """A `score_mod` and a `mask_mod`, of which one may be None."""
    chance, generator = Random(seed), torch.Generator().manual_seed(seed)

    def table(*size):
        return torch.randn(size, generator=generator).to(device)

    kind = seed % 4
    score = _chained([_score(chance, table) for _ in range(chance.randint(1, 3))])
    return score if kind else None, _mask(chance, table, 2) if kind != 1 else None


def nearby(b, h, q, k):
    """Whole blocks pass its test of rows, or of columns, and some do so only for some heads."""
    return ((q // 256 - k // 256).abs() <= h % 2) & ((q % 256 - k % 256).abs() <= 150) & (k != 300)


def _chained(parts):
    def score_mod(score, b, h, q, k):
        for part in parts:
            score = part(score, b, h, q, k)
        return score

    return score_mod


def _score(chance, table):
    n, x = chance.randint(2, 90), chance.uniform(0.3, 2)
    slopes, by_key = table(HEADS).abs() / 50, table(BATCH, LONGEST)
    by_distance, whole = table(HEADS, 2 * LONGEST).bfloat16(), table(LONGEST, LONGEST)
    return chance.choice(
        [
            lambda s, b, h, q, k: s * x,
            lambda s, b, h, q, k: s + slopes[h] * (k - q),
            lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(),
            lambda s, b, h, q, k: s + by_key[b, k] - by_key[b, q],
            lambda s, b, h, q, k: s + by_distance[h, k - q + LONGEST],
            lambda s, b, h, q, k: s + by_distance[h, (q - k).clamp(-n, n)],
            lambda s, b, h, q, k: s + whole[q, k],
            lambda s, b, h, q, k: 3 * x * torch.tanh(s / (3 * x)),
            lambda s, b, h, q, k: s * torch.sigmoid(s) + torch.cos((q - k) / n),
            lambda s, b, h, q, k: torch.where((q + k + h) % n == 0, s / 2, s),
            lambda s, b, h, q, k: s * torch.log(2 + q // n) / (h + 1),
            lambda s, b, h, q, k: torch.sqrt(s * s + x) + s,
            lambda s, b, h, q, k: s + ((k - q) // n % 3) * x,
        ]
    )


def _mask(chance, table, depth):
    if depth and chance.random() < 0.7:
        one, other = (_mask(chance, table, depth - 1) for _ in range(2))
        return chance.choice(
            [
                lambda b, h, q, k: one(b, h, q, k) & other(b, h, q, k),
                lambda b, h, q, k: one(b, h, q, k) | other(b, h, q, k),
                lambda b, h, q, k: one(b, h, q, k) & ~other(b, h, q, k),
            ]
        )
    n, m = chance.randint(2, 300), chance.choice((32, 64, 128))
    ids, ends = (table(BATCH, LONGEST) > 2.4).cumsum(1), (table(BATCH).abs() * 300).int()
    chosen = table(HEADS, LONGEST // m + 1, LONGEST // m + 1) > 0.3
    return chance.choice(
        [
            lambda b, h, q, k: q >= k,
            lambda b, h, q, k: (q - k).abs() <= n,
            lambda b, h, q, k: q - k < n * (h + 1),
            lambda b, h, q, k: k < ends[b],
            lambda b, h, q, k: q // n == k // n,
            lambda b, h, q, k: (q - k) % (n % 7 + 2) == 0,
            lambda b, h, q, k: (k - q) // m >= -1,
            lambda b, h, q, k: q % m >= k % m,
            lambda b, h, q, k: ids[b, q] == ids[b, k],
            lambda b, h, q, k: chosen[h, q // m, k // m],
        ]
    )
