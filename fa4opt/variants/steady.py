"""Tensors of our own that nothing writes to, so that what follows from them may be kept.

A user's never count: a graph's replay or another library's kernel leaves no sign of a write.
"""

from typing import Any

_MARK = "_fa4opt_steady"


def steady(tensor: Any) -> Any:
    setattr(tensor, _MARK, True)
    return tensor


def is_steady(tensor: Any) -> bool:
    return hasattr(tensor, _MARK)
