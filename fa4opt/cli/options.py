"""Options that several commands share, and the readers of values that are typed as text."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fa4opt.cli.declaring import argument, option, take
from fa4opt.core.errors import BadInput

if TYPE_CHECKING:
    from fa4opt.agent.driver import Limits
    from fa4opt.agent.endpoint import Endpoint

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


SHAPE_HELP = "Such as b8s8192, b4s2kh32kv8d64-causal-fp16 or decode-small."
SHAPE = option("--shape SHAPE", str, SHAPE_HELP)
SHAPES = option("--shape SHAPE", list[str], f"{SHAPE_HELP} Repeatable.", to="shapes")
SHAPE_FILE = option(
    "--shapes FILE",
    Path,
    "A list, a CSV, a PyTorch profiler trace, a suite such as serving, or random:N[:SEED].",
    to="shape_file",
)
MODEL = (
    option("--model CONFIG", Path, "A Hugging Face config.json, or its folder."),
    option("--tp N", int, "GPUs that share --model's heads [default: 1].", min=1),
    option(
        "--page-size N",
        int,
        "Keys in a page of its cache; 0 is none [default: 16, or 64 if latent].",
        min=0,
    ),
    option(
        "--kv-cache-dtype",
        Literal["auto", "fp8", "fp8_ds_mla"],
        "Its cache's type [default: auto, its own].",
    ),
    option("--traffic FILE", Path, "Its requests, as CSV or JSON lines, to form batches from."),
    option("--max-batched-tokens N", int, "In one step [default: 8192].", min=1, max=2**20),
    option("--max-requests N", int, "In one step [default: 1024].", min=1, max=2**14),
    option("--step-ms MS", float, "A step's time to read the weights [default: 8]."),
)
LOAD = (SHAPES, SHAPE_FILE, *MODEL)

KERNEL = option(
    "--kernel NAME",
    str,
    "A bundled kernel, or a folder with a spec.py [default: the one for GPU and shape].",
)
START = option(
    "--from",
    Literal["tuned", "plain"],
    "Start from what fa4opt.attention would use (the default), or from the textbook values.",
    to="start",
)
SETTINGS = option("--set KNOB=VALUE", list[str], "Repeatable.", to="settings")
PATCH = option("--patch FILE", Path, "A unified diff of the kernel's files.")
VARIANT = (KERNEL, START, SETTINGS, PATCH)

DEVICE = option(
    "--device",
    Literal["auto", "cuda", "recorded"],
    "auto, the default, replays recordings only if there is no sign of a GPU.",
)
JOBS = option("--jobs N", int, "Compiles at once [default: cores].", min=1, max=256)
TIME = option("--time DURATION", str, "Stop after, say, 90s, 30m or 8h.")
RUN = argument("DIR", Path, "folder")

ENDPOINT = (
    option(
        "--endpoint URL",
        str,
        "An OpenAI-compatible endpoint, whose model proposes ideas. It is sent the kernel's "
        "source. Its key is read from FA4OPT_API_KEY.",
    ),
    option("--llm NAME", str, "The model at the endpoint."),
    option("--steps N", int, "Ideas to ask for, over all resumes [default: 10].", min=0),
    option("--step-time DURATION", str, "For the agent to give one idea [default: 15m]."),
    option("--tokens N", int, "For the endpoint, over all resumes [default: 2000000].", min=0),
    option("--reply-tokens N", int, "The most in one of its replies [default: 8192].", min=1),
)


def with_model(given: dict[str, Any]) -> dict[str, Any]:
    """With the options that describe a model made into one `model`."""
    from fa4opt.workloads.models import Model
    from fa4opt.workloads.traffic import BATCHING, Traffic

    serving, cache = take(given, "tp", "page_size"), given.pop("kv_cache_dtype", None)
    file, limits = given.pop("traffic", None), take(given, *BATCHING)
    if limits and not file:
        raise BadInput("--max-batched-tokens, --max-requests and --step-ms need --traffic")
    if not 0.01 <= limits.get("step_ms", 1) <= 10_000:
        raise BadInput(f"--step-ms must be from 0.01 to 10000, not {limits['step_ms']:g}")
    if "model" in given:
        serving |= {"fp8_cache": cache == "fp8", "traffic": file and Traffic(file, **limits)}
        serving["scaled_cache"] = cache == "fp8_ds_mla"
        return given | {"model": Model(given["model"], **serving)}
    if file:
        raise BadInput("--traffic gives only lengths, so it needs --model for the heads")
    if serving:
        raise BadInput("--tp and --page-size describe a model, so they need --model")
    if cache:
        raise BadInput("--kv-cache-dtype describes a model, so it needs --model; shapes take -fp8")
    return given


def take_endpoint(given: dict[str, Any]) -> "Endpoint | None":
    if not (named := take(given, "endpoint", "llm")):
        return None
    if not (named.get("endpoint") and named.get("llm")):
        raise BadInput("a model needs both --endpoint URL and --llm NAME")
    from fa4opt.agent.endpoint import Endpoint

    return Endpoint(named["endpoint"].strip(), named["llm"], **take(given, "reply_tokens"))


def take_limits(given: dict[str, Any], time: str | None = None) -> "Limits":
    from fa4opt.agent.driver import Limits

    steps, step_time = given.pop("steps", 10), given.pop("step_time", "15m")
    return Limits(steps, seconds(step_time), seconds(time), given.pop("tokens", 2_000_000))
