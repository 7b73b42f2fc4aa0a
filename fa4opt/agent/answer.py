"""What an agent is asked to answer, and how that answer is found amid all that it prints."""

import json
import re
from collections.abc import Sequence
from typing import Any

from fa4opt.agent.idea import Idea, without_repeats
from fa4opt.core.errors import BadInput

MAX_OBJECTS = 2000  # places in the output that are tried as the start of an answer

INSTRUCTIONS = """\
You are making an attention kernel faster, one step at a time. A judge will build your idea, check
it against a float64 reference and time it against the incumbent. The kernel's current source is
under the working directory, to be read; edits to those files are ignored.

End your answer with one JSON object:
  {"why": "the cause you are attacking", "predicted_gain_pct": 1.5,
   "set": {"knob": "value"}, "patch": "a unified diff of the kernel's files"}
Give "set", "patch" or both. {"why": "...", "drop": "NAME"} takes an accepted patch out again.
Add "onto": ENTRY to go on from that rejected entry; its patch is in rejected/ENTRY.patch.
{"ideas": [IDEA, IDEA]} has up to 8 rivals judged at once, and the best is accepted.
{"stop": true} ends the run.
"""
LOOKING = """\
Add "look": "trace", "whatif" or "source" to an idea to see, with no verdict, its steps' cycles,
which of its phases the launch waits for, or its cycles by line. Alone, it looks at the incumbent.
"""

_KEYS = {*Idea.model_fields, "ideas", "look", "stop"}
_ACTIONS = ("set", "patch", "drop", "onto", "ideas", "look")
_START = re.compile(r"""\{\s*(?:\\?["'“‘]|//|#|\w+\s*:|\Z)""")
# A chat template may open the reasoning itself, so its end alone marks all before it.
_WORD = "(?:think|thinking|thought|reasoning)"
_REASONING_STARTS = re.compile(
    rf"[<◁](?:\w+:)?{_WORD}[>▷]|\[think(?:ing)?\]|<\|(?:start|begin_of)_{_WORD}\|>"
    r"|<\|channel\|>analysis|<\|channel>thought",
    re.IGNORECASE,
)
_REASONING_ENDS = re.compile(
    rf"[<◁]/(?:\w+:)?{_WORD}[>▷]|\[/think(?:ing)?\]|<\|end(?:_of)?_{_WORD}\|>"
    r"|<\|channel\|>final|<channel\|>",
    re.IGNORECASE,
)
_IS_VALUE = re.compile(r'"\s*:\s*\Z')


def last_answer(
    output: str, prompt: str = INSTRUCTIONS, more_keys: Sequence[str] = ()
) -> dict[str, Any]:
    """The last JSON object that has one of the protocol's keys, amid any text.

    If the last attempt at one is malformed, this raises: an earlier draft is not what the agent
    meant. Neither a model's reasoning nor the examples in an echo of the `prompt` count.
    """
    output = _REASONING_STARTS.split(_REASONING_ENDS.split(output)[-1])[0]
    output, keys = _without_echo(output, prompt), {*_KEYS, *more_keys}
    # One of the keys, even in the wrong quotes or in none.
    any_key = re.compile(rf"""(?<![\w-])(?:{"|".join(sorted(keys))})\\?["'”’]?\s*:""")
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=without_repeats)
    starts = [match.start() for match in _START.finditer(output)][-MAX_OBJECTS:]
    answer, problem, done = None, "", 0
    for start, following in zip(starts, [*starts[1:], len(output)], strict=False):
        if start < done or (problem and _IS_VALUE.search(output, max(0, start - 20), start)):
            continue  # it is a part of the object before it
        try:
            found, end = decoder.raw_decode(output, start)
        except (ValueError, RecursionError) as error:
            text = output[start:following]
            if any_key.search(text) or (following == len(output) and "}" not in text):
                problem, done = _describe(error, start), getattr(error, "pos", start)
            continue
        if keys & found.keys():
            answer, problem, done = found, "", end
    if problem:
        raise BadInput(f"the agent's last answer is not valid JSON: {problem}")
    if answer is None:
        raise BadInput('the agent printed no JSON object with a "why", outside any reasoning')
    return answer


def wants_to_stop(answer: dict[str, Any]) -> bool:
    return answer.get("stop") is True and not any(map(answer.get, _ACTIONS))


def _without_echo(output: str, prompt: str) -> str:
    for line in prompt.splitlines():
        if "{" in line:
            output = re.sub(r"\s+".join(map(re.escape, line.split())), "", output)
    return output


def _describe(error: Exception, start: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}, after {error.doc[max(start, error.pos - 60) : error.pos + 1]!r}"
    return str(error)[:200]
