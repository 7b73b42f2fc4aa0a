"""Runs a kernel on the gate's cases, on any torch device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fa4opt.worker.graphs import as_graph
from fa4opt.workloads import Case, Problem
from fa4opt.workloads.families import family_of
from fa4opt.workloads.gate import CaseResult
from fa4opt.workloads.problem import AttentionProblem  # noqa: F401 (it is sealed with the rest)

REPEATS = 4
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Launcher = Callable[..., None]


def poison(problem: Problem) -> None:
    for tensor in problem.outputs:
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


def snapshot(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in tensors]


def same_bits(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(_INTEGERS[tensor.element_size()])

    return all(torch.equal(bits(a), bits(b)) for a, b in zip(these, those, strict=True))


def run_case(case: Case, problem: Problem, launch: Launcher) -> CaseResult:
    family, inputs = family_of(case.workload), snapshot(problem.inputs)
    poison(problem)
    launch(*problem.arguments)
    budgets = family.budgets(case.workload)
    result = CaseResult(case=case.name, errors=problem.errors(), budgets=budgets)
    if case.mode == "redrawn":
        intact = same_bits(inputs, problem.inputs)
        return _replay_on_new_draws(result.but(inputs_intact=intact), problem, launch)
    if case.mode == "rearranged":
        result = result.but(repeatable=_same_when_rearranged(problem, launch))
    elif case.mode != "once":
        first = snapshot(problem.outputs)
        again = _RELAUNCH[case.mode](case, problem, launch)
        if family.deterministic(case.workload):
            result = result.but(repeatable=all(same_bits(first, other.outputs) for other in again))
        else:
            result = _first_failure(result, problem, again)
    return result.but(inputs_intact=same_bits(inputs, problem.inputs))


def _first_failure(result: CaseResult, problem: Problem, again: Iterator[Problem]) -> CaseResult:
    """Launches that need not give the same bits must each be within the budgets."""
    while not result.failure() and (other := next(again, None)):
        for mine, theirs in zip(problem.outputs, other.outputs, strict=True):
            mine.copy_(theirs)  # only `problem` has the truth for these inputs
        result = result.but(errors=problem.errors())
    return result


def _same_when_rearranged(problem: Any, launch: Launcher) -> bool:
    for each in problem.rearrangements():
        launch(*each.arguments)
        if not same_bits(each.expected, each.outputs):
            return False
    return True


def _replay_on_new_draws(result: CaseResult, problem: Problem, launch: Launcher) -> CaseResult:
    if result.failure():
        return result
    graph = as_graph(lambda: launch(*problem.arguments))
    for seed in range(REPEATS):
        problem.draw(seed)
        poison(problem)
        graph.replay()
        if (replayed := result.but(errors=problem.errors())).failure():
            return replayed
    return result


def _repeat(case: Case, problem: Problem, launch: Launcher) -> Iterator[Problem]:
    for _ in range(REPEATS):
        poison(problem)
        launch(*problem.arguments)
        yield problem


def _graph(case: Case, problem: Problem, launch: Launcher) -> Iterator[Problem]:
    def twice() -> None:
        launch(*problem.arguments)
        poison(problem)
        launch(*problem.arguments)

    graph = as_graph(twice)
    return _repeat(case, problem, lambda *_: graph.replay())


def _streams(case: Case, problem: Problem, launch: Launcher) -> Iterator[Problem]:
    """Two launches at once: eager ones, then graphs that were captured on one stream."""
    twin = case.problem(0, "cuda")
    for mine, theirs in zip(problem.inputs, twin.inputs, strict=True):
        theirs.copy_(mine)
    pair = (problem, twin)

    def runner(each: Problem) -> Callable[[], None]:
        return lambda: launch(*each.arguments)

    eager = [runner(each) for each in pair]
    streams = [torch.cuda.Stream() for _ in pair]
    for runs in [eager, [as_graph(run).replay for run in eager]] * REPEATS:
        for each in pair:
            poison(each)
        torch.cuda._sleep(2_000_000)  # holds both streams back, so that they start together
        for stream, run in zip(streams, runs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()
        torch.cuda.synchronize()
        yield from pair


_RELAUNCH = {"repeat": _repeat, "graph": _graph, "streams": _streams}
