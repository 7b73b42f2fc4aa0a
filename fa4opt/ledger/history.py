"""Where a shape's search stands, worked out from the ledger alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Literal, get_args

from fa4opt.core.records import Record
from fa4opt.core.stats import Comparison
from fa4opt.knobs import Config, changes
from fa4opt.ledger.entries import Credit, Entry, Verdict, spell_rate, warn_once
from fa4opt.trace.findings import Finding

Stop = Literal["trials", "time", "converged", "exhausted"]


class Result(Record):
    shape: str
    config: Config
    changes: Config  # from the baseline
    patches: tuple[str, ...]
    speedup: float
    interval: tuple[float, float] | None  # of the speed-up, once it is confirmed on fresh samples
    sustained: Comparison | None
    ms: float
    tflops: float
    noise_floor_pct: float
    trials: int
    accepted: int
    rejections: dict[str, int]
    note: str | None
    credits: tuple[Credit, ...] = ()
    warnings: tuple[str, ...] = ()
    stopped: Stop | None = None
    error: float | None = None  # as a share of the output's norm, in the gate's worst case
    baseline_error: float | None = None
    tb_per_s: float | None = None  # only where memory is the limit

    @property
    def rate(self) -> str:
        return spell_rate(self.tflops, self.tb_per_s)


class ShapeHistory:
    def __init__(self, entries: Iterable[Entry], keep_trials: bool = True) -> None:
        """`entries` are one shape's, from its baseline on. A result needs no `trials`, and a long
        ledger is read far sooner if they are not kept."""
        self.baseline, *rest = entries
        self.chain = [self.baseline]  # the incumbent, and those that it replaced
        self.trials: list[Entry] = []
        self.final: Entry | None = None  # the confirmation of the incumbent
        self.speedups = {self.baseline.id: 1.0}  # over the baseline, through each one's parent
        self.stopped: Stop | None = None  # known only to the search that stopped
        self._first_ms: dict[tuple[int | None, str | None], float] = {}  # by entry and card
        self._lost: list[int] = []  # incumbents whose lines are missing from the ledger
        self._keep_trials, self._reasons = keep_trials, Counter[str]()
        self._shared, self._drifts = int(self.baseline.shared_gpu), list[float]()
        self._note_times(self.baseline)
        for entry in rest:
            self.add(entry)

    @property
    def entries(self) -> list[Entry]:
        return [self.baseline, *self.trials]

    @property
    def incumbent(self) -> Entry:
        return self.chain[-1]

    @property
    def winner(self) -> Entry:
        """The incumbent; once it is confirmed, without the knobs that did not matter."""
        return self.final or self.incumbent

    @property
    def noise_floor_pct(self) -> float:
        return self.baseline.noise_floor_pct or 0

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The incumbent's, if it was traced."""
        return (self.final and self.final.findings) or self.incumbent.findings

    def sound_speedup(self, entry: Entry) -> float | None:
        """Over the baseline. None if it was not timed, or if its time does not count."""
        return None if entry.reason in ("incorrect", "tampered") else self.speedups.get(entry.id)

    def drift_pct(self, parent: int, card: str | None, timing: Comparison) -> float | None:
        """How the time of `parent` has moved since it was first timed on this card."""
        first = self._first_ms.get((parent, card))
        return round(100 * (min(timing.reference_ms) / first - 1), 2) if first else None

    def _note_times(self, entry: Entry) -> None:
        if entry.timing and entry.verdict != "rejected":
            self._first_ms[entry.id, entry.card] = min(entry.timing.candidate_ms)
        if entry.timing and (entry.parent, entry.card) not in self._first_ms:
            self._first_ms[entry.parent, entry.card] = min(entry.timing.reference_ms)

    def add(self, entry: Entry) -> None:
        self._note_times(entry)
        if entry.stage == "final":
            self.final = entry if entry.verdict == "accepted" else None
            if not self.final and len(self.chain) > 1:
                self.chain.pop()
            return
        self.trials += [entry] if self._keep_trials else []
        self._reasons[str(entry.reason) if entry.verdict == "rejected" else entry.verdict] += 1
        self._shared += entry.shared_gpu
        self._drifts += [entry.drift_pct or 0] if entry.drifted else []
        if entry.timing and entry.parent is not None:
            if entry.parent not in self.speedups:
                # The parent's line is gone, but its time is in each entry timed against it.
                assert self.baseline.timing
                parent_ms = median(entry.timing.reference_ms)
                self.speedups[entry.parent] = self.baseline.timing.ms / parent_ms
                self._lost.append(entry.parent)
            self.speedups[entry.id] = self.speedups[entry.parent] * entry.timing.speedup
        if entry.verdict != "rejected":
            self.chain.append(entry)
            self.final = None

    def result(self) -> Result:
        best, confirmed = self.winner, self.final and self.final.timing
        timing = confirmed or best.timing
        assert timing
        trials = self._reasons.total()
        rejections = {k: n for k, n in self._reasons.most_common() if k not in get_args(Verdict)}
        tflops, tb_per_s = best.rates(timing.ms)
        interval = confirmed and (1 + confirmed.low_pct / 100, 1 + confirmed.high_pct / 100)
        return Result(
            shape=best.shape,
            config=best.config,
            changes=changes(self.baseline.config, best.config),
            patches=best.patches,
            speedup=round(confirmed.speedup if confirmed else self.speedups[best.id], 5),
            interval=interval,
            sustained=self.final.sustained if self.final else None,
            ms=timing.ms,
            tflops=round(tflops, 1),
            tb_per_s=tb_per_s and round(tb_per_s, 3),
            noise_floor_pct=self.noise_floor_pct,
            trials=trials,
            accepted=self._reasons["accepted"],
            rejections=rejections,
            note=_note(rejections, trials),
            credits=best.credits,
            warnings=tuple(self._warnings()),
            stopped=self.stopped,
            error=best.error,
            baseline_error=self.baseline.error,
        )

    def _warnings(self) -> Iterator[str]:
        if self._shared:
            timings = 1 + self._reasons.total()
            yield f"Another process was on the GPU during {self._shared} of {timings} timings."
        if drifts := self._drifts:
            yield (
                f"The incumbent's own time drifted in {len(drifts)} trials, by up to "
                f"{max(drifts, key=abs):+.1f}%. Paired gains still hold; absolute times may not."
            )
        for lost in self._lost:
            yield f"Entry #{lost} is missing from the ledger; its gain comes from unpaired times."


def _note(rejections: dict[str, int], trials: int) -> str | None:
    if trials < 10 or sum(rejections.values()) < 0.95 * trials:
        return None
    reason = next(iter(rejections))
    meaning = {
        "slower": "the incumbent may be the best that these knobs reach",
        "inconclusive": "the differences are within the noise; is the GPU shared?",
    }.get(reason, "their entries in the log have the cause")
    return f"Nearly every candidate was rejected, most as {reason}: {meaning}"


def histories_by_shape(
    entries: Iterable[Entry], keep_trials: bool = True
) -> dict[str, ShapeHistory]:
    """A shape whose baseline is missing starts again from its next one."""
    histories: dict[str, ShapeHistory] = {}
    stranded = set()
    for entry in entries:
        if entry.shape in histories:
            histories[entry.shape].add(entry)
        elif entry.parent is None:
            histories[entry.shape] = ShapeHistory([entry], keep_trials)
        else:
            stranded.add(entry.shape)
    for shape in sorted(stranded - histories.keys()):
        warn_once(f"the ledger has lost the baseline of {shape}; resuming starts that shape again")
    return histories


def current_patches(entries: Iterable[Entry]) -> tuple[str, ...]:
    """The run's source: that of the newest incumbent which a trial made."""
    made = [each.incumbent for each in histories_by_shape(entries).values() if each.chain[1:]]
    return max(made, key=lambda entry: entry.id).patches if made else ()
