"""A GPU worker and compilers for it: all that is needed to go from a config to a measurement."""

from copy import copy
from typing import Self

from fa4opt.build.builder import Builder
from fa4opt.core.children import Closing
from fa4opt.core.environment import require_arch
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import StageCode, Variant
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import GateReport, judge_cases


class GpuRunner(Closing):
    def __init__(self, kernel: Kernel, gpu: Gpu, jobs: int | None = None) -> None:
        self.gpu, self.environment = gpu, gpu.environment
        self.kernel = kernel.for_arch(self.environment.arch)
        self.builder = Builder(self.environment.arch, jobs)
        try:
            require_arch(kernel.info, self.environment.device, self.environment.arch)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.gpu.close()
        self.builder.close()

    def with_kernel(self, kernel: Kernel) -> Self:
        """The same worker and compilers, for another source."""
        other = copy(self)
        other.kernel = kernel.for_arch(self.environment.arch)
        return other

    def with_gpu(self, gpu: Gpu) -> Self:
        """The same source and compilers, for another card of the same model."""
        other = copy(self)
        other.gpu, other.environment = gpu, gpu.environment
        return other

    def variant(self, workload: Workload, config: Config) -> Variant:
        artifact = self.builder.build(self.kernel, workload, config)
        return Variant(
            kernel=self.kernel.folder,
            library=artifact.library,
            config=config,
            patched=self.kernel.patched,
            others={
                name: StageCode(library=each.library) for name, each in artifact.others.items()
            },
        )

    def identity(self, workload: Workload, config: Config) -> str:
        launch = self.kernel.launch(workload, config, self.environment.sms)
        return (
            self.builder.build(self.kernel, workload, config).identity(launch)
            + self.kernel.host_change
        )

    def prepare_gate(self, workload: Workload, config: Config) -> list[Workload]:
        """Start building for a thorough gate, and return the companions that it will cover."""
        companions = [each for each in workload.companions() if self.kernel.allows(each, config)]
        for each in companions:
            self.builder.submit(self.kernel, each, config)
        return companions

    def check_target(self, workload: Workload, config: Config) -> GateReport:
        variant = self.variant(workload, config)
        return judge_cases(self.gpu.gate(variant, workload, thorough=False, target_only=True))

    def gate(
        self, workload: Workload, config: Config, thorough: bool, companions: bool = True
    ) -> GateReport:
        others = self.prepare_gate(workload, config) if thorough and companions else []
        results = []
        for each in (workload, *others):
            results += self.gpu.gate(self.variant(each, config), each, thorough)
            if results[-1].failure():
                break
        return judge_cases(results)
