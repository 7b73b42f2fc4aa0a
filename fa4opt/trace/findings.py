"""Says what limits a kernel.

Each finding names a share of the run time that its cause can account for at most. Its bound is the
speed-up from removing all of that share. Causes overlap, so bounds do not add up.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from fa4opt.core.records import Record
from fa4opt.knobs import Config

OfArithmetic = Literal["stall", "pipe", "waves", "imbalance", "pairing", "boundary", "standby"]
Kind = Literal[OfArithmetic, "bandwidth", "splits", "launch", "ramp", "merge"]

UNKNOWN = "cannot tell"  # the cause of a finding whose figures fail a check against the hardware
NEGLIGIBLE = 0.002


class Loss(NamedTuple):
    """A share of a launch's time, with what it is lost to."""

    kind: Kind
    cause: str
    share: float
    evidence: str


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
    spans: tuple[tuple[str, int], ...] = Field((), exclude=True)  # roles and keys that it is about
    slope: float | None = None  # of those phases, if `whatif` measured it

    @property
    def worth_pct(self) -> float:
        """The bound, less what delays showed that the launch does not wait for."""
        return self.bound_pct if self.slope is None else self.bound_pct * self.slope


def ranked(losses: Iterable[Loss], advice: Sequence[Advice]) -> list[Finding]:
    findings = [
        Finding(
            kind=loss.kind,
            cause=loss.cause,
            evidence=loss.evidence,
            bound_pct=_gain_pct(loss.share),
            suggestions=_suggestions(loss, advice),
        )
        for loss in losses
        if loss.share >= NEGLIGIBLE or loss.kind in ("pipe", "bandwidth")
    ]
    return sorted(findings, key=lambda finding: (finding.cause != UNKNOWN, -finding.bound_pct))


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
