"""Tests `diff --shape` on the GPU: on small real changes, and on a kernel against itself.

    python tools/small_changes.py [ROOT]

Writes ROOT/experiments/small-changes.json.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fa4opt.commands.tracing import diff_change
from fa4opt.core.records import replacing
from fa4opt.trace.diff import Diff
from fa4opt.trace.paired import ROUNDS

# Each change has a phase that it must show in, which is known from what the knob does.
CHANGES = (
    ("b8s4096-causal", "tile_order=linear"),  # long tiles come last: idle at the end
    ("b32s1024-causal", "tile_order=linear"),
    ("b8s8192", "store_columns=0"),  # outside the loop: store
    ("b1s16384", "store_columns=0"),
    ("b8s4096-causal", "half_diagonal=off"),  # outside the loop: first and last block
)
SELF_DIFF_SHAPES = ("b2s2048-causal", "b8s4096-causal", "b32s1024", "b32s1024-causal") * 5


def marked(found: Diff) -> dict[str, Any]:
    """The interval in µs of each row that the diff calls changed."""
    rows = {row.name: row for row in found.scheduling}
    for role in found.roles:
        rows |= {f"{role.name}: {row.name}": row for row in role.phases}
        rows |= {f"{role.name}, outside the loop: {row.name}": row for row in role.boundary}
    return {name: row.interval_us for name, row in rows.items() if not row.within_noise}


def measure(shape: str, settings: Sequence[str] = (), rounds: int = ROUNDS) -> dict[str, Any]:
    found, _ = diff_change(shape, settings=settings, rounds=rounds, device="cuda")
    row = found.model_dump(include={"rounds", "delta_pct", "interval_pct", "within_noise"})
    row |= found.a.model_dump(include={"device", "time", "shape", "ms"})
    row |= {"settings": settings, "marked": marked(found)}
    print(to_json(row).decode(), flush=True)
    return row


def main(root: Path) -> None:
    rows = [measure(shape, [setting]) for shape, setting in CHANGES]
    rows += [measure(shape, rounds=8) for shape in SELF_DIFF_SHAPES]
    with replacing(root / "experiments" / "small-changes.json") as draft:
        draft.write_bytes(to_json({"diffs": rows}, indent=1) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
