"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Uint32, const_expr
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental.cuda import TensorMap

from ..hopper import ptx
from ..hopper.channel import Channel, Turn
from ..hopper.products import element_type
from ..hopper.steps import Steps
from .epilogue import Epilogue, Outputs
from .geometry import Geometry, Indices, Sizes
from .instructions import zero_shared
from .items import ItemRing
from .loaders import QueryLoader, key_loader
from .masks import Mask
from .merge import Merge
from .plan import BARRIERS, COUNTERS, EMPTY_ROW, ITEM_STAGES, ROW_BYTES, Plan
from .products import RaggedProducts
from .roles import Consumer, Producer
from .schedule import Policy, Scheduler
from .tma import prefetch_map, tensor_map

LOADERS = 3


@dataclass(frozen=True)
class CopiedChannel(Channel):
    """A ring that cp.async fills. The tensor core sees those writes only after a proxy fence."""

    def wait(self) -> None:
        super().wait()
        cute.arch.fence_view_async_shared()


def writers_of(channel: Channel) -> int:
    return 32 if isinstance(channel, CopiedChannel) else 1


def open_channel(plan: Plan, shared: cute.Pointer, name: str) -> Channel:
    stages = {"item": ITEM_STAGES, "demand": 1}.get(name) or plan.stages(name)
    kind = CopiedChannel if name in ("K", "V") and not plan.box_rows else Channel
    return kind(plan, shared, BARRIERS[name], stages, ptx.variable(Uint32(0)), 1, EMPTY_ROW)


def sizes_of(
    plan: Plan, mQ: cute.Tensor, mK: cute.Tensor, indices: Indices, window: Int32
) -> Sizes:
    key_rows, kv_heads = mK.shape[-3], mK.shape[-2]
    max_keys = key_rows * indices.page_table.shape[1] if plan.paged else key_rows
    return Sizes(indices.key_lengths.shape[0], kv_heads, mQ.shape[0], key_rows, max_keys, window)


@dataclass(frozen=True)
class Serving:
    plan: Plan

    def __repr__(self) -> str:
        # The DSL puts this in the kernel's symbol. Equal code should get equal names.
        return "serving"

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mO: cute.Tensor,
        mLSE: cute.Tensor | None,
        query_starts: cute.Tensor,
        key_starts: cute.Tensor | None,
        key_lengths: cute.Tensor,
        page_table: cute.Tensor | None,
        sinks: cute.Tensor | None,
        scratch: cute.Tensor,
        counters: cute.Tensor,
        scale_log2: Float32,
        cap_scale: Float32,
        window: Int32,
        ctas: Int32,
        team: Int32,
        share_keys: Int32,
        share_ctas: Int32,
        share_percent: Int32,
        l2_bytes: Int32,
        stream: Any,
    ) -> None:
        plan = self.plan
        maps = tensor_map(plan, "Q", mQ), tensor_map(plan, "K", mK), tensor_map(plan, "V", mV)
        indices = Indices(query_starts, key_starts, key_lengths, page_table)
        sizes = sizes_of(plan, mQ, mK, indices, window)
        share_cost = Float32(share_percent) * 0.01
        policy = Policy(team, share_keys, share_ctas, share_cost, l2_bytes, scratch.shape[0])
        self.attention(
            *maps,
            mK,
            mV,
            mO,
            mLSE,
            indices,
            sinks,
            scratch,
            counters,
            sizes,
            policy,
            scale_log2,
            cap_scale,
        ).launch(
            grid=(ctas, 1, 1),
            block=(plan.threads, 1, 1),
            smem=plan.shared_bytes,
            min_blocks_per_mp=plan.resident_ctas,  # without a register cap, setmaxnreg is ignored
            preferred_smem_carveout=100,
            use_pdl=plan.early_launch,
            stream=stream,
        )

    @cute.kernel
    def attention(
        self,
        q_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        mK: cute.Tensor,
        mV: cute.Tensor,
        mO: cute.Tensor,
        mLSE: cute.Tensor | None,
        indices: Indices,
        sinks: cute.Tensor | None,
        scratch: cute.Tensor,
        counters: cute.Tensor,
        sizes: Sizes,
        policy: Policy,
        scale_log2: Float32,
        cap_scale: Float32,
    ) -> None:
        plan = self.plan
        shared = cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        q, k, v, ring, demand = [open_channel(plan, shared, name) for name in BARRIERS]
        items, geometry = ItemRing(ring), Geometry(plan, sizes, indices)
        maps = [each.get_ptr().toint() for each in (q_map, k_map, v_map)]
        sources = maps if const_expr(plan.box_rows > 0) else (maps[0], mK, mV)

        if warp == 0:
            self.initialize(q, k, v, ring, demand, maps)
        self.zero_spare_rows(shared)
        cute.arch.sync_threads()
        if const_expr(plan.early_launch):
            # Nothing above reads global memory, so it may run while the previous kernel does.
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

        if warp < 4:
            cute.arch.setmaxregister_decrease(plan.producer_registers)
            if warp == 0:
                Scheduler(plan, geometry, policy, counters, items, demand).run()
            elif warp == 1:
                Producer(plan, items, demand, QueryLoader(plan, "Q", geometry, q, sources[0])).run()
            elif warp == 2:
                Producer(plan, items, demand, key_loader(plan, "K", geometry, k, sources[1])).run()
            else:
                Producer(plan, items, demand, key_loader(plan, "V", geometry, v, sources[2])).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            consumer, outputs = (warp >> 2) - 1, Outputs(plan, mO, mLSE)
            products = RaggedProducts.create(plan, q, consumer)
            Consumer(
                plan,
                items,
                q,
                Steps.create(plan, k, v, Turn(plan, consumer), products, scale_log2),
                Mask(plan, sizes.window, warp - 4),
                Epilogue(plan, shared, warp - 4, outputs),
                Merge(plan, shared, warp - 4, outputs, scratch, counters),
                cap_scale,
                sinks,
            ).run()

    def initialize(
        self, q: Channel, k: Channel, v: Channel, ring: Channel, demand: Channel, maps: Any
    ) -> None:
        with cute.arch.elect_one():
            for channel in (q, k, v, demand):
                channel.initialize(writers=writers_of(channel))
            ring.initialize(readers=LOADERS + 4 * self.plan.consumers)
            for address in maps:
                prefetch_map(address)
        cute.arch.mbarrier_init_fence()

    @cute.jit
    def zero_spare_rows(self, shared: cute.Pointer) -> None:
        """Where the heads do not fill a tile, Q's last rows are never loaded. A warp decides as one
        when to rescale, so what an earlier kernel left there could change the other rows' bits."""
        plan = self.plan
        used, panel_bytes = plan.tile_queries * plan.group * ROW_BYTES, plan.tile_m * ROW_BYTES
        if const_expr(used < panel_bytes):
            own = used + 16 * cute.arch.thread_idx()[0]
            for at in cutlass.range(own, panel_bytes, 16 * plan.threads, unroll=1):
                for panel in cutlass.range_constexpr(plan.q_stages * plan.panels("Q")):
                    zero_shared(shared.toint() + plan.offset("Q") + panel * panel_bytes + at)
            cute.arch.fence_view_async_shared()


def fake_arguments(plan: Plan, q_type: Any, kv_type: Any, out_type: Any) -> tuple[Any, ...]:
    """They stand for any lengths, numbers of requests and KV heads, and 16-byte aligned strides."""
    queries, keys, pages, requests, heads, kv_heads = (cute.sym_int() for _ in range(6))

    def operand(dtype: Any, *shape: Any) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=128 // dtype.width) for _ in shape[1:]), 1)
        return make_fake_tensor(dtype, shape, strides, assumed_align=16)

    def words(dtype: Any, *shape: Any) -> cute.Tensor:
        strides = (*(cute.sym_int64() for _ in shape[1:]), 1)
        return make_fake_tensor(dtype, shape, strides, assumed_align=4)

    cache = (pages, keys, kv_heads) if plan.paged else (keys, kv_heads)
    floats = plan.partial_floats
    return (
        operand(q_type, queries, heads, plan.head_dim),
        operand(kv_type, *cache, plan.head_dim),
        operand(kv_type, *cache, plan.head_dim_v),
        operand(out_type, queries, heads, plan.head_dim_v),
        words(Float32, heads, queries) if plan.lse else None,
        words(Int32, cute.sym_int()),
        None if plan.paged else words(Int32, cute.sym_int()),
        words(Int32, requests),
        words(Int32, requests, cute.sym_int()) if plan.paged else None,
        words(Float32, heads) if plan.sinks else None,
        make_fake_tensor(Float32, (cute.sym_int(), floats), (floats, 1), assumed_align=32),
        words(Int32, COUNTERS),
        *(Float32(1) for _ in range(2)),
        *(Int32(1) for _ in range(7)),
    )


def compile_serving(plan: Plan, options: str) -> Any:
    dtype, stream = element_type(plan), make_fake_stream(use_tvm_ffi_env_stream=True)
    arguments = fake_arguments(plan, dtype, dtype, dtype)
    return cute.compile(Serving(plan), *arguments, stream, options=options)
