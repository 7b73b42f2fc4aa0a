"""Tunes a load on the first half of its requests, and times it on batches from the second half.

    python -m tools.load_study OLD CONFIG TRAFFIC OUT --time 5m

OLD is an earlier checkout. Its defaults, this checkout's defaults and the tuned configs each run in
a process of their own, through the function that vLLM calls, and take turns on one card.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from fa4opt.core.stats import Samples, compare
from fa4opt.device.card_lock import CardLock
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import Coverage
from fa4opt.workloads.models import Model
from fa4opt.workloads.traffic import Traffic

HERE = Path(__file__).resolve().parent.parent
ROUNDS = 6
MOST_GAP = 0.02  # between two sides' outputs, as a share of their norm


class Side:
    """A checkout with a file of tuned configs, in `timed_calls.py`."""

    def __init__(self, checkout: Path, tuned: Path) -> None:
        paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, str(HERE / "tools" / "timed_calls.py")],
            env=os.environ | {"PYTHONPATH": paths, "FA4OPT_TUNED": str(tuned)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, *words: Any) -> None:
        print(json.dumps(words), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())

    def ask(self, *words: Any) -> Any:
        self.send(*words)
        return self.answer()


def halves(traffic: Path, out: Path) -> list[Path]:
    lines = traffic.read_text().splitlines(keepends=True)
    header, rows = ([], lines) if lines[0].startswith("{") else (lines[:1], lines[1:])
    paths = [out / f"{name}{traffic.suffix}" for name in ("first-half", "second-half")]
    for path, part in zip(paths, (rows[: len(rows) // 2], rows[len(rows) // 2 :]), strict=True):
        path.write_text("".join(header + part))
    return paths


def tune(options: argparse.Namespace, traffic: Path) -> dict[str, Any]:
    command = ["search", "--model", options.config, "--tp", options.tp, "--traffic", traffic]
    command += ["--max-batched-tokens", options.max_batched_tokens]
    command += ["--time", options.time, "--out", options.out / "run", "--no-peers", "--json"]
    command += ["--jobs", options.jobs] if options.jobs else []
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "fa4opt", *map(str, command)],
        env=os.environ | {"FA4OPT_TUNED": str(options.out / "tuned.json")},
        stdout=subprocess.PIPE,
        check=True,
    )
    found, fields = json.loads(done.stdout), ("name", "share", "speedup", "worst", "saved")
    changes = {each["shape"]: each["changes"] for each in found["results"]}
    return {
        "seconds": round(time.monotonic() - start),
        "trials": sum(each["trials"] for each in found["results"]),
        "load_speedup": found["load_speedup"],
        "classes": [
            {name: each[name] for name in fields} | {"changes": changes[each["shape"]]}
            for each in found["classes"]
            if each["shape"] in changes
        ],
    }


def time_sides(sides: dict[str, Side], held_out: Coverage) -> dict[str, Any]:
    with CardLock.of_card(0).alone():
        for side in sides.values():
            side.send("capture")
        loaded = {name: side.answer() for name, side in sides.items()}
        rounds: dict[str, list[list[float]]] = {name: [] for name in sides}
        for number in range(ROUNDS):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                rounds[name].append(sides[name].ask("time"))
    device, expected = loaded["old"]
    gap = max(
        _gap(ours, theirs)
        for _, outputs in loaded.values()
        for ours, theirs in zip(outputs, expected, strict=True)
    )
    if not gap < MOST_GAP:
        raise SystemExit(f"the sides' outputs differ by {gap:.1%}")
    by_class: defaultdict[str, list[int]] = defaultdict(list)
    for index, each in enumerate(held_out.covered):
        by_class[each.title].append(index)

    def totals(name: str, indexes: Any) -> tuple[float, ...]:
        return tuple(sum(held_out.covered[n].calls * ms[n] for n in indexes) for ms in rounds[name])

    def speedup(name: str, over: str) -> list[float]:
        every = range(len(held_out.covered))
        found = compare(Samples(ms=(totals(name, every), totals(over, every))))
        return [round(1 + pct / 100, 4) for pct in (found.low_pct, found.gain_pct, found.high_pct)]

    pairs = [("default", "old"), *([("tuned", "default"), ("tuned", "old")] * ("tuned" in sides))]
    return {
        "device": device,
        "batches": len(held_out.covered),
        "output_gap": round(gap, 5),
        "speedups": {f"{name} over {over}": speedup(name, over) for name, over in pairs},
        "ms_by_class": {
            title: {name: round(median(totals(name, indexes)), 2) for name in sides}
            for title, indexes in by_class.items()
        },
    }


def _gap(ours: list[float], theirs: list[float]) -> float:
    squares = sum((a - b) ** 2 for a, b in zip(ours, theirs, strict=True))
    return float((squares / sum(b * b for b in theirs)) ** 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "config", "traffic", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--max-batched-tokens", type=int, default=Traffic.max_batched_tokens)
    parser.add_argument("--jobs", type=int, help="of the search's compilers")
    parser.add_argument("--time", help="to search; with none, OUT/tuned.json is timed if it exists")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    first, second = halves(options.traffic, options.out)
    later = Traffic(second, options.max_batched_tokens)
    held_out = read_mix([], model=Model(options.config, options.tp, traffic=later))
    coverage, tuned = held_out.coverage(), options.out / "tuned.json"
    setups = {"old": (options.old, Path(os.devnull)), "default": (HERE, Path(os.devnull))}
    setups |= {"tuned": (HERE, tuned)} if options.time or tuned.exists() else {}
    path = options.out / "load.json"
    found = json.loads(path.read_text()) if path.exists() else {}

    def keep(**more: Any) -> None:
        found.update(more)
        path.write_text(json.dumps(found, indent=1) + "\n")
        print(json.dumps(more), flush=True)

    keep(model=json.loads(options.config.read_text()), tp=options.tp)
    keep(traffic=options.traffic.name, max_batched_tokens=options.max_batched_tokens)
    with ExitStack() as stack:
        sides = {name: Side(*setup) for name, setup in setups.items()}
        for side in sides.values():
            stack.enter_context(side.process)
        if options.time:
            keep(searches=[*found.get("searches", ()), tune(options, first)])
        for side in sides.values():
            side.send("build", [each.shape for each in coverage.covered])
        for side in sides.values():
            side.answer()
        keep(held_out=time_sides(sides, coverage))


if __name__ == "__main__":
    main()
