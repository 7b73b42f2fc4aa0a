"""Credits a winner's gain to its knobs, and resets those that earn nothing."""

import re
from typing import NamedTuple

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.stats import compare
from fa4opt.judge.lab import Lab
from fa4opt.knobs import Config, changes, spell_config
from fa4opt.ledger.entries import Credit, Entry


class Lean(NamedTuple):
    config: Config
    identity: str | None
    credits: tuple[Credit, ...]


def ablate(
    lab: Lab,
    winner: Entry,
    baseline: Entry,
    rounds: int,
    max_error: float | None = None,
    hurried: bool = False,
) -> Lean:
    """Put each turned knob back to the baseline's value in turn. It stays there if that costs less
    than the noise floor. Every comparison is with the whole winner, so small losses cannot add up.

    If `hurried`, it waits for no compile, and leaves the whole gate to the caller.
    """
    lab, floor = lab.patched(winner.patches), baseline.noise_floor_pct or 0
    start = lab.complete(baseline.config)
    turned = changes(start, winner.config)
    lab.prepare([] if hurried else [winner.config | {knob: start[knob]} for knob in turned])

    def fault(config: Config, thorough: bool) -> str | None:
        report = lab.check_target(config) if hurried else lab.gate(config, thorough)
        return report.held_to(max_error).failure

    config, identity, queue = winner.config, winner.identity, list(turned)
    credits: dict[str, Credit] = {}
    while queue:
        knob = queue.pop(0)
        value, reset = turned[knob], config | {knob: start[knob]}
        credit = Credit(knob=knob, value=value, reset_to=start[knob], worth=None, kept=True)
        try:
            lab.check(reset)
            if hurried and not lab.is_ready(reset):
                credit = credit.but(note="there was no time to compile it without this")
            elif (other := lab.identity(reset)) == identity:
                credit = credit.but(kept=False, note="it does not change the binary or the launch")
            elif needing := _needing(lab, config, knob):
                credit = credit.but(note=f"{spell_config(needing)} needs it")
            elif failure := fault(reset, thorough=False):
                raise KernelFailed("incorrect", failure)
            else:
                worth = compare(lab.time(reset, winner, rounds, "burst"), candidate=1, reference=0)
                # A patch was audited with these knobs only.
                idle = worth.gain_pct <= floor and not winner.patches
                kept = not idle or bool(fault(reset, thorough=True))
                credit = credit.but(worth=worth, kept=kept)
        except (BadInput, KernelFailed) as error:
            credit = credit.but(note=_why_kept(knob, config, error))
        if not credit.kept:
            config, identity = reset, other
            # A knob that was kept only because this one needs it gets another turn.
            needs = next((each.needs for each in lab.knobs if each.name == knob), {})
            queue += [
                name
                for name, old in credits.items()
                if name in needs and old.kept and not old.worth and name not in queue
            ]
        credits[knob] = credit
    return Lean(config, identity, tuple(credits.values()))


def _needing(lab: Lab, config: Config, name: str) -> Config:
    """The settings that need this knob, if it is one whose worth a search cannot measure."""
    if any(knob.name == name and len(knob.values) > 1 for knob in lab.knobs):
        return {}
    return {
        knob.name: config[knob.name]
        for knob in lab.knobs
        if config[knob.name] != knob.plain and config[name] in knob.needs.get(name, ())
    }


def _why_kept(knob: str, config: Config, error: Exception) -> str:
    """A refusal ends with advice, which here would be to try what the winner already has."""
    cause = str(error).partition(" Try ")[0]
    named = set(re.findall(r"\w+=[\w.]*\w", cause))
    settings = (spell_config({name: value}) for name, value in config.items() if name != knob)
    needing = [setting for setting in settings if setting in named]
    if isinstance(error, BadInput) and needing and "not recorded" not in cause:
        return f"{' with '.join(needing)} needs it"
    return f"it cannot be reset alone: {cause}"
