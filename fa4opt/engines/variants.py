"""The variants that a layer's arguments stand for, by the names that a recording can give them."""

import hashlib
from collections.abc import Sequence

from fa4opt.core.paths import cache_folder, record_file
from fa4opt.core.records import replacing
from fa4opt.variants import files
from fa4opt.variants.builtin import Variant

_ALIBI = """import torch

from fa4opt.flex import position

slopes = torch.tensor({slopes})


def score_mod(score, b, h, q_idx, kv_idx):
    return score + slopes[h] * (kv_idx - position(q_idx))
"""
_AROUND = """from fa4opt.flex import position


def mask_mod(b, h, q_idx, kv_idx):
    ahead = kv_idx - position(q_idx)
    return (ahead >= -{reach}) & (ahead <= {reach})
"""


def causal_alibi(slopes: Sequence[float]) -> str:
    source = _ALIBI.format(slopes=list(map(float, slopes)))
    return _named(Variant().with_alibi(0, by_request=False, causal=True), source)


def window_around(reach: int) -> str:
    return _named(Variant().within_window(reach, reach), _AROUND.format(reach=reach))


def _named(variant: Variant, source: str) -> str:
    """To gate and bundle a recorded shape, commands need a file that gives the same program."""
    if not record_file():
        return variant.name
    path = cache_folder() / "variants" / f"{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(source, "utf-8")
    return files.register(path)
