"""A child process that answers calls in JSON, and can be killed and replaced.

JSON and not pickle, since a child may run code that the parent does not trust.
"""

import errno
import gc
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_json

from fa4opt.core.children import Child, kill_group
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.paths import PACKAGE

MAX_REPLY_BYTES = 64 * 2**20
_USUAL_THRESHOLDS = (700, 10, 10)
# The package may be a checkout that only the parent's working directory makes importable.
_BOOT = (
    "import sys, runpy; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
# Until `serve`: collecting garbage as often as usual takes a fifth of the time of the imports.
_COLLECT_SELDOM = "import gc; gc.set_threshold(200_000); "


def module_command(module: str, prelude: str = "") -> list[str]:
    return [sys.executable, "-P", "-c", prelude + _BOOT, str(PACKAGE.parent), module]


class RemoteError(Exception):
    """The call raised, or the child died. The child is gone; the next call starts another."""


class RemoteTimeout(RemoteError):
    pass


class Remote:
    """Runs `module`, which calls `serve`. One thread calls at a time; any may `close`."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._command = module_command(module, _COLLECT_SELDOM)
        self._environment = {**os.environ, **(environment or {})}
        self._child: Child | None = None
        self._log: IO[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._child is not None

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any:
        child = self.start()
        assert child.stdin
        try:
            with suppress(BrokenPipeError):  # reading will say how it died
                child.stdin.write(to_json({"method": method, "arguments": arguments}) + b"\n")
            reply = self._read(child, timeout)
            if "error" in reply:
                raise RemoteError(str(reply["error"]))
        except BaseException:
            self.close()
            raise
        if "bad_input" in reply:
            raise BadInput(str(reply["bad_input"]))
        if "run_failed" in reply:
            raise RunFailed(str(reply["run_failed"]))
        return reply.get("result")

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            kill_group(child)

    def start(self) -> Child:
        if self._child:
            return self._child
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self._child = Child(
            self._command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        return self._child

    def _read(self, child: Child, timeout: float) -> dict[str, Any]:
        assert child.stdout
        deadline, line = time.monotonic() + timeout, bytearray()
        replies = select.poll()  # select() cannot wait on a descriptor above 1,023
        replies.register(child.stdout, select.POLLIN)
        while not line.endswith(b"\n") and len(line) < MAX_REPLY_BYTES:
            if not replies.poll(1000 * max(0, deadline - time.monotonic())):
                raise RemoteTimeout(f"no answer in {timeout:.0f} s")
            if not (chunk := child.stdout.read(2**16)):
                kill_group(child)
                raise RemoteError(f"the process ended with status {child.returncode}{self._tail()}")
            line += chunk
        with suppress(ValueError):
            if isinstance(reply := json.loads(line), dict):
                return reply
        raise RemoteError("the process answered with something that is not a reply")

    def _tail(self) -> str:
        assert self._log
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 600))
        text = self._log.read().decode(errors="replace").strip()
        return f": {text}" if text else ""


def serve(service: object, lazy_collection: bool = False) -> None:
    """Answer calls to the methods of `service` until the parent goes away. `lazy_collection` is for
    a service whose garbage holds nothing as scarce as a GPU's memory."""
    gc.freeze()
    if not lazy_collection:
        gc.set_threshold(*_USUAL_THRESHOLDS)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not reach the reply pipe
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            reply = {"result": getattr(service, request["method"])(**request["arguments"])}
        except BadInput as error:
            reply = {"bad_input": str(error)}
        except RunFailed as error:
            reply = {"run_failed": str(error)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": _describe(error)}
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                place = Path(error.filename or ".").absolute()  # the machine is at fault
                reply = {"run_failed": f"cannot write in {place}: {error.strerror}"}
        replies.write(to_json(reply) + b"\n")
        replies.flush()


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {str(error).strip()}"


def _die_with(parent: int) -> None:
    """A stuck child ends even if a fork of its dead parent keeps the guard's pipe open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
