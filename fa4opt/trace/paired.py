"""Records two variants in shuffled rounds, so that a small change shows in its own phase."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from fa4opt.binary.splice import obstacle
from fa4opt.core.errors import RunFailed
from fa4opt.core.stats import Comparison, compare
from fa4opt.trace.model import Fidelity, Trace
from fa4opt.trace.plan import plans
from fa4opt.trace.probing import Probing, Subject
from fa4opt.trace.record import Options, Probed, Recorder
from fa4opt.trace.selftest import self_test

ROUNDS = 16
SPARE_ROUNDS = 2  # of timing; now and then one sample takes 5 to 20% longer
COST_ROUNDS = 3  # the probes' cost is only shown, and nothing rests on it
# Every wait is probed in one launch. That costs more, but it costs both sides alike.
PAIRED = Options(max_events=400_000, buffer_bytes=8 * 2**20, rounds=0)


class Rounds(NamedTuple):
    a: list[Trace]
    b: list[Trace]
    timing: Comparison  # without probes; A is the candidate, so a gain is the time that B adds


def record_rounds(
    a: Subject, b: Subject, rounds: int = ROUNDS, say: Callable[[str], None] = lambda _: None
) -> Rounds:
    """Moving code can change its speed by 1%, so each round has another alignment. That luck then
    widens the intervals, and is not taken for a change."""
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        say("counting records")
        sides = [
            _Side(subject, Path(folder, name)) for name, subject in zip("ab", (a, b), strict=True)
        ]
        # A worker has one buffer, so the two take turns in the larger.
        address = a.gpu.allocate(max(side.probing.layout.size for side in sides))
        for side in sides:
            side.probing.move_to(address)
            side.splice(min(rounds, PAIRED.alignments))
        for first in range(0, rounds, PAIRED.alignments):
            say(f"recording from round {first + 1} of {rounds}")
            # Decoding waits until a whole run of rounds is over, so the card has no time to drift.
            recordings = [
                (side, side.probed[shift], side.probing.run(side.probed[shift].variant))
                for shift in range(min(PAIRED.alignments, rounds - first))
                for side in random.sample(sides, 2)
            ]
            for side, probed, recording in recordings:
                side.traces.append(side.recorder.trace(PAIRED.max_events, probed, recording))
        say("timing")
        plain = [a.plain, b.plain.but(instance=1) if a.plain == b.plain else b.plain]
        timings = a.gpu.time(plain, a.workload, rounds + SPARE_ROUNDS).undisturbed(rounds)
        with_probes = [side.probed[0].variant for side in sides]
        costs = a.gpu.time([*plain, *with_probes], a.workload, COST_ROUNDS, "short")
    timed = [
        side.timed(median(timings.ms[index]), compare(costs, index, index + 2))
        for index, side in enumerate(sides)
    ]
    return Rounds(timed[0], timed[1], compare(timings, 0, 1))


class _Side:
    def __init__(self, subject: Subject, folder: Path) -> None:
        folder.mkdir()
        self.probing, binary = Probing.of(subject, False, folder), subject.binary
        ((self.sites,), *_), tested = plans(binary.program, binary.labels, "roles"), None
        if binary.unusual or obstacle(binary) or not self.sites:
            tested = self_test(self.probing, self.sites, wants_waits=True)
            if tested.failure:
                raise RunFailed(f"a diff by phase needs probes at the waits, and {tested.failure}")
        self.recorder = Recorder(self.probing, PAIRED, tested)
        self.recorder.size_buffer(self.sites)
        self.probed: list[Probed] = []
        self.traces: list[Trace] = []

    def splice(self, alignments: int) -> None:
        variants = self.probing.variants([(self.sites, shift) for shift in range(alignments)])
        self.probed = [Probed(self.sites, shift, each, 0) for shift, each in enumerate(variants)]

    def timed(self, ms: float, overhead: Comparison) -> list[Trace]:
        def costed(fidelity: Fidelity) -> Fidelity:
            return fidelity.but(
                overhead_pct=overhead.gain_pct,
                overhead_low_pct=overhead.low_pct,
                overhead_high_pct=overhead.high_pct,
                timed=True,
            )

        return [
            replace(each, header=each.header.but(ms=ms, fidelity=costed(each.header.fidelity)))
            for each in self.traces
        ]
