"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync

from ..lib.channel import Channel, Mailbox, Turn
from ..lib.entry import Entry, fake_operand, fake_words, launch, own_warp, shared_memory
from ..lib.hardware import PANEL_COLUMNS, WARP_ROWS
from ..lib.integers import divide, divide_up
from ..lib.products import element_type
from ..lib.steps import Steps
from .chain import ChainedConsumer, ChainedProducer, ChainedProducts
from .epilogue import Epilogue
from .geometry import Sizes
from .loaders import DenseLoader, Sources, Tma, tensor_map
from .plan import MAIL_BYTES, MAILBOX, Plan
from .products import DenseProducts
from .roles import Consumer, Producer
from .schedule import Relay, Schedule


class Forward(Entry[Plan]):
    symbol = "forward"

    def fake_arguments(self) -> tuple[Any, ...]:
        plan, dtype = self.plan, element_type(self.plan.dtype)
        batch, seqlen_q, seqlen_k, heads, kv_heads = (cute.sym_int() for _ in range(5))
        queries, keys = (seqlen_q, heads), (seqlen_k, kv_heads)
        sizes = (queries, keys, keys, queries)
        operands = [fake_operand(dtype, batch, *each, plan.head_dim) for each in sizes]
        lse = fake_words(Float32, batch, heads, seqlen_q) if plan.lse else None
        counter = fake_words(Int32, 1) if plan.persistence == "dynamic" else None
        return *operands, lse, counter, Float32(1), Int32(1), Int32(1)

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
        target = tensor_map(plan, cpasync.CopyBulkTensorTileS2GOp(), mO, WARP_ROWS, PANEL_COLUMNS)
        batch, seqlen_q, heads, _ = mQ.shape
        sizes = Sizes(
            seqlen_q=seqlen_q,
            seqlen_k=mK.shape[1],
            heads=heads,
            heads_per_kv=divide(heads, mK.shape[2])[0],
            query_blocks=divide_up(seqlen_q, span) * plan.cluster,
            all_heads=batch * heads,
            group_heads=group_heads,
        )
        kernel = self.attention(sources, target, mO, mLSE, counter, sizes, scale_log2)
        launch(
            kernel, plan, ctas, stream, cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None
        )

    @cute.kernel
    def attention(
        self,
        sources: Sources,
        target: Tma,
        mO: cute.Tensor,
        mLSE: cute.Tensor | None,
        counter: cute.Tensor | None,
        sizes: Sizes,
        scale_log2: Float32,
    ) -> None:
        plan = self.plan
        shared, warp = shared_memory(plan.keep_addresses), own_warp()
        q = Channel.open(plan, shared, "Q")
        k, v = [Channel.open(plan, shared, name, plan.cluster) for name in "KV"]
        relay, mailbox = Relay.open(plan, shared), Mailbox(q, MAILBOX, MAIL_BYTES)

        if warp == 0:
            with cute.arch.elect_one():
                for channel in (q, k, v, relay):
                    channel.initialize()
                for tma in (*sources, target):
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
                loader, schedule = DenseLoader(plan, sources), Schedule(plan, sizes, counter, relay)
                producer_role(plan, sizes, mailbox, q, k, v, loader, schedule).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            consumer = (warp >> 2) - 1
            products = kind_of_products.create(plan, shared, consumer)
            steps = Steps.create(plan, k, v, Turn(plan, consumer), products, scale_log2)
            epilogue = Epilogue(plan, shared, warp - 4, target, mO, mLSE)
            consumer_role(plan, q, steps, sizes, mailbox, epilogue).run()


def _roles(plan: Plan) -> tuple[type[Producer], type[Consumer], type[DenseProducts]]:
    if plan.chained:
        return ChainedProducer, ChainedConsumer, ChainedProducts
    return Producer, Consumer, DenseProducts
