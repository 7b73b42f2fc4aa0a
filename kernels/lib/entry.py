"""What every kernel's entry has: stand-ins for its arguments, its launch, and its first steps."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from . import ptx
from .hardware import SWIZZLE_PERIOD
from .roles import CtaPlan

AnyPlan = TypeVar("AnyPlan")


@dataclass(frozen=True)
class Entry(Generic[AnyPlan]):
    """Its `__call__` is the host code, and takes the stream last."""

    symbol: ClassVar[str]
    plan: AnyPlan

    def __repr__(self) -> str:
        # The DSL puts this in the kernel's symbol. Equal code should get equal names.
        return self.symbol

    def fake_arguments(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def compile(self, options: str) -> Any:
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        return cute.compile(self, *self.fake_arguments(), stream, options=options)


def fake_operand(dtype: Any, *shape: Any) -> cute.Tensor:
    """It stands for any strides that are multiples of 16 bytes."""
    strides = (*(cute.sym_int64(divisibility=128 // dtype.width) for _ in shape[1:]), 1)
    return make_fake_tensor(dtype, shape, strides, assumed_align=16)


def fake_words(dtype: Any, *shape: Any) -> cute.Tensor:
    strides = (*(cute.sym_int64() for _ in shape[1:]), 1)
    return make_fake_tensor(dtype, shape, strides, assumed_align=4)


def launch(kernel: Any, plan: CtaPlan, ctas: Int32, stream: Any, **more: Any) -> None:
    kernel.launch(
        grid=(ctas, 1, 1),
        block=(plan.threads, 1, 1),
        smem=plan.shared_bytes,
        min_blocks_per_mp=plan.resident_ctas,  # without a register cap, setmaxnreg is ignored
        stream=stream,
        **more,
    )


def shared_memory(kept: bool = False) -> cute.Pointer:
    """The start of dynamic shared memory. With `kept`, it stays in a register."""
    start = cute.arch.get_dyn_smem(cutlass.Uint8, alignment=SWIZZLE_PERIOD)
    if not kept:
        return start
    space = cutlass.AddressSpace.smem
    return cute.make_ptr(
        cutlass.Uint8, ptx.kept(start.toint()), space, assumed_align=SWIZZLE_PERIOD
    )


def own_warp() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())
