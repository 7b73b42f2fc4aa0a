"""The attention calls in a PyTorch profiler trace. It is streamed, so its size does not matter."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.core.symbols import kernel_name
from fa4opt.core.text import decode
from fa4opt.workloads.events import GZIP, read_events
from fa4opt.workloads.mix import Call, Foreign, Mix, RequestBudget
from fa4opt.workloads.operators import ARGUMENTS, BACKWARD, describe_call, hides_window, is_known
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.steps import ASSUMED, LAYER, NO_LENGTHS, Steps

MAX_REQUESTS = 4_000_000  # in all the distinct batches together

_REMEMBERED = 64
_ATTENTION = re.compile(
    r"attention|attn|sdpa|fmha|flash_(fwd|bwd)|(prefill|decode)With\w*KVCache", re.IGNORECASE
)
_WINDOW_UNSEEN = "The profiler does not record the window of a call to FA4, so none is assumed."
# Inductor names its pointwise kernels after the operators that they feed. Our own operators only
# wrap the records that have the arguments.
_GLUE = re.compile(r"triton_(poi|red|per)_|fa4opt::(forward|backward)")


def is_profile(path: Path) -> bool:
    try:
        with path.open("rb") as file:  # a pipe cannot be read twice, and is taken for a list
            start = file.read(256) if file.seekable() else b""
    except OSError:
        return False
    text = "".join(decode([start], "replace"))
    return start.startswith(GZIP) or bool(re.match(r"\s*(\{|\[\s*[\[{\]])", text))


def read_profile(path: Path) -> Mix:
    """Each call counts once, however many nested operators recorded it, with its kernels' time."""
    profile = _Profile()
    try:
        for event in read_events(path):
            profile.note(event)
        mix = profile.mix()
    except BadInput:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
        raise BadInput(f"{path} has an event that PyTorch's profiler would not write") from None
    if not mix.calls:
        what = "no attention calls" if profile.events else "no traceEvents, so it is no profile"
        raise BadInput(f"{path} holds {what}")
    return mix


@dataclass(slots=True)
class _Span:
    start: float
    end: float
    name: str
    call: Call
    gpu_us: float = 0


@lru_cache(maxsize=4096)
def _unreadable(name: str, is_kernel: bool) -> Foreign | None:
    """For what is named like attention, and has no arguments that we can read."""
    if not _ATTENTION.search(name) or _GLUE.match(name):
        return None
    if name == LAYER:
        return Foreign(name, NO_LENGTHS)
    plain = kernel_name(name) if is_kernel else name
    short = re.split("[<(]", plain.removeprefix("void "))[0].rpartition(": ")[2][:80]
    if BACKWARD.search(name):
        return Foreign(short, "it is a backward pass whose arguments fa4opt does not know")
    if is_kernel:
        return Foreign(short, "no operator recorded its shapes, as in a CUDA graph")
    return Foreign(short, "fa4opt does not know this operator's arguments")


class _Profile:
    def __init__(self) -> None:
        self.events = 0
        # By thread: known operators, known autograd functions, and the rest. Where they overlap,
        # the first counts. FA2 and FA3 name their functions as FA4 does, but have operators too.
        self._spans: defaultdict[object, list[list[_Span]]] = defaultdict(lambda: [[], [], []])
        self._launches: defaultdict[object, array[float]] = defaultdict(lambda: array("d"))
        self._kernel_us: defaultdict[int, float] = defaultdict(float)  # by launch
        self._lookalikes: list[tuple[int, float, Foreign]] = []
        self._calls: dict[Call, Call] = {}  # one object for equal calls
        self._recent: dict[str, Call] = {}  # by the text of their arguments
        self._backward: dict[tuple[object, str, object], Call] = {}  # by process, name and number
        self._steps: defaultdict[object, Steps] = defaultdict(Steps)
        self._budget = RequestBudget(MAX_REQUESTS)

    def note(self, event: dict[str, Any]) -> None:
        self.events += 1
        if (kind := event.get("cat")) is None:
            return
        kind, arguments = str(kind).lower(), event.get("args") or {}
        if kind in ("cpu_op", "operator", "user_annotation") and event["ph"] == "X":
            name, thread = event["name"], (event["pid"], event["tid"])
            start = float(event["ts"])
            end = start + float(event["dur"])
            if Steps.concerns(name):
                self._steps[thread].note(name, start, end, arguments)
            if kind == "user_annotation":
                return
            known = is_known(name)
            if call := self._described(name, arguments) if known else _unreadable(name, False):
                span = _Span(start, end, name, self._linked(event, arguments) or call)
                self._spans[thread][int(hides_window(name)) if known else 2].append(span)
        elif "correlation" not in arguments:
            return
        elif kind in ("cuda_runtime", "cuda_driver", "runtime"):
            thread = event["pid"], event["tid"]
            self._launches[thread].extend((float(event["ts"]), arguments["correlation"]))
        elif kind == "kernel":
            launch, us = arguments["correlation"], float(event["dur"])
            self._kernel_us[launch] += us
            if foreign := _unreadable(event["name"], True):
                self._lookalikes.append((launch, us, foreign))

    def _linked(self, event: dict[str, Any], arguments: dict[str, Any]) -> Call | None:
        """FA4's backward records no arguments, but has the sequence number of its forward call."""
        if (number := arguments.get("Sequence number")) is None:
            return None
        name = event["name"].rpartition(": ")[2]
        if hides_window(name):
            backward = self._described(name, arguments, backward=True)
            self._backward[event["pid"], f"{name}Backward", number] = backward
        return self._backward.get((event["pid"], name, number))

    def _described(self, name: str, arguments: dict[str, Any], backward: bool = False) -> Call:
        """Every layer makes the same call, so the recent ones are remembered."""
        text = name + repr([backward, *map(arguments.get, ARGUMENTS)])
        if not (call := self._recent.get(text)):
            described = describe_call(name, arguments, backward)
            if (call := self._calls.setdefault(described, described)) is described:
                self._budget.spend(call)
            if len(self._recent) >= _REMEMBERED:
                self._recent.clear()
            self._recent[text] = call
        return call

    def mix(self) -> Mix:
        mix = Mix()
        for thread, kinds in self._spans.items():
            spans: list[_Span] = []
            for kind in kinds:
                spans = _outermost(spans + _apart_from(kind, spans))
            starts, launches = [span.start for span in spans], iter(self._launches[thread])
            for time, launch in zip(launches, launches, strict=True):
                if (at := bisect_right(starts, time) - 1) >= 0 and time <= spans[at].end:
                    spans[at].gpu_us += self._kernel_us.pop(int(launch), 0)
            self._steps[thread].finish()
            for span in spans:
                self._add(mix, span, self._steps[thread])
        for launch, us, foreign in self._lookalikes:
            if launch in self._kernel_us:
                mix.add(foreign, 1, us)
        return mix

    def _add(self, mix: Mix, span: _Span, steps: Steps) -> None:
        call, note = span.call, _WINDOW_UNSEEN if hides_window(span.name) else None
        if span.name == LAYER and (worked_out := steps.call_at(span.start, span.end)):
            call, note = worked_out, ASSUMED
            self._budget.spend(None if call in mix.calls else call)
        mix.add(call, 1, span.gpu_us)
        if isinstance(call, Batch):
            mix.estimated.add(call)
        if note and note not in mix.notes:
            mix.notes.append(note)


def _outermost(spans: list[_Span]) -> list[_Span]:
    kept: list[_Span] = []
    for span in sorted(spans, key=lambda each: (each.start, -each.end)):
        if not kept or span.start >= kept[-1].end:
            kept.append(span)
        elif span.name == kept[-1].name:  # autocast calls it again, with the tensors that it cast
            kept[-1].call = span.call
    return kept


def _apart_from(spans: list[_Span], others: list[_Span]) -> list[_Span]:
    """Those that overlap none of `others`, which are in order and do not overlap each other."""
    ends = [other.end for other in others]
    return [
        span
        for span in spans
        if (at := bisect_right(ends, span.start)) == len(others) or others[at].start >= span.end
    ]
