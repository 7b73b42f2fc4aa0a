"""Which of a run's results become the tuned configs that models use."""

from contextlib import suppress

from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.records import now
from fa4opt.core.stats import compare
from fa4opt.judge.judge import DECIDING_ROUNDS
from fa4opt.judge.lab import Lab
from fa4opt.judge.session import Session
from fa4opt.knobs import config_key
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory
from fa4opt.runtime import tuned


def keep_winner(lab: Lab, history: ShapeHistory) -> None:
    """Store a confirmed, measured, unpatched winner, unless the config in use is faster."""
    best = history.winner
    if lab.source != "measured" or not history.final or best.patches:
        return
    in_use = lab.baseline("tuned")
    if in_use not in (best.config, history.baseline.config):
        with suppress(KernelFailed):  # the winner has just run, so the fault is the other's
            duel = lab.time(best.config, best.but(config=in_use), DECIDING_ROUNDS, "burst")
            if compare(duel).gain_pct < 0:
                return
    _store(lab, best)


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
        if errs(lab):
            raise RunFailed(f"the config in use at {best.shape} is still over --max-error")
        session.warn(f"#{best.id} replaces the config at {best.shape}, which is over --max-error.")


def _store(lab: Lab, entry: Entry) -> None:
    card = lab.environment.model_dump(include={"device", "arch", "sms", "toolchain"})
    variant = entry.model_dump(include={"shape", "config", "identity"})
    tuned.save(tuned.Tuned(kernel=lab.kernel, time=now(), **card, **variant))
