"""Tensor maps, and the copies that use them. A box is 128 bytes wide, and lands swizzled."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8
from cutlass.experimental import cuda

from .plan import Plan

# TMA fills what lies outside a tensor with zeros, and reads nothing for it.
OUTSIDE = -(2**20)
# L2 cache policies, as `createpolicy` encodes them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def tensor_map(plan: Plan, name: str, tensor: cute.Tensor) -> cuda.TensorMap:
    """For a tensor of ([page,] position, head, column).

    Coordinates are (column, head, position) for Q, and else (column, position, head[, page]).
    """
    *page, position, head, column = range(cute.rank(tensor))
    if name == "Q":
        order, box = [head, position], [plan.group, plan.box_queries]
    else:
        order, box = [position, head, *page], [max(1, plan.box_rows), 1, *(1 for _ in page)]
    return cuda.create_tensor_map_tiled(
        tensor.iterator.toint(),
        tensor.element_type if plan.element_bytes(name) > 1 else Uint8,
        global_dims=[tensor.shape[mode] for mode in (column, *order)],
        global_strides=[tensor.stride[mode] // (16 // plan.element_bytes(name)) for mode in order],
        box_dims=[plan.box_columns(name), *box],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion((0, 64, 128, 256).index(plan.l2_fetch_bytes)),
    )


def prefetch_map(address: Int64) -> None:
    cute.arch.inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[address])


def copy_box(
    target: Int32, tensor_map: Int64, place: Sequence[Int32], barrier: Int32, policy: Int64
) -> None:
    """Start copying the box at coordinates `place`. One lane calls this."""
    coordinates = ", ".join(f"{{$r{4 + index}}}" for index in range(len(place)))
    cute.arch.inline_ptx(
        f"cp.async.bulk.tensor.{len(place)}d.shared::cluster.global.tile"
        ".mbarrier::complete_tx::bytes.L2::cache_hint"
        f" [{{$r0}}], [{{$r1}}, {{ {coordinates} }}], [{{$r2}}], {{$r3}};",
        read_only_args=[target, tensor_map, barrier, policy, *map(Int32, place)],
    )
