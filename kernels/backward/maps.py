"""Tensor maps, and the launch that gives each request of a packed batch its own.

The rows after a request's last must arrive as zeros, but TMA only knows where a tensor ends. So a
request's maps are copies of the tensors' maps that end with its last row.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, GridConstant, Int32, Int64, const_expr
from cutlass.experimental.cuda import TensorMap

from ..lib import ptx
from ..lib.entry import Entry
from ..lib.hardware import PANEL_COLUMNS, WARP_THREADS
from ..lib.integers import at_least
from ..lib.memory import store_global
from ..lib.tma import tensor_map
from .arguments import Fakes
from .plan import MAP_BYTES, OPERANDS, Chunks


def operand_maps(plan: Chunks, *tensors: cute.Tensor) -> list[TensorMap]:
    pairs = zip(OPERANDS, tensors, strict=True)
    return [tensor_map(tensor, (PANEL_COLUMNS, plan.rows(name))) for name, tensor in pairs]


def request_maps(counters: Int64, request: Int32) -> list[Int64]:
    """The address of the request's map for each operand. They lie ahead of the counters."""
    start = counters - Int64(request + 1) * (len(OPERANDS) * MAP_BYTES)
    return [start + index * MAP_BYTES for index in range(len(OPERANDS))]


def acquire_map(address: Int64) -> None:
    """A CTA must do this before it uses a map that another launch wrote."""
    ptx.run(f"fence.proxy.tensormap::generic.acquire.gpu [{{$r0}}], {MAP_BYTES};", address)


class RequestMaps(Entry[Chunks]):
    symbol = "backward"

    def fake_arguments(self) -> tuple[Any, ...]:
        fakes = Fakes.create(self.plan)
        return *map(fakes.operand, OPERANDS), fakes.starts(), fakes.starts(), fakes.scratch()[-1]

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mDO: cute.Tensor,
        query_starts: cute.Tensor,
        key_starts: cute.Tensor,
        counters: cute.Tensor,
        stream: Any,
    ) -> None:
        whole = operand_maps(self.plan, mQ, mK, mV, mDO)
        self.describe(*whole, query_starts, key_starts, counters.iterator.toint()).launch(
            grid=(query_starts.shape[0] - 1, 1, 1), block=(WARP_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def describe(
        self,
        q_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        do_map: GridConstant[TensorMap],
        query_starts: cute.Tensor,
        key_starts: cute.Tensor,
        counters: Int64,
    ) -> None:
        if const_expr(self.plan.early_launch):
            cute.arch.griddepcontrol_launch_dependents()
        request, lane = cute.arch.block_idx()[0], cute.arch.lane_idx()
        targets, own = request_maps(counters, request), Int64(4 * lane)
        for whole, target in zip((q_map, k_map, v_map, do_map), targets, strict=True):
            source = whole.get_ptr().toint() + own
            word = ptx.run("ld.b32 {$w0}, [{$r0}];", source, results=[Int32])
            store_global(target + own, [word], Boolean(True))
        cute.arch.sync_warp()
        queries, keys = query_starts[request + 1], key_starts[request + 1]
        for target, end in zip(targets, (queries, keys, keys, queries), strict=True):
            shorten = "@go tensormap.replace.tile.global_dim.global.b1024.b32 [{$r0}], 1, {$r1};"
            ptx.guarded(shorten, lane == 0, target, at_least(end, 1))
        ptx.run("fence.proxy.tensormap::generic.release.gpu;")
