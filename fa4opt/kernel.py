"""A kernel as the rest of fa4opt sees it: a folder of source, and its spec's answers."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, cached_property, wraps
from itertools import combinations
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from pydantic import ValidationError

from fa4opt.core.backends import Backend, backends_of
from fa4opt.core.environment import local_arch
from fa4opt.core.errors import BadInput, Fa4optError, Terminated
from fa4opt.core.paths import bundled
from fa4opt.core.records import first_problem
from fa4opt.knobs import Config, plain_config, read_config, split_settings
from fa4opt.spec import (
    MAIN,
    Borrowed,
    KernelInfo,
    KernelSpec,
    Launch,
    StageSpec,
    bundled_kernels,
    default_kernel,
    digest_of,
    kernel_folder,
    load_spec,
    read_sources,
)
from fa4opt.workloads import Workload
from fa4opt.workloads.families import family_of

P = ParamSpec("P")
T = TypeVar("T")


class SpecFailed(BadInput):
    """A spec has a fault. That is no refusal of a config, so nothing may search around it."""


def _forwarded(
    method: Callable[Concatenate[KernelSpec, P], T],
) -> Callable[Concatenate["Kernel", P], T]:
    """A method of `Kernel` that asks the spec the same question about a workload."""
    signature = inspect.signature(method)

    @wraps(method)
    def ask(kernel: "Kernel", /, *given: Any, **named: Any) -> Any:
        if named:
            given = signature.bind(kernel, *given, **named).args[1:]
        return kernel._ask(method.__name__, *given)

    return cast(Callable[Concatenate["Kernel", P], T], ask)


def answer(spec: KernelSpec, stage: str, question: str, given: Sequence[Any]) -> Any:
    """What a loaded spec says. Questions about one binary go to the spec of its stage."""
    asked = spec.for_stage(stage) if question in vars(StageSpec) else spec
    return getattr(asked, question)(*given)


class Kernel:
    patched = False
    host_change = ""  # a digest of a patch's changes to the Python that runs at launch
    stage = MAIN  # which `code_parameters` and `launch` answer for
    _declared: Workload | None = None  # the last one that was found to be supported

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arch: str | None = None

    @classmethod
    def named(cls, name: str) -> Self:
        """A bundled kernel, or the one at a path."""
        kernel = cls(kernel_folder(name))
        _ = kernel.info  # a spec that cannot be loaded is refused here
        return kernel

    @classmethod
    def here(cls, name: str | None, workloads: Sequence[Workload] = ()) -> Self:
        """As it is on this machine's GPU, if there is one. With no name, the default for that GPU
        and these workloads."""
        arch = local_arch()
        kernel = cls.named(name or kernel_for(workloads, arch).reference).for_pass(workloads)
        return kernel.for_arch(arch) if arch else kernel

    @cached_property
    def reference(self) -> str:
        """What `named` opens this kernel by, from any working directory."""
        is_bundled = self.folder.parent.resolve() == bundled("kernels").resolve()
        return self.folder.name if is_bundled else str(self.folder.absolute())

    @property
    def arch(self) -> str:
        """The architecture whose knobs, constraints and launch this kernel answers with."""
        return self._arch or self.info.archs[0]

    def for_arch(self, arch: str) -> Self:
        """This kernel as it is on `arch`. One that does not run there is returned as it is."""
        if arch == self.arch or arch not in self.info.archs:
            return self
        other = copy(self)
        other._arch, other._declared = arch, None
        del other.info
        return other

    def for_pass(self, workloads: Sequence[Workload]) -> Self:
        """This kernel, or the one that it names for backward passes if these all are such."""
        backward = workloads and all(getattr(each, "backward", False) for each in workloads)
        return self.named(self.info.backward) if backward and self.info.backward else self

    def for_stage(self, stage: str) -> Self:
        if stage == self.stage:
            return self
        other = copy(self)
        other.stage = stage
        return other

    @cached_property
    def info(self) -> KernelInfo:
        return self._guarded(lambda spec: spec.info)

    @cached_property
    def borrowed(self) -> Borrowed:
        return self._guarded(lambda spec: spec.borrowed())

    @cached_property
    def digest(self) -> str:
        """Of all that compiles or launches. A patch could make any file do so."""
        advice = () if self.patched else self.info.advice
        return digest_of({n: s for n, s in self.sources.items() if Path(n).name not in advice})

    @cached_property
    def backends(self) -> tuple[Backend, ...]:
        return backends_of(self.sources)

    @cached_property
    def sources(self) -> dict[str, bytes]:
        return read_sources(self.folder, self.borrowed.files)

    default = _forwarded(KernelSpec.default)
    check = _forwarded(KernelSpec.check)
    canonical = _forwarded(KernelSpec.canonical)
    fit = _forwarded(KernelSpec.fit)
    code_parameters = _forwarded(KernelSpec.code_parameters)
    recipe = _forwarded(KernelSpec.recipe)
    kept_stages = _forwarded(KernelSpec.kept_stages)
    is_default_for = _forwarded(KernelSpec.is_default_for)

    def transfers(self, tuned_for: Workload, workload: Workload) -> bool:
        """`tuned_for` must be declared. Checking that here would slow every new length's lookup."""
        self.require_declared(workload)
        return bool(self._answer("transfers", tuned_for, workload))

    def stages(self, workload: Workload, config: Config) -> tuple[str, ...]:
        """The names of a call's launches, in order."""
        names = tuple(self._ask("stages", workload, config))
        if MAIN not in names or len({*filter(str.isidentifier, names)}) < len(names):
            raise SpecFailed(
                f"the spec in {self.folder} gave the stages {names}. They must be different "
                f"Python names, and one must be {MAIN!r}."
            )
        return names

    def launch(self, workload: Workload, config: Config, sms: int) -> Launch:
        """The main stage's launch carries those of the other stages."""
        launch: Launch = self._ask("launch", workload, config, sms)
        if self.stage != MAIN:
            return launch
        names = [name for name in self.stages(workload, config) if name != MAIN]
        return launch.but(
            others={name: self.for_stage(name).launch(workload, config, sms) for name in names}
        )

    def complete(self, config: Config) -> Config:
        """With exactly this kernel's knobs; those that `config` lacks take their plain value."""
        return {name: config.get(name, plain) for name, plain in self.info.plain.items()}

    def read_stored(self, config: Config) -> Config:
        """A stored config with today's knobs. Raises `BadInput` for one that it never had."""
        kept = {name: value for name, value in config.items() if name not in self.info.retired}
        return self.info.plain | read_config(self.info.knobs, kept)

    def require_arch(self, arch: str) -> None:
        if arch not in self.info.archs:
            raise BadInput(
                f"the {self.info.name} kernel is for {', '.join(self.info.archs)}, not {arch}"
            )

    def require_binary(self, purpose: str) -> None:
        if not self.info.compiled:
            raise BadInput(
                f"{self.info.name} is a Python function, and has no binary {purpose}. "
                "`fa4opt trace -- COMMAND` traces the kernels that a program launches."
            )

    def require_supported(self, workload: Workload) -> None:
        """Raise `BadInput` if even its default config cannot run this workload."""
        self.require_declared(workload)
        try:
            self.check(workload, self.default(workload))
        except SpecFailed:
            raise
        except BadInput as error:
            raise BadInput(self._with_alternative(str(error), workload)) from None

    def takes(self, workload: Workload) -> bool:
        """Whether its default config can run this workload."""
        if self._undeclared(workload):
            return False
        try:
            self.check(workload, self.default(workload))
        except SpecFailed:
            raise
        except Fa4optError:
            return False
        return True

    def allows(self, workload: Workload, config: Config) -> bool:
        try:
            self.check(workload, config)
        except SpecFailed:
            raise
        except BadInput:
            return False
        return True

    def overridden(self, workload: Workload, config: Config, settings: Config) -> Config:
        """`settings` on top of a tuned config, whose refinements give way if they must."""
        soft = [k for k in self.info.knobs if k.gives_way and k.name not in settings]
        for count in range(len(soft) + 1):
            for dropped in combinations(soft, count):
                if self.allows(workload, wanted := config | plain_config(dropped) | settings):
                    return wanted
        return config | settings

    def read_settings(self, settings: list[str]) -> Config:
        """The values of `--set knob=value` arguments."""
        return read_config(self.info.knobs, split_settings(settings))

    def _ask(self, question: str, workload: Workload, *given: Any) -> Any:
        """A spec is never shown a workload that it has not declared, so it cannot misread one."""
        self.require_declared(workload)
        return self._answer(question, workload, *given)

    def _answer(self, question: str, workload: Workload, *given: Any) -> Any:
        return self._guarded(lambda spec: answer(spec, self.stage, question, (workload, *given)))

    def require_declared(self, workload: Workload) -> None:
        """Raise `BadInput` if the kernel does not list this workload's family or fields."""
        if workload is not self._declared and (lacking := self._undeclared(workload)):
            refusal = f"the {self.info.name} kernel does not support {', '.join(lacking)}"
            raise BadInput(self._with_alternative(refusal, workload))
        self._declared = workload

    def _undeclared(self, workload: Workload) -> list[str]:
        """What the workload asks for and the kernel has not declared."""
        family = family_of(workload)
        for support in self.info.supports:
            if support.family == family.name:
                lacking = [n for n in family.fields_in_use(workload) if n not in support.fields]
                for name, allowed in support.values.items():
                    if (value := getattr(workload, name, allowed[0])) not in allowed:
                        lacking.append(f"{name} {value}")
                return lacking
        return [f"{family.name} workloads"]

    def _with_alternative(self, refusal: str, workload: Workload) -> str:
        for other in default_kernels(self.arch):
            if other.info.name != self.info.name and other.takes(workload):
                return f"{refusal.rstrip('.')}. Try --kernel {other.reference}, which takes it."
        return refusal

    def _guarded(self, ask: Callable[[KernelSpec], T]) -> T:
        """What the spec raises by mistake becomes an error that names its line."""
        try:
            return ask(load_spec(self.folder, self._arch))
        except (Fa4optError, Terminated):
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.folder)]
            place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
            detail = first_problem(error) if isinstance(error, ValidationError) else error
            raise SpecFailed(
                f"the spec in {self.folder} failed{place}: {type(error).__name__}: {detail}"
            ) from error


def kernel_for(workloads: Sequence[Workload], arch: str | None = None) -> Kernel:
    """The kernel to use when none is asked for: the bundled one that takes most of these.

    Among equals, one that calls itself the better default for all of them comes first, and then
    the architecture's usual one. If none takes any, the one that comes nearest says why.
    """
    if not workloads:
        return _bundled(default_kernel(arch), arch)

    def merit(kernel: Kernel) -> tuple[int, bool, int]:
        taken = [workload for workload in workloads if kernel.takes(workload)]
        lacking = [] if taken else [name for w in workloads for name in kernel._undeclared(w)]
        # To be of another family or pass is further off than to lack any features.
        misfit = sum(100 if re.search("^backward| workloads$", name) else 1 for name in lacking)
        return len(taken), bool(taken) and all(map(kernel.is_default_for, taken)), -misfit

    return max(default_kernels(arch), key=merit)


def default_kernels(arch: str | None) -> Iterator[Kernel]:
    """The kernels that may be chosen unasked on this architecture, the usual one first."""
    yield (usual := _bundled(default_kernel(arch), arch))
    for name in _bundled_names():
        other = _bundled(name, arch)
        if other is not usual and other.info.fallback and (arch or usual.arch) in other.info.archs:
            yield other


_bundled_names = cache(bundled_kernels)


@cache
def _bundled(name: str, arch: str | None) -> Kernel:
    kernel = Kernel.named(name)
    return kernel.for_arch(arch) if arch else kernel
