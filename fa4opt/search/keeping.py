"""Which of a run's results become the tuned configs that models use."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.paths import tuned_file
from fa4opt.core.records import now
from fa4opt.core.stats import Comparison, Samples, compare
from fa4opt.judge.judge import DECIDING_ROUNDS
from fa4opt.judge.lab import Lab
from fa4opt.judge.session import Session
from fa4opt.knobs import Config, config_key
from fa4opt.ledger.classes import Confirmation
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory
from fa4opt.runtime import tuned
from fa4opt.workloads.classes import class_name, short_name
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.sample import Sample

UNSEEN_ROUNDS = 6
PARTS = 4  # of a class, from its smallest batches to its largest
MOST_LOSS = 0.02  # that any part may suffer
MOST_TRIED = 3  # the winner, and the incumbents before it


def keep_winner(session: Session, lab: Lab, history: ShapeHistory) -> None:
    """Time a confirmed, unpatched winner against what is in use, and store it if it holds up."""
    best, folder = history.winner, session.run.folder
    unseen = session.classes[best.shape].unseen if best.shape in session.classes else {}
    before = Confirmation.of(folder, best.shape)
    if before and not before.in_use(lab.baseline("tuned")):
        before = None
    is_new = history.final and not best.patches and not (before and before.winner == best.id)
    if is_new and (lab.times_batches or not unseen):
        if unseen:
            found = _confirm_on_unseen(lab, history, Sample.read(unseen))
        else:
            found = _confirm_again(lab, history)
        found = found.but(earlier=before.gain if before else 1)
        if not found.refusal and lab.source == "measured":
            entry = next(each for each in (best, *history.chain) if each.id == found.entry)
            found = found.but(saved_in=_store(lab, entry, _measured(found, folder)))
        elif before:  # what this run saved before stays
            found = before.but(winner=best.id)
        found.write(Confirmation.path(folder, best.shape))


def _confirm_on_unseen(lab: Lab, history: ShapeHistory, unseen: Sample) -> Confirmation:
    """The best entry that holds up; if none does, the winner with the reason."""
    earlier = [each for each in history.chain[-2:0:-1] if not each.patches]
    refused = []
    for entry in [history.winner, *earlier][:MOST_TRIED]:
        refusal = None
        try:
            whole, parts = _against_in_use(lab, entry.config, unseen)
            if whole.low_pct <= 0:
                refusal = "it is not clearly faster on unseen batches"
            elif min(parts) < 1 - MOST_LOSS:
                refusal = f"a part of the class would lose {1 - min(parts):.1%}"
            elif entry is not history.winner:  # a search may have gated only its last step
                refusal = lab.gate(entry.config, thorough=True).failure
        except (BadInput, KernelFailed) as error:
            assert entry.timing
            whole, parts, refusal = entry.timing, [], f"it cannot be confirmed: {error}"
        found = _confirmation(history, entry, len(unseen.batches), whole, parts, refusal)
        if not refusal:
            return found
        refused.append(found)
    return refused[0]


def _against_in_use(lab: Lab, config: Config, unseen: Sample) -> tuple[Comparison, list[float]]:
    """Over the mean call, and the speed-up of each part."""
    by_config: defaultdict[str, list[int]] = defaultdict(list)
    theirs = [lab.in_use(batch, config) for batch in unseen.batches]
    for index, other in enumerate(theirs):
        by_config[config_key(other)].append(index)
    timed: dict[int, Samples] = {}
    for indexes in by_config.values():
        pair, batches = [config, theirs[indexes[0]]], [unseen.batches[n] for n in indexes]
        timed |= zip(indexes, lab.time_each(pair, batches, UNSEEN_ROUNDS), strict=True)

    def over(indexes: Sequence[int]) -> Comparison:
        def mean(side: int) -> tuple[float, ...]:
            weighted = ([unseen.weights[n] * ms for ms in timed[n].ms[side]] for n in indexes)
            return tuple(float(f"{sum(each):.6g}") for each in zip(*weighted, strict=True))

        return compare(Samples(ms=(mean(0), mean(1)), telemetry=timed[indexes[0]].telemetry))

    by_time = sorted(timed, key=lambda index: min(timed[index].ms[1]))
    ends = sorted({len(by_time) * part // PARTS for part in range(PARTS + 1)})
    return over(by_time), [round(over(by_time[a:b]).speedup, 4) for a, b in pairwise(ends)]


def _confirm_again(lab: Lab, history: ShapeHistory) -> Confirmation:
    """A class of one shape has nothing unseen. Its winner only must not be the slower."""
    best, in_use = history.winner, lab.baseline("tuned")
    assert best.timing
    whole = best.timing
    if in_use != history.baseline.config:
        with suppress(KernelFailed):  # the winner has just run, so the fault is the other's
            whole = compare(
                lab.time(best.config, best.but(config=in_use), DECIDING_ROUNDS, "burst")
            )
    slower = whole.gain_pct < 0 and in_use != best.config
    refusal = "the config in use is faster" if slower else None
    return _confirmation(history, best, 0, whole, [round(whole.speedup, 4)], refusal)


def _confirmation(
    history: ShapeHistory,
    entry: Entry,
    batches: int,
    whole: Comparison,
    parts: Sequence[float],
    refusal: str | None,
) -> Confirmation:
    return Confirmation(
        shape=entry.shape,
        time=now(),
        winner=history.winner.id,
        entry=entry.id,
        config=entry.config,
        batches=batches,
        whole=whole,
        parts=tuple(parts),
        refusal=refusal,
    )


def _measured(found: Confirmation, folder: Path) -> tuned.Measured:
    return tuned.Measured(
        speedup=round(found.whole.speedup, 4),
        worst=min(found.parts),
        batches=found.batches,
        run=folder.resolve().name,
    )


def hold_to_max_error(session: Session) -> None:
    """Leave a config within the run's limit in use at every shape, however slow it is."""
    if not (limit := session.run.settings.max_error):
        return
    within: set[tuple[str, str]] = set()

    def errs(lab: Lab) -> bool:
        key = lab.workload.key, config_key(in_use := lab.baseline("tuned"))
        with suppress(KernelFailed):  # one that cannot run is replaced too
            if key in within or not lab.gate(in_use, thorough=True).held_to(limit).failure:
                within.add(key)
        return key not in within

    # A stored config also serves the shapes near its own, so each one starts the checks again.
    while lab := next(filter(errs, session.labs), None):
        history = session.judge(lab).history
        best = history.final if history.final and not history.final.patches else history.baseline
        _store(lab, best)
        name = short_name(best.shape)
        if errs(lab):
            raise RunFailed(f"the config in use at {name} is still over --max-error")
        session.warn(f"#{best.id} replaces the config at {name}, which is over --max-error.")


def _store(lab: Lab, entry: Entry, measured: tuned.Measured | None = None) -> Path:
    card = lab.environment.model_dump(include={"device", "arch", "sms", "toolchain"})
    variant = entry.model_dump(include={"shape", "config", "identity"})
    if isinstance(lab.workload, Batch):
        variant["for_class"] = class_name(lab.workload)
    tuned.save(tuned.Tuned(kernel=lab.kernel, time=now(), measured=measured, **card, **variant))
    return tuned_file()
