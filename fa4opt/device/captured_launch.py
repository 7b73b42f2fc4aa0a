"""A captured launch: its code, its parameters and the memory that they point into."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fa4opt.binary.cubin import MAX_BYTES, Cubin, NoSuchKernel
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, read_bytes

Dimensions = tuple[int, int, int]


class Region(Record):
    """One allocation of the program's."""

    start: int
    size: int
    sum_after: int  # of its 64-bit words, once the program's own launch had ended


class Captured(Record):
    folder: Path
    symbol: str
    grid: Dimensions = (0, 0, 0)
    block: Dimensions = (0, 0, 0)
    cluster: Dimensions | None = None
    shared_bytes: int = 0
    registers: int = 0
    offsets: tuple[int, ...] = ()  # of the parameters
    regions: tuple[Region, ...] = ()
    in_graph: bool = False
    problem: str | None = None  # why it cannot be launched again

    @property
    def key(self) -> str:
        """What stands for its shape in a trace."""
        return " by ".join("x".join(map(str, sizes)) for sizes in (self.grid, self.block))

    def memory(self, index: int) -> Path:
        """A region's bytes from before the launch."""
        return self.folder / f"{index}.memory"

    def parameters(self, starts: Sequence[int]) -> NDArray[np.uint64]:
        """With each pointer moved, for regions that now lie at `starts`. A TMA descriptor holds
        its address as a plain word too."""
        old = np.fromfile(self.folder / "0.parameters", np.uint64)
        new = old.copy()
        for region, start in zip(self.regions, starts, strict=True):
            inside = (old >= region.start) & (old < region.start + region.size)
            new[inside] = old[inside] - np.uint64(region.start) + np.uint64(start)
        return new

    def cubin(self) -> Cubin:
        """The loaded cubin that has this kernel. Raises `BadInput` if that is not clear."""
        found, problem = {}, "no cubin that the program loaded has it"
        for path in sorted(self.folder.glob("*.cubin")):
            try:
                cubin = Cubin(read_bytes(path, "cubin", MAX_BYTES), "its cubin", self.symbol)
            except NoSuchKernel:  # its name was only among the cubin's other text
                continue
            except BadInput as error:
                problem = str(error)
                continue
            if cubin.kernel == self.symbol:
                found[cubin.code_sha256] = cubin
        fitting = [each for each in found.values() if each.registers == self.registers]
        if len(found) == 1 or len(fitting) == 1:
            return (fitting or list(found.values()))[0]
        raise BadInput(f"{len(found)} different kernels have its name" if found else problem)


def read_captured(folder: Path) -> Captured:
    symbol = (folder / "0.symbol").read_text(errors="replace")
    try:
        report = json.loads((folder / "launch.json").read_text())
    except (OSError, ValueError):
        report = {"problem": "the program ended during its capture"}
    return Captured(folder=folder, symbol=symbol, **report)
