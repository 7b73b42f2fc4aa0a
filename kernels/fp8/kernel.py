"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float8E4M3FN, Float32, GridConstant, Int32, const_expr
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental.cuda import TensorMap

from ..hopper import ptx
from ..hopper.channel import Channel, Turn
from ..hopper.steps import Steps
from ..serving import kernel as serving
from ..serving.epilogue import Outputs
from ..serving.geometry import Geometry, Indices, Sizes
from ..serving.items import ItemRing
from ..serving.loaders import key_loader
from ..serving.masks import Mask
from ..serving.merge import Merge
from ..serving.plan import BARRIERS, EMPTY_ROW
from ..serving.roles import Producer
from ..serving.schedule import Policy, Scheduler
from ..serving.tma import prefetch_map, tensor_map
from .consumer import ConsumerItems, Fp8Consumer, Fp8Epilogue
from .converter import WARPS, Transposer, Widener
from .plan import CONVERTED_BARRIERS, Plan
from .products import Fp8Products
from .queries import Descales, ScaledQueryLoader


@dataclass(frozen=True)
class Fp8:
    plan: Plan

    def __repr__(self) -> str:
        # The DSL puts this in the kernel's symbol. Equal code should get equal names.
        return "fp8"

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
        q_descale: cute.Tensor,
        k_descale: cute.Tensor,
        v_descale: cute.Tensor,
        stream: Any,
    ) -> None:
        plan = self.plan
        maps = tensor_map(plan, "Q", mQ), tensor_map(plan, "K", mK), tensor_map(plan, "V", mV)
        indices = Indices(query_starts, key_starts, key_lengths, page_table)
        share_cost = Float32(share_percent) * 0.01
        self.attention(
            *maps,
            mK,
            mV,
            mO,
            mLSE,
            indices,
            Descales(q_descale, k_descale, v_descale),
            sinks,
            scratch,
            counters,
            serving.sizes_of(plan, mQ, mK, indices, window),
            Policy(team, share_keys, share_ctas, share_cost, l2_bytes, scratch.shape[0]),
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
        descales: Descales,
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
        if const_expr(plan.keep_addresses):
            shared = ptx.kept_start(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        q, k, v, ring, demand = [serving.open_channel(plan, shared, name) for name in BARRIERS]
        stages = plan.converted_stages
        converted = Channel(plan, shared, CONVERTED_BARRIERS, stages, v.position, 1, EMPTY_ROW)
        items, geometry = ItemRing(ring), Geometry(plan, sizes, indices)
        maps = [each.get_ptr().toint() for each in (q_map, k_map, v_map)]
        sources = maps if const_expr(plan.box_rows > 0) else (maps[0], mK, mV)

        if warp == 0:
            self._initialize((q, k, demand), v, converted, ring, maps)
        serving.Serving(plan).zero_spare_rows(shared)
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
                queries = ScaledQueryLoader(plan, "Q", geometry, q, sources[0], descales)
                Producer(plan, items, demand, queries).run()
            elif warp == 2:
                Producer(plan, items, demand, key_loader(plan, "K", geometry, k, sources[1])).run()
            else:
                Producer(plan, items, demand, key_loader(plan, "V", geometry, v, sources[2])).run()
        elif warp < 8:
            cute.arch.setmaxregister_decrease(plan.converter_registers)
            kind = Transposer if const_expr(plan.narrow) else Widener
            kind(plan, items, v, converted, warp - 4).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            turn, outputs = Turn(plan, (warp >> 2) - 2), Outputs(plan, mO, mLSE)
            products = Fp8Products.create(plan, q, warp - 8)
            Fp8Consumer(
                plan,
                ConsumerItems(ring),
                q,
                Steps.create(plan, k, converted, turn, products, scale_log2),
                Mask(plan, sizes.window, warp - 8),
                Fp8Epilogue(plan, shared, warp - 8, outputs),
                Merge(plan, shared, warp - 8, outputs, scratch, counters),
                cap_scale,
                sinks,
            ).run()

    def _initialize(
        self, usual: Any, v: Channel, converted: Channel, ring: Channel, maps: Any
    ) -> None:
        with cute.arch.elect_one():
            for channel in usual:
                channel.initialize(writers=serving.writers_of(channel))
            v.initialize(writers=serving.writers_of(v), readers=WARPS)
            converted.initialize(writers=WARPS)
            ring.initialize(readers=serving.LOADERS + WARPS + 4 * self.plan.consumers)
            for address in maps:
                prefetch_map(address)
        cute.arch.mbarrier_init_fence()


def compile_fp8(plan: Plan, options: str) -> Any:
    def descale() -> cute.Tensor:
        shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), cute.sym_int64())
        return make_fake_tensor(Float32, shape, strides, assumed_align=4)

    q_type = BFloat16 if plan.wide_queries else Float8E4M3FN
    return cute.compile(
        Fp8(plan),
        *serving.fake_arguments(plan, q_type, Float8E4M3FN, BFloat16),
        *(descale() for _ in Descales._fields),
        make_fake_stream(use_tvm_ffi_env_stream=True),
        options=options,
    )
