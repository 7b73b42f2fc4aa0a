"""Replays each recorded pool with each strategy over 30 seeds. Needs no GPU.

python tools/search_benchmark.py [POOL.json...]
"""

import sys
from pathlib import Path

from fa4opt.core.paths import bundled
from fa4opt.judge.pool import Grid, Pool, bundled_pools
from fa4opt.search.benchmark import STRATEGIES, score


def main(paths: list[str]) -> None:
    grids = [Grid.read(path) for path in sorted(bundled("experiments").glob("grids/*.json"))]
    held_out = {grid.shape for grid in grids if grid.held_out}
    pools = [Pool.read(Path(path)) for path in paths]
    pools = pools or [bundled_pools(grid.kernel)[grid.shape] for grid in grids]
    print("| Shape | Configs | With findings | Near the best |", " | ".join(STRATEGIES), "|")
    for found in map(score, sorted(pools, key=lambda pool: pool.shape in held_out)):
        name = found.shape + ", held out" * (found.shape in held_out)
        cells = [name, found.configs, found.with_findings, found.near_best]
        cells += (f"{trials:g}" for trials in found.median_trials.values())
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
