"""An idea, as it is given on the command line, in a file, or by an agent."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, StringConstraints, ValidationError, model_validator

from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, first_problem, read_text
from fa4opt.judge.patches.sources import read_patch
from fa4opt.knobs import Value

MAX_WHY = 2000
MAX_BATCH = 8
MAX_IDEAS_BYTES = 16 * 2**20


class Idea(Record):
    model_config = ConfigDict(extra="forbid")

    why: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_WHY)]
    set: dict[str, Value] = {}
    patch: str | None = None  # the text of a unified diff
    drop: str | None = None  # the name of an accepted patch to take out again
    onto: int | None = None  # a rejected entry, whose knob values and patch this adds to
    predicted_gain_pct: float | None = Field(None, gt=-100)
    check_barriers: bool = True  # whether a patch whose waits do not pair up is kept from the GPU

    @model_validator(mode="after")
    def _changes_one_way(self) -> Self:
        if not (self.set or self.patch or self.drop or self.onto is not None):
            raise ValueError("it changes nothing; give knob values, a patch, or a patch to drop")
        if self.drop and (self.set or self.patch or self.onto is not None):
            raise ValueError("dropping a patch cannot be combined with another change")
        return self


def read_idea(given: Any) -> Idea:
    try:
        return Idea.model_validate(given)
    except ValidationError as error:
        problem = first_problem(error).replace("Value error, ", "")
        raise BadInput(f"the idea is not valid: {problem}") from None


def read_batch(answer: dict[str, Any]) -> list[Idea]:
    """An agent's one idea, or its several under `ideas`."""
    if "ideas" not in answer:
        return [read_idea(answer)]
    given = answer["ideas"]
    if len(answer) > 1 or not isinstance(given, list) or not 0 < len(given) <= MAX_BATCH:
        raise BadInput(f'"ideas" must be alone in its object, and list 1 to {MAX_BATCH} ideas')
    return [read_idea(each) for each in given]


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Of two values for one key, Python's reader would silently drop the first."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:40]!r} is given {count} times")
    return dict(pairs)


def read_ideas(path: Path) -> list[Idea]:
    """A JSON list of ideas. In place of `patch`, `patch_file` names a file beside the list."""
    text = read_text(path, "list of ideas", MAX_IDEAS_BYTES)
    try:
        given = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    if not isinstance(given, list) or not given:
        raise BadInput(f"{path} must hold a JSON list of one or more ideas")
    ideas = []
    for number, each in enumerate(given, 1):
        try:
            named = isinstance(each, dict) and isinstance(each.get("patch_file"), str)
            if named and "patch" not in each:
                each["patch"] = read_patch(path.parent / each.pop("patch_file"))
            ideas.append(read_idea(each))
        except BadInput as error:
            raise BadInput(f"{path}, idea {number}: {error}") from None
    return ideas
