"""Lets the workers of several processes prepare on one card together, and measure on it alone."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

VARIABLE = "FA4OPT_TURNS"  # names the folder of the locks to the workers that share them


class Turns:
    """With no folder, nobody waits. A turn ends when its holder dies."""

    def __init__(self, folder: str | None, finish: Callable[[], object]) -> None:
        """`finish` waits for the work that was submitted during a turn."""
        self._folder, self._finish = folder, finish

    def together(self) -> AbstractContextManager[None]:
        return self._turn(fcntl.LOCK_SH)

    def alone(self) -> AbstractContextManager[None]:
        return self._turn(fcntl.LOCK_EX)

    @contextmanager
    def _turn(self, how: int) -> Iterator[None]:
        if not self._folder:
            yield
            return
        with Path(self._folder, "card").open("w") as card:
            with Path(self._folder, "queue").open("w") as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)  # so that no one overtakes a worker that waits
                fcntl.flock(card, how)
            yield
            self._finish()
