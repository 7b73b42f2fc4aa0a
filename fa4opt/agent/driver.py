"""Runs an agent one step at a time: a brief goes in, and ideas come out to be judged.

The agent is a headless coding client, through stdin and stdout, or a model at an endpoint.
"""

import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fa4opt.agent import conversation
from fa4opt.agent.answer import INSTRUCTIONS, LOOKING, last_answer, wants_to_stop
from fa4opt.agent.brief import make_brief
from fa4opt.agent.conversation import Conversation, OutOfTokens
from fa4opt.agent.endpoint import Endpoint, EndpointFailed
from fa4opt.agent.idea import read_batch, read_idea
from fa4opt.agent.idea_judge import IdeaJudge
from fa4opt.agent.look import look, read_view
from fa4opt.core.children import Child, kill_group
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Stored, now
from fa4opt.judge.patches.sources import patch_path
from fa4opt.judge.patches.unified import write_files
from fa4opt.judge.session import Session

MAX_OUTPUT_BYTES = 4 * 2**20
MAX_OUTAGES = 3  # steps in a row on which the endpoint fails, after which it is given up


class Step(Stored):
    noun = "agent step"

    number: int
    time: str
    entries: tuple[int, ...] = ()
    failure: str | None = None  # why the step gave no idea that could be judged
    looked: str | None = None  # what it saw, if it asked for a look and no verdict
    stopped: bool = False
    tokens: int = 0  # that an endpoint read and wrote


@dataclass(frozen=True)
class Limits:
    steps: int  # counting those of earlier sittings
    step_seconds: float
    seconds: float = math.inf
    tokens: float = math.inf  # for an endpoint, counting those of earlier sittings
    speedup: float = math.inf  # over the baseline: stop once the first shape has it
    # For comparing kinds of feedback: what to tell of the incumbent, in place of any trace.
    feedback: Callable[[Session], str] | None = None


def find_program(command: Sequence[str]) -> list[str]:
    """The agent runs in another folder, so paths from this one are made absolute."""
    if not command:
        raise BadInput("give the agent's command after --")
    if not (program := shutil.which(command[0])):
        raise BadInput(f"the agent's program {command[0]!r} was not found, or cannot be run")
    files = set(filter(os.path.isfile, command))  # unlike Path's, it takes a word of any length
    arguments = [str(Path(word).absolute()) if word in files else word for word in command[1:]]
    return [str(Path(program).absolute()), *arguments]


def drive(
    session: Session,
    command: Sequence[str] | Endpoint,
    limits: Limits,
    tell: Callable[[Step], None],
) -> list[Step]:
    home, deadline = session.run.folder / "agent", time.monotonic() + limits.seconds
    steps = [Step.read(path) for path in sorted(home.glob("step-*/step.json"))]
    traced, outages = limits.feedback is None, 0
    idea_judge = IdeaJudge(session, "agent", traced)
    while len(steps) < limits.steps and (left := deadline - time.monotonic()) > 0:
        if idea_judge.judges[0].history.result().speedup >= limits.speedup:
            break
        step = Step(number=len(steps) + 1, time=now())
        folder, seconds = home / f"step-{step.number:04}", min(left, limits.step_seconds)
        brief, talk, error = _brief(session, steps, limits), None, None
        try:
            if isinstance(command, Endpoint):
                budget = limits.tokens - sum(each.tokens for each in steps)
                talk = Conversation(session, command, folder, budget, traced)
                answer = talk.answer(f"{conversation.instructions(traced)}\n{brief}", seconds)
            else:
                prompt = f"{INSTRUCTIONS}{LOOKING if traced else ''}\n{brief}"
                answer = _ask(session, command, prompt, folder, seconds)
            if wants_to_stop(answer):
                step = step.but(stopped=True)
            elif "look" in answer and traced:
                view = read_view(answer.pop("look"))
                step = step.but(
                    looked=look(session, read_idea(answer) if answer else None, view).text
                )
            else:
                judged = idea_judge.try_batch(read_batch(answer))
                entries = (each.id for first in judged for each in (first, *first.other_shapes))
                step = step.but(entries=tuple(entries))
        except (BadInput, EndpointFailed) as failure:
            error = failure
            step = step.but(failure=str(error)[:1000].encode(errors="replace").decode())
        step = step.but(tokens=talk.tokens if talk else 0)
        if step.tokens or not isinstance(error, OutOfTokens):  # or it never began
            step.write(folder / "step.json")
            steps.append(step)
            tell(step)
        outages = outages + 1 if isinstance(error, EndpointFailed) else 0
        if outages == MAX_OUTAGES or isinstance(error, OutOfTokens):
            session.warn(f"Going on without the model: {error}")
            break
        if step.stopped:
            break
    idea_judge.conclude()
    return steps


def _brief(session: Session, steps: Sequence[Step], limits: Limits) -> str:
    folder, shapes = session.run.folder, [lab.workload.key for lab in session.labs]
    if limits.feedback:
        brief = f"{make_brief(folder, shapes, traced=False).text}\n\n{limits.feedback(session)}"
    else:
        with suppress(BadInput):  # the brief has slopes only where they can be measured
            look(session, None, "whatif")
        brief = make_brief(folder, shapes).text
    if steps and steps[-1].failure:
        return f"{brief}\n\nYour last step failed: {steps[-1].failure}\n"
    if steps and steps[-1].looked:
        return f"{brief}\n\nThe look that you asked for:\n{steps[-1].looked}\n"
    return f"{brief}\n"


def _ask(
    session: Session, command: Sequence[str], prompt: str, folder: Path, seconds: float
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    asked, said, logged = (folder / name for name in ("prompt.txt", "stdout.txt", "stderr.txt"))
    asked.write_text(prompt, encoding="utf-8")
    with (
        TemporaryDirectory(prefix="source-", dir=folder, ignore_cleanup_errors=True) as copy,
        asked.open("rb") as stdin,
        said.open("wb") as stdout,
        logged.open("wb") as stderr,
    ):
        write_files(session.sources.tree(session.patches), Path(copy))
        write_files(_rejected_patches(session), Path(copy))
        try:
            child = Child(command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=copy)
        except OSError as error:
            raise BadInput(f"the agent could not be started: {error.strerror}") from None
        _wait(child, seconds, (stdout.fileno(), stderr.fileno()))
    if child.returncode:
        raise BadInput(f"the agent exited with status {child.returncode}")
    return last_answer(said.read_text("utf-8", errors="replace"), prompt)


def _rejected_patches(session: Session) -> dict[str, str]:
    rejected = (each for each in session.run.ledger.entries if each.verdict == "rejected")
    paths = {each.id: patch_path(session.run.folder, each.patch) for each in rejected if each.patch}
    kept = {number: path for number, path in paths.items() if path.exists()}
    return {f"rejected/{n}.patch": path.read_text("utf-8", "replace") for n, path in kept.items()}


def _wait(child: Child, seconds: float, outputs: Sequence[int]) -> None:
    deadline = time.monotonic() + seconds
    try:
        # Without reaping it, so that its process group can still be ended safely.
        while True:
            ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if any(os.fstat(output).st_size > MAX_OUTPUT_BYTES for output in outputs):
                raise BadInput(f"the agent printed over {MAX_OUTPUT_BYTES >> 20} MiB")
            if ended:
                break
            if time.monotonic() > deadline:
                raise BadInput(f"the agent gave no answer in {seconds:.0f} s")
            time.sleep(0.02)
    finally:
        kill_group(child)
        for output in outputs:
            os.ftruncate(output, min(os.fstat(output).st_size, MAX_OUTPUT_BYTES))
