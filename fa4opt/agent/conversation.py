"""One step of a model that has no coding client: it reads, builds, and ends with an idea.

Requests are JSON objects in plain replies, and not tool calls, which many servers cannot parse.
"""

import json
import time
from itertools import product
from pathlib import Path
from typing import Any

from fa4opt.agent.answer import last_answer, wants_to_stop
from fa4opt.agent.endpoint import Endpoint, Message, Reply, guess_tokens
from fa4opt.agent.idea import MAX_BATCH, Idea, read_batch
from fa4opt.agent.look import look, read_view
from fa4opt.agent.onto import rejected_idea
from fa4opt.agent.prebuild import Built, prebuild
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.judge.session import Session
from fa4opt.ledger.run import kept_traces
from fa4opt.trace.file import load_trace
from fa4opt.trace.summary import summarize

MAX_REPLIES = 16  # in one step
MAX_MISTAKES = 3  # replies in a row that ask for nothing that can be done
MAX_FILE = 40_000  # characters
MAX_DIFF = 3000
MAX_CHANGED_LINES = 8
LEAST_REPLY_TOKENS = 256

INSTRUCTIONS = """\
You are making a GPU kernel faster, one step at a time. A judge will check your idea against a
reference and time it against the incumbent. End each reply with exactly one JSON object:

{"read": "FILE"} shows a file of the kernel's current source.
{"why": "REASON", "predicted_gain_pct": 1.5, "set": {"KNOB": "VALUE"}} has knob values judged.
{"why": "REASON", "predicted_gain_pct": 1.5, "patch": "DIFF"} builds a unified diff, and shows
  what it changes in the binary. It may have "set" too. Read a file before you patch it.
{"ideas": [IDEA, IDEA]} builds up to 8 such ideas side by side.
{"judge": true} has what you last built judged. {"judge": [1, 3]} has those builds of this step
  judged as rivals, of which the best is accepted.
Add "onto": ENTRY to an idea, or to "read", to go on from that rejected entry's source and knobs.
{"why": "REASON", "drop": "NAME"} takes an accepted patch out again.
{"stop": true} ends the run.
"""
TRACING = """\
{"trace": ENTRY} shows where the cycles went in that entry's trace. ENTRY is its number.
{"look": "trace"} runs the idea that you last built, or else the incumbent, and shows its steps'
  cycles. "whatif" shows which phases the launch waits for, and "source" the cycles by line.
"""
# The examples that mean nothing if they are echoed. The others are answers as they stand.
_PLACEHOLDERS = "\n".join(
    line for line in INSTRUCTIONS.splitlines() if "IDEA" in line or "REASON" in line
)
_REQUESTS = ("read", "trace", "look", "judge")


def instructions(traced: bool) -> str:
    return INSTRUCTIONS + (TRACING if traced else "")


class OutOfTokens(BadInput):
    """What is left of the budget does not pay for another reply."""


class Conversation:
    def __init__(
        self, session: Session, endpoint: Endpoint, folder: Path, budget: float, traced: bool
    ) -> None:
        self._session, self._endpoint, self._folder = session, endpoint, folder
        self._budget, self._traced, self.tokens = budget, traced, 0
        self._built: list[Idea] = []  # those of this step that may be judged; it numbers them
        self._last: list[Idea] = []  # those among them that were sent last
        self._messages: list[Message] = []

    def answer(self, prompt: str, seconds: float) -> dict[str, Any]:
        """An idea or a request to stop, as a coding agent would print it."""
        deadline, mistakes, said = time.monotonic() + seconds, 0, prompt
        for _ in range(MAX_REPLIES):
            if (left := deadline - time.monotonic()) <= 0:
                raise BadInput(f"the model gave no idea in {seconds:.0f} s")
            reply = self._exchange(said, left)
            try:
                if isinstance(result := self._act(_request_in(reply)), dict):
                    return result
                said, mistakes = result, 0
            except BadInput as error:
                if (mistakes := mistakes + 1) == MAX_MISTAKES:
                    raise
                said = f"That did not work: {error}. End your reply with one JSON object."
        raise BadInput(f"the model gave no idea in {MAX_REPLIES} replies")

    def _exchange(self, said: str, seconds: float) -> Reply:
        self._add("user", said)
        left = self._budget - self.tokens - guess_tokens(self._messages)
        if left < min(LEAST_REPLY_TOKENS, self._endpoint.reply_tokens):
            raise OutOfTokens("the budget of tokens is used up")
        most = int(min(left, self._endpoint.reply_tokens))
        reply = self._endpoint.reply(self._messages, most, seconds)
        self.tokens += reply.tokens
        self._add("assistant", reply.text or "(nothing)")
        return reply

    def _add(self, role: str, content: str) -> None:
        self._messages.append({"role": role, "content": content.encode(errors="replace").decode()})
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "messages.json").write_text(json.dumps(self._messages, indent=1))

    def _act(self, request: dict[str, Any]) -> str | dict[str, Any]:
        """Text for the model, or the step's answer."""
        onto = request.pop("onto", None) if "read" in request else None
        if len(request) > 1 and request.keys() & _REQUESTS:
            raise BadInput(f"each of {', '.join(_REQUESTS)} must be alone in its object")
        if "read" in request:
            return self._read(str(request["read"]), onto)
        if not self._traced and request.keys() & {"trace", "look"}:
            raise BadInput("this run has no traces")
        if "trace" in request:
            return self._trace(str(request["trace"]).lstrip("#"))
        if "look" in request:
            idea = self._last[-1] if self._last else None
            whose = f"Build {len(self._built)}" if idea else "The incumbent"
            return f"{whose}, at {look(self._session, idea, read_view(request['look'])).text}"
        if "judge" in request:
            return {"ideas": [idea.model_dump() for idea in self._chosen(request["judge"])]}
        if wants_to_stop(request):
            return request
        ideas = read_batch(request)
        if any(idea.patch or idea.onto is not None for idea in ideas):
            return self._build(ideas)
        for lab, idea in product(self._session.labs, ideas):
            lab.patched(self._session.patches).read(idea.set)  # so that a typo costs no step
        return request

    def _read(self, file: str, onto: object) -> str:
        stack = self._session.patches
        if onto is not None:
            if not isinstance(onto, int):
                raise BadInput('"onto" is the number of a rejected entry')
            stack, _ = rejected_idea(onto, self._session.run.ledger.entries)
        try:
            return _cut(self._session.sources.text(file, stack), MAX_FILE) or "(an empty file)"
        except KernelFailed as failure:
            raise BadInput(f"that entry's patch does not apply: {failure}") from None

    def _chosen(self, numbers: object) -> list[Idea]:
        if not self._built or (numbers is True and not self._last):
            raise BadInput("no patch has been built that could be judged")
        if numbers is True:
            return self._last
        by_number = {str(number): idea for number, idea in enumerate(self._built, 1)}
        names = [*dict.fromkeys(map(str, numbers))] if isinstance(numbers, list) else []
        if not 0 < len(names) <= MAX_BATCH or not by_number.keys() >= set(names):
            raise BadInput(f"judge true, or up to {MAX_BATCH} of the builds {', '.join(by_number)}")
        return [by_number[name] for name in names]

    def _trace(self, number: str) -> str:
        run = self._session.run
        paths = {str(n): path for n, path in kept_traces(run.folder, run.ledger.entries).items()}
        if number not in paths:
            raise BadInput(f"the entries that have a trace are: {', '.join(paths) or 'none'}")
        summary = summarize(load_trace(paths[number]))
        wanted = {"shape", "ms", "warnings", "roles", "grid", "findings", "critical_path"}
        return summary.model_dump_json(include=wanted, exclude_defaults=True)

    def _build(self, ideas: list[Idea]) -> str:
        session, self._last, lines = self._session, [], []
        kernel = session.sources.original.for_arch(session.labs[0].environment.arch)
        workloads, start = [lab.workload for lab in session.labs], session.run.settings.start
        every = prebuild(session.run.folder, kernel, workloads, start, ideas, None)
        shapes = len(every) // len(ideas)
        for index, idea in enumerate(ideas):
            builds = every[index * shapes : (index + 1) * shapes]
            lines += [f'"{idea.why[:60]}"'] if len(ideas) > 1 else []
            lines += (each.reminder for each in builds[0].repeats)
            lines += (line for each in builds for line in _describe(each, each is builds[0]))
            if any(each.barriers for each in builds) and idea.check_barriers:
                lines.append('Mend that, or add "check_barriers": false if the check is mistaken.')
            elif any(not each.reason for each in builds):
                self._built.append(idea)
                self._last.append(idea)
                lines.append(f"This is build {len(self._built)}.")
        if self._last:
            lines.append(
                'Answer {"judge": true} for a verdict, look first, or send a better patch.'
            )
        return "\n".join(lines)


def _request_in(reply: Reply) -> dict[str, Any]:
    if reply.refused:
        raise BadInput(f"the model refused: {reply.text[:200] or 'it gave no reason'}")
    if reply.cut_off:  # even a whole object in it may be only a draft
        raise BadInput("the reply was cut off at the limit of tokens, and must be shorter")
    return last_answer(reply.text, _PLACEHOLDERS, _REQUESTS)


def _describe(built: Built, with_diff: bool) -> list[str]:
    lines = [f"{built.shape}: {built.reason or 'built'}. {_cut(built.detail, MAX_DIFF)}".strip()]
    lines += (f"It may hang or race: {each.detail}." for each in built.barriers or ())
    if (change := built.change) and change.same_code:
        lines.append("Its instructions are the incumbent's.")
    elif change:
        moved = (each for each in change.figures if each.before != each.after)
        lines += (f"{each.name}: {each.before:g} -> {each.after:g}" for each in moved)
        lines += (f"{e.file}:{e.line}, {e.describe()}" for e in change.lines[:MAX_CHANGED_LINES])
        if with_diff:
            lines.append(_cut(change.loop_diff, MAX_DIFF) or "The main loop is unchanged.")
    return lines


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}\n({len(text) - most} more characters)"
