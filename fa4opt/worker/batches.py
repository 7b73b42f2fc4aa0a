"""Quick timing of a few variants on many batches. All of it is queued, and then awaited once."""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from fa4opt.device.messages import Timings
from fa4opt.worker.gate import Launcher
from fa4opt.worker.graphs import as_graph
from fa4opt.worker.rotation import Rotation
from fa4opt.worker.telemetry import Monitor
from fa4opt.worker.timing import single_ms
from fa4opt.workloads import Problem
from fa4opt.workloads.attention import Attention

SAMPLE_MS = 2.4  # of one variant on all the batches
LEAST_MS = 0.5  # on one batch, which is a thousand steps of an event's timer
MAX_LAUNCHES = 32  # in one graph
KEPT_GRAPHS = 6  # for each batch
FLUSH_BYTES = 128 * 2**20  # over twice L2
CYCLES_PER_MS = 2_000_000
HEAD_START_MS = 0.5  # for the host, which then stays ahead of the card as a rule
ATTEMPTS = 4  # at one sample
WARM_UP_MS, SUSTAINED_MS = 250, 20
DISTURBED, RETAKES = 1.06, 2  # a sample this much over its like is taken again, so many times


class Cell(NamedTuple):
    batch: int
    variant: int
    round: int


@dataclass
class TimedBatch:
    """A batch's inputs, and the graphs of the variants that ran on it last."""

    workload: Attention
    problem: Problem
    launches: int = 0  # in each graph; the first variant to run decides
    ms: float = 0  # that those take, roughly
    _graphs: dict[Hashable, torch.cuda.CUDAGraph] = field(default_factory=dict)

    def graph(self, key: Hashable, launch: Launcher, ms: float) -> torch.cuda.CUDAGraph:
        if (graph := self._graphs.pop(key, None)) is None:
            run = partial(launch, *self.problem.arguments)
            if self.launches:
                run()  # loads the code, which cannot be done in a capture
            else:
                each = single_ms(run)
                self.launches = max(1, min(MAX_LAUNCHES, round(ms / each)))
                self.ms = self.launches * each
                self._rotation = Rotation(self.workload, self.problem, self.launches)
            runner = self._rotation.runner(launch, self.problem.arguments)
            graph = as_graph(runner, self.launches, shared=True)
            graph.replay()
        self._graphs[key] = graph
        if len(self._graphs) > KEPT_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph


def _sample(
    graph: torch.cuda.CUDAGraph, replays: int, rest_ms: float, ballast: torch.Tensor
) -> tuple[torch.cuda.Event, ...]:
    """Its start and end. If the card reached the start before the host had queued the work, as when
    compilers take every core, the sample holds a wait for the host and is taken again."""
    for attempt in range(ATTEMPTS):
        if ms := rest_ms + attempt * HEAD_START_MS:
            torch.cuda._sleep(int(ms * CYCLES_PER_MS))
        ballast.sum()  # reading leaves no lines to be written back
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        if replays > 1 or not start.query():
            break
    return start, end


def time_batches(
    variants: Mapping[Hashable, Callable[[Attention], Launcher]],
    batches: Sequence[TimedBatch],
    rounds: int,
    sustained: bool,
    monitor: Monitor,
) -> list[Timings]:
    """By batch. In each round, every variant has a sample on every batch, and finds L2 cold.

    After arithmetic the card rests for as long, which keeps it under its power cap. A `sustained`
    load has no rests."""
    burst_ms = max(LEAST_MS, SAMPLE_MS / len(batches))
    graphs = [
        [batch.graph(key, bind(batch.workload), burst_ms) for key, bind in variants.items()]
        for batch in batches
    ]
    round_ms = sum(batch.ms for batch in batches)
    replays = max(1, round(SUSTAINED_MS / round_ms)) if sustained else 1
    ballast = torch.empty(FLUSH_BYTES // 4, device=batches[0].problem.inputs[0].device)
    torch.cuda._sleep(int(HEAD_START_MS * CYCLES_PER_MS))
    for _ in range(round(WARM_UP_MS / round_ms) if sustained else 0):
        for row in graphs:
            row[0].replay()

    def take(cells: Sequence[Cell]) -> dict[Cell, float]:
        spans = {}
        for cell in cells:
            batch = batches[cell.batch]
            rest_ms = 0 if sustained or batch.workload.memory_bound else batch.ms
            spans[cell] = _sample(graphs[cell.batch][cell.variant], replays, rest_ms, ballast)
        monitor.read()
        torch.cuda.synchronize()
        return {cell: start.elapsed_time(end) for cell, (start, end) in spans.items()}

    count = len(variants)
    turns = product(range(rounds), range(len(batches)))
    ms = take([Cell(b, v, r) for r, b in turns for v in random.sample(range(count), count)])
    for _ in range(0 if sustained else RETAKES):
        if cells := _disturbed(ms):
            torch.cuda._sleep(int(HEAD_START_MS * CYCLES_PER_MS))
            ms |= take(cells)
    telemetry = monitor.take()

    def per_launch(batch: int, variant: int) -> tuple[float, ...]:
        launches = replays * batches[batch].launches
        return tuple(float(f"{ms[Cell(batch, variant, r)] / launches:.6g}") for r in range(rounds))

    return [
        Timings(ms=tuple(per_launch(batch, v) for v in range(count)), telemetry=telemetry)
        for batch in range(len(batches))
    ]


def _disturbed(ms: Mapping[Cell, float]) -> list[Cell]:
    """If another process has a turn on the card, a sample holds the wait."""
    least: dict[tuple[int, int], float] = {}
    for cell, each in ms.items():
        least[cell[:2]] = min(each, least.get(cell[:2], each))
    return [cell for cell, each in ms.items() if each > DISTURBED * least[cell[:2]]]
