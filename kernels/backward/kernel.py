"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from typing import Any, ClassVar

import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, const_expr
from cutlass.experimental.cuda import TensorMap

from ..lib import ptx
from ..lib.channel import Channel, Mailbox, Turn
from ..lib.entry import Entry, fake_words, launch, own_warp, shared_memory
from ..lib.tma import prefetch_map
from .arguments import Fakes, measure
from .consumer import Consumer
from .epilogue import Epilogue
from .finish import Finisher
from .folding import write_pickers
from .geometry import Geometry, Scratch, Sizes, Splits
from .loader import Loader, Operands
from .maps import operand_maps
from .plan import CONSUMER_WARPS, MAIL_BYTES, MAILBOX, OPERANDS, Plan
from .products import Products
from .relay import Relay
from .schedule import Order, Teams, TileRing
from .scores import Scales, Scores
from .sums import ADDERS, Adder, Handoff, initialize_handoff


class Backward(Entry[Plan]):
    symbol = "backward"
    geometry_class: ClassVar[type[Geometry]] = Geometry
    consumer_class: ClassVar[type[Consumer]] = Consumer

    def added(self) -> Any:
        return None

    def fake_arguments(self) -> tuple[Any, ...]:
        fakes = Fakes.create(self.plan)
        tensors = *map(fakes.operand, (*OPERANDS, "Q", "K", "V")), fakes.starts(), fakes.starts()
        relay = (
            (fake_words(Float32, cute.sym_int()), *[Int32(1)] * 4) if self.plan.in_parts else None
        )
        return *tensors, *fakes.scratch(), relay, *[Float32(1)] * 3, *[Int32(1)] * 4

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mDO: cute.Tensor,
        mDQ: cute.Tensor,
        mDK: cute.Tensor,
        mDV: cute.Tensor,
        query_starts: cute.Tensor | None,
        key_starts: cute.Tensor | None,
        statistics: cute.Tensor,
        sums: cute.Tensor,
        counters: cute.Tensor,
        relay: Any,
        scale: Float32,
        exponent_scale: Float32,
        cap_scale: Float32,
        window: Int32,
        ctas: Int32,
        team_tiles: Int32,
        last_tiles: Int32,
        stream: Any,
    ) -> None:
        scratch = Scratch(*(each.iterator.toint() for each in (statistics, sums, counters)))
        splits, subgroups = None, 1
        if const_expr(self.plan.in_parts):
            splits = Splits(relay[0].iterator.toint(), scratch.counter(relay[1]), *relay[2:])
            subgroups = splits.subgroups
        sizes = measure(mQ, mK, statistics, window, query_starts, key_starts, subgroups)
        kernel = self.attention(
            *operand_maps(self.plan, mQ, mK, mV, mDO),
            mDQ,
            mDK,
            mDV,
            sizes._replace(added=self.added()),
            scratch,
            Scales(scale, exponent_scale, cap_scale),
            Teams(team_tiles, last_tiles),
            splits,
        )
        launch(kernel, self.plan, ctas, stream, use_pdl=self.plan.early_launch)

    @cute.kernel
    def attention(
        self,
        q_map: GridConstant[TensorMap],
        k_map: GridConstant[TensorMap],
        v_map: GridConstant[TensorMap],
        do_map: GridConstant[TensorMap],
        mDQ: cute.Tensor,
        mDK: cute.Tensor,
        mDV: cute.Tensor,
        sizes: Sizes,
        scratch: Scratch,
        scales: Scales,
        teams: Teams,
        splits: Any,
    ) -> None:
        plan, geometry = self.plan, self.geometry_class(self.plan, sizes)
        shared, warp = shared_memory(), own_warp()
        channels = Operands(*[Channel.open(plan, shared, name) for name in OPERANDS])
        mailbox = Mailbox(Channel.open(plan, shared, "tile"), MAILBOX, MAIL_BYTES)
        tiles = TileRing(mailbox, geometry, splits)
        maps = Operands(*[each.get_ptr().toint() for each in (q_map, k_map, v_map, do_map)])
        sums = (plan, geometry, scratch, shared, ptx.variable(Int32(0)))
        chunks = Order(geometry, teams, of_keys=False)
        finisher = (plan, geometry, scratch, chunks, mDQ, scales.softmax)

        if warp == 0:
            self._initialize(shared, maps)
        cute.arch.sync_threads()
        if const_expr(plan.early_launch):
            cute.arch.griddepcontrol_wait()

        if warp < 4:
            cute.arch.setmaxregister_decrease(plan.producer_registers)
            if warp == 0:
                order = Order(geometry, teams, of_keys=True)
                Loader(plan, geometry, scratch, order, tiles, channels, maps).run()
            elif const_expr(plan.makes_dk):
                if warp <= ADDERS:
                    Adder(*sums, warp - 1, tiles).run()
                elif const_expr(plan.finish_early):
                    staging = (
                        Channel.open(plan, shared, "sums") if const_expr(plan.stage_sums) else None
                    )
                    Finisher(*finisher, roomy=False, staging=staging).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            self.consumer_class(
                plan,
                geometry,
                tiles,
                channels,
                Channel.open(plan, shared, "dS"),
                Turn(plan, (warp >> 2) - 1),
                Products.create(plan, shared, warp - 4),
                Scores(plan, shared, warp - 4, sizes.window, scales),
                Handoff(*sums, warp - 4),
                Epilogue(plan, geometry, warp - 4, mDK, mDV, scales.softmax),
                Relay(plan, geometry, splits, warp - 4),
            ).run()
            if const_expr(plan.makes_dk):
                Finisher(*finisher, roomy=True).run()

    def _initialize(self, shared: cute.Pointer, maps: Operands) -> None:
        plan = self.plan
        adders = ADDERS if plan.makes_dk else 0
        with cute.arch.elect_one():
            for name, address in maps._asdict().items():
                Channel.open(plan, shared, name).initialize()
                prefetch_map(address)
            Channel.open(plan, shared, "tile").initialize(readers=CONSUMER_WARPS + adders)
            Channel.open(plan, shared, "dS").initialize(writers=CONSUMER_WARPS)
            Channel.open(plan, shared, "sums").initialize()
            initialize_handoff(shared)
        cute.arch.mbarrier_init_fence()
        if plan.fold_statistics:
            write_pickers(plan, shared)
