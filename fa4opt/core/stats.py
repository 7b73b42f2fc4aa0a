"""Gains between paired samples, with confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from fa4opt.core.records import Record

CONFIDENCE = 0.95


class Telemetry(Record):
    """Medians of NVML readings, one taken while each sample runs."""

    sm_mhz: float
    watts: float
    throttle_reasons: tuple[str, ...]
    other_processes: int = 0  # that hold a compute context on the card


class Samples(Record):
    ms: tuple[tuple[float, ...], ...]  # of one launch, by contender and then by round
    telemetry: Telemetry | None = None


class Comparison(Record):
    """A gain is a speed-up: +10% means that the reference takes 1.1x the candidate's time."""

    candidate_ms: tuple[float, ...]
    reference_ms: tuple[float, ...]
    gain_pct: float
    low_pct: float
    high_pct: float
    telemetry: Telemetry | None = None

    @property
    def speedup(self) -> float:
        return 1 + self.gain_pct / 100

    @property
    def ms(self) -> float:
        return median(self.candidate_ms)

    @property
    def reach_pct(self) -> float:
        """How far from zero the interval goes. Between two copies of one kernel, this is noise."""
        return max(abs(self.low_pct), abs(self.high_pct))


def margin_of(samples: Sequence[float], tests: int = 1) -> float:
    """Half of a Student's t interval on their mean, widened for that many `tests` (Bonferroni)."""
    from scipy.special import stdtrit

    factor = float(stdtrit(len(samples) - 1, 1 - (1 - CONFIDENCE) / (2 * tests)))
    return factor * stdev(samples) / math.sqrt(len(samples))


def compare(timings: Samples, candidate: int = 0, reference: int = 1) -> Comparison:
    """The interval is on the mean of the rounds' log ratios."""
    mine, theirs = timings.ms[candidate], timings.ms[reference]
    logs = [math.log(b / a) for a, b in zip(mine, theirs, strict=True)]
    margin = margin_of(logs)
    gain, low, high = (round(100 * math.expm1(fmean(logs) + m), 3) for m in (0, -margin, margin))
    return Comparison(
        candidate_ms=mine,
        reference_ms=theirs,
        gain_pct=gain,
        low_pct=low,
        high_pct=high,
        telemetry=timings.telemetry,
    )


def tflops(flops: float, ms: float) -> float:
    return flops / ms / 1e9
