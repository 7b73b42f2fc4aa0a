"""`bundle`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from fa4opt.build.artifact import Artifact
from fa4opt.build.builder import Builder
from fa4opt.commands.arguments import Say, ignore
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.runtime import bundle as bundles
from fa4opt.runtime import tuned
from fa4opt.runtime.binaries import code_of
from fa4opt.runtime.choices import Card, Choice, backward_kernel, latent_kernel, ragged_kernel
from fa4opt.runtime.reach import reachable
from fa4opt.spec import DEFAULT_KERNEL
from fa4opt.variants.store import has_file
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.lists import mix_of, read_mix
from fa4opt.workloads.mix import Coverage, Share, require_covered
from fa4opt.workloads.models import DEFAULT_PAGE_SIZE, Model, read_served
from fa4opt.workloads.ragged import Batch


class Bundled(Record):
    folder: Path
    arch: str
    toolchain: str
    variants: tuple[bundles.Variant, ...]
    bytes: int
    unsupported: tuple[Share, ...]  # calls that were asked for, and that no kernel takes
    stale: tuple[str, ...]  # shapes whose tuned config no longer gives the binary that was timed


def bundle(
    out: Path,
    shapes: Sequence[str] = (),
    *,
    shape_file: Path | None = None,
    model: Model | None = None,
    invariant: bool = False,
    jobs: int | None = None,
    say: Say = ignore,
    covered: Callable[[Coverage], None] = ignore,
) -> Bundled:
    """Build every binary that these workloads can reach at any length, into the folder `out`."""
    if not (shapes or shape_file or model):
        raise BadInput("say what to bundle, with --shape, --shapes or --model")
    usual = Kernel.named(DEFAULT_KERNEL)

    def check(workload: Workload) -> None:
        if getattr(workload, "variant", ""):
            return kernel_for([workload], usual.arch).require_supported(workload)
        if getattr(workload, "backward", False):
            return backward_kernel(usual.arch).require_supported(workload)
        if getattr(workload, "latent", False):
            return latent_kernel().require_supported(workload)
        kernel = kernel_for([workload], usual.arch)
        # The runtime calls no other forward kernel than these two.
        is_usual = kernel.reference == usual.reference and kernel.takes(workload)
        ragged = ragged_kernel(usual.arch, getattr(workload, "dtype", "bf16"))
        (usual if is_usual else ragged or usual).require_supported(workload)

    for workload in read_mix(shapes).workloads:
        check(workload)
    mix, hybrid = read_mix(shapes, [shape_file] if shape_file else []), False
    if model:
        served = read_served(model)
        if left_out := served.mix.coverage(check).unsupported:
            raise BadInput(
                f"{model} cannot be served by fa4opt's backends: {left_out[0].reason}. To bundle "
                "its other calls, give the shapes that `fa4opt shapes --model` lists."
            )
        mix.extend(mix_of(served, model) if model.traffic or not served.layers else served.mix)
        hybrid = served.hybrid and (model.page_size or 0) % DEFAULT_PAGE_SIZE == 0
    coverage = mix.coverage(check)
    require_covered(coverage, shape_file or model)
    if shape_file or model:
        covered(coverage)
    workloads = [parse_workload(each.shape) for each in coverage.covered]
    if model and model.traffic:  # tomorrow's traffic may take steps that today's did not
        workloads += served.mix.workloads
    if model:
        workloads += [*served.with_images, *served.with_prompts]
    for each in [each for each in workloads if isinstance(each, Shape) and has_file(each.variant)]:
        from fa4opt.workloads.variants import under_block_masks

        workloads += [] if each.runs_as_batch else under_block_masks(each)
    if invariant:
        attention = [each for each in workloads if isinstance(each, Shape | Batch)]
        workloads += [
            replace(each, batch_invariant=True) for each in attention if not each.backward
        ]

    with bundles.drafting(out) as draft:
        entries = tuned.snapshot(draft / bundles.TUNED)
        # Each card prefers its own entries, and the host's card is not known here.
        names = list(dict.fromkeys(entry.device for entry in entries))
        names += [""] if len(names) != 1 else []
        cards = [Card(usual, name, 0, draft / bundles.TUNED) for name in names]
        say("finding what these shapes can reach")
        known = tuned.workloads_in(draft / bundles.TUNED)
        choices = reachable(workloads, sorted(known, key=lambda each: each.key), cards)
        choices = _with_larger_pages(choices) if hybrid else choices
        say(f"building {len(choices)} variants")
        with Builder(usual.arch, jobs) as builder:
            started = [builder.submit(*choice[:3]) for choice in choices]
            built = list(zip(choices, (each.result() for each in started), strict=True))
        contents = bundles.fill(draft, usual.arch, built)
        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
    return Bundled(
        folder=out,
        arch=contents.arch,
        toolchain=contents.toolchain,
        variants=contents.variants,
        bytes=size,
        unsupported=coverage.unsupported,
        stale=_stale(entries, built),
    )


def _with_larger_pages(choices: list[Choice]) -> list[Choice]:
    """vLLM raises a hybrid model's pages to a multiple of 16 that depends on how it is served. A
    binary depends only on what divides both a page and a block, which has at most 256 keys."""
    found = {code_of(each): each for each in choices}
    for choice, size in product(choices, range(16, 257, 16)):
        if isinstance(batch := choice.workload, Batch) and batch.page_size:
            other = choice._replace(workload=replace(batch, page_size=size))
            if other.kernel.allows(other.workload, other.config):
                found.setdefault(code_of(other), other)
    return list(found.values())


def _stale(
    entries: Sequence[tuned.Tuned], built: Sequence[tuple[Choice, Artifact]]
) -> tuple[str, ...]:
    stale = []
    for (kernel, *_), artifact in built:
        for entry in entries:
            with suppress(BadInput):
                workload = parse_workload(entry.shape)
                config = tuned.usable_config(kernel, entry, workload)
                is_its_binary = entry.kernel == kernel.reference and (
                    kernel.code_parameters(workload, config) == artifact.manifest.parameters
                )
                if is_its_binary and tuned.is_stale(entry, kernel, artifact, workload, config):
                    stale.append(entry.shape)
    return tuple(dict.fromkeys(stale))
