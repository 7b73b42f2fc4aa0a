"""How many trials a strategy needs to come near a recorded pool's best config.

All strategies start from the plain config and choose from the same grid. A config that a constraint
refuses costs nothing, nor does one that a strategy asks for again, even with an idle knob turned.
A trace costs one trial.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import optuna

from fa4opt.core.records import Record
from fa4opt.judge.judge import Judge
from fa4opt.judge.pool import Pool
from fa4opt.judge.replay import RecordedLab
from fa4opt.knobs import Config, config_key
from fa4opt.ledger.entries import Ledger
from fa4opt.search.strategy import Strategy, is_worth_a_trace
from fa4opt.trace.findings import Finding

NEAR = 1.005
MAX_ASKS = 1000  # Optuna may repeat itself for ever; it is then charged the whole pool

Trials = Iterator[Config | None]  # None is a trace


class Score(Record):
    shape: str
    device: str
    configs: int  # that can be tried
    with_findings: int
    near_best: int
    seeds: int
    median_trials: dict[str, float]  # by strategy


def score(pool: Pool, seeds: int = 30) -> Score:
    times = _times(pool)
    best = min(ms for ms in times.values() if ms)
    near = {key for key, ms in times.items() if ms and ms <= NEAR * best}

    def needed(trials: Trials) -> int:
        for count, config in enumerate(trials, 1):
            if config and config_key(config) in near:
                return count
        return len(times)

    return Score(
        shape=pool.shape,
        device=pool.environment.device,
        configs=len(times),
        with_findings=sum(bool(point.findings) for point in pool.points),
        near_best=len(near),
        seeds=seeds,
        median_trials={
            name: median(needed(strategy(pool, seed)) for seed in range(seeds))
            for name, strategy in STRATEGIES.items()
        },
    )


def _times(pool: Pool) -> dict[str, float | None]:
    """None for a config that is tried and fails."""
    return {
        config_key(pool.baseline | point.values): median(point.ms) if point.ms else None
        for point in pool.points
        if not point.same_as and (not point.failure or point.failure[0] != "invalid")
    }


class _CountingLab(RecordedLab):
    traces = 0

    def forget_advice(self) -> None:
        self.likely, self._default = (), self.pool.baseline

    def findings(self, config: Config) -> tuple[Finding, ...]:
        self.traces += 1
        return super().findings(config)


def _ours(pool: Pool, seed: int, likely: bool = True) -> Trials:
    lab = _CountingLab(pool)
    if not likely:
        lab.forget_advice()
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        ledger = Ledger(Path(folder, "ledger.jsonl"))
        judge = Judge(lab, ledger, "plain", explains=partial(is_worth_a_trace, lab))
        strategy = Strategy(lab, judge.history, seed)
        while True:
            if entry := strategy.wants_trace():
                strategy.learn(lab.findings(entry.config))
            yield from [None] * lab.traces
            lab.traces = 0
            if not (proposal := strategy.propose()):
                return
            yield judge.judge(proposal, frugal=True).config
            strategy.pending.clear()


def _random(pool: Pool, seed: int) -> Trials:
    times, configs = _times(pool), [pool.baseline | point.values for point in pool.points]
    random.Random(seed).shuffle(configs)
    yield from (each for each in configs if each != pool.baseline and config_key(each) in times)


def _tpe(pool: Pool, seed: int) -> Trials:
    """Optuna with its default settings."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({axis.name: pool.baseline[axis.name] for axis in pool.axes})
    times, seen = _times(pool), {config_key(pool.baseline)}
    worst, lab = max(ms for ms in times.values() if ms), RecordedLab(pool)
    for _ in range(MAX_ASKS):
        trial = study.ask()
        values: Any = {
            axis.name: trial.suggest_categorical(axis.name, axis.values) for axis in pool.axes
        }
        key = config_key(config := lab.canonical(pool.baseline | values))
        study.tell(trial, times.get(key) or 2 * worst)
        if key in times and key not in seen:
            seen.add(key)
            yield config


STRATEGIES: dict[str, Callable[[Pool, int], Trials]] = {
    "fa4opt": _ours,
    "no list": partial(_ours, likely=False),  # as for a kernel that lists no likely winners
    "random": _random,
    "optuna": _tpe,
}
