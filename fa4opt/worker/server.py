"""The GPU worker. It runs and measures; it judges nothing."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from fa4opt import __version__
from fa4opt.build.toolchain import TOOLCHAIN
from fa4opt.core.environment import Environment, arch_of
from fa4opt.core.errors import RunFailed
from fa4opt.core.remote import serve
from fa4opt.device import card_lock
from fa4opt.device.messages import PeerChoice, Regime, Timings, Variant
from fa4opt.runtime.loader import load_function
from fa4opt.spec import MAIN, load_spec
from fa4opt.worker.batches import TimedBatch, time_batches
from fa4opt.worker.gate import Launcher, poison, run_case, same_bits, snapshot
from fa4opt.worker.graphs import as_graph
from fa4opt.worker.groups import time_groups
from fa4opt.worker.integrity import Seal
from fa4opt.worker.peers.choice import Chosen, choose
from fa4opt.worker.rotation import Rotation
from fa4opt.worker.telemetry import Monitor
from fa4opt.worker.timing import joules_per_launch, time_paired
from fa4opt.workloads import Case, Problem, Workload, parse_workload
from fa4opt.workloads.families import family_of
from fa4opt.workloads.gate import CaseResult
from fa4opt.workloads.saved_inputs import SavedInputs

KEPT_SHARE = 0.4  # of the GPU's memory, for inputs that later calls will use again
FREE_SHARE = 0.3  # with less of it free, as beside another worker, none are kept


@dataclass
class _Timed:
    """The problem that was timed last, with its copies of the caches and its peers' best modes."""

    workload: Workload
    problem: Problem
    rotation: Rotation
    peers: dict[str, Chosen] = field(default_factory=dict)

    def peer(self, name: str) -> Chosen:
        if name not in self.peers:
            self.peers[name] = choose(name, self.workload, self.problem, self.rotation)
        return self.peers[name]


class Worker:
    def __init__(self) -> None:
        self._problems: dict[Case, Problem] = {}
        self._batches: dict[str, TimedBatch] = {}
        self._last: _Timed | None = None
        self._buffer: torch.Tensor | None = None
        self._captured: dict[str, Case] = {}
        self._lock = card_lock.CardLock(os.environ.get(card_lock.VARIABLE), torch.cuda.synchronize)

    def start(self, seed: int, inputs: Sequence[dict[str, Any]] = ()) -> Environment:
        self._captured = {
            each.shape: each.case() for each in map(SavedInputs.model_validate, inputs)
        }
        if not torch.cuda.is_available():
            cause = "finds no usable GPU" if torch.version.cuda else "was built without CUDA"
            raise RunFailed(f"PyTorch {torch.__version__} {cause}")
        card = torch.cuda.get_device_properties(0)
        self._seed, self._card, self._monitor = seed, card, Monitor()
        self._seal = Seal(globals())
        return Environment(
            device=card.name,
            arch=arch_of(card.major, card.minor),
            sms=card.multi_processor_count,
            driver=self._monitor.driver,
            torch=str(torch.__version__),
            toolchain=TOOLCHAIN,
            fa4opt=__version__,
        )

    def cards(self) -> int:
        return torch.cuda.device_count()

    def gate(
        self, variant: dict[str, Any], shape: str, thorough: bool, target_only: bool = False
    ) -> list[CaseResult]:
        """Results up to the first failure, since a broken kernel is best launched no further."""
        workload, results = parse_workload(shape), []
        self._seal.include(type(workload).__module__)
        targets = dict.fromkeys([workload.target_case(), self._target(workload)])
        spec = load_spec(Path(variant["kernel"]))
        hard = () if target_only else spec.hard_cases(workload, thorough)
        for case in (*hard, *targets):
            problem, launch = self._problem(case), self._bind(variant, case.workload)
            results.append(run_case(case, problem, launch))
            if variant["patched"] and not results[-1].failure():
                # Values that nobody could know, at the same addresses, defeat a remembered answer.
                problem.draw(secrets.randbits(48))
                results[-1] = run_case(case, problem, launch)
            if not results[-1].inputs_intact or results[-1].errors.stray_writes:
                del self._problems[case]
                self._batches.pop(shape, None)
            if results[-1].failure():
                break
        return results

    def time(self, contenders: list[Any], shape: str, rounds: int, regime: Regime) -> Timings:
        """A contender is a variant, or a peer's name."""
        timed = self._timed(parse_workload(shape))
        problem, runs = timed.problem, [self._runner(each, timed) for each in contenders]
        suspects = {
            i for i, each in enumerate(contenders) if isinstance(each, dict) and each["patched"]
        }
        if not suspects or regime == "sustained":
            return time_paired(runs, rounds, regime, self._monitor)
        checks = []

        @contextmanager
        def watch(index: int) -> Iterator[None]:
            problem.draw(secrets.randbits(48))
            timed.rotation.refresh()
            poison(problem)
            yield
            if index in suspects:
                checks.append(CaseResult(case="timed launches", errors=problem.errors()))

        return time_paired(runs, rounds, regime, self._monitor, watch).but(checks=tuple(checks))

    def time_batches(
        self, variants: list[dict[str, Any]], shapes: list[str], rounds: int, regime: Regime
    ) -> list[Timings]:
        binders: dict[Any, Any] = {
            (index if variants.count(each) > 1 else 0, repr(each)): partial(self._bind, each)
            for index, each in enumerate(variants)
        }
        if not self._batches.keys() >= set(shapes):
            self._make_room()
        batches = [self._batch(shape) for shape in shapes]
        return time_batches(binders, batches, rounds, regime == "sustained", self._monitor)

    def energy(self, contender: Any, shape: str) -> float | None:
        run = self._runner(contender, self._timed(parse_workload(shape)))
        return joules_per_launch(run, self._monitor)

    def launch(self, variant: dict[str, Any], shape: str, times: int) -> None:
        workload = parse_workload(shape)
        launch, problem = self._bind(variant, workload), self._problem(self._target(workload))
        for _ in range(times):
            launch(*problem.arguments)
        torch.cuda.synchronize()

    def release(self) -> None:
        self._problems.clear()
        self._batches.clear()
        torch.cuda.empty_cache()

    def replaced(self) -> list[str]:
        """Parts of the timers or the gate that loaded code has replaced."""
        return self._seal.broken()

    def choose_peer(self, name: str, shape: str) -> PeerChoice:
        """Find the peer's best mode, which its name then stands for."""
        timed = self._timed(parse_workload(shape))
        timed.peers.pop(name, None)
        return timed.peer(name).report

    def allocate(self, size: int) -> int:
        """Make the buffer that probes write to, in place of any other. Returns its address."""
        self._buffer = None
        with self._lock.together():
            self._buffer = torch.zeros(size, dtype=torch.uint8, device="cuda")
        return self._buffer.data_ptr()

    def record(self, probed: dict[str, Any], plain: dict[str, Any], shape: str, path: str) -> bool:
        """Save the buffer of a probed launch. Returns whether the two outputs are identical, or,
        where launches do not repeat bit for bit, whether its output is within the budgets."""
        assert self._buffer is not None
        workload, buffer = parse_workload(shape), self._buffer
        run_plain, run_probed = (self._bind(each, workload) for each in (plain, probed))
        with self._lock.together():
            timed = self._timed(workload)
            problem, run = timed.problem, timed.rotation.runner(run_probed, timed.problem.arguments)
            poison(problem)
            run_plain(*problem.arguments)
            expected = snapshot(problem.outputs)
            run_probed(*problem.arguments)  # loads the code, which cannot be done in a capture

        def second_of_two() -> None:
            # As in a timed burst, the recorded launch finds the clocks up, and L2 as warm or cold.
            poison(problem)
            buffer.zero_()
            run()
            run()

        graph = as_graph(second_of_two)
        with self._lock.alone():
            graph.replay()
        with self._lock.together():
            records, identical = buffer.cpu(), same_bits(expected, problem.outputs)
            if not (family := family_of(workload)).deterministic(workload):
                budgets = family.budgets(workload)
                result = CaseResult(case="probed", errors=problem.errors(), budgets=budgets)
                identical = not result.failure()
        records.numpy().tofile(path)
        return identical

    def time_groups(self, groups: list[list[Any]], shape: str, **how: Any) -> Any:
        runs = {str(each): self._timed_run(each, shape) for group in groups for each in group}
        return time_groups([[runs[str(each)] for each in group] for group in groups], **how)

    def same_outputs(self, variants: list[Any], plain: Any, shape: str) -> list[bool]:
        workload = parse_workload(shape)
        problem, family = self._problem(self._target(workload)), family_of(workload)

        def outputs(variant: Any) -> Sequence[torch.Tensor]:
            poison(problem)
            self._bind(variant, workload)(*problem.arguments)
            return problem.outputs

        def within_budget(_: object) -> bool:
            budgets = family.budgets(workload)
            return not CaseResult(case="", errors=problem.errors(), budgets=budgets).failure()

        exact = partial(same_bits, snapshot(outputs(plain)))
        holds = exact if family.deterministic(workload) else within_budget
        return [holds(outputs(each)) for each in variants]

    def _timed_run(self, variant: Any, shape: str) -> Callable[[], object]:
        workload = parse_workload(shape)
        fresh = self._last and self._last.problem is self._problem(self._target(workload))
        return self._runner(variant, self._last if self._last and fresh else self._timed(workload))

    def _target(self, workload: Workload) -> Case:
        """What is timed: the user's own tensors, where they gave some."""
        return self._captured.get(workload.key) or workload.target_case()

    def _timed(self, workload: Workload) -> _Timed:
        case = self._target(workload)
        problem = self._problem(case)
        if self._last and self._last.problem is problem:
            self._last.rotation.refresh()  # the gate may have drawn new values
        else:
            self._last = None  # frees its copies first
            self._last = _Timed(case.workload, problem, Rotation(workload, problem))
        return self._last

    def _runner(self, contender: Any, timed: _Timed) -> Callable[[], object]:
        if isinstance(contender, str):
            return timed.peer(contender).run
        return timed.rotation.runner(self._bind(contender, timed.workload), timed.problem.arguments)

    def _bind(self, sent: dict[str, Any], workload: Workload) -> Launcher:
        workload = workload.target_case().workload  # a dense shape may run as a ragged batch
        return bind_variant(
            Variant.model_validate(sent), workload, self._card.multi_processor_count
        )

    def _problem(self, case: Case) -> Problem:
        if case not in self._problems:
            self._make_room()
            with _needing_memory(f"{case.workload.key} ({case.name})"):
                self._problems[case] = case.problem(self._seed, "cuda")
        return self._problems[case]

    def _batch(self, shape: str) -> TimedBatch:
        if shape not in self._batches:
            case: Any = self._target(parse_workload(shape))
            with _needing_memory(shape):
                problem = self._problems.get(case)
                problem = problem or replace(case, timed_only=True).problem(self._seed, "cuda")
            self._batches[shape] = TimedBatch(case.workload, problem)
        return self._batches[shape]

    def _make_room(self) -> None:
        free, total = torch.cuda.mem_get_info()
        if torch.cuda.memory_allocated() > KEPT_SHARE * total or free < FREE_SHARE * total:
            self.release()


@contextmanager
def _needing_memory(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunFailed(f"the GPU has too little free memory for {what}") from None


def bind_variant(variant: Variant, workload: Workload, sms: int) -> Launcher:
    """A function that launches all of the variant's stages."""
    functions = {
        stage: _function(code.library, code.cubin, variant.instance)
        for stage, code in variant.stages.items()
    }
    main = functions.pop(MAIN)
    return load_spec(variant.kernel).bind(main, workload, variant.config, sms, **functions)


@cache
def _function(library: Path, cubin: Path | None, instance: int) -> Any:
    return load_function(library, cubin)


if __name__ == "__main__":
    serve(Worker())
