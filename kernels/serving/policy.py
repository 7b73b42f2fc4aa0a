"""The knobs that are arguments of the launch, so that trying a value costs no compile."""

import math
from typing import Any, NamedTuple

NEVER = 2**30


class Policy(NamedTuple):
    """Each field is an `int` on the host, and an `Int32` on the device."""

    team: Any  # KV heads whose decode shares neighbouring CTAs read side by side; a power of two
    item_blocks: Any  # what starting a tile counts for in a share
    least_blocks: Any  # in a decode share
    merge_rows: Any  # the most rows of pieces that one warpgroup merges alone
    # The rest is for batches that have tiles.
    most_blocks: Any  # in a decode share; 0 gives each CTA that starts on them just one
    share_ctas: Any  # the most CTAs that start on decode shares
    share_percent: Any  # the time of a decode block, over that of a tile's
    l2_keys: Any  # in the heads whose tiles run together
    lead_blocks: Any  # left to load when K's loader asks for the next item
    split_tiles: Any  # a batch with this many tiles has none split
    split_prefix: Any  # the least keys for each query, in a request whose tiles are split
    split_blocks: Any  # the least that splitting them must save
    split_percent: Any  # the same, as a part of the launch
    split_team: Any  # the most split tiles that neighbouring CTAs read side by side
    least_split_blocks: Any  # in a share of split tiles

    @staticmethod
    def of(knobs: dict[str, Any], kv_heads: int, key_bytes: int, sms: int) -> "Policy":
        def blocks(name: str, least: int = 1) -> int:
            return int(max(least, knobs[name] // knobs["tile_n"]))

        return Policy(
            team=math.gcd(knobs["head_team"], kv_heads) if sms >= 8 else 1,
            item_blocks=blocks("item_keys", least=0),
            least_blocks=blocks("least_share_keys"),
            merge_rows=knobs["merge_rows"] or NEVER,
            most_blocks=knobs["share_keys"] and blocks("share_keys"),
            share_ctas=min(sms - 1, sms * knobs["share_sms"] // 100),
            share_percent=knobs["share_cost"],
            l2_keys=knobs["l2_group_mb"] * 2**20 // key_bytes,
            lead_blocks=blocks("lead_keys"),
            split_tiles=int(sms * knobs["split_waves"]),
            split_prefix=knobs["split_prefix"],
            split_blocks=blocks("split_keys"),
            split_percent=knobs["split_percent"],
            split_team=knobs["split_team"],
            least_split_blocks=blocks("least_piece_keys"),
        )
