"""Paired timing: every contender once a round, in a new random order each round."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from fa4opt.device.messages import Regime, Timings
from fa4opt.worker.graphs import as_graph
from fa4opt.worker.telemetry import Monitor, Reading, mean_watts

BURST_MS = 12
PAUSE_S = 0.05
SHORT_SHARE = 1 / 3  # of a burst and of its pause, so that the card is as busy as in whole bursts
MAX_LAUNCHES = 500  # in one graph
BRIEF_MS, BRIEF_LAUNCHES, BRIEF_ROUNDS = 2, 40, 4
SUSTAINED_WARM_UP_MS = 600
SUSTAINED_MS = 200
ENERGY_MS = 1500
ENERGY_POLL_S = 0.002
# Work ahead of the start event, so that the time to submit the graph is not counted.
LEAD_IN_CYCLES = 200_000

Run = Callable[[], object]
Watch = Callable[[int], AbstractContextManager[None]]


def time_paired(
    runs: Sequence[Run], rounds: int, regime: Regime, monitor: Monitor, watch: Watch | None = None
) -> Timings:
    """`watch(index)` surrounds each of a contender's samples."""
    # Equal launch counts put every contender in the same power regime.
    each_ms = min(single_ms(run) for run in runs)
    share = SHORT_SHARE if regime == "short" else 1
    launches = max(1, min(MAX_LAUNCHES, round(share * BURST_MS / each_ms)))
    graphs = [as_graph(run, launches) for run in runs]
    for graph in graphs:
        graph.replay()

    def replays_in(ms: float) -> int:
        return max(1, round(ms / (launches * each_ms)))

    replays = replays_in(SUSTAINED_MS) if regime == "sustained" else 1
    if regime == "sustained":
        _elapsed_ms(graphs[0].replay, replays_in(SUSTAINED_WARM_UP_MS))
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for index in random.sample(range(len(runs)), len(runs)):
            with watch(index) if watch else nullcontext():
                if regime != "sustained":
                    torch.cuda.synchronize()
                    time.sleep(share * PAUSE_S)
                ms = _elapsed_ms(graphs[index].replay, replays, monitor.read) / (replays * launches)
            samples[index].append(float(f"{ms:.6g}"))
    return Timings(ms=tuple(map(tuple, samples)), telemetry=monitor.take())


def time_briefly(runs: Sequence[Run]) -> list[float]:
    """The milliseconds of each, just well enough to choose the fastest."""
    counts = [max(2, min(BRIEF_LAUNCHES, round(BRIEF_MS / single_ms(run)))) for run in runs]
    graphs = [as_graph(run, count) for run, count in zip(runs, counts, strict=True)]
    best = [math.inf] * len(runs)
    for _ in range(BRIEF_ROUNDS):
        for index in random.sample(range(len(runs)), len(runs)):
            time.sleep(BRIEF_MS / 1000)
            best[index] = min(best[index], _elapsed_ms(graphs[index].replay, 1) / counts[index])
    return best


def joules_per_launch(run: Run, monitor: Monitor) -> float | None:
    """Under sustained load, for the whole card. None where it has no energy counter."""
    if monitor.millijoules() is None:
        return None
    each_ms = single_ms(run)
    launches = max(1, min(MAX_LAUNCHES, round(BURST_MS / each_ms)))
    graph, graph_ms = as_graph(run, launches), launches * each_ms
    _elapsed_ms(graph.replay, max(1, round(SUSTAINED_WARM_UP_MS / graph_ms)))
    readings: list[Reading] = []

    def poll() -> None:
        while not torch.cuda.current_stream().query():
            readings.append((time.perf_counter(), monitor.millijoules()))
            time.sleep(ENERGY_POLL_S)

    replays = max(1, round(ENERGY_MS / graph_ms))
    seconds = _elapsed_ms(graph.replay, replays, poll) / 1000 / (replays * launches)
    watts = mean_watts(readings)
    return watts and float(f"{watts * seconds:.4g}")


def single_ms(run: Run) -> float:
    run()  # the first launch loads the code
    return max(1e-3, _elapsed_ms(run, 1))


def _elapsed_ms(run: Run, times: int, meanwhile: Run = lambda: None) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(LEAD_IN_CYCLES)
    start.record()
    for _ in range(times):
        run()
    end.record()
    meanwhile()
    end.synchronize()
    return start.elapsed_time(end)
