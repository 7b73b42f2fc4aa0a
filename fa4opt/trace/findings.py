"""Says what limits a kernel.

Each finding names a share of the run time that its cause can account for at most. Its bound is the
speed-up from removing all of that share. Causes overlap, so bounds do not add up.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from fa4opt.core.records import Record
from fa4opt.knobs import Config
from fa4opt.trace.sensitivity import SourcePlace

OfArithmetic = Literal["stall", "pipe", "waves", "imbalance", "pairing", "boundary", "standby"]
OfLines = Literal["surplus", "latency", "order"]
Kind = Literal[OfArithmetic, OfLines, "bandwidth", "splits", "launch", "ramp", "merge"]

UNKNOWN = "cannot tell"  # the cause of a finding whose figures fail a check against the hardware
USUALLY_WON = 0.35  # of a bound, by the remedies that have a record
NEGLIGIBLE = 0.002


class Loss(NamedTuple):
    """A share of a launch's time, with what it is lost to."""

    kind: Kind
    cause: str
    share: float
    evidence: str
    source: SourcePlace | None = None
    likely: float | None = None  # the share that putting its line right should win back
    spans: tuple[tuple[str, int], ...] = ()


class Advice(Record):
    """A remedy from the kernel's spec, worked out for the traced config."""

    kind: str
    causes: tuple[str, ...]
    change: Config
    why: str
    recovers: float | None = None


class Suggestion(Record):
    change: Config
    why: str
    expected_pct: float | None = None  # the likely gain, from what the remedy has won before


class Finding(Record):
    kind: Kind
    cause: str
    evidence: str
    bound_pct: float
    suggestions: tuple[Suggestion, ...]
    source: SourcePlace | None = None  # the line to change, if the trace has the kernel's code
    expected_pct: float | None = None  # the likely gain from that, where the line is the cause
    spans: tuple[tuple[str, int], ...] = Field((), exclude=True)  # roles and keys that it is about
    slope: float | None = None  # of those phases, if `whatif` measured it

    @property
    def worth_pct(self) -> float:
        """The bound, less what delays showed that the launch does not wait for."""
        return self.bound_pct if self.slope is None else self.bound_pct * self.slope

    @property
    def rank(self) -> tuple[bool, float]:
        """A bound counts for the part of it that is usually won."""
        likely = USUALLY_WON * self.bound_pct if self.expected_pct is None else self.expected_pct
        return self.cause != UNKNOWN, -likely * (1 if self.slope is None else self.slope)


def ranked(losses: Iterable[Loss], advice: Sequence[Advice]) -> list[Finding]:
    findings = [
        Finding(
            kind=loss.kind,
            cause=loss.cause,
            evidence=loss.evidence,
            bound_pct=_gain_pct(loss.share),
            suggestions=_suggestions(loss, advice),
            source=loss.source,
            expected_pct=None if loss.likely is None else _gain_pct(min(loss.likely, loss.share)),
            spans=loss.spans,
        )
        for loss in losses
        if loss.share >= NEGLIGIBLE or loss.kind in ("pipe", "bandwidth")
    ]
    # A stall that no knob answers says nothing more than a finding that blames its line.
    blamed = {each.source for each in findings if each.expected_pct is not None}
    findings = [f for f in findings if f.kind != "stall" or f.suggestions or f.source not in blamed]
    return sorted(findings, key=lambda finding: finding.rank)


def _gain_pct(share: float) -> float:
    """The speed-up from removing that share of the time."""
    return round(100 * share / max(0.01, 1 - share), 1)


def _suggestions(loss: Loss, advice: Sequence[Advice]) -> tuple[Suggestion, ...]:
    """A finding that bounds nothing, or a remedy with no record, gives no gain to expect."""
    return tuple(
        Suggestion(
            change=each.change,
            why=each.why,
            expected_pct=_gain_pct(loss.share * (each.recovers or 0)) or None,
        )
        for each in advice
        if each.kind == loss.kind and loss.cause != UNKNOWN
        if not each.causes or loss.cause in each.causes
    )
