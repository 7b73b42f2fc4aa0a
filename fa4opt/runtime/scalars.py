"""Reads the numbers among a call's arguments, in a way that `torch.compile` can trace."""

from numbers import Integral, Real
from typing import Any

import torch

from fa4opt.core.errors import BadInput


def whole_number(name: str, given: Any, default: int = 0) -> int:
    if given is None:
        return default
    if isinstance(given, (int, torch.SymInt)):
        return given  # type: ignore[return-value]
    if isinstance(given, Integral):
        return int(given)
    raise BadInput(f"{name} must be an integer, not {type(given).__name__}")


def real_number(name: str, given: Any) -> float:
    """None gives 0."""
    if given is None:
        return 0.0
    if isinstance(given, (float, int, Real)):  # `Real` alone would do, but is slow
        return float(given)
    raise BadInput(f"{name} must be a number, not {type(given).__name__}")
