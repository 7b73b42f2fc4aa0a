"""The judge. Whoever proposes a change, it takes this one path to the ledger."""

import secrets
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from fa4opt.core.environment import peak_cache_bytes, peak_flops
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.paths import require_room
from fa4opt.core.records import now
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.messages import Regime, Timings
from fa4opt.judge.ablation import Lean, ablate
from fa4opt.judge.lab import Lab, Proposal, Reference
from fa4opt.knobs import Config
from fa4opt.ledger.entries import Entry, Ledger, Reason
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.run import Start
from fa4opt.workloads.attention import Attention

SCREENING_ROUNDS = 2
DECIDING_ROUNDS = 12
HOPEFUL_ROUNDS = 4  # the first of those, after which a frugal judge may give up
SUSTAINED_ROUNDS = 5
LAYOUT_PCT = 2  # code layout alone moves time by up to 1.3%
DISTURBED_PCT = 1  # a higher noise floor is measured again, since it would last the whole run
KEPT_FINDINGS = 4

Cases = Literal["target", "cheap", "all"]  # of the gate


def new_gate_seed() -> int:
    """For inputs that nobody could know beforehand."""
    return secrets.randbits(48)


@dataclass
class Outcome:
    """A verdict that is not yet in the ledger, with the entry's fields as far as the trial got."""

    reason: Reason = "inconclusive"
    detail: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        """The variant runs and is right, however fast it is."""
        return self.reason in ("faster", "slower", "inconclusive", "same_binary")


class Judge:
    """Judges proposals for one workload. It starts by measuring the baseline, if that is new."""

    def __init__(
        self,
        lab: Lab,
        ledger: Ledger,
        start: Start,
        tell: Callable[[Entry], None] = lambda _: None,
        max_error: float | None = None,
        hurried: bool = False,
        explains: Callable[[Config], bool] = lambda _: True,
    ) -> None:
        """A `hurried` judge makes no traces. It checks the config in use on the target alone, and
        so too a search's steps, until `confirm` gates the last.
        `explains` says whether a baseline is worth a trace."""
        self.lab, self._ledger, self._tell, self._max_error = lab, ledger, tell, max_error
        self.hurried, self._lean = hurried, dict[int, Lean]()
        earlier = [entry for entry in ledger.entries if entry.shape == lab.workload.key]
        history = histories_by_shape(earlier).get(lab.workload.key)
        self.history = history or ShapeHistory([self._measure_baseline(start, explains)])

    def on(self, lab: Lab) -> Self:
        """The same judge with another GPU's lab. Each may judge in a thread of its own."""
        other = copy(self)
        other.lab = lab
        return other

    def judge(self, proposal: Proposal, frugal: bool = False) -> Entry:
        while True:
            outcome = self.evaluate(proposal, frugal)
            won = outcome.reason == "faster"
            with self._ledger.writing():
                # If another GPU found a winner meanwhile, this one has yet to beat that.
                if not won or outcome.evidence["parent"] == self.history.incumbent.id:
                    entry = self._enter(proposal, outcome)
                    break
        self._check_after(outcome)
        return entry

    def evaluate(self, proposal: Proposal, frugal: bool = False) -> Outcome:
        """`frugal` gives up early on a tie, whose exact size a search has no use for, and checks
        a loser on the target alone."""
        incumbent = self.history.incumbent
        return self._attempt(partial(self._trial, incumbent, frugal), proposal, parent=incumbent.id)

    def vet(self, proposal: Proposal) -> Outcome:
        """Gate and time a change that is to be made whether or not it is faster."""
        return self._attempt(self._vet, proposal, parent=self.history.incumbent.id)

    def explain(self, proposal: Proposal, outcome: Outcome) -> None:
        """Add a trace's findings to the outcome of a variant that was timed."""
        if outcome.sound and "timing" in outcome.evidence and not self.hurried:
            findings = self.lab.patched(proposal.patches).findings(proposal.config)
            outcome.evidence["findings"] = findings[:KEPT_FINDINGS]

    def write_entry(self, proposal: Proposal, outcome: Outcome, imposed: bool = False) -> Entry:
        """`imposed` makes it the incumbent by decree, as a new baseline."""
        with self._ledger.writing():
            entry = self._enter(proposal, outcome, imposed)
        self._check_after(outcome)
        return entry

    def _enter(self, proposal: Proposal, outcome: Outcome, imposed: bool = False) -> Entry:
        verdict = "accepted" if outcome.reason == "faster" else "rejected"
        timing, parent = outcome.evidence.get("timing"), outcome.evidence["parent"]
        entry = self._write(
            proposal,
            verdict="baseline" if imposed else verdict,
            reason=None if imposed else outcome.reason,
            detail=outcome.detail,
            noise_floor_pct=self.history.noise_floor_pct,
            drift_pct=timing and self.history.drift_pct(parent, self.lab.card, timing),
            **outcome.evidence,
        )
        self.history.add(entry)
        return entry

    def _check_after(self, outcome: Outcome) -> None:
        if outcome.reason in ("hung", "crashed"):
            self._require_sound(self.history.baseline.config, "cheap")

    def lean(self) -> Lean:
        """The incumbent without the changes that earn nothing."""
        best, rounds = self.history.incumbent, HOPEFUL_ROUNDS if self.hurried else DECIDING_ROUNDS
        if best.id not in self._lean:
            given = self.lab, best, self.history.baseline, rounds, self._max_error, self.hurried
            self._lean[best.id] = ablate(*given)
        return self._lean[best.id]

    def confirm(self) -> None:
        """Reset the winner's idle knobs, and measure it against the baseline. If it fails, the one
        before it is next."""
        history = self.history
        while not history.final and history.incumbent.verdict == "accepted":
            best, lean = history.incumbent, self.lean()
            why = f"confirm #{best.id}"
            again = Proposal(config=lean.config, patches=best.patches, proposer="judge", why=why)
            known = {"stage": "final", "identity": lean.identity, "credits": lean.credits}
            outcome = self._attempt(self._final, again, parent=history.baseline.id, **known)
            self.explain(again, outcome)
            self.write_entry(again, outcome)

    def _attempt(
        self, decide: Callable[[Lab, Proposal, Outcome], None], proposal: Proposal, **known: Any
    ) -> Outcome:
        outcome = Outcome(evidence=known)
        try:
            decide(self.lab.patched(proposal.patches), proposal, outcome)
        except BadInput as error:
            outcome.reason, outcome.detail = "invalid", str(error)
        except KernelFailed as failure:
            if failure.reason in ("compile_error", "crashed"):
                require_room()  # a full disk is no verdict on the config
            outcome.reason, outcome.detail = failure.reason, str(failure)
        return outcome

    def _trial(
        self, incumbent: Entry, frugal: bool, lab: Lab, proposal: Proposal, outcome: Outcome
    ) -> None:
        config, floor = proposal.config, self.history.noise_floor_pct
        lab.check(config)
        identity = outcome.evidence["identity"] = lab.identity(config)
        if twin := self._twin(identity, incumbent):
            what = "the change did nothing" if twin is incumbent else "this was already judged"
            outcome.reason = "same_binary"
            outcome.detail = f"{what}: it has the binary and the launch of #{twin.id}"
            return
        self._gate(lab, config, outcome, "target" if frugal and not proposal.patches else "cheap")
        screen = outcome.evidence["timing"] = _compare(lab, config, incumbent, SCREENING_ROUNDS)
        pairs = zip(screen.candidate_ms, screen.reference_ms, strict=True)
        if all(mine > theirs * (1 + floor / 100) for mine, theirs in pairs):
            outcome.reason, outcome.detail = "slower", f"lost each of {SCREENING_ROUNDS} rounds"
            return
        defers = frugal and self.hurried and not proposal.patches
        if defers and screen.gain_pct <= 0:
            outcome.detail = f"it gained nothing in {SCREENING_ROUNDS} rounds"
            return
        if screen.gain_pct > floor and not defers:
            lab.prepare_gate(config)
        doubtful = frugal and screen.gain_pct <= floor
        self._weigh(timing := self._decide(lab, config, incumbent, doubtful), outcome)
        if outcome.reason == "faster" and proposal.patch and timing.gain_pct < LAYOUT_PCT:
            aligned = outcome.evidence["aligned"] = lab.time_aligned(config, incumbent)
            if aligned.low_pct <= 0 or aligned.gain_pct <= floor:
                outcome.reason = "inconclusive"
                outcome.detail = f"it gains only {aligned.gain_pct:+.2f}% across code alignments"
        if outcome.reason == "faster" and not defers:
            self._gate(lab, config, outcome, "all")
            if proposal.patches:
                outcome.detail = lab.audit(config, incumbent, timing)

    def _decide(self, lab: Lab, config: Config, incumbent: Entry, doubtful: bool) -> Comparison:
        """Stopping early can only reject, so it lets no more false winners through."""
        if not doubtful:
            return _compare(lab, config, incumbent, DECIDING_ROUNDS)
        first = _compare(lab, config, incumbent, HOPEFUL_ROUNDS)
        if first.gain_pct <= self.history.noise_floor_pct:
            return first
        rest = _compare(lab, config, incumbent, DECIDING_ROUNDS - HOPEFUL_ROUNDS)
        ms = (first.candidate_ms + rest.candidate_ms, first.reference_ms + rest.reference_ms)
        return compare(Timings(ms=ms, telemetry=rest.telemetry))

    def _vet(self, lab: Lab, proposal: Proposal, outcome: Outcome) -> None:
        config, incumbent = proposal.config, self.history.incumbent
        lab.check(config)
        outcome.evidence["identity"] = lab.identity(config)
        self._gate(lab, config, outcome, "all")
        self._weigh(_compare(lab, config, incumbent, DECIDING_ROUNDS), outcome)

    def _final(self, lab: Lab, proposal: Proposal, outcome: Outcome) -> None:
        config, baseline = proposal.config, self.history.baseline
        self._weigh(_compare(lab, config, baseline, DECIDING_ROUNDS), outcome)
        if outcome.reason == "faster":  # a hurried search has yet to gate it
            self._gate(lab, config, outcome, "all")
        if outcome.reason == "faster" and "sustained" in lab.regimes:
            sustained = _compare(lab, config, baseline, SUSTAINED_ROUNDS, "sustained")
            outcome.evidence["sustained"] = sustained
            if sustained.high_pct < 0:
                outcome.reason, outcome.detail = "slower", "it loses under sustained load"

    def _twin(self, identity: str, incumbent: Entry) -> Entry | None:
        """An entry whose verdict on this binary still holds: the incumbent, one that failed, or one
        that was timed against the incumbent."""
        for entry in (incumbent, *self.history.trials):
            failed = entry.reason in ("incorrect", "hung", "crashed", "tampered")
            timed = entry.parent == incumbent.id and entry.timing
            if entry.identity == identity and (entry is incumbent or failed or timed):
                return entry
        return None

    def _weigh(self, timing: Comparison, outcome: Outcome) -> None:
        floor, outcome.evidence["timing"] = self.history.noise_floor_pct, timing
        if timing.low_pct > floor:
            outcome.reason = "faster"
        elif timing.high_pct < -floor:
            outcome.reason = "slower"
        else:
            outcome.reason = "inconclusive"
            outcome.detail = f"the interval does not clear the noise floor of {floor:.2f}%"

    def _gate(self, lab: Lab, config: Config, outcome: Outcome, cases: Cases) -> None:
        report = lab.check_target(config) if cases == "target" else lab.gate(config, cases == "all")
        report = outcome.evidence["errors"] = report.held_to(self._max_error)
        if report.failure:
            raise KernelFailed("incorrect", report.failure)

    def _measure_baseline(self, start: Start, explains: Callable[[Config], bool]) -> Entry:
        config = self.lab.baseline(start)
        why = self.lab.baseline_name or f"the {start} config"
        baseline = Proposal(config=config, proposer="judge", why=why)
        self.lab.check(config)
        trusted = self.hurried and start == "tuned" and not self._max_error
        outcome = self._require_sound(config, "target" if trusted else "all")
        noise = _compare(self.lab, config, baseline, DECIDING_ROUNDS)
        if noise.reach_pct > DISTURBED_PCT and self.lab.source == "measured":
            noise = _compare(self.lab, config, baseline, DECIDING_ROUNDS)
        outcome.evidence["timing"] = noise
        if explains(config):
            self.explain(baseline, outcome)
        return self._write(
            baseline,
            parent=None,
            verdict="baseline",
            reason=None,
            identity=self.lab.identity(config),
            noise_floor_pct=max(noise.reach_pct, self.lab.resolution_pct),
            **outcome.evidence,
        )

    def _require_sound(self, baseline: Config, cases: Cases) -> Outcome:
        """If the baseline fails, the fault is in the machine or the kernel, and not in a change."""
        outcome = Outcome()
        try:
            self._gate(self.lab, baseline, outcome, cases)
        except KernelFailed as failure:
            hint = ". A new run --from plain may meet it" if "--max-error" in str(failure) else ""
            raise RunFailed(
                f"the baseline fails at {self.lab.workload.key} ({failure.reason}): {failure}{hint}"
            ) from None
        return outcome

    def _write(self, proposal: Proposal, **fields: Any) -> Entry:
        lab, workload = self.lab, self.lab.workload
        batches: Any = lab.sample.batches  # an entry's times are of their mean call
        fields |= {"flops": lab.sample.mean(each.flops for each in batches), "bytes": None}
        if hasattr(workload, "bytes"):
            fields["bytes"] = round(lab.sample.mean(each.bytes for each in batches))
        fields |= {"source": lab.source, "environment": lab.environment, "card": lab.card}
        fields |= {"kernel": lab.kernel}
        entry = Entry(time=now(), shape=workload.key, **dict(proposal), **fields)
        with self._ledger.writing():
            self._tell(entry := self._ledger.append(entry))
        return entry


def _compare(
    lab: Lab, config: Config, reference: Reference, rounds: int, regime: Regime = "burst"
) -> Comparison:
    """A time that the hardware cannot reach means that launches were skipped."""
    timing, workload = compare(lab.time(config, reference, rounds, regime)), lab.workload
    dtype = workload.dtype if isinstance(workload, Attention) else "bf16"
    batches: Any = lab.sample.batches
    limits = {
        "TFLOPS": (
            lab.sample.mean(each.flops for each in batches),
            peak_flops(lab.environment, dtype),
        )
    }
    if isinstance(workload, Attention):
        cold = lab.sample.mean(each.cache_bytes * each.memory_bound for each in batches)
        limits["TB/s"] = cold, peak_cache_bytes(lab.environment)
    for unit, (work, peak) in limits.items():
        if (rate := work / timing.ms / 1e9) > (limit := peak / 1e12):
            problem = f"{rate:,.1f} {unit} is past the hardware's {limit:,.1f}"
            raise KernelFailed("tampered", problem)
    return timing
