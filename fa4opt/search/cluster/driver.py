"""The driver's side: the connection, compiles as tasks, and a handle on each actor."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fa4opt.build.artifact import MANIFEST, Artifact, Manifest
from fa4opt.build.builder import Builder
from fa4opt.core.errors import BadInput, Fa4optError, GpuLost, RunFailed
from fa4opt.core.records import replacing
from fa4opt.kernel import Kernel
from fa4opt.knobs import Value
from fa4opt.search.cluster import node

CONNECT_SECONDS = 5
POLL_SECONDS = 0.2
COMPILE_RETRIES = 5  # when the node that it ran on is lost


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a cluster that is running. Ray itself would retry a wrong address for minutes."""
    if address != "auto":
        if not (match := re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)):
            raise BadInput(f"--ray takes HOST:PORT, as `ray start` prints, or auto: {address!r}")
        try:
            socket.create_connection((match[1], int(match[2])), CONNECT_SECONDS).close()
        except (OSError, OverflowError, UnicodeError) as error:
            raise RunFailed(f"no Ray cluster answers at {address}: {error}") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with redirect_stdout(sys.stderr):  # Ray prints there when a node dies
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, RayError) as error:
            raise RunFailed(f"cannot join the cluster at {address}: {_last_line(error)}") from None
        try:
            yield
        finally:
            ray.shutdown()


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


def cores() -> int:
    return int(ray.cluster_resources().get("CPU", 1))


class RayBuilder(Builder):
    """Compiles on any node, into this machine's cache."""

    _closing = False

    def close(self) -> None:
        self._closing = True
        super().close()

    def _compile(self, kernel: Kernel, parameters: dict[str, Value], folder: Path) -> Artifact:
        task = ray.remote(num_cpus=1, max_retries=COMPILE_RETRIES)(node.compile_variant)
        source = node.Source.of(kernel)
        promise = task.remote(source, self.arch, parameters, folder.name, kernel.stage)
        while not ray.wait([promise], timeout=POLL_SECONDS)[0]:
            if self._closing:
                raise RunFailed("the search is over")
        try:
            node.unpack(_unwrap(ray.get(promise)), folder)
        except RayError as error:
            raise RunFailed(f"the cluster could not compile: {_last_line(error)}") from None
        return Artifact(folder=folder, manifest=Manifest.read(folder / MANIFEST))


class Actor:
    def __init__(self, place: dict[str, Any], number: int, gpus: int) -> None:
        """`place` is a row of `ray.nodes()`."""
        self.card = f"node {place['NodeID'][:6]} " + (f"GPU {number}" if gpus else "replay")
        resources = place["Resources"]
        # Timings must not wait for a CPU, but the compiles need one too.
        own_core = gpus and resources.get("CPU", 0) > resources["GPU"]
        here = NodeAffinitySchedulingStrategy(place["NodeID"], soft=False)
        made = ray.remote(num_gpus=gpus, num_cpus=int(own_core), scheduling_strategy=here)
        self._handle: Any = made(node.Station).remote()
        self._sent: set[Path] = set()

    def open(self, order: node.Order) -> Any:
        """A promise for `answer`, so that all actors start at once."""
        return self._handle.open.remote(order)

    def call(
        self, shape: str, method: str, given: Sequence[Any], builds: Sequence[Path], traces: Path
    ) -> Any:
        new = {folder.name: node.pack(folder) for folder in set(builds) - self._sent}
        answer, files = self.answer(self._handle.call.remote(shape, method, given, new))
        self._sent.update(builds)
        for name, data in files.items():
            with replacing(traces / Path(name).name) as draft:
                draft.write_bytes(data)
        return _unwrap(answer)

    def answer(self, promise: Any, timeout: float | None = None) -> Any:
        try:
            return _unwrap(ray.get(promise, timeout=timeout))
        except RayError as error:
            raise GpuLost(f"{self.card} does not answer: {_last_line(error)}") from None

    def close(self) -> None:
        ray.kill(self._handle)


def _unwrap(answer: Any) -> Any:
    if isinstance(answer, Fa4optError):
        raise answer
    return answer


def start_actors(replay: bool) -> list[Actor]:
    """One for each GPU; for recordings, one for each node."""
    return [
        Actor(place, number, gpus=int(not replay))
        for place in ray.nodes()
        if place["Alive"]
        for number in range(1 if replay else int(place["Resources"].get("GPU", 0)))
    ]
