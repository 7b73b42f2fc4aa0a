"""Labs whose measurements are made by a cluster's actors."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, cast

from fa4opt.build.artifact import Artifact
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, Fa4optError, RunFailed
from fa4opt.device.gpu import START_TIMEOUT
from fa4opt.device.messages import Regime, Timings
from fa4opt.device.survey import Survey
from fa4opt.judge.lab import Lab, Reference
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.recorded_load import lab_of
from fa4opt.judge.session import Stations, Warn
from fa4opt.knobs import Config
from fa4opt.ledger.run import Settings, read_settings
from fa4opt.search.cluster.driver import Actor, RayBuilder, connected, cores, start_actors
from fa4opt.search.cluster.node import Order
from fa4opt.trace.findings import Finding
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.gate import GateReport

MAX_JOBS = 256

Actors = dict[Actor, Environment]


class RayLab:
    """Builds on the cluster and measures on one actor. A lab with no GPU answers all else."""

    def __init__(self, local: Lab, actor: Actor, builder: RayBuilder, sources: Sources) -> None:
        self._local, self._actor, self._builder = local, actor, builder
        self._kernel = sources.original.for_arch(builder.arch)
        self._traces = sources.folder / "traces"
        self.card, self.lookahead = actor.card, builder.jobs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local, name)

    def patched(self, patches: tuple[str, ...]) -> "RayLab":
        if patches:
            raise BadInput("a run with accepted patches cannot go on with --ray")
        return self

    def prepare(self, configs: list[Config]) -> None:
        self._builder.prefetch(self._kernel, self.workload, [*map(self._kernel.complete, configs)])

    def is_ready(self, config: Config) -> bool:
        given = self._kernel, self.workload, self._kernel.complete(config)
        return not self._kernel.allows(*given[1:]) or self._builder.has_built(*given)

    def prepare_gate(self, config: Config) -> None:
        self._submit([config], companions=True)

    def identity(self, config: Config) -> str:
        return self._ask("identity", self._submit([config]), config)

    def check_target(self, config: Config) -> GateReport:
        return self._ask("check_target", self._submit([config]), config)

    def gate(self, config: Config, thorough: bool) -> GateReport:
        return self._ask("gate", self._submit([config], companions=thorough), config, thorough)

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        builds = self._submit([config, reference.config])
        return self._ask("time", builds, config, reference, rounds, regime)

    def time_each(
        self, configs: Sequence[Config], batches: Sequence[Workload], rounds: int
    ) -> list[Timings]:
        return self._ask("time_each", self._submit([*configs]), configs, batches, rounds)

    def findings(self, config: Config) -> tuple[Finding, ...]:
        return self._ask("findings", self._submit([config]), config)

    def survey(self, config: Config, baseline: Config, peers: bool, hurried: bool) -> Survey | None:
        builds = self._submit([config, baseline])
        return self._ask("survey", builds, config, baseline, peers, hurried)

    def _submit(self, configs: list[Config], companions: bool = False) -> list[Future[Artifact]]:
        """A recording may hold configs that today's kernel refuses; those are not built."""
        others = self.workload.companions() if companions and self.source == "measured" else ()
        return [
            self._builder.submit(self._kernel, workload, config)
            for workload in (self.workload, *others)
            for config in map(self._kernel.complete, configs)
            if self._kernel.allows(workload, config)
        ]

    def _ask(self, method: str, builds: list[Future[Artifact]], *arguments: Any) -> Any:
        folders = [stage.folder for each in builds for stage in each.result().stages.values()]
        return self._actor.call(self.workload.key, method, arguments, folders, self._traces)


@contextmanager
def open_cluster(
    address: str, sources: Mapping[str, Sources], order: Order, jobs: int | None, warn: Warn
) -> Iterator[Stations]:
    with connected(address):
        own = [sources[each.kernel] for each in order.classes]
        actors = _alike(_opened(order, warn), read_settings(own[0].folder), warn)
        environment = next(iter(actors.values()))
        labs: list[Lab] = [*map(lab_of, order.pools)]
        for each, source in zip(order.classes, own, strict=True) if not labs else ():
            kernel = source.original.for_arch(environment.arch)
            labs.append(lab := Lab(kernel, parse_workload(each.shape), environment))
            lab.sample = each.sample
        pairs = list(zip(labs, own, strict=True))
        with RayBuilder(environment.arch, jobs or min(MAX_JOBS, cores())) as builder:
            yield [[cast(Lab, RayLab(lab, a, builder, s)) for lab, s in pairs] for a in actors]


def _opened(order: Order, warn: Warn) -> Actors:
    if not (promises := {actor: actor.open(order) for actor in start_actors(bool(order.pools))}):
        raise RunFailed("the Ray cluster has no GPU; --device recorded replays recordings on it")
    opened, errors, deadline = {}, [], time.monotonic() + START_TIMEOUT
    for actor, promise in promises.items():
        try:
            opened[actor] = actor.answer(promise, max(1, deadline - time.monotonic()))
        except Fa4optError as error:
            actor.close()
            errors.append(error)
    if not opened:
        raise errors[0]
    for problem in errors:
        warn(f"Left out: {problem}")
    return opened


def _alike(actors: Actors, stored: Settings | None, warn: Warn) -> Actors:
    """Those with the run's GPU model; for a new run, with the cluster's commonest."""
    models = Counter(each.device for each in actors.values())
    model = stored.device if stored and stored.device in models else models.most_common(1)[0][0]
    for actor, environment in actors.items():
        if environment.device != model:
            actor.close()
            warn(f"Left out: {actor.card} is an {environment.device}, and the run's is an {model}")
    return {actor: found for actor, found in actors.items() if found.device == model}
