"""Further checks on a patched kernel that seems to have won."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.rewrite import shifted
from fa4opt.binary.sass import disassemble
from fa4opt.build.artifact import CUBIN
from fa4opt.core.errors import KernelFailed
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Timings, Variant
from fa4opt.workloads import Workload

ALIGNMENTS = 8  # shifts of one instruction each, which make up a 128-byte cache line
ALIGNMENT_ROUNDS = 3
WALL_MS = 100
WALL_TOLERANCE = 1.1
SHORTEST_MS = 0.1  # under this, the host's launch rate and not the kernel sets the wall time


def cross_check(gpu: Gpu, workload: Workload, pair: list[Variant], claimed: Comparison) -> None:
    """Time plain launches, each batch ending in a device-wide sync, by this process's own clock."""
    if claimed.ms < SHORTEST_MS:
        return
    launches = max(1, round(WALL_MS / (claimed.ms * claimed.speedup)))

    def seconds(variant: Variant) -> float:
        time.sleep(0.1)
        start = time.perf_counter()
        gpu.launch(variant, workload, launches)
        return time.perf_counter() - start

    with gpu.holding():  # a wait for the card must not count as the kernel's time
        mine, theirs = map(min, zip(*(map(seconds, pair) for _ in range(3)), strict=True))
    if claimed.speedup > WALL_TOLERANCE * theirs / mine:
        raise KernelFailed(
            "tampered",
            f"the worker's timer claims {claimed.speedup:.2f}x, and the judge's clock "
            f"gives {theirs / mine:.2f}x",
        )


def across_alignments(gpu: Gpu, workload: Workload, pair: list[Variant]) -> Comparison:
    """Compare the two at every alignment. Each is one sample, so layout counts as noise."""
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder, ThreadPoolExecutor() as threads:

        def copies(side: int) -> list[Variant]:
            stages = pair[side].stages.items()
            cubins = {name: Cubin.read(code.library.with_name(CUBIN)) for name, code in stages}
            listings = {name: disassemble(cubin) for name, cubin in cubins.items()}

            def one(shift: int) -> Variant:
                variant = pair[side]
                for name, cubin in cubins.items():
                    path = Path(folder, f"{side}-{name}-{shift}.cubin")
                    path.write_bytes(shifted(cubin, listings[name], shift).data)
                    variant = variant.with_cubin(name, path)
                return variant

            return list(threads.map(one, range(ALIGNMENTS)))

        timings = gpu.time(copies(0) + copies(1), workload, ALIGNMENT_ROUNDS)
    means = tuple(float(f"{geometric_mean(ms):.6g}") for ms in timings.ms)
    return compare(
        Timings(ms=(means[:ALIGNMENTS], means[ALIGNMENTS:]), telemetry=timings.telemetry)
    )
