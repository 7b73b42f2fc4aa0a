"""What the parent and the GPU worker say to each other."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat

from fa4opt.core.records import Record
from fa4opt.core.stats import Samples
from fa4opt.knobs import Config
from fa4opt.spec import MAIN
from fa4opt.workloads.gate import CaseResult

Regime = Literal["burst", "short", "sustained"]  # short bursts serve only to choose and to rank

L2_POLICY = "warm: launches reuse the same buffers, and L2 is not flushed"
COLD_L2_POLICY = "cold for memory-bound rows, which rotate through 400 MB of caches, and else warm"


class StageCode(Record):
    library: Path
    cubin: Path | None = None  # device code to load in place of the library's own


class Variant(Record):
    """A built kernel, ready to be loaded."""

    kernel: Path
    library: Path
    config: Config
    cubin: Path | None = None  # device code to load in place of the library's own
    patched: bool = False  # its Python is not trusted
    instance: int = 0  # variants that differ only in this are loaded separately
    others: dict[str, StageCode] = {}  # `library` and `cubin` are the main stage's

    @property
    def stages(self) -> dict[str, StageCode]:
        return {MAIN: StageCode(library=self.library, cubin=self.cubin)} | self.others

    def with_cubin(self, stage: str, cubin: Path) -> Self:
        """This variant with other device code for one of its stages."""
        if stage == MAIN:
            return self.but(cubin=cubin)
        return self.but(others=self.others | {stage: self.others[stage].but(cubin=cubin)})


class PeerChoice(Record):
    """A peer at its best on one workload."""

    build: str  # the package and its version
    mode: str
    error_ratio: float  # on the target, in the family's measure
    tried_us: dict[str, float] = {}  # a brief timing of each right mode
    refused: dict[str, str] = {}  # why other modes did not run, or were wrong
    error: float | None = None  # on the target, as a share of the output's norm
    nonzero_mean_error: float | None = None  # in FP8: the same, with V of non-zero mean


class Timings(Samples):
    ms: tuple[tuple[PositiveFloat, ...], ...]
    checks: tuple[CaseResult, ...] = ()  # of what patched contenders' timed launches wrote

    def undisturbed(self, rounds: int) -> Self:
        """The rounds in which the contenders together were fastest. That favours none of them."""
        by_round = sorted(zip(*self.ms, strict=True), key=math.prod)
        return self.but(ms=tuple(zip(*by_round[:rounds], strict=True)))
