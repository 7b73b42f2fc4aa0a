"""Every process that fa4opt starts is started here, so that none inherits the endpoint's key.

That keeps the key out of logs and ledgers. It is no sandbox: a child has the user's permissions, so
it can read the key wherever the user keeps it, or from another of their processes that has it.
"""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

KEY_VARIABLE = "FA4OPT_API_KEY"
_hidden: dict[str, str] = {}

# The guard reads whom to end, and then waits on a pipe that closes when the parent is gone. Linux's
# own parent-death signal would not do: it follows the starting thread, and spares grandchildren.
_GUARD = 'read who || exit; read _; kill -s TERM -- "$who" || exit; sleep 1; kill -s KILL -- "$who"'


def api_key() -> str:
    return os.environ.get(KEY_VARIABLE, _hidden.get(KEY_VARIABLE, "")).strip()


def hide_api_key() -> None:
    """Take the key out of this process's environment, which libraries hand to their children."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if KEY_VARIABLE in os.environ and (address := getenv(KEY_VARIABLE.encode())):
        _hidden[KEY_VARIABLE] = os.environ.pop(KEY_VARIABLE)
        # /proc/PID/environ goes on showing the text that the process began with.
        ctypes.memset(address, 0, len(ctypes.string_at(address)))


def _without_key(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != KEY_VARIABLE}


def run(
    command: Sequence[str | os.PathLike[str]], env: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run` for a short tool, whose output is captured. The caller checks its status."""
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(command, env=_without_key(env), capture_output=True, **options)


class Closing:
    """Something that owns child processes, which end with its `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Child(subprocess.Popen[bytes]):
    """A `Popen` that ends with its parent, even when the parent is killed outright.

    The child leads a process group of its own, so Ctrl-C is left to the parent and whatever the
    child starts ends with it. With `shares_terminal` it stays in the parent's group instead, and
    only the child itself is ended.
    """

    def __init__(
        self,
        command: Sequence[str],
        shares_terminal: bool = False,
        env: Mapping[str, str] = os.environ,
        **options: Any,
    ) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        try:
            super().__init__(
                command, env=_without_key(env), start_new_session=not shares_terminal, **options
            )
        except BaseException:
            self._dismiss_guard()
            raise
        assert self._guard.stdin
        self._guard.stdin.write(b"%d\n" % (self.pid if shares_terminal else -self.pid))

    def poll(self) -> int | None:
        if (status := super().poll()) is not None:
            self._dismiss_guard()
        return status

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self._dismiss_guard()
        return status

    def _dismiss_guard(self) -> None:
        """Once the child is reaped, its id may come to name another process."""
        assert self._guard.stdin
        self._guard.kill()
        self._guard.wait()
        self._guard.stdin.close()


def kill_group(child: subprocess.Popen[Any]) -> None:
    """End a child that leads its own process group, with whatever it started."""
    if child.returncode is None:  # once it is reaped, its id may be another process's
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
