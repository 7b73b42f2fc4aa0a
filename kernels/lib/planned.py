"""Specs whose answers follow from a plan: a frozen record of all that is compiled in."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import Any, Generic, TypeVar

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import KernelSpec, Launch, StageSpec
from fa4opt.workloads.attention import Attention

from .knobs import KNOBS
from .pipeline import Pipeline
from .roles import CtaPlan

AnyPlan = TypeVar("AnyPlan")
AnyCtaPlan = TypeVar("AnyCtaPlan", bound=CtaPlan)

HELPERS = ("ptx.py", "memory.py", "integers.py", "tma.py", "instructions.py")
ADVICE = ("knobs.py", "remedies.py", "defaults.py", "constraints.py", "limits.py")
_NOT_OFFERED = plain_config(KNOBS.values())  # the main loop reads these in every kernel


def plan_of(kind: type[AnyPlan], workload: Attention, settings: Config) -> AnyPlan:
    """Each field is one of the settings, or else a feature of the workload. Of a window, a cap and
    pages, the code knows only whether they are there."""
    present = {
        "windowed": workload.window > 0,
        "capped": workload.softcap > 0,
        "paged": workload.page_size > 0,
        "grouped": workload.group > 1,
    }
    given = _NOT_OFFERED | present | settings
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{n: given[n] if n in given else getattr(workload, n) for n in names})


def idle_in_main_loop(plan: Pipeline) -> dict[str, object]:
    return dict.fromkeys(("adaptive_max", "early_exps", "paced_exps"), not plan.lazy) | {
        "lazy_max": not plan.overlap,
        "late_turn": not (plan.lazy and plan.pingpong),
        "exp_emu_degree": not plan.exp_emu_ratio,
    }


def launch_of(plan: CtaPlan, ctas: int, **arguments: int) -> Launch:
    block = (plan.threads, 1, 1)
    return Launch(
        grid=(ctas, 1, 1), block=block, shared_bytes=plan.shared_bytes, arguments=arguments
    )


class PlannedStage(StageSpec, Generic[AnyPlan]):
    @abstractmethod
    def plan(self, workload: Any, config: Config) -> AnyPlan: ...

    def code_parameters(self, workload: Any, config: Config) -> dict[str, Value]:
        return asdict(self.plan(workload, config))  # type: ignore[call-overload]

    def code_shift(self, parameters: dict[str, Value]) -> int:
        return int(parameters.get("code_shift", 0))


class PlannedKernel(PlannedStage[AnyCtaPlan], KernelSpec):
    @abstractmethod
    def problems(self, workload: Any, config: Config) -> Iterator[str]:
        """Why this cannot run. Only the first is asked for."""

    def candidates(self, workload: Any) -> Iterable[Config]:
        """From the most wanted to the least. The first that can run is the default."""
        return ()

    def idle_knobs(self, plan: AnyCtaPlan) -> dict[str, object]:
        """Whether each knob that may have no effect has none in this plan."""
        return {}

    def check(self, workload: Any, config: Config) -> None:
        for problem in self.problems(workload, config):
            raise BadInput(problem)

    def default(self, workload: Any) -> Config:
        plain = self.info.plain
        for config in self.candidates(workload):
            if not next(self.problems(workload, plain | config), None):
                return self.canonical(workload, plain | config)
        return plain

    def canonical(self, workload: Any, config: Config) -> Config:
        idle = self.idle_knobs(self.plan(workload, config))
        return config | plain_config(knob for knob in self.info.knobs if idle.get(knob.name))
