"""`inspect`."""

from pathlib import Path

from fa4opt.binary import inspection
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.reader import Binary
from fa4opt.binary.sass import architecture, read_ahead
from fa4opt.binary.splice import require_spliceable
from fa4opt.build.artifact import labels_beside
from fa4opt.core.outputs import require_outputs
from fa4opt.kernel import Kernel
from fa4opt.spec import Labels, bundled_kernels


def inspect(
    cubin: Path,
    *,
    splice: Path | None = None,
    pattern: str | None = None,
    kernel: str | None = None,
) -> inspection.Inspection:
    """Read a binary's roles and waits, and write a copy with probes if `splice` names a file."""
    require_outputs(splice, inputs=[cubin])
    read = Cubin.read(cubin, pattern)
    if splice:
        require_spliceable(read)
    read_ahead(read)
    binary = Binary(read, _labels(read, cubin, kernel))
    if splice:
        inspection.write_spliced(binary, splice)
    return inspection.inspect(binary).but(spliced=splice and str(splice))


def _labels(cubin: Cubin, path: Path, kernel: str | None) -> Labels:
    """The names that came with its build, or those of the kernel that its symbol belongs to."""
    named = Kernel.here(kernel) if kernel else None
    if (built := labels_beside(path)) and (not named or built.symbol in cubin.kernel):
        return built
    arch = architecture(cubin)
    if named:
        return named.for_arch(arch).info.labels
    for name in bundled_kernels():
        labels = Kernel.here(name).for_arch(arch).info.labels
        if labels.symbol and labels.symbol in cubin.kernel:
            return labels
    return Labels()
