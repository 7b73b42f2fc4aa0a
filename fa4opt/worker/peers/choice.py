"""Finds a peer's best: the fastest of its modes that gives the right answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fa4opt.core.errors import RunFailed
from fa4opt.device.messages import PeerChoice
from fa4opt.worker.gate import poison
from fa4opt.worker.peers import modes_of
from fa4opt.worker.peers.modes import Mode
from fa4opt.worker.rotation import Rotation
from fa4opt.worker.timing import time_briefly
from fa4opt.workloads import Problem, Workload
from fa4opt.workloads.families import family_of
from fa4opt.workloads.gate import Output
from fa4opt.workloads.problem import AttentionProblem

# Times the gate's budget. Peers that merge splits in 16 bits go past that, and are still right.
LENIENCE = 4


@dataclass(frozen=True)
class Chosen:
    run: Callable[[], object]
    report: PeerChoice


def choose(name: str, workload: Workload, problem: Problem, rotation: Rotation) -> Chosen:
    working: list[tuple[Mode, Callable[[], object], tuple[float, float | None]]] = []
    refused: dict[str, str] = {}
    budgets = family_of(workload).budgets(workload)
    try:
        modes = modes_of(name, workload, problem)
    except (ImportError, OSError) as error:
        raise RunFailed(f"it cannot be loaded: {error}") from None
    for mode in modes:
        try:
            run = rotation.runner(mode.prepare(problem), problem.inputs)
            working.append((mode, run, _checked(run, problem, budgets)))
        except Exception as error:  # other people's code refuses with any kind of error
            torch.cuda.synchronize()  # after a fault this raises too, and the worker is replaced
            refused[mode.label] = (str(error).strip() or repr(error)).splitlines()[0][:300]
    if not working:
        raise RunFailed(next(iter(refused.values())))
    # Even a lone mode, so that one that no graph can hold fails here, and not the whole row.
    ms = time_briefly([run for _, run, _ in working])
    mode, run, (ratio, relative) = working[ms.index(min(ms))]
    us = {each[0].label: round(1000 * time, 2) for each, time in zip(working, ms, strict=True)}
    report = PeerChoice(
        build=mode.build,
        mode=mode.name,
        error_ratio=round(ratio, 3),
        tried_us=us,
        refused=refused,
        error=relative,
        nonzero_mean_error=_nonzero_mean_error(mode, problem),
    )
    return Chosen(run, report)


def _checked(
    run: Callable[[], Any], problem: Problem, budgets: Sequence[Output]
) -> tuple[float, float | None]:
    """The worst error in the family's measure, and the relative one. They are those of a second
    call, since the first may leave a plan that is used up."""
    run()
    poison(problem)
    results = run()
    # A call gives the problem's first output, or a tuple of the first few.
    results = results if isinstance(results, tuple) else (results,)
    for output, result in zip(problem.outputs, results, strict=False):
        output.copy_(result.reshape(output.shape))
    errors = problem.errors()
    measured = errors.by_output()
    for output, each in zip(problem.outputs[: len(results)], budgets, strict=False):
        error, budget = measured[each.name], LENIENCE * each.budget
        if error > budget or output.isnan().any():
            complaint = each.complaint.format(name=each.name, error=error, budget=budget)
            raise RunFailed(f"its answer is wrong: {complaint}")
    return max(measured[each.name] for each in budgets[: len(results)]), errors.relative


def _nonzero_mean_error(mode: Mode, problem: Problem) -> float | None:
    """However large this is, the peer is still timed: the bench shows it beside the time."""
    if not isinstance(problem, AttentionProblem) or problem.work.dtype != "fp8":
        return None
    other = type(problem)(type(problem.case)("", problem.work, values="needles"), 0, problem.device)
    output = other.outputs[0]
    output.copy_(mode.prepare(other)(*other.inputs).reshape(output.shape))
    return other.errors().relative
