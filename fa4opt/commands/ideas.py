"""`try` and `agent`, which judge the ideas of a person, a coding agent or a model."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fa4opt.agent.driver import Limits, Step, drive, find_program
from fa4opt.agent.endpoint import Endpoint, EndpointFailed
from fa4opt.agent.idea import MAX_BATCH, Idea
from fa4opt.agent.idea_judge import Answer, IdeaJudge
from fa4opt.agent.look import Look, View, look
from fa4opt.agent.prebuild import Built, prebuild
from fa4opt.commands.searching import Searched, closing_report, search
from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.ledger.run import has_entries
from fa4opt.search.loop import Budget

GREETING_SECONDS = 30


class Tried(Record):
    entries: tuple[Answer, ...]  # one for each idea


class BuiltIdeas(Record):
    builds: tuple[Built, ...]  # one for each idea and shape


class AgentRun(Searched):
    steps: tuple[Step, ...]


def try_ideas(
    request: Request,
    ideas: Sequence[Idea],
    *,
    proposer: str = "try",
    trace: bool = True,
    rivals: bool = False,
    watcher: Watcher | None = None,
) -> Tried:
    """Judge the ideas in order, each on all of the run's shapes. `rivals` are all judged against
    today's incumbent, and only the best is accepted."""
    if rivals and len(ideas) > MAX_BATCH:
        raise BadInput(f"at most {MAX_BATCH} ideas can be rivals, and there are {len(ideas)}")
    answers: list[Answer] = []
    with open_session(_for_whole_run(request), watcher) as session:
        idea_judge = IdeaJudge(session, proposer, trace)
        if rivals:
            return Tried(entries=tuple(idea_judge.try_batch(ideas)))
        for idea in ideas:
            try:
                answers.append(idea_judge.try_idea(idea))
            except BadInput as error:
                if not (done := len(answers)):
                    raise
                place = f"idea {done + 1} (the {done} before it are in the ledger)"
                raise BadInput(f"{place}: {error}") from None
            if watcher and len(ideas) > 1:
                watcher.answered(answers[-1])
    return Tried(entries=tuple(answers))


def look_at(
    request: Request, idea: Idea | None, view: View, *, watcher: Watcher | None = None
) -> Look:
    """Trace an idea, or with none the incumbent, at the first shape. It gets no verdict."""
    with open_session(_for_whole_run(request), watcher) as session:
        session.judge(session.labs[0])  # a new run needs its baseline
        return look(session, idea, view)


def build_ideas(request: Request, ideas: Sequence[Idea]) -> BuiltIdeas:
    """Only compile them, which needs no GPU and adds nothing to the ledger."""
    request, kernel = _for_whole_run(request), request.source()
    assert request.folder
    builds = prebuild(request.folder, kernel, request.workloads, request.start, ideas, request.jobs)
    return BuiltIdeas(builds=tuple(builds))


def agent(
    request: Request,
    command: Sequence[str] | Endpoint,
    limits: Limits,
    *,
    watcher: Watcher | None = None,
) -> AgentRun:
    """Run `command` once a step, with a brief on its stdin, and judge the idea that it prints. Or
    ask the model at an endpoint."""
    watcher = watcher or Watcher()
    if isinstance(command, Endpoint):
        command.check()
    else:
        command = find_program(command)
    with open_session(_for_whole_run(request), watcher) as session:
        steps = drive(session, command, limits, watcher.stepped)
        return AgentRun(**dict(closing_report(session)), steps=tuple(steps))


def search_with_model(
    request: Request,
    budget: Budget,
    endpoint: Endpoint,
    limits: Limits,
    *,
    watcher: Watcher | None = None,
    **options: Any,
) -> AgentRun:
    """The knobs for up to half of the time, then the model's ideas, and then the knobs again for
    what time is left. `options` are those of `search`."""
    if request.ray:
        raise BadInput("a model's patches cannot be judged on a cluster; leave out --ray")
    watcher, end = watcher or Watcher(), time.monotonic() + budget.seconds
    endpoint.check()
    try:
        endpoint.reply([{"role": "user", "content": "Say OK."}], 16, GREETING_SECONDS)
    except EndpointFailed as error:  # say so now, and not when the user has gone to bed
        watcher.warn(f"The model does not answer yet, and will be asked again: {error}")
    found = search(request, replace(budget, seconds=budget.seconds / 2), watcher=watcher, **options)
    request = replace(request, folder=found.run)
    limits = replace(limits, seconds=min(limits.seconds, end - time.monotonic()))
    one_gpu = replace(request, gpus=(request.gpus or [0])[:1])
    found = driven = agent(one_gpu, endpoint, limits, watcher=watcher)
    if (left := end - time.monotonic()) > 0:
        found = search(request, replace(budget, seconds=left), watcher=watcher, **options)
    return AgentRun(**dict(found) | {"steps": driven.steps})


def _for_whole_run(request: Request) -> Request:
    if not (folder := request.folder):
        raise BadInput("an idea is judged in a run; name the run's folder")
    if not request.workloads and not has_entries(folder):
        raise BadInput(f"{folder} holds no run yet; give --shape to start one")
    return replace(request, all_shapes=True)
