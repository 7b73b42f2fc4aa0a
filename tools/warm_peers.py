"""Compiles the peers' kernels side by side, so that `bench` does not wait for each in turn.

    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1 python tools/warm_peers.py serving model

It needs a GPU. Upstream keeps its compiles only under that variable, which `bench` needs too.
"""

import argparse
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import MODES
from fa4opt.worker.peers.modes import Mode
from fa4opt.workloads import parse_workload
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.families import family_of
from fa4opt.workloads.lists import read_mix


def modes(peer: str, workload: Attention) -> list[Mode]:
    return (
        MODES[peer](workload)
        if peer in MODES.keys() & family_of(workload).peers_of(workload)
        else []
    )


def compiles(peer: str, workload: Attention) -> Iterator[tuple[object, tuple[str, str, int]]]:
    """What each mode's compile depends on, and the task that makes it."""
    features: tuple[object, ...] = workload.dtype, workload.head_dim, workload.head_dim_v
    features += (workload.softcap, workload.sinks, bool(workload.window), workload.backward)
    if peer == "upstream":
        features += (type(workload), workload.group, workload.causal, workload.page_size)
        features += (workload.lse, workload.max_queries > MAX_DECODE_QUERIES)
    try:
        for index, mode in enumerate(modes(peer, workload)):
            yield (peer, mode.name, features), (peer, workload.key, index)
    except RunFailed:
        return


def warm(task: tuple[str, str, int]) -> str:
    peer, key, index = task
    workload = parse_workload(key)
    assert isinstance(workload, Attention)
    mode, problem = modes(peer, workload)[index], workload.target_case().problem(0, "cuda")
    try:
        mode.prepare(problem)(*problem.inputs)
    except Exception as error:
        return f"{mode.label} fails on {key}: {error!r:.300}"
    return f"{mode.label} is ready for {key}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", type=Path, help="suites, or files of shapes")
    parser.add_argument("--peers", default="flashinfer,upstream")
    parser.add_argument("--jobs", type=int, default=min(12, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    workloads = [each.target_case().workload for each in read_mix([], options.shapes).workloads]
    tasks = {
        depends_on: task
        for peer in options.peers.split(",")
        for workload in workloads
        if isinstance(workload, Attention)
        for depends_on, task in compiles(peer, workload)
    }
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for line in pool.map(warm, tasks.values()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
