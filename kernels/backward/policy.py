"""What the host works out from the knobs that are arguments, and from the sizes of a call."""

from collections.abc import Mapping
from typing import NamedTuple

from ..lib.hardware import ceil_div
from .parts import Split, split_all, split_last_wave
from .plan import TILE_KEYS, Chunks

ARGUMENTS = ("team_tiles", "last_tiles", "least_tiles", "split_last_wave", "ahead_tiles")


class Policy(NamedTuple):
    split: Split
    lead: int  # the KV heads, over all requests, whose statistics the first launch works out
    prepared: tuple[int, int]  # the same as query heads, and the chunks of each


def policy_of(
    plan: Chunks, knobs: Mapping[str, int], ctas: int, window: int, *sizes: int
) -> Policy:
    """`rows` and `keys` are a dense request's, or all those of a packed batch."""
    requests, rows, heads, keys, kv_heads = sizes
    blocks, group = ceil_div(keys, TILE_KEYS), heads // kv_heads
    tiles = kv_heads * (keys // TILE_KEYS + requests if plan.packed else requests * blocks)
    length = rows // max(1, requests) if plan.packed else rows
    queries = min(length, window or length) * group
    if knobs["split_last_wave"]:
        split = split_last_wave(tiles, queries, ctas)
    else:
        split = split_all(tiles, queries, knobs["least_tiles"])

    lead = requests * kv_heads
    if knobs["ahead_tiles"] and rows and keys:
        team = max(1, knobs["team_tiles"] // blocks)
        apart = team * (1 + ceil_div(knobs["ahead_tiles"], team * blocks))
        lead = min(lead, max(apart, knobs["last_tiles"] // blocks))
    first_requests = ceil_div(lead, kv_heads)
    prepared = min(lead, kv_heads) * group, plan.head_chunks(first_requests, rows)
    return Policy(split, min(lead, kv_heads) * first_requests, prepared)
