"""Tensor maps, and the copies that use them. One lane starts a copy, and a box lands swizzled."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8
from cutlass.experimental import cuda

from . import ptx

# TMA fills what lies outside a tensor with zeros, and reads nothing for it.
OUTSIDE = -(2**20)
# L2 cache policies, as `createpolicy` encodes them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def tensor_map(
    tensor: cute.Tensor, box: Sequence[int], order: Sequence[int] = (), l2_fetch_bytes: int = 128
) -> cuda.TensorMap:
    """For a tensor of ([page or request,] position, head, column).

    Coordinates are the column and then the modes in `order`: position, head and page by default.
    `box` has the first few of their sizes, and the others are 1.
    """
    *outer, position, head, column = range(cute.rank(tensor))
    order, width = order or (position, head, *outer), tensor.element_type.width
    strides = [stride // (128 // width) for stride in tensor.stride[:-1]]  # in 16 bytes
    return cuda.create_tensor_map_tiled(
        tensor.iterator.toint(),
        tensor.element_type if width > 8 else Uint8,
        global_dims=[tensor.shape[mode] for mode in (column, *order)],
        global_strides=[strides[mode] for mode in order],
        box_dims=[*box, *[1] * (cute.rank(tensor) - len(box))],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion((0, 64, 128, 256).index(l2_fetch_bytes)),
    )


def prefetch_map(address: Int64) -> None:
    ptx.run("prefetch.tensormap [{$r0}];", address)


def copy_box(
    target: Int32, tensor_map: Int64, place: Sequence[Int32], barrier: Int32, policy: Int64
) -> None:
    """Start copying the box at coordinates `place`."""
    code = (
        f"cp.async.bulk.tensor.{len(place)}d.shared::cluster.global.tile"
        ".mbarrier::complete_tx::bytes.L2::cache_hint"
        f" [{{$r0}}], [{{$r1}}, {ptx.vector('r', 4, len(place))}], [{{$r2}}], {{$r3}};"
    )
    ptx.run(code, target, tensor_map, barrier, policy, *map(Int32, place))


def store_box(tensor_map: Int64, place: Sequence[Int32], source: Int32) -> None:
    """Start copying a box from shared memory. It belongs to the lane's next bulk group."""
    code = f"cp.async.bulk.tensor.{len(place)}d.global.shared::cta.tile.bulk_group"
    operands = f"[{{$r0}}, {ptx.vector('r', 2, len(place))}], [{{$r1}}]"
    ptx.run(f"{code} {operands};", tensor_map, source, *map(Int32, place))


def prefetch_box(tensor_map: Int64, place: Sequence[Int32]) -> None:
    """Bring the box at coordinates `place` into L2."""
    code = f"cp.async.bulk.prefetch.tensor.{len(place)}d.L2.global.tile"
    ptx.run(f"{code} [{{$r0}}, {ptx.vector('r', 1, len(place))}];", tensor_map, *map(Int32, place))


def copy_bulk(target: Int32, source: Int64, size: int, barrier: Int32) -> None:
    """Start copying `size` bytes to shared memory."""
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx.run(f"{code} [{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];", target, source, barrier)
