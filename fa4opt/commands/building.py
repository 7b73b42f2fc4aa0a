"""`build` and `knobs`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pydantic import Field

from fa4opt.agent.change import unpaired_in
from fa4opt.binary.protocol import Unpaired
from fa4opt.build.artifact import Artifact, Manifest
from fa4opt.build.builder import Builder
from fa4opt.commands.arguments import load_family, workloads_of
from fa4opt.commands.patching import patched, patched_config
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.knobs import Config, Knob, Value, changes
from fa4opt.spec import Labels, Support
from fa4opt.workloads import Workload


class BuiltVariant(Manifest):
    """A cache entry's manifest, with what it was built for and where it lies."""

    format: int = Field(1, exclude=True)
    parameters: dict[str, Value] = Field(exclude=True)
    labels: Labels | None = Field(None, exclude=True)
    files: dict[str, str] = Field({}, exclude=True)

    kernel: str
    shape: str
    config: Config
    changes: Config  # from the plain config
    cubin: Path
    library: Path
    caveat: str | None
    recipe: str | None  # how to run this config without fa4opt
    cubins: dict[str, Path]  # of every stage, in launch order; `cubin` is the main stage's
    barriers: tuple[Unpaired, ...] | None = None  # their faults, if a patch had them checked


class Builds(BuiltVariant):
    """`builds` has every shape's variant. The other fields repeat the last of them."""

    builds: tuple[BuiltVariant, ...]


class Knobs(Record):
    kernel: str
    arch: str
    knobs: tuple[Knob, ...]
    caveat: str | None
    supports: tuple[Support, ...] = ()


def build(
    shapes: Sequence[str],
    *,
    settings: Sequence[str] = (),
    arch: str | None = None,
    start: str | None = None,
    kernel: str | None = None,
    patch: Path | None = None,
) -> Builds:
    """Compile one variant for each shape. If any is refused, none is compiled."""
    load_family(kernel)
    sources = {each: _kernel_for(kernel, arch, [each]) for each in workloads_of(shapes)}
    if not sources:
        raise BadInput("give at least one shape to build")
    with ExitStack() as stack:
        originals = {source.reference: source for source in sources.values()}
        copies = {name: stack.enter_context(patched(k, patch)) for name, k in originals.items()}
        wanted = []
        for each, source in sources.items():
            source.require_binary("to build")
            copy = copies[source.reference]
            wanted.append((copy, each, patched_config(source, copy, each, start, settings)))
        builder = stack.enter_context(Builder(wanted[0][0].arch))
        started = [builder.submit(*variant) for variant in wanted]
        built = tuple(
            _describe(*variant, made.result())
            for variant, made in zip(wanted, started, strict=True)
        )
    return Builds(**dict(built[-1]), builds=built)


def knobs(*, kernel: str | None = None, arch: str | None = None) -> Knobs:
    source = _kernel_for(kernel, arch)
    info = source.info
    return Knobs(
        kernel=info.name,
        arch=source.arch,
        knobs=info.knobs,
        caveat=info.caveat or None,
        supports=info.supports,
    )


def _describe(kernel: Kernel, workload: Workload, config: Config, made: Artifact) -> BuiltVariant:
    return BuiltVariant(
        **dict(made.manifest),
        kernel=kernel.info.name,
        shape=workload.key,
        config=config,
        changes=changes(kernel.info.plain, config),
        cubin=made.cubin,
        library=made.library,
        caveat=kernel.info.caveat or None,
        recipe=None if kernel.patched else kernel.recipe(workload, config),
        cubins={name: made.stages[name].cubin for name in kernel.stages(workload, config)},
        barriers=unpaired_in(made) if kernel.patched else None,
    )


def _kernel_for(name: str | None, arch: str | None, workloads: Sequence[Workload] = ()) -> Kernel:
    kernel = kernel_for(workloads, arch) if arch and not name else Kernel.here(name, workloads)
    if arch:
        kernel.require_arch(arch)
    return kernel.for_arch(arch or kernel.arch)
