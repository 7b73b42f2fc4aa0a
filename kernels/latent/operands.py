"""Blocks in shared memory, as the operands of a product."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from fa4opt.core.dtypes import DTYPES

from ..lib.hardware import ROW_BYTES
from ..lib.products import buffer, transposed
from .plan import Plan


def block(
    plan: Plan, name: str, start: Int32, panels: int, turned: bool = False, dtype: str = ""
) -> cute.Tensor:
    """Some panels of the named ring, from the address `start` on. Only PV turns the keys."""
    dtype = dtype or (plan.dtype if turned or name == "P" else plan.score_dtype)
    pointer = cute.make_ptr(cutlass.Uint8, start, cutlass.AddressSpace.smem)
    tensor = buffer(dtype, pointer, plan.rows(name), panels * ROW_BYTES // DTYPES[dtype].bytes, 1)
    return (transposed(tensor) if turned else tensor)[None, None, 0]
