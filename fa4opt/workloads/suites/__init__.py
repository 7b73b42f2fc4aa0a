"""The suites that ship with fa4opt. The tables in this folder have a name for each row."""

from difflib import get_close_matches
from functools import cache
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.mix import Mix
from fa4opt.workloads.requests import starts_with_requests
from fa4opt.workloads.table import parse_table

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
_TABLES = ("serving", "model")
SUITES = ("core", *_TABLES, *(name for name in _LISTS if name != "core"), "fp8")


def read_suite(suite: str) -> Mix:
    if suite in _TABLES:
        table = Path(__file__).with_name(f"{suite}.csv")
        return parse_table(table.read_text("utf-8"), f"the {suite} suite")
    if suite == "fp8":
        header, *rows = Path(__file__).with_name("model.csv").read_text("utf-8").splitlines()
        return parse_table(
            "\n".join([header, *(row for row in rows if ",fp8," in row)]), "the fp8 suite"
        )
    mix = Mix()
    for shape in _LISTS[suite]:
        mix.add(parse_workload(shape))
    return mix


@cache
def named_rows() -> dict[str, Workload]:
    mixes = [*map(read_suite, _TABLES)]
    return {mix.names[each]: each for mix in mixes for each in mix.workloads if each in mix.names}


def row_named(name: str) -> Workload | None:
    """Raises `BadInput` for what looks like a mistake in a name."""
    if name in SUITES:
        raise BadInput(f"{name} is a whole suite, which --shapes takes")
    if name not in named_rows() and (close := get_close_matches(name, named_rows(), 3, 0.65)):
        raise BadInput(f"no suite has a row named {name!r}. Did you mean {' or '.join(close)}?")
    return named_rows().get(name)


def name_of(key: str) -> str | None:
    """The name of the suite's row that has this key, if there is one."""
    rows = named_rows() if starts_with_requests(key) else {}
    return next((name for name, each in rows.items() if each.key == key), None)


def title_of(key: str) -> str:
    """For headings: a workload's key, after its name if it has one."""
    return f"{name} ({key})" if (name := name_of(key)) else key
