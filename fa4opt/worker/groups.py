"""Timing of many variants that are compared only within small groups."""

import random
from collections.abc import Callable, Sequence

import torch

from fa4opt.worker.graphs import as_graph

MAX_LAUNCHES = 100  # in one graph
LEAD_IN_CYCLES = 50_000  # so that the time to submit a graph is not counted
SETTLE_MS = 150  # those first launches had no pauses, and may have met the power cap
CYCLES_PER_MS = 1_700_000  # roughly; it only sets the length of a pause

Run = Callable[[], object]


def time_groups(
    groups: Sequence[Sequence[Run]], rounds: int, sample_ms: float, rest: float
) -> list[list[list[float]]]:
    """Milliseconds by group, member and round. A group's members run one after another, in a new
    order each round, so that they share the card's clock and temperature."""
    runs = list(dict.fromkeys(run for group in groups for run in group))
    for run in runs:
        run()  # the first launch loads the code
    (single_ms,) = _times([runs[0]], LEAD_IN_CYCLES * 10)
    launches = max(1, min(MAX_LAUNCHES, round(sample_ms / single_ms)))
    replays = {run: as_graph(run, launches, shared=True).replay for run in runs}
    pause = LEAD_IN_CYCLES + round(rest * launches * single_ms * CYCLES_PER_MS)
    for replay in replays.values():
        replay()  # the first replay uploads the graph
    torch.cuda._sleep(round(rest * SETTLE_MS * CYCLES_PER_MS))
    samples: list[list[list[float]]] = [[[] for _ in group] for group in groups]
    for _ in range(rounds):
        order = [
            (group, member)
            for group in random.sample(range(len(groups)), len(groups))
            for member in random.sample(range(len(groups[group])), len(groups[group]))
        ]
        # The first sample of a round finds the card rested, and is left out.
        calls = [replays[runs[0]], *(replays[groups[group][member]] for group, member in order)]
        for (group, member), ms in zip(order, _times(calls, pause)[1:], strict=True):
            samples[group][member].append(ms / launches)
    return samples


def _times(calls: Sequence[Run], pause: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
    for call, (start, end) in zip(calls, events, strict=True):
        torch.cuda._sleep(pause)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]
