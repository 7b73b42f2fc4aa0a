"""Runs a seeded sample of flash-attn 2's, FlashAttention-3's and vLLM's own tests on our functions.

It needs an H100, and the sources of Dao-AILab/flash-attention and vLLM, whose tests run unchanged.
They have over a million cases, and most would need a compile of their own. So each test gets some
draws of the parameters that are compiled in, and each draw is run with five draws of the others.
A case that its own test skips is drawn again. Results are appended to a file, from which the run
resumes. Several processes may share it, each with its own `--part`.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import fa2, fa3, vllm

# Left out are tests of the packages' private C++ entry points, one that takes 70 GB for itself, and
# one that expects the host to read the lengths and check them, which ours never does.
DRAWS = {
    "fa2": {"output": 5, "varlen_output": 5, "kvcache": 8, "qkvpacked": 3, "varlen_qkvpacked": 3}
    | {"causal": 2, "varlen_causal": 2, "splitkv": 2, "race_condition": 1, "deterministic": 1}
    | {"varlen_deterministic": 1, "bwd_overflow": 1, "bwd_transpose": 1, "bwd_varlen_overflow": 1},
    "fa3": {"output": 5, "varlen_output": 5, "kvcache": 8, "cluster": 1, "combine": 2}
    | {"varlen_combine_linearize": 1},
    "vllm": {"varlen_with_paged_kv": 14},
}
CASES_A_DRAW, TRIES, SHARE_OF_MEMORY = 5, 60, 0.2
NOT_COMPILED = ("seq", "swap", "rotary", "dropout", "kvpacked", "use_out", "num_blocks")


def module(name: str, *paths: Path, **members: Any) -> None:
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(members, __path__=list(map(str, paths)))


def load(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    return loaded


def their_modules(flash: Path, engine: Path) -> dict[str, ModuleType]:
    """The test files, with our functions under the names that they import."""
    functions = {name: each for name, each in vars(fa2).items() if name.startswith("flash_attn")}
    module("flash_attn", flash / "flash_attn", **functions)
    module("flash_attn.flash_attn_interface", _get_block_size_n=None, USE_TRITON_ROCM=False)
    sys.modules["flash_attn_interface"] = fa3
    sys.path.append(str(flash / "hopper"))
    module("vllm.platforms", current_platform=None)
    module("vllm.utils.torch_utils", set_random_seed=torch.manual_seed)
    versions = {"is_fa_version_supported": bool, "fa_version_unsupported_reason": str}
    module("vllm.vllm_flash_attn", flash_attn_varlen_func=vllm.flash_attn_varlen_func, **versions)
    folders = flash / "tests", flash / "hopper", engine / "tests/kernels/attention"
    pairs = zip(DRAWS, folders, strict=True)
    return {suite: load(f"their_{suite}", folder / "test_flash_attn.py") for suite, folder in pairs}


def draw(test: Any, chance: random.Random, compiled: bool) -> dict[str, Any]:
    case: dict[str, Any] = {}
    for mark in test.pytestmark:
        if mark.name == "parametrize" and mark.args[0].startswith(NOT_COMPILED) != compiled:
            names, value = mark.args[0].split(","), chance.choice(list(mark.args[1]))
            case |= dict(zip(names, value if len(names) > 1 else [value], strict=True))
    return case


def outcome(test: Any, case: dict[str, Any]) -> tuple[str, str]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            test(**case)
        torch.cuda.synchronize()
    except pytest.skip.Exception:
        return "skipped", ""
    except BadInput as error:
        return "refused", str(error)
    except torch.OutOfMemoryError:
        return "too large", ""
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()[-1500:]
    finally:
        torch.set_default_device(None)
        torch.cuda.empty_cache()
    return "passed", ""


def results_of(test: Any, seed: str) -> Iterator[dict[str, Any]]:
    chance, seen = random.Random(seed), []
    for _ in range(TRIES):
        compiled, ran = draw(test, chance, True), 0
        for _ in range(4 * CASES_A_DRAW):
            case, start = compiled | draw(test, chance, False), time.monotonic()
            if case in seen or ran == CASES_A_DRAW:
                continue
            seen.append(case)
            result, detail = outcome(test, case)
            if result != "skipped":
                ran += 1
                seconds = round(time.monotonic() - start, 1)
                yield {"case": case, "result": result, "detail": detail, "seconds": seconds}
        if ran:
            return


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    counts: dict[str, Counter[str]] = {suite: Counter() for suite in DRAWS}
    for row in rows:
        for each in row["cases"]:
            dropout = " with dropout" if each["case"].get("dropout_p") else ""
            counts[row["draw"].split()[0]][each["result"] + dropout] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flash_attention", type=Path)
    parser.add_argument("vllm", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/their-tests.jsonl"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()

    def rows() -> list[dict[str, Any]]:
        return [json.loads(line) for line in options.out.read_text().splitlines()]

    torch.cuda.set_per_process_memory_fraction(SHARE_OF_MEMORY)
    modules = their_modules(options.flash_attention, options.vllm)
    draws = [
        (n, suite, name) for suite in DRAWS for name, k in DRAWS[suite].items() for n in range(k)
    ]
    draws.sort(key=lambda each: each[0])  # so that a run that is cut short has some of each test
    done = {row["draw"] for row in rows()}
    left = [each for each in draws if "{1} {2} {0} {3}".format(*each, options.seed) not in done]
    for n, suite, name in left[options.part[0] :: options.part[1]]:
        test = getattr(modules[suite], f"test_{'' if suite == 'vllm' else 'flash_attn_'}{name}")
        seed = f"{suite} {name} {n} {options.seed}"
        row = {"draw": seed, "cases": list(results_of(test, seed))}
        torch.cuda.synchronize()  # a lost context ends the run, and is not every later case's fault
        with options.out.open("a") as file:
            file.write(json.dumps(row, default=str) + "\n")
    print(json.dumps(summary(rows())))


if __name__ == "__main__":
    main()
