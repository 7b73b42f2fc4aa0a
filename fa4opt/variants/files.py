"""Runs a file that defines `score_mod`, `mask_mod` or both. Its tensors are made on the CPU."""

import hashlib
import linecache
import random
import sys
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from functools import cache
from itertools import count
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fa4opt.core.errors import BadInput, Fa4optError
from fa4opt.variants.program import Captured, Node, Origin
from fa4opt.variants.steady import steady
from fa4opt.variants.store import VariantFile, file_of, place_of, program_name, program_named
from fa4opt.variants.tracing import Function, trace

CPU = torch.device("cpu")

_runs = count()


class Loaded(NamedTuple):
    score_mod: Function | None
    mask_mod: Function | None
    program: str  # its name
    captured: Captured


def register(path: Path) -> str:
    """The variant's name, by which any process that shares the cache can load it."""
    try:
        with tokenize.open(path) as file:
            source = file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise BadInput(f"cannot read the variant {path}: {error}") from None
    origins: dict[Node, Origin] = {}
    loaded = _run(path.absolute(), source, origins)
    digest = hashlib.sha256(repr(loaded.captured.numbers).encode())
    for tensor in loaded.captured.tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    name, program = f"{loaded.program}.{digest.hexdigest()[:8]}", program_named(loaded.program)
    lines = tuple(map(origins.get, program.nodes))
    stored = VariantFile(path=path.absolute(), source=source, program=program.text, origins=lines)
    place_of(name).parent.mkdir(parents=True, exist_ok=True)
    stored.write(place_of(name))
    return name


@cache
def load(name: str) -> Loaded:
    stored = file_of(name)
    if (loaded := _run(stored.path, stored.source)).program != program_name(name):
        raise BadInput(f"{stored.path} no longer gives the variant {name}. Pass it to --variant.")
    return loaded


@cache
def captured_on(name: str, device: str) -> Captured:
    numbers, tensors, *_ = load(name).captured
    copies = (each.detach().to(device, copy=True).contiguous() for each in tensors)
    return Captured(numbers, tuple(map(steady, copies)))


def functions_on(name: str, device: Any) -> tuple[Function | None, Function | None]:
    """Copies of the two functions, whose tensors are on that device."""
    score_mod, mask_mod, _, captured = load.__wrapped__(name)
    for tensor in captured.tensors:
        tensor.data = tensor.data.to(device)
    return score_mod, mask_mod


def _run(path: Path, source: str, origins: dict[Node, Origin] | None = None) -> Loaded:
    module = ModuleType(f"fa4opt_variant_{next(_runs)}")
    module.__file__, names = str(path), vars(module)
    sys.modules[module.__name__] = module  # dataclasses and TorchDynamo look for it there
    try:
        linecache.checkcache(str(path))
        with _repeatably(path.parent), _WithoutGpu():
            exec(compile(source, path, "exec"), names)
        _require_no_misspelling(path, names)
        functions = names.get("score_mod"), names.get("mask_mod")
        program, captured = trace(*functions, CPU, None, origins)
    except Fa4optError:
        raise
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in extract_tb(error.__traceback__) if each[0] == str(path)]
        place = f"{path}:{lines[-1]}" if lines else path
        raise BadInput(f"the variant failed at {place}: {type(error).__name__}: {error}") from None
    if not program:
        raise BadInput(f"{path} defines no mask_mod, and no score_mod that changes a score")
    return Loaded(*functions, program, captured)


def _require_no_misspelling(path: Path, names: dict[str, Any]) -> None:
    """A file may leave either function out, so a slip in its name would go unnoticed."""
    functions = [name for name, each in names.items() if callable(each)]
    for wanted in ("score_mod", "mask_mod"):
        if wanted not in names and (close := get_close_matches(wanted, functions, 1, 0.92)):
            raise BadInput(f"{path} defines {close[0]}, which is not read. Did you mean {wanted}?")


@contextmanager
def _repeatably(folder: Path) -> Iterator[None]:
    """Every process draws the same random numbers. Standard output is a command's own, and so are
    PyTorch's defaults."""
    states, dtype = (random.getstate(), np.random.get_state()), torch.get_default_dtype()
    random.seed(0)
    np.random.seed(0)
    sys.path.insert(0, str(folder))
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            patch.object(torch, "set_default_device", lambda device: None),
            redirect_stdout(sys.stderr),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        sys.path.remove(str(folder))
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_default_dtype(dtype)


class _WithoutGpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = [CPU if isinstance(each, (str, torch.device)) else each for each in args]
        named = kwargs or {}
        return func(*args, **named | ({"device": CPU} if "device" in named else {}))
