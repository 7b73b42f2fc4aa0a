"""The lock that keeps other work off a GPU while something on it is being timed."""

import fcntl
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

VARIABLE = "FA4OPT_TURNS"  # names the folder of the lock to the workers that share it

_FOLDERS: dict[int, tempfile.TemporaryDirectory[str]] = {}  # of this process's cards, by index


class CardLock:
    """Many may hold it together, to prepare; one holds it alone, to measure. It works among
    threads and among processes, and is released when its holder dies."""

    def __init__(self, folder: str | None, finish: Callable[[], object] = lambda: None) -> None:
        """All who name the same `folder` share the lock; with no folder, nobody waits.
        `finish` waits for the GPU work that was submitted while the lock was held."""
        self._folder, self._finish = folder, finish

    @classmethod
    def of_card(cls, index: int) -> "CardLock":
        """The lock that all the threads of this process share for one visible GPU."""
        if index not in _FOLDERS:
            _FOLDERS.setdefault(index, tempfile.TemporaryDirectory(prefix="fa4opt-card-"))
        return cls(_FOLDERS[index].name)

    def together(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_SH)

    def alone(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX)

    @contextmanager
    def _hold(self, how: int) -> Iterator[None]:
        if not self._folder:
            yield
            return
        with Path(self._folder, "card").open("w") as card:
            with Path(self._folder, "queue").open("w") as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)  # so that no one overtakes a holder that waits
                fcntl.flock(card, how)
            yield
            self._finish()
