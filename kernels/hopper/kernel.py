"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from . import ptx
from .chain import ChainedConsumer, ChainedProducer, ChainedProducts
from .channel import Channel, Relay, Turn
from .epilogue import Epilogue
from .geometry import Sizes, divide
from .loaders import DenseLoader, Sources, Tma, tensor_map
from .masks import DenseMask
from .plan import WARP_ROWS, Plan
from .products import SWIZZLE_COLUMNS, DenseProducts, element_type
from .roles import Consumer, Producer
from .schedule import Mailbox, Schedule
from .steps import Steps


@dataclass(frozen=True)
class Forward:
    plan: Plan

    def __repr__(self) -> str:
        # The DSL puts this in the kernel's symbol. Equal code should get equal names.
        return "forward"

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mO: cute.Tensor,
        mLSE: cute.Tensor | None,
        counter: cute.Tensor | None,
        scale_log2: Float32,
        ctas: Int32,
        group_heads: Int32,
        stream: Any,
    ) -> None:
        plan, load = self.plan, cpasync.CopyBulkTensorTileG2SOp()
        share = cpasync.CopyBulkTensorTileG2SMulticastOp() if plan.cluster > 1 else load
        span = plan.cluster * plan.tile_m  # a tile past the last query loads zeros, and stores none
        sources = Sources(
            tensor_map(plan, load, mQ, plan.q_rows, plan.head_dim),
            tensor_map(plan, share, mK, plan.tile_n, plan.head_dim, plan.cluster),
            tensor_map(plan, share, mV, plan.tile_n, plan.head_dim, plan.cluster),
        )
        sink = tensor_map(plan, cpasync.CopyBulkTensorTileS2GOp(), mO, WARP_ROWS, SWIZZLE_COLUMNS)
        batch, seqlen_q, heads, _ = mQ.shape
        sizes = Sizes(
            seqlen_q=seqlen_q,
            seqlen_k=mK.shape[1],
            heads=heads,
            heads_per_kv=divide(heads, mK.shape[2])[0],
            query_blocks=divide(seqlen_q + (span - 1), span)[0] * plan.cluster,
            all_heads=batch * heads,
            group_heads=group_heads,
        )
        self.attention(sources, sink, mO, mLSE, counter, sizes, scale_log2).launch(
            grid=(ctas, 1, 1),
            block=(plan.threads, 1, 1),
            cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
            smem=plan.shared_bytes,
            min_blocks_per_mp=1,  # without a register cap at entry, setmaxnreg is ignored
            stream=stream,
        )

    @cute.kernel
    def attention(
        self,
        sources: Sources,
        sink: Tma,
        mO: cute.Tensor,
        mLSE: cute.Tensor | None,
        counter: cute.Tensor | None,
        sizes: Sizes,
        scale_log2: Float32,
    ) -> None:
        plan = self.plan
        shared = cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
        if cutlass.const_expr(plan.keep_addresses):
            shared = ptx.kept_start(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        q, k, v = [Channel.open(plan, shared, name) for name in "QKV"]
        relay = Relay.open(plan, shared)
        common = (plan, sizes, shared, Mailbox.open(shared), q, k, v)

        if warp == 0:
            with cute.arch.elect_one():
                for channel in (q, k, v, relay):
                    channel.initialize()
                for tma in (*sources, sink):
                    cpasync.prefetch_descriptor(tma.atom)
            cute.arch.mbarrier_init_fence()
        if cutlass.const_expr(plan.cluster > 1):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        producer_role, consumer_role, kind_of_products = _roles(plan)
        if warp < 4:
            cute.arch.setmaxregister_decrease(plan.producer_registers)
            if warp == 0:
                loader = DenseLoader(plan, shared, sources)
                producer_role(*common, loader, Schedule(plan, sizes, counter, relay)).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            consumer = (warp >> 2) - 1
            turn = Turn(plan, consumer)
            products = kind_of_products.create(plan, shared, consumer)
            consumer_role(
                *common,
                turn,
                Steps.create(plan, k, v, turn, products, scale_log2),
                DenseMask(plan, sizes, warp - 4),
                Epilogue(plan, shared, warp - 4, sink, mO, mLSE),
            ).run()


def _roles(plan: Plan) -> tuple[type[Producer], type[Consumer], type[DenseProducts]]:
    if plan.chained:
        return ChainedProducer, ChainedConsumer, ChainedProducts
    return Producer, Consumer, DenseProducts


def compile_forward(plan: Plan, options: str) -> Any:
    """Compile for any batch, lengths, head counts and 16-byte aligned strides."""
    batch, seqlen_q, seqlen_k, heads, kv_heads = (cute.sym_int() for _ in range(5))

    def operand(length: Any, head_count: Any) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        shape = (batch, length, head_count, plan.head_dim)
        return make_fake_tensor(element_type(plan), shape, strides, assumed_align=16)

    lse_strides = (cute.sym_int64(), cute.sym_int64(), 1)
    lse = make_fake_tensor(Float32, (batch, heads, seqlen_q), lse_strides, assumed_align=4)
    counter = make_fake_tensor(Int32, (1,), (1,), assumed_align=4)
    return cute.compile(
        Forward(plan),
        operand(seqlen_q, heads),
        operand(seqlen_k, kv_heads),
        operand(seqlen_k, kv_heads),
        operand(seqlen_q, heads),
        lse if plan.lse else None,
        counter if plan.persistence == "dynamic" else None,
        Float32(1),
        Int32(1),
        Int32(1),
        make_fake_stream(use_tvm_ffi_env_stream=True),
        options=options,
    )
