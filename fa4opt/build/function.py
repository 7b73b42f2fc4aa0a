"""A plain Python function as a kernel. There is nothing to compile: the GPU worker calls it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fa4opt.core.cards import ARCHS
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Knob, Value, spell_config
from fa4opt.spec import DENSE_FIELDS, KernelInfo, KernelSpec, Launch, Support
from fa4opt.workloads.families import Family

_WITHOUT_LSE = Support(family="dense", fields=tuple(each for each in DENSE_FIELDS if each != "lse"))


class FunctionKernel(KernelSpec):
    def __init__(
        self,
        name: str,
        run: Callable[..., object],
        knobs: Sequence[Knob] = (),
        *,
        takes: Family | Support = _WITHOUT_LSE,
        allows: Callable[..., bool] = lambda workload, **knobs: True,
    ) -> None:
        """`run` is given a workload's inputs and outputs, and the knobs as keywords. It must fill
        the outputs on the current stream, in a way that a CUDA graph can capture."""
        if isinstance(takes, Family):
            takes = Support(family=takes.name, fields=("sizes",))
        self.info = KernelInfo(
            name=name, archs=tuple(ARCHS), knobs=tuple(knobs), supports=(takes,), compiled=False
        )
        self._run, self._allows = run, allows

    def check(self, workload: Any, config: Config) -> None:
        if not self._allows(workload, **config):
            raise BadInput(
                f"{self.info.name} does not allow {spell_config(config)} at {workload.key}"
            )

    def code_parameters(self, workload: Any, config: Config) -> dict[str, Value]:
        return dict(config)

    def compile(self, parameters: dict[str, Value], options: str) -> None:
        """It has no device code of its own."""

    def launch(self, workload: Any, config: Config, sms: int) -> Launch:
        return Launch(grid=(1, 1, 1), block=(1, 1, 1), shared_bytes=0)  # only the function knows

    def bind(self, function: Any, workload: Any, config: Config, sms: int) -> Callable[..., Any]:
        return partial(self._run, **config)
