"""`bench`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fa4opt.commands.arguments import Say, config_of, coverage_of, ignore, load_family, workloads_of
from fa4opt.core.errors import BadInput
from fa4opt.device.bench import OURS, Bench, run_bench
from fa4opt.device.choice import open_runner
from fa4opt.device.messages import Regime
from fa4opt.kernel import Kernel
from fa4opt.workloads.families import family_of
from fa4opt.workloads.lists import CORE_SUITE, read_mix
from fa4opt.workloads.mix import Coverage
from fa4opt.workloads.models import Model


def bench(
    shapes: Sequence[str] = (),
    *,
    shape_file: Path | None = None,
    model: Model | None = None,
    settings: Sequence[str] = (),
    sustained: bool = False,
    start: str | None = None,
    kernel: str | None = None,
    jobs: int | None = None,
    peers: Sequence[str] | None = None,
    rounds: int | None = None,
    say: Say = ignore,
    covered: Callable[[Coverage], None] = ignore,
) -> Bench:
    """Time our kernel beside its peers. `covered` is told which of the file's calls will be."""
    load_family(kernel)
    mix = read_mix(shapes, [shape_file] if shape_file else [], model)
    source = Kernel.here(kernel, mix.workloads)
    if shape_file or model:
        covered(coverage := coverage_of(source, mix, shape_file or model))
        shapes = [each.shape for each in coverage.covered]
    workloads = workloads_of(shapes or CORE_SUITE)
    sources = {each: Kernel.here(kernel, [each]) for each in workloads}
    # Bad input is refused before the GPU is started.
    for workload, each in sources.items():
        config_of(each, workload, start, settings)
    known = {name.lower(): name for each in workloads for name in family_of(each).peers_of(each)}
    rivals = [Kernel.here(name) for name in peers or () if "/" in name]
    peers = peers and [name for name in peers if "/" not in name]
    names = [OURS, *known, *(each.info.name.lower() for each in rivals)]
    if len(set(names)) < len(names):
        raise BadInput(f"each contender needs a name of its own, and they are {', '.join(names)}")
    if unknown := [name for name in peers or () if name.lower() not in known]:
        raise BadInput(f"there is no peer named {unknown[0]!r}; the peers are {', '.join(known)}")
    peers = peers and [known[name.lower()] for name in peers]
    with open_runner(source, jobs=jobs) as runner:
        device = runner.environment.device
        ours = {w: (k, config_of(k, w, start, settings, device)) for w, k in sources.items()}
        regime: Regime = "sustained" if sustained else "burst"
        return run_bench(runner, ours, regime, say, peers, rounds, rivals)
