"""Shows eager calls to PyTorch's profiler, so that `--shapes` can read them from a profile.

An eager call goes through no operator, so the profiler would see only its kernel. The arguments
are recorded in the orders that `workloads/signatures.py` expects.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

is_profiling = torch._C._autograd._profiler_enabled


def recorded(name: str, *arguments: Any) -> AbstractContextManager[Any]:
    """`record_function` would keep neither the tensors' shapes nor the scalars."""
    return torch._C._profiler._RecordFunctionFast(name, arguments)
