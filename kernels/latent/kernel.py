"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64, const_expr
from cutlass.experimental.cuda import TensorMap

from fa4opt.workloads.features import LATENT_CHANNELS

from ..lib.channel import Channel, Mailbox
from ..lib.entry import Entry, fake_operand, fake_words, launch, own_warp, shared_memory
from ..lib.hardware import PANEL_COLUMNS, REGISTERS
from ..lib.products import element_type
from ..lib.tma import prefetch_map, tensor_map
from .cache import Cache
from .consumer import Consumer
from .divisor import Divisor
from .loaders import produce
from .merge import Merge
from .outputs import Outputs, Results
from .plan import ITEM_BYTES, ITEMS, MAX_CTAS, Plan
from .queries import Queries
from .schedule import Batch, Policy, Walk
from .scorer import Scales, Scorer


@dataclass(frozen=True)
class WrittenChannel(Channel):
    """A ring that TMA does not fill. The tensor core sees such writes only after a proxy fence."""

    def wait(self) -> None:
        super().wait()
        cute.arch.fence_view_async_shared()


class Latent(Entry[Plan]):
    symbol = "latent"

    def fake_arguments(self) -> tuple[Any, ...]:
        plan, size = self.plan, cute.sym_int
        of_cache = element_type("fp8" if plan.fp8 else plan.dtype)
        queries, pages, keys, requests = (size() for _ in range(4))
        extra = fake_operand(of_cache, size(), size(), 1, size()), fake_words(Int32, size())
        return (
            *(
                fake_operand(element_type(plan.query_dtype), queries, plan.heads, size())
                for _ in "LR"
            ),
            *(fake_operand(of_cache, pages, keys, 1, size()) for _ in "LR"),
            fake_operand(element_type(plan.output_dtype), queries, plan.heads, LATENT_CHANNELS),
            fake_words(Float32, size(), size(), size()),
            None if plan.chosen else fake_words(Int32, size()),
            fake_words(Int32, size() if plan.chosen else requests),
            fake_words(Int32, queries if plan.chosen else requests, size()),
            *(
                each if plan.extra else None
                for each in (*extra, fake_words(Int32, queries, size()))
            ),
            fake_words(Float32, plan.heads) if plan.sinks else None,
            *(fake_words(Float32, size()) if plan.fp8 else None for _ in "QK"),
            fake_words(Float32, size()),
            fake_words(Int32, MAX_CTAS),
            Float32(1),
            *(Int32(1) for _ in range(5)),
        )

    @cute.jit
    def __call__(
        self,
        q_latent: cute.Tensor,
        q_rotary: cute.Tensor,
        k_latent: cute.Tensor,
        k_rotary: cute.Tensor,
        mO: cute.Tensor,
        mLSE: cute.Tensor,
        query_starts: cute.Tensor | None,
        key_lengths: cute.Tensor,
        table: cute.Tensor,
        extra_k: Any,
        extra_lengths: Any,
        extra_table: Any,
        sinks: cute.Tensor | None,
        q_descale: cute.Tensor | None,
        k_descale: cute.Tensor | None,
        scratch: cute.Tensor,
        counters: cute.Tensor,
        scale: Float32,
        causal: Int32,
        team: Int32,
        shares: Int32,
        unit_cost: Int32,
        patience: Int32,
        stream: Any,
    ) -> None:
        plan = self.plan
        latent, rotary = k_latent[None, None, 0, None], k_rotary[None, None, 0, None]
        room = Int64(table.shape[1]) * Int64(1 if const_expr(plan.chosen) else latent.shape[1])
        max_keys, max_extra = Int32(cute.min(room, Int64(2**30))), Int32(0)
        caches: Any = (Cache(latent, rotary, table, Divisor.of(latent.shape[1])), None)
        if const_expr(plan.extra):
            extra, max_extra = extra_k[None, None, 0, None], extra_table.shape[1]
            caches = (caches[0], Cache(extra, extra, extra_table, Divisor.of(extra.shape[1])))
        kernel = self.attention(
            *self._maps(latent, rotary),
            Queries(q_latent, q_rotary),
            *caches,
            Results(mO, mLSE, sinks, scratch, counters),
            Batch(
                query_starts, key_lengths, mO.shape[0], max_keys, causal, extra_lengths, max_extra
            ),
            Policy(Divisor.of(team), Divisor.of(shares), unit_cost),
            Scales(scale, q_descale, k_descale),
            patience,
        )
        cluster = (plan.cluster, 1, 1) if const_expr(plan.cluster > 1) else None
        launch(kernel, plan, team * shares, stream, cluster=cluster, use_pdl=plan.early_launch)

    def _maps(self, latent: cute.Tensor, rotary: cute.Tensor) -> list[TensorMap]:
        """Their coordinates are (column, key, panel, page)."""
        plan = self.plan
        columns = PANEL_COLUMNS * (2 if plan.fp8 else 1)

        def of(tensor: cute.Tensor, panels: int, width: Any, box_panels: int) -> TensorMap:
            strides = (*tensor.stride[:2], columns, 1)
            layout = cute.make_layout((*tensor.shape[:2], panels, width), stride=strides)
            box = (columns, plan.tile_n, box_panels)
            return tensor_map(
                cute.make_tensor(tensor.iterator, layout), box, (), plan.l2_fetch_bytes
            )

        panels = LATENT_CHANNELS // columns
        return [of(latent, panels, columns, panels // 2), of(rotary, 1, rotary.shape[2], 1)]

    @cute.kernel
    def attention(
        self,
        latent_map: GridConstant[TensorMap],
        rotary_map: GridConstant[TensorMap],
        queries: Queries,
        cache: Cache,
        extra: Cache | None,
        results: Results,
        batch: Batch,
        policy: Policy,
        scales: Scales,
        patience: Int32,
    ) -> None:
        plan, shared, warp = self.plan, shared_memory(), own_warp()
        kv, p, ring, sums = [self._open(shared, name) for name in Plan.barriers]
        items = Mailbox(ring, ITEMS, ITEM_BYTES)
        maps = [each.get_ptr().toint() for each in (latent_map, rotary_map)]

        if warp == 0:
            self._initialize(shared, maps)
        if const_expr(plan.cluster > 1):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        if const_expr(plan.early_launch):
            # Nothing above reads global memory, so it may run while the previous kernel does.
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

        if warp < 4:
            self._set_registers(plan.producer_registers)
            if warp < (1 if const_expr(plan.boxed) else 4):
                produce(
                    Walk.start(plan, batch, policy),
                    kv,
                    (cache, extra)[: 1 + plan.extra],
                    maps,
                    warp,
                )
        elif warp < 8:
            self._set_registers(plan.scorer_registers)
            walk = Walk.start(plan, batch, policy)
            Scorer.create(walk, (kv, p, items, sums), queries, scales, warp - 4).run()
        else:
            self._set_registers(plan.consumer_registers)
            merge = Merge(plan, shared, Outputs(plan, results), patience)
            Consumer.create((kv, p, items, sums), merge, warp - 8).run()

    def _set_registers(self, count: int) -> None:
        if count > REGISTERS // self.plan.threads:
            cute.arch.setmaxregister_increase(count)
        else:
            cute.arch.setmaxregister_decrease(count)

    def _open(self, shared: cute.Pointer, name: str) -> Channel:
        plan = self.plan
        kind = WrittenChannel if name == "KV" and not plan.boxed else Channel
        return kind.open(plan, shared, name, plan.cluster if name == "KV" else 1)

    def _initialize(self, shared: cute.Pointer, maps: Any) -> None:
        with cute.arch.elect_one():
            for name in self.plan.barriers:
                self._open(shared, name).initialize(self.plan.writers(name))
            for address in maps if self.plan.boxed else ():
                prefetch_map(address)
        cute.arch.mbarrier_init_fence()
