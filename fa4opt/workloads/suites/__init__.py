"""The suites that ship with fa4opt. The tables in this folder have a name for each row."""

import csv
import re
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import bundled
from fa4opt.variants.store import NAME, file_of, has_file
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.dense import parse_shape
from fa4opt.workloads.mix import Mix
from fa4opt.workloads.ragged import parse_batch
from fa4opt.workloads.requests import starts_with_requests

CORE_SUITE = (
    "b32s1024",
    "b8s4096",
    "b8s8192",
    "b1s32768",
    "b32s1024-causal",
    "b2s2048-causal",
    "b8s4096-causal",
    "b8s8192-causal",
    "b4s2048h32kv8-causal",
    "b4s8192h32d64",
    "b16s2048h32d64-causal",
    "b4s8192h8d256-causal",
)
# These show how far a backward kernel's tuning carries, so they must never be tuned.
BACKWARD_UNTUNED = (
    "b2s16384h32kv8-causal-bwd",
    "b4s6144h24d64-causal-bwd",
    "b2s5120h16d256-bwd",
    "b12s1536h20-bwd",
    "16x256..8192-h32kv8-bwd",
    "48x128..2048-h16d64-noncausal-bwd",
)
_LISTS = {
    "core": CORE_SUITE,
    "backward": tuple(f"{shape}-bwd" for shape in CORE_SUITE),
    "backward-deterministic": tuple(f"{shape}-bwd-deterministic" for shape in CORE_SUITE),
    "backward-untuned": BACKWARD_UNTUNED,
    "fp8-core": tuple(f"{shape}-fp8" for shape in CORE_SUITE),
}
_NAMED = ("serving", "model", "edge", "invariant", "latent", "fp8")
# The shape for each file in examples/variants.
VARIANTS = {
    "causal": "b2s8192",
    "documents": "b2s16384",
    "prefix": "b2s8192",
    "alibi": "b2s8192",
    "relative": "b4s4096d64",
    "window": "b4s8192",
    "neighbours": "b1s16384",
    "blocks": "b1s32768",
}
_VARIED = {"variants": "", "variants-backward": "-bwd"}
SUITES = (*_LISTS, *_NAMED, *_VARIED)


def read_suite(suite: str) -> Mix:
    mix = Mix()
    for text in _LISTS.get(suite, ()):
        mix.add(_parsed(text))
    for name, row in _rows(suite).items() if suite in _NAMED else ():
        mix.add(row, name=name)
    for name, shape in VARIANTS.items() if suite in _VARIED else ():
        from fa4opt.workloads.variants import with_variant

        file = bundled("examples") / "variants" / f"{name}.py"
        mix.add(with_variant([parse_shape(shape + _VARIED[suite])], file)[0], name=name)
    return mix


def _parsed(text: str) -> Attention:
    return parse_batch(text) if starts_with_requests(text) else parse_shape(text)


def _rows(suite: str) -> dict[str, Attention]:
    if suite == "fp8":
        return {name: row for name, row in _rows("model").items() if row.dtype == "fp8"}
    if suite == "invariant":
        rows = _rows("serving").items()
        return {f"{name}-invariant": replace(row, batch_invariant=True) for name, row in rows}
    table = Path(__file__).with_name(f"{suite}.csv").read_text("utf-8").splitlines()
    return {row["name"]: _parsed(row["shape"]) for row in csv.DictReader(table)}


@cache
def named_rows() -> dict[str, Attention]:
    return {name: row for suite in _NAMED for name, row in _rows(suite).items()}


def row_named(name: str) -> Attention | None:
    """Raises `BadInput` for what looks like a mistake in a name."""
    if name in SUITES:
        raise BadInput(f"{name} is a whole suite, which --shapes takes")
    if name not in named_rows() and (close := get_close_matches(name, named_rows(), 3, 0.65)):
        raise BadInput(f"no suite has a row named {name!r}. Did you mean {' or '.join(close)}?")
    return named_rows().get(name)


def name_of(key: str) -> str | None:
    """The name of the suite's row that has this key, if there is one, or of its variant's file."""
    if (variant := re.search(f"-variant({NAME})$", key)) and has_file(variant[1]):
        return file_of(variant[1]).path.stem
    return next((name for name, each in named_rows().items() if each.key == key), None)


def title_of(key: str) -> str:
    """For headings: a workload's key, after its name if it has one."""
    return f"{name} ({key})" if (name := name_of(key)) else key
