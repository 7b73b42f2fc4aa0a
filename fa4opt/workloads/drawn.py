"""`random:N[:SEED]`: workloads from all that the bundled kernels support, for finding cliffs.

Common values are likelier than rare ones. A seed's first workloads are the same whatever N is.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from random import Random
from typing import TypeVar

from fa4opt.core.errors import BadInput
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import Features
from fa4opt.workloads.mix import Mix
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import Request, parse_requests

T = TypeVar("T")

MAX_DRAWN = 10_000
MAX_FLOOR_US, MAX_TENSOR_BYTES = 5000, 2 * 10**9  # so that each fits a card, and is timed quickly
_BACKWARD_SHARE = {None: 0.25, "-forward": 0, "-backward": 1}
_NAME = re.compile(r"random(-forward|-backward)?:([0-9]{1,9})(?::([0-9]{1,18}))?")

_GROUPS = {1: 5, 2: 2, 3: 1, 4: 5, 5: 1, 6: 1, 7: 2, 8: 4, 12: 1, 16: 2}
_KV_HEADS = {1: 2, 2: 2, 4: 3, 8: 5, 12: 1, 16: 2, 32: 1}
_HEAD_SIZES = {(128, 128): 12, (64, 64): 6, (256, 256): 3, (192, 128): 1}
_HEAD_SIZES |= {(size, size): 1 for size in (32, 80, 96, 192)}


def names_a_draw(word: str) -> bool:
    return re.match(r"random(-\w+)?(:|$)", word) is not None


def read_draw(word: str) -> Mix:
    if not (named := _NAME.fullmatch(word)) or not 0 < int(named[2]) <= MAX_DRAWN:
        raise BadInput(
            f"cannot read {word[:60]!r}. Write random:N or random:N:SEED, with N from 1 to "
            f"{MAX_DRAWN:,}. random-forward and random-backward draw only one pass."
        )
    chance, mix = Random(int(named[3] or 0)), Mix()
    while len(mix.calls) < int(named[2]):
        draw = _training if chance.random() < _BACKWARD_SHARE[named[1]] else _forward
        while not _is_moderate(workload := draw(chance)) or workload in mix.calls:
            pass
        mix.add(workload)
    return mix


def _is_moderate(workload: Attention) -> bool:
    rows = workload.total_keys * workload.kv_heads + workload.total_queries * workload.heads
    return workload.floor_us <= MAX_FLOOR_US and 4 * rows * workload.head_dim <= MAX_TENSOR_BYTES


def _forward(chance: Random) -> Attention:
    features = _features(chance)
    kind = _one(chance, {"dense": 3, "packed": 2, "decode": 4, "draft": 1, "turns": 2, "mixed": 4})
    if chance.random() < 0.12:
        features = replace(features, dtype="fp8", wide_queries=chance.random() < 0.25)
    if kind == "dense":
        return _dense(chance, features)
    if kind == "packed":
        return Batch.of(features, _requests(chance, 200, None, 16, 16384))
    pages = _one(chance, {16: 8, 1: 2, 32: 1, 64: 2, 128: 1, 256: 1})
    features = replace(features, causal=True, page_size=pages)
    if kind == "decode":
        requests = _requests(chance, 512, 1, 32, 131072)
    elif kind == "draft":
        requests = _requests(chance, 128, chance.randint(2, 16), 256, 65536)
    elif kind == "turns":
        requests = _requests(chance, 16, queries := _size(chance, 17, 4096), queries, 131072)
    else:
        requests = _requests(chance, 3, queries := _size(chance, 32, 4096), queries, 32768)
        requests += _requests(chance, 256, 1, 64, 32768)
    return Batch.of(features, requests)


def _training(chance: Random) -> Attention:
    features = replace(_features(chance), backward=True, deterministic=chance.random() < 0.15)
    if chance.random() < 0.6:
        return _dense(chance, features)
    return Batch.of(features, _requests(chance, 128, None, 32, 16384))


def _features(chance: Random) -> Features:
    while (kv_heads := _one(chance, _KV_HEADS)) * (group := _one(chance, _GROUPS)) > 128:
        pass
    head_dim, head_dim_v = _one(chance, _HEAD_SIZES)
    window = _one(chance, {0: 20, 128: 1, 512: 1, 1024: 1, 4096: 1})
    return Features(
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dtype=_one(chance, {"bf16": 5, "fp16": 1}),
        causal=bool(window) or chance.random() < 0.7,
        window=window,
        sinks=chance.random() < 0.06,
        softcap=_one(chance, {0.0: 15, 50.0: 1}),
    )


def _dense(chance: Random, features: Features) -> Shape:
    keys = _size(chance, 128, 32768)
    keys -= keys % _one(chance, {128: 2, 1: 1})
    queries = keys if chance.random() < 0.85 else _size(chance, 32, keys)
    return Shape.of(features, _size(chance, 1, 64), queries, keys)


def _requests(
    chance: Random, most: int, queries: int | None, shortest: int, longest: int
) -> tuple[Request, ...]:
    count = _size(chance, 1, most)
    low, high = sorted(_size(chance, shortest, longest) for _ in range(2))
    keys = f"{low}..{high}" if count > 1 else high
    return parse_requests(f"{count}x{queries}over{keys}" if queries else f"{count}x{keys}")


def _size(chance: Random, least: int, most: int) -> int:
    """Each octave is as likely as another."""
    return min(most, math.floor(least * ((most + 1) / least) ** chance.random()))


def _one(chance: Random, odds: Mapping[T, int]) -> T:
    return chance.choices(list(odds), list(odds.values()))[0]
