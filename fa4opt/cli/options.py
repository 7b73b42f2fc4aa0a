"""Options that several commands share."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fa4opt.core.errors import BadInput

if TYPE_CHECKING:
    from fa4opt.kernel import Kernel
    from fa4opt.workloads.mix import Coverage
    from fa4opt.workloads.models import Model


class DeviceChoice(StrEnum):
    auto = "auto"
    cuda = "cuda"
    recorded = "recorded"


class StartChoice(StrEnum):
    tuned = "tuned"
    plain = "plain"


_SHAPE = "Such as b8s8192, b4s2kh32kv8d64-causal-fp16 or decode-small."
_SHAPES = "A list, a CSV, a PyTorch profiler trace, or a suite: core, serving, model or backward."
_START = "Start from what fa4opt.attention would use (the default), or from the textbook values."

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Shape = Annotated[list[str], Option("--shape", metavar="SHAPE", help=f"{_SHAPE} Repeatable.")]
OptionalShape = Annotated[str | None, Option("--shape", metavar="SHAPE", help=_SHAPE)]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="SHAPE", help=f"{_SHAPE} Repeatable.")
]
ShapeFile = Annotated[
    Path | None,
    Option(
        "--shapes",
        metavar="FILE",
        help=_SHAPES,
    ),
]
ModelConfig = Annotated[
    Path | None,
    Option("--model", metavar="CONFIG", help="A Hugging Face config.json, or its folder."),
]
Tp = Annotated[
    int | None,
    Option("--tp", min=1, metavar="N", help="GPUs that share --model's heads [default: 1]."),
]
PageSize = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Keys in a page of --model's cache; 0 is none [default: 16]."),
]


class CacheDtype(StrEnum):
    auto = "auto"
    fp8 = "fp8"


KvCacheDtype = Annotated[
    CacheDtype | None, Option(help="The type of --model's cache [default: auto, the model's own].")
]
Settings = Annotated[list[str] | None, Option("--set", metavar="KNOB=VALUE", help="Repeatable.")]
Patch = Annotated[
    Path | None, Option("--patch", metavar="FILE", help="A unified diff of the kernel's files.")
]
KernelName = Annotated[
    str | None,
    Option(
        "--kernel",
        metavar="NAME",
        help="A bundled kernel, or a folder with a spec.py [default: the one for GPU and shape].",
    ),
]
From = Annotated[StartChoice | None, Option("--from", help=_START)]
Device = Annotated[
    DeviceChoice,
    Option("--device", help="auto replays recordings only if there is no sign of a GPU."),
]
Jobs = Annotated[
    int | None, Option("--jobs", min=1, max=256, help="Compiles at once [default: cores].")
]
Time = Annotated[
    str | None, Option("--time", metavar="DURATION", help="Stop after, say, 90s, 30m or 8h.")
]
Role = Annotated[
    str | None, Option("--role", metavar="NAME", help="Only roles whose name starts so.")
]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?) *([smhd])(?:ec|in|r)?s? *"


def seconds(text: str | None) -> float:
    if text is None:
        return float("inf")
    if len(text) < 50 and re.fullmatch(f"(?:{_PART})+", text.strip().lower()):
        return sum(float(n) * _UNITS[unit] for n, unit in re.findall(_PART, text.lower()))
    raise BadInput(f"cannot read the duration {text!r}; write it like 90s, 30m, 8h or 1h30m")


def gpu_indexes(text: str | None) -> list[int] | None:
    if text is None or text.strip().lower() == "all":
        return None
    indexes: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,2})(?:-([0-9]{1,2}))? *", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise BadInput(f"cannot read --gpus {text!r}; write it like 0,2 or 0-3")
        indexes += span
    return list(dict.fromkeys(indexes))


def model(
    config: Path | None, tp: int | None, page_size: int | None, cache: CacheDtype | None = None
) -> "Model | None":
    from fa4opt.workloads.models import DEFAULT_PAGE_SIZE, Model

    if config:
        page_size = DEFAULT_PAGE_SIZE if page_size is None else page_size
        return Model(config, tp or 1, page_size, cache == CacheDtype.fp8)
    if tp is not None or page_size is not None:
        raise BadInput("--tp and --page-size describe a model, so they need --model")
    if cache is not None:
        raise BadInput("--kv-cache-dtype describes a model, so it needs --model; shapes take -fp8")
    return None


def error_share(text: str | None) -> float | None:
    """0.01 and 1% are the same."""
    from fa4opt.workloads.cells import number
    from fa4opt.workloads.gate import FP8_FLOOR, FP8_RATIO_LIMIT

    if text is None:
        return None
    share, most = number(text.strip().lower()), round(FP8_FLOOR * FP8_RATIO_LIMIT, 3)
    if share is None or not 0 < share <= most:
        raise BadInput(
            f"--max-error must be like 1% or 0.01, not {text[:40]!r}. It can only tighten the "
            f"gate's budget, which is {most:.0%} in FP8."
        )
    return round(share, 9)


def value(choice: StrEnum | None) -> Any:
    return choice.value if choice else None


def announce_coverage(kernel: "Kernel", texts: list[str] | None, file: Path) -> "Coverage":
    """Say on stderr which of the calls the kernel can take."""
    from fa4opt.cli.output import say_coverage
    from fa4opt.commands.arguments import coverage_of
    from fa4opt.workloads.lists import read_mix

    say_coverage(coverage := coverage_of(kernel, read_mix(texts or [], [file]), file))
    return coverage
