"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64, const_expr
from cutlass.cute.runtime import make_fake_tensor
from cutlass.experimental.cuda import TensorMap

from ..lib import ptx
from ..lib.channel import Channel, Mailbox, Turn
from ..lib.entry import Entry, fake_operand, fake_words, launch, own_warp, shared_memory
from ..lib.hardware import PANEL_COLUMNS, ROW_BYTES, WARP_ROWS
from ..lib.memory import zero_shared
from ..lib.products import element_type
from ..lib.steps import Steps
from ..lib.tma import prefetch_map, tensor_map
from .chain import ChainedConsumer, ChainedProducts
from .epilogue import Epilogue, Outputs
from .geometry import Geometry, Indices, Sizes
from .items import ItemRing
from .loaders import Loader, QueryLoader, key_loader
from .merge import Merge
from .padding import Padding
from .plan import COUNTER_WORDS, ITEM_BYTES, ITEMS, Plan
from .policy import Policy
from .products import RaggedProducts
from .roles import Consumer, Producer
from .schedule import Scheduler
from .scores import Scores


class Tensors(NamedTuple):
    """What the kernel reads and writes without TMA. Those that it does not use are None."""

    mK: Any
    mV: Any
    mO: Any
    mLSE: Any
    indices: Indices
    scratch: Any
    counters: Any
    descales: Any  # of Q, K and V
    added: Any  # by a kernel that builds on this one
    o_map: Any = None  # its address, which only the device knows


@dataclass(frozen=True)
class CopiedChannel(Channel):
    """A ring that cp.async fills. The tensor core sees those writes only after a proxy fence."""

    def wait(self) -> None:
        super().wait()
        cute.arch.fence_view_async_shared()


class Serving(Entry[Plan]):
    """The FP8 kernel is this one with other types, loader of Q, and roles after the producers."""

    symbol = "serving"

    def operand_types(self) -> tuple[str, str]:
        """Of Q, and of the cache."""
        return self.plan.dtype, self.plan.dtype

    def fake_descale(self) -> cute.Tensor | None:
        return None

    def fake_arguments(self) -> tuple[Any, ...]:
        plan, floats = self.plan, self.plan.partial_floats
        of_q, of_cache, of_out = map(element_type, (*self.operand_types(), plan.output_dtype))
        queries, keys, pages, requests, heads, kv_heads = (cute.sym_int() for _ in range(6))
        cache = (pages, keys, kv_heads) if plan.paged else (keys, kv_heads)
        return (
            fake_operand(of_q, queries, heads, plan.head_dim),
            fake_operand(of_cache, *cache, plan.head_dim),
            fake_operand(of_cache, *cache, plan.head_dim_v),
            fake_operand(of_out, queries, heads, plan.head_dim_v),
            fake_words(Float32, heads, queries) if plan.lse else None,
            fake_words(Int32, cute.sym_int()),
            None if plan.paged else fake_words(Int32, cute.sym_int()),
            fake_words(Int32, requests),
            fake_words(Int32, requests, cute.sym_int()) if plan.paged else None,
            fake_words(Float32, heads) if plan.sinks else None,
            *(self.fake_descale() for _ in "QKV"),
            make_fake_tensor(Float32, (cute.sym_int(), floats), (floats, 1), assumed_align=32),
            fake_words(Int32, COUNTER_WORDS),
            *(Float32(1) for _ in range(2)),
            *(Int32(1) for _ in range(3)),
            tuple(Int32(1) for _ in Policy._fields),
        )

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
        q_descale: cute.Tensor | None,
        k_descale: cute.Tensor | None,
        v_descale: cute.Tensor | None,
        scratch: cute.Tensor,
        counters: cute.Tensor,
        scale_log2: Float32,
        cap_scale: Float32,
        clear_padding: Int32,
        window: Int32,
        ctas: Int32,
        knobs: Any,
        stream: Any,
    ) -> None:
        maps = [self._map(name, tensor) for name, tensor in zip("QKV", (mQ, mK, mV), strict=True)]
        maps.append(self._map("O", mO) if const_expr(self.plan.box_stores) else maps[0])
        indices = Indices(query_starts, key_starts, key_lengths, page_table)
        descales = (q_descale, k_descale, v_descale)
        tensors = Tensors(mK, mV, mO, mLSE, indices, scratch, counters, descales, self.added())
        sizes = self._sizes(mQ, mK, indices, window)
        scores = Scores(scale_log2, cap_scale, sinks)
        kernel = self.attention(*maps, tensors, sizes, Policy(*knobs), scores, clear_padding)
        more = {"preferred_smem_carveout": 100, "use_pdl": self.plan.early_launch}
        launch(kernel, self.plan, ctas, stream, **more)

    def _map(self, name: str, tensor: cute.Tensor) -> TensorMap:
        """Q's and O's coordinates are (column, head, position). A box of O is a warp's rows."""
        plan, columns = self.plan, self.plan.box_columns(name)
        if name == "O":
            heads = min(plan.group, WARP_ROWS)
            return tensor_map(tensor, (PANEL_COLUMNS, heads, WARP_ROWS // heads), (1, 0))
        if name == "Q":
            box = (columns, plan.group, plan.box_queries)
            return tensor_map(tensor, box, (1, 0), plan.l2_fetch_bytes)
        return tensor_map(tensor, (columns, max(1, plan.box_rows)), (), plan.l2_fetch_bytes)

    def _sizes(self, mQ: cute.Tensor, mK: cute.Tensor, indices: Indices, window: Int32) -> Sizes:
        max_keys = key_rows = mK.shape[-3]
        if self.plan.paged:
            room = Int64(key_rows) * Int64(indices.page_table.shape[1])
            max_keys = Int32(cute.min(room, Int64(2**31 - 1)))
        requests = indices.key_lengths.shape[0]
        return Sizes(requests, mK.shape[-2], mQ.shape[0], key_rows, max_keys, window)

    @cute.kernel
    def attention(
        self,
        q_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        o_map: GridConstant[TensorMap],
        given: Tensors,
        sizes: Sizes,
        policy: Policy,
        scores: Scores,
        clear_padding: Int32,
    ) -> None:
        plan, tensors = self.plan, given._replace(o_map=o_map.get_ptr().toint())
        shared, warp = shared_memory(plan.keep_addresses), own_warp()
        q, k, v, ring, demand = [self._open(shared, name) for name in Plan.barriers]
        items = ItemRing(Mailbox(ring, ITEMS, ITEM_BYTES))
        geometry = Geometry(plan, sizes, tensors.indices)
        maps = [each.get_ptr().toint() for each in (q_map, k_map, v_map)]
        sources = maps if const_expr(plan.box_rows > 0) else (maps[0], tensors.mK, tensors.mV)

        if warp == 0:
            self._initialize(shared, maps)
        self._zero_spare_rows(shared)
        cute.arch.sync_threads()
        if const_expr(plan.early_launch):
            # Nothing above reads global memory, so it may run while the previous kernel does.
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

        if warp < 4:
            cute.arch.setmaxregister_decrease(plan.producer_registers)
            scheduler = self.scheduler(geometry, policy, tensors, items, demand)
            lead = policy.lead_blocks
            if warp == 0:
                scheduler.run()
            elif warp == 1:
                if cute.arch.block_idx()[0] == 0:
                    scheduler.refuse_uncountable()
                loader = self.query_loader(geometry, q, sources[0], tensors)
                Producer(plan, items, demand, loader, lead).run()
                if clear_padding != 0:
                    Padding(geometry, tensors.mO, tensors.mLSE).clear()
            elif warp == 2:
                geometry.prefetch()
                loader = self.key_loader(geometry, k, sources[1], tensors)
                Producer(plan, items, demand, loader, lead).run()
            else:
                loader = self.key_loader(geometry, v, sources[2], tensors)
                Producer(plan, items, demand, loader, lead).run()
        else:
            self.compute(warp - 4, items, (q, k, v), tensors, sizes.window, scores)

    def added(self) -> Any:
        return None

    def scheduler(
        self, geometry: Geometry, policy: Policy, tensors: Tensors, *rings: Any
    ) -> Scheduler:
        return Scheduler(self.plan, geometry, policy, tensors.counters, *rings)

    def key_loader(self, geometry: Geometry, ring: Channel, source: Any, tensors: Tensors) -> Any:
        return key_loader(geometry, ring, source)

    def query_loader(self, geometry: Geometry, q: Channel, source: Any, tensors: Tensors) -> Loader:
        return QueryLoader(self.plan, geometry, q, source)

    def compute(
        self, warp: Int32, items: ItemRing, rings: Any, tensors: Tensors, *others: Any
    ) -> None:
        """What the warps after the producers do. `warp` counts from the first of them."""
        products = RaggedProducts.create(self.plan, rings[0], warp >> 2)
        consumer: Any = Consumer
        if self.plan.chain_tiles:
            consumer = ChainedConsumer
            products = ChainedProducts(**vars(products), filled=ptx.variable(Int32(0)))
        self.consume(consumer, Epilogue, products, warp, items, rings, tensors, *others)

    def consume(
        self,
        consumer: Any,
        epilogue: type[Epilogue],
        products: Any,
        warp: Int32,
        items: ItemRing,
        rings: Any,
        tensors: Tensors,
        window: Int32,
        scores: Scores,
    ) -> None:
        plan, (q, k, v) = self.plan, rings
        cute.arch.setmaxregister_increase(plan.consumer_registers)
        steps = Steps.create(plan, k, v, Turn(plan, warp >> 2), products, scores.scale_log2)
        common = (plan, q.shared, warp, Outputs(plan, tensors.mO, tensors.mLSE, tensors.o_map))
        merge = Merge(*common, tensors.scratch, tensors.counters)
        consumer(plan, q, steps, items, warp, window, scores, epilogue(*common), merge).run()

    def _open(self, shared: cute.Pointer, name: str) -> Channel:
        copied = name in ("K", "V") and not self.plan.box_rows
        return (CopiedChannel if copied else Channel).open(self.plan, shared, name)

    def _initialize(self, shared: cute.Pointer, maps: Any) -> None:
        plan = self.plan
        with cute.arch.elect_one():
            for name in plan.barriers:
                self._open(shared, name).initialize(plan.writers(name), plan.readers(name))
            for address in maps:
                prefetch_map(address)
        cute.arch.mbarrier_init_fence()

    @cute.jit
    def _zero_spare_rows(self, shared: cute.Pointer) -> None:
        """Where the heads do not fill a tile, Q's last rows are never loaded. A warp decides as one
        when to rescale, so what an earlier kernel left there could change the other rows' bits."""
        plan = self.plan
        used, panel_bytes = plan.tile_queries * plan.group * ROW_BYTES, plan.panel_bytes("Q")
        if const_expr(used < panel_bytes):
            own = used + 16 * cute.arch.thread_idx()[0]
            for at in cutlass.range(own, panel_bytes, 16 * plan.threads, unroll=1):
                for panel in cutlass.range_constexpr(plan.q_stages * plan.panels("Q")):
                    zero_shared(shared.toint() + plan.offset("Q") + panel * panel_bytes + at)
            cute.arch.fence_view_async_shared()
