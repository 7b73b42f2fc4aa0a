"""The GPU worker for captured launches. It launches one again on copies of the program's memory."""

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fa4opt.core.errors import RunFailed
from fa4opt.core.remote import serve
from fa4opt.device.captured_launch import Captured, read_captured
from fa4opt.device.messages import Regime, Timings, Variant
from fa4opt.runtime.loader import launch_kernel, load_kernel
from fa4opt.worker.graphs import as_graph
from fa4opt.worker.server import Worker
from fa4opt.worker.spread import CHUNK, Spread
from fa4opt.worker.timing import time_briefly, time_paired

# cuDNN's decode gives other bits in only a few of its launches, so a short kernel gets many.
SPREAD_LAUNCHES, MOST_SPREAD_LAUNCHES, SPREAD_SECONDS = 4, 200, 0.5
BLOCK, NEAR = 512, 4 * 2**20  # bytes; one copy of NEAR takes about as long as starting another
Move = tuple[int, int, int]  # a region's start and size, and where its other copy starts


class Relaunch:
    def __init__(self, launch: Captured, cubin: Path) -> None:
        self.launch = launch
        self._functions: dict[Path, Any] = {}
        self._before = [
            torch.from_numpy(np.fromfile(launch.memory(index), np.uint8)).cuda()
            for index in range(len(launch.regions))
        ]
        self._memory = [torch.empty_like(each) for each in self._before]
        starts = [each.data_ptr() for each in self._memory]
        self._parameters = launch.parameters(starts)
        places = [self._parameters.ctypes.data + offset for offset in launch.offsets]
        self._table = (ctypes.c_void_p * max(1, len(places)))(*places)
        self.stale: list[tuple[torch.Tensor, torch.Tensor]] = []
        moves = [(r.start, r.size, new) for r, new in zip(launch.regions, starts, strict=True)]
        sums = [_word_sum(each) for each in self._before]
        for each in self._before:  # a workspace may hold pointers too, as TMA descriptors do
            for words in _words(each):
                words.copy_(_moved(words, moves))
        self._spread = self._own_spread(cubin)
        self._check_against_program(sums, [(new, size, old) for old, size, new in moves])
        self.run(cubin)
        self.stale = self._not_idempotent()
        self.restore()
        self.run(cubin)
        self.run(cubin)
        if not self.gave_the_result():
            raise RunFailed("its result differs from one launch to the next, beyond its own spread")

    @property
    def deterministic(self) -> bool:
        return not any(map(self._spread.varies, range(len(self._memory))))

    def _own_spread(self, cubin: Path) -> Spread:
        self.restore()
        self.run(cubin)
        spread = Spread(self._memory)
        enough = time.monotonic() + SPREAD_SECONDS
        for count in range(MOST_SPREAD_LAUNCHES):
            if count >= SPREAD_LAUNCHES and time.monotonic() > enough:
                break
            self.restore()
            self.run(cubin)
            spread.widen(self._memory)
        return spread

    def _check_against_program(self, sums_before: list[int], back: list[Move]) -> None:
        """Each region that does not vary must have changed as it did in the program."""
        for index, region in enumerate(self.launch.regions):
            if self._spread.varies(index):
                continue
            change = _word_sum(self._memory[index], back) - _word_sum(self._before[index], back)
            if (sums_before[index] + change) % 2**64 != region.sum_after:
                raise RunFailed(
                    "a replay does not give the program's result, though replays agree with each "
                    "other: the kernel may read memory that its parameters do not point into"
                )

    def restore(self) -> None:
        for memory, before in zip(self._memory, self._before, strict=True):
            memory.copy_(before)

    def gave_the_result(self) -> bool:
        return all(self._spread.holds(*each) for each in enumerate(self._memory))

    def run(self, cubin: Path) -> None:
        self.put_back()
        self.launch_as_is(cubin)

    def put_back(self) -> None:
        """Undo what the last launch did to the memory that the next one needs."""
        for memory, before in self.stale:
            memory.copy_(before)

    def launch_as_is(self, cubin: Path) -> None:
        launch = self.launch
        if cubin not in self._functions:
            self._functions[cubin] = load_kernel(
                cubin.read_bytes(), launch.symbol, launch.shared_bytes
            )
        sizes = launch.grid, launch.block, launch.shared_bytes, launch.cluster
        launch_kernel(self._functions[cubin], *sizes, ctypes.addressof(self._table))

    def _not_idempotent(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """What a second launch changed, such as a tile counter, must be put back before each."""
        stale = []
        for index, (memory, before) in enumerate(zip(self._memory, self._before, strict=True)):
            first = self._spread.first[index]
            if self._spread.varies(index):  # a counter's few bytes would hide in its spread
                spans = _spans((memory != before) | (first != before))
            else:
                spans = _spans(memory != first)
            stale += [(memory[span], before[span]) for span in spans]
        return stale


def _spans(differs: torch.Tensor) -> list[slice]:
    """Whole blocks that cover the marked bytes. Those that lie close together are joined."""
    padded = torch.nn.functional.pad(differs, (0, -len(differs) % BLOCK))
    blocks = padded.view(-1, BLOCK).any(dim=1).nonzero().flatten().cpu().numpy() * BLOCK
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > NEAR) + 1)
    return [slice(int(run[0]), int(run[-1]) + BLOCK) for run in runs if len(run)]


def _words(memory: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return memory[: len(memory) // 8 * 8].view(torch.int64).split(CHUNK // 8)


def _moved(words: torch.Tensor, moves: Sequence[Move]) -> torch.Tensor:
    """With each word that points into a region made to point into its other copy."""
    moved = words
    for start, size, other in moves:
        moved = torch.where(
            (words >= start) & (words < start + size), words + (other - start), moved
        )
    return moved


def _word_sum(memory: torch.Tensor, moves: Sequence[Move] = ()) -> int:
    return sum(int(_moved(words, moves).sum()) for words in _words(memory)) % 2**64


class RelaunchWorker(Worker):
    """A variant's `kernel` is the captured launch's folder, and its `library` the plain cubin."""

    _relaunch: Relaunch | None = None

    def time(self, contenders: list[Any], shape: str, rounds: int, regime: Regime) -> Timings:
        """The time that it takes to put memory back is left out."""
        timings = time_paired([*map(self._run, contenders)], rounds, regime, self._monitor)
        copying = self._copying_ms(min(map(min, timings.ms)))
        return timings.but(ms=tuple(tuple(ms - copying for ms in row) for row in timings.ms))

    def launch(self, variant: dict[str, Any], shape: str, times: int) -> None:
        for _ in range(times):
            self._run(variant)()
        torch.cuda.synchronize()

    def is_deterministic(self, variant: dict[str, Any]) -> bool:
        self._run(variant)
        assert self._relaunch
        return self._relaunch.deterministic

    def record(self, probed: dict[str, Any], plain: dict[str, Any], shape: str, path: str) -> bool:
        run, buffer, relaunch = self._run(probed), self._buffer, self._relaunch
        assert buffer is not None and relaunch
        run()  # loads the code, which cannot be done in a capture

        def second_of_two() -> None:
            relaunch.restore()
            buffer.zero_()
            run()
            run()

        as_graph(second_of_two).replay()
        buffer.cpu().numpy().tofile(path)
        return relaunch.gave_the_result()

    def time_groups(self, groups: list[list[Any]], shape: str, **how: Any) -> Any:
        ms = np.array(super().time_groups(groups, shape, **how))
        return (ms - self._copying_ms(ms.min())).tolist()

    def same_outputs(self, variants: list[Any], plain: Any, shape: str) -> list[bool]:
        same = []
        for run in map(self._run, variants):
            assert self._relaunch
            self._relaunch.restore()
            run()
            same.append(self._relaunch.gave_the_result())
        return same

    def _timed_run(self, variant: Any, shape: str) -> Callable[[], object]:
        return self._run(variant)

    def _copying_ms(self, least_ms: float) -> float:
        """The copies' own timing is noisy, and must not leave a tiny kernel with no time at all."""
        assert self._relaunch
        if not self._relaunch.stale:
            return 0
        return min(*time_briefly([self._relaunch.put_back]), 0.9 * least_ms)

    def _run(self, sent: dict[str, Any]) -> Callable[[], None]:
        variant = Variant.model_validate(sent)
        if not self._relaunch or self._relaunch.launch.folder != variant.kernel:
            self._relaunch = None
            try:
                self._relaunch = Relaunch(read_captured(variant.kernel), variant.library)
            except torch.OutOfMemoryError:
                raise RunFailed("the GPU has no room for three copies of its memory") from None
        return partial(self._relaunch.run, variant.cubin or variant.library)


if __name__ == "__main__":
    serve(RelaunchWorker())
