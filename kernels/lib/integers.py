"""Integer arithmetic in device code, within a thread and across a warp."""

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from . import ptx


def divide(a: Int32, b: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod` for values that are not negative, which spares the sign fix-ups."""
    quotient = Int32(Uint32(a) // Uint32(b))
    return quotient, a - quotient * b


def divide_up(a: Int32, b: Int32 | int) -> Int32:
    return divide(a + (b - 1), b)[0]


def at_least(a: Int32, b: Int32 | int) -> Int32:
    return Int32(cute.max(Int32(a), Int32(b)))


def at_most(a: Int32, b: Int32 | int) -> Int32:
    return Int32(cute.min(Int32(a), Int32(b)))


def address_of(tensor: cute.Tensor, *place: Int32) -> Int64:
    """Of the element with these leading coordinates. Its offset may lie past 2^31."""
    steps = (Int64(at) * stride for at, stride in zip(place, tensor.stride, strict=False))
    return tensor.iterator.toint() + sum(steps) * (tensor.element_type.width // 8)


def warp_sum(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "add")


def warp_max(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "max")


def warp_running_sum(value: Int32) -> Int32:
    """The sum over this lane and those before it."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync(value, lane - distance)
        value += ptx.select(lane >= distance, earlier, Int32(0))
    return value
