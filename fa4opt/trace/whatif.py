"""Measures what a delay in each phase of each role does to the whole launch."""

import math
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fa4opt.binary.delays import Delayed
from fa4opt.core.errors import RunFailed
from fa4opt.core.stats import CONFIDENCE
from fa4opt.device.messages import Variant
from fa4opt.trace.model import Trace
from fa4opt.trace.phases import Phases
from fa4opt.trace.probing import Subject
from fa4opt.trace.sensitivity import Phase, Point, WhatIf, fit

SHORTEST_CYCLES = 16
SAMPLE_MS = 1
FEWEST_ROUNDS, MOST_ROUNDS = 4, 9
FEWEST_COPIES = 5  # whose spread is worth knowing
# The pause before a sample of arithmetic, in samples. With none, an H100 at b8s8192 meets its power
# cap, and two samples differ by 1.4% instead of 0.06%.
REST = 2
MAD_TO_SIGMA = 1.4826
MEDIAN_SPREAD = 1.2533  # how much more a median varies than a mean

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Effort:
    shares: tuple[float, ...] = (0, 0.008, 0.03, 0.12, 0.5)  # of its role's time, in each delay
    least_share: float = 0.001  # of its role's time, that a phase and its wait must take
    seconds: float = 6  # of timing, which sets the number of rounds


FULL = Effort()
BRIEF = Effort(shares=(0.012, 0.04, 0.25), least_share=0.005, seconds=0.5)  # for an agent's loop
QUICK = Effort(shares=(0.04,), least_share=0.01, seconds=0.5)  # slopes, and little about slack


def measure(
    subject: Subject,
    trace: Trace,
    effort: Effort = FULL,
    keys: Collection[int] | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Trace:
    """`trace` is the subject's, and tells how often each phase runs. `keys` picks some spans."""
    began = time.monotonic()
    say("splicing delays")
    if trace.header.level == "grid":
        raise RunFailed(f"delays go at waits, and none of {subject.kernel}'s could be probed")
    every = Phases(subject.binary, trace)
    phases = [each for each in every.found if each.share + each.wait_share >= effort.least_share]
    if keys is not None:
        phases = [each for each in every.found if set(each.spans) & set(keys)]
    if not phases:
        raise RunFailed(f"{subject.kernel} has no phase that can take a delay")
    scratches = {each.offset: every.scratches[each.offset] for each in phases}
    delayed, whole_ms = Delayed(subject.binary, scratches), (trace.header.call or trace.header).ms
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        made = [_variants(subject, delayed, each, effort, Path(folder)) for each in phases]
        groups = [[variant for _, variant in each] for each in made]
        rest, sample_ms = 0 if trace.header.memory_bound else REST, max(SAMPLE_MS, whole_ms)
        round_ms = sum(map(len, groups)) * (1 + rest) * sample_ms
        rounds = min(MOST_ROUNDS, max(FEWEST_ROUNDS, round(1000 * effort.seconds / round_ms)))
        say(f"timing delays at {len(phases)} sites")
        gpu, workload = subject.gpu, subject.workload
        ms = gpu.time_groups(groups, workload, rounds, sample_ms, rest)
        same = gpu.same_outputs([group[-1] for group in groups], subject.plain, workload)
    logs = np.log(ms)  # by site, variant and round
    slower, margins = effects(logs[:, 2:] - logs[:, 1:2], logs[:, 0])
    splices, _ = effects(logs[:, 1:2] - logs[:, :1], logs[:, 0])
    running = min(1, int(trace.ctas["end_ns"].max()) / 1e6 / whole_ms)
    sites = []
    for index, (phase, variants) in enumerate(zip(phases, made, strict=True)):
        points = [
            Point(
                cycles=cycles,
                added_pct=round(100 * running * cycles / phase.period, 3),
                slower_pct=slower[index][number],
                margin_pct=margins[index][number],
            )
            for number, (cycles, _) in enumerate(variants[2:])
        ]
        sites.append(fit(phase, points, splices[index][0], same[index]))
    found = WhatIf(
        sites=tuple(sites),
        rounds=rounds,
        seconds=round(time.monotonic() - began, 1),
        stage_share=round(running, 4),
        left_out=tuple(every.left_out),
    )
    return trace.with_header(whatif=found)


def _variants(
    subject: Subject, delayed: Delayed, phase: Phase, effort: Effort, folder: Path
) -> list[tuple[int, Variant]]:
    """The binary as it ships, the control, and then each delay, with its cycles. The first is a
    copy too, since code that runs more often than the rest would be found in L2."""
    lengths, least = [0], SHORTEST_CYCLES
    for share in effort.shares:
        lengths.append(max(least, round(share * phase.period)) if share else 0)
        least = max(least, 2 * lengths[-1])
    variants, copies = [], [(0, subject.binary.cubin.data), *delayed.copies(phase.offset, lengths)]
    for number, (cycles, cubin) in enumerate(copies):
        (path := folder / f"{phase.offset:x}-{number}.cubin").write_bytes(cubin)
        variants.append((cycles, subject.plain.with_cubin(subject.stage, path)))
    return variants


def effects(ratios: Floats, copies: Floats) -> tuple[Sequence[list[float]], Sequence[list[float]]]:
    """Percentages and their margins, from log ratios by site, delay and round.

    A few rounds say little about their own spread, so each takes that of all the sites at its
    length, unless its own is larger. Copies of one binary also differ in a way that more rounds do
    not remove: by 0.2% at decode-small on an H200. `copies` has the log times of one for each site.
    """
    from scipy.special import ndtri, stdtrit

    sites, _, rounds = ratios.shape
    middles, level = np.median(ratios, axis=2), 1 - (1 - CONFIDENCE) / (2 * sites)
    apart = np.abs(ratios[..., :, None] - ratios[..., None, :])[..., *np.triu_indices(rounds, 1)]
    spread = np.maximum(np.median(apart, axis=2), np.median(apart, axis=(0, 2)))
    margins = ndtri(level) * MEDIAN_SPREAD * MAD_TO_SIGMA * spread / math.sqrt(2 * rounds)
    if sites >= FEWEST_COPIES:
        each = np.median(copies - np.median(copies, axis=0), axis=1)
        margins = np.maximum(margins, stdtrit(sites - 1, level) * math.sqrt(2) * each.std(ddof=1))
    margins *= np.exp(middles)
    return (100 * np.expm1(middles)).round(3).tolist(), (100 * margins).round(3).tolist()
