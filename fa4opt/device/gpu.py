"""The parent's handle on the GPU worker. A worker that hangs or faults is replaced."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fa4opt.core.children import Closing
from fa4opt.core.environment import Environment
from fa4opt.core.errors import GpuLost, KernelFailed, RunFailed
from fa4opt.core.remote import Remote, RemoteError, RemoteTimeout
from fa4opt.device.card_lock import CardLock
from fa4opt.device.messages import PeerChoice, Regime, Timings, Variant
from fa4opt.workloads import Workload
from fa4opt.workloads.families import family_of
from fa4opt.workloads.gate import CaseResult, judge_cases
from fa4opt.workloads.saved_inputs import SavedInputs

START_TIMEOUT = 180
PEER_TIMEOUT = 900  # upstream and FlashInfer compile at their first calls
ENERGY_SECONDS = 10
SLOWEST_FLOPS = 20e12  # a launch that is slower than this, beyond `patience`, counts as hung


def _only(index: int) -> dict[str, str]:
    """The environment in which the visible GPU `index` comes first."""
    if not index:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[index : index + 1] if visible is not None else [str(index)]
    return {"CUDA_VISIBLE_DEVICES": "".join(names).strip()}


def _held_to_budgets(results: Iterable[CaseResult], workload: Workload) -> list[CaseResult]:
    """The budgets come from this process, which runs no patched code."""
    return [result.but(budgets=family_of(workload).budgets(workload)) for result in results]


class Gpu(Closing):
    worker_module = "fa4opt.worker.server"

    def __init__(
        self,
        seed: int = 0,
        patience: float = 30,
        index: int = 0,
        inputs: Sequence[SavedInputs] = (),
    ) -> None:
        """`seed` fixes the gate's inputs. `patience` is the seconds that any call may take.
        `index` counts among the visible GPUs."""
        self._seed, self.patience, self.index, self._inputs = seed, patience, index, inputs
        # It is held during each call, so that no worker of this process disturbs another's timing.
        self.lock: Callable[[], AbstractContextManager[object]] = CardLock.of_card(index).alone
        self.variables = _only(index)
        self._worker = Remote(self.worker_module, self.variables)
        self._spare = Remote(self.worker_module, self.variables)
        self._started = self._closed = False
        self.calling = threading.RLock()  # several threads of a search share one worker
        self.environment = self._start()

    def close(self) -> None:
        self._closed = True  # so that a thread which is still measuring starts no new worker
        self._worker.close()
        self._spare.close()

    def twin(self) -> "Gpu":
        """Another worker on this card, with the same inputs."""
        return Gpu(self._seed, self.patience, self.index, self._inputs)

    def renew(self) -> None:
        """Take a new worker, so that nothing a patch did to this one reaches a later verdict."""
        self._worker.close()
        self._worker, self._spare, self._started = self._spare, self._worker, False

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the card across several calls, so that none of them has to wait for it."""
        with self.calling, (lock := self.lock)():
            self.lock = nullcontext
            try:
                yield
            finally:
                self.lock = lock

    def release(self) -> None:
        """Free the inputs that the worker keeps for later calls."""
        self._call("release", self.patience)

    def visible_cards(self) -> int:
        """As the worker sees them: all of ours if this is the first, else one."""
        return int(self._call("cards", self.patience))

    def gate(
        self, variant: Variant, workload: Workload, thorough: bool, target_only: bool = False
    ) -> list[CaseResult]:
        request = {"variant": variant, "shape": workload.key, "thorough": thorough}
        request |= {"target_only": target_only}
        results = self._call("gate", self._allowance(workload, launches=6), **request)
        self._check_seal([variant])
        return _held_to_budgets(map(CaseResult.model_validate, results), workload)

    def time(
        self,
        contenders: Sequence[Variant | str],
        workload: Workload,
        rounds: int,
        regime: Regime = "burst",
    ) -> Timings:
        samples = len(contenders) * (rounds + 3)
        seconds_each = 1 if regime == "sustained" else 0.2
        seconds = self._allowance(workload, samples) + samples * seconds_each
        request = {"contenders": contenders, "rounds": rounds, "regime": regime}
        timings = Timings.model_validate(self._call("time", seconds, shape=workload.key, **request))
        self._check_seal(contenders)
        checks = _held_to_budgets(timings.checks, workload)
        if checks and (failure := judge_cases(checks).failure):
            raise KernelFailed("tampered", f"it passed the gate, but not so its {failure}")
        return timings

    def time_batches(
        self,
        variants: Sequence[Variant],
        batches: Sequence[Workload],
        rounds: int,
        regime: Regime = "burst",
    ) -> list[Timings]:
        """Quickly, and by batch. Outputs are not checked, so no variant may be patched."""
        launches = 2 * len(variants) * (rounds + 3)
        seconds = self.patience + launches * sum(each.flops for each in batches) / SLOWEST_FLOPS
        request = {"variants": variants, "shapes": [each.key for each in batches]}
        found = self._call("time_batches", seconds, rounds=rounds, regime=regime, **request)
        return [*map(Timings.model_validate, found)]

    def joules(self, contender: Variant | str, workload: Workload) -> float | None:
        seconds = self._allowance(workload, launches=6) + ENERGY_SECONDS
        found = self._call("energy", seconds, contender=contender, shape=workload.key)
        return None if found is None else float(found)

    def launch(self, variant: Variant, workload: Workload, times: int) -> None:
        seconds = self._allowance(workload, times)
        self._call("launch", seconds, variant=variant, shape=workload.key, times=times)

    def choose_peer(self, name: str, workload: Workload) -> PeerChoice:
        found = self._call("choose_peer", PEER_TIMEOUT, name=name, shape=workload.key)
        return PeerChoice.model_validate(found)

    def allocate(self, size: int) -> int:
        return int(self._call("allocate", self.patience, size=size))

    def record(self, probed: Variant, plain: Variant, workload: Workload, path: Path) -> bool:
        request = {"probed": probed, "plain": plain, "shape": workload.key, "path": path}
        return bool(self._call("record", self._allowance(workload, launches=4), **request))

    def time_groups(
        self,
        groups: Sequence[Sequence[Variant]],
        workload: Workload,
        rounds: int,
        sample_ms: float,
        rest: float,
    ) -> list[list[list[float]]]:
        """Milliseconds by group, member and round. No verdict may rest on them."""
        samples = sum(map(len, groups)) * (rounds + 2)
        seconds_each = 0.05 + (1 + rest) * sample_ms / 100
        seconds = self._allowance(workload, samples) + samples * seconds_each
        request = {"groups": groups, "rounds": rounds, "sample_ms": sample_ms, "rest": rest}
        return list(self._call("time_groups", seconds, shape=workload.key, **request))

    def same_outputs(
        self, variants: Sequence[Variant], plain: Variant, workload: Workload
    ) -> list[bool]:
        """Whether each gives the plain one's output, in the sense of `record`."""
        seconds = self._allowance(workload, 2 * len(variants))
        request = {"variants": variants, "plain": plain, "shape": workload.key}
        return list(self._call("same_outputs", seconds, **request))

    def _check_seal(self, ran: Sequence[Variant | str]) -> None:
        if any(isinstance(each, Variant) and each.patched for each in ran):
            self._spare.start()  # it imports while this worker is still in use
            if names := self._call("replaced", self.patience):
                self.renew()
                raise KernelFailed(
                    "tampered", f"the patch replaced {', '.join(map(str, names[:5]))}"
                )

    def _allowance(self, workload: Workload, launches: int) -> float:
        return self.patience + launches * workload.flops / SLOWEST_FLOPS

    def _start(self) -> Environment:
        if self._closed:
            raise GpuLost("the GPU worker is closed")
        self._started = True
        try:
            self._worker.call("cards", START_TIMEOUT)  # its imports need not hold the card
            with self.lock():
                request = {"seed": self._seed, "inputs": self._inputs}
                found = self._worker.call("start", START_TIMEOUT, **request)
            return Environment.model_validate(found)
        except (RemoteError, RunFailed) as error:
            self._worker.close()
            name = f"GPU {self.index}" if self.index else "the GPU"
            raise GpuLost(f"{name} cannot be used: {error}") from None

    def _call(self, method: str, seconds: float, **arguments: Any) -> Any:
        try:
            with self.calling:
                if not (self._started and self._worker.running):
                    self._start()
                with nullcontext() if method == "replaced" else self.lock():  # that uses no card
                    return self._worker.call(method, seconds, **arguments)
        except RemoteTimeout as error:
            raise KernelFailed("hung", f"the GPU worker was killed: {error}") from None
        except RemoteError as error:
            raise KernelFailed("crashed", str(error).splitlines()[0][:400]) from None
