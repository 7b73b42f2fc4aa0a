"""The kernel's entry: tensor maps and the launch on the host, then the split into roles."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Uint32, const_expr
from cutlass.experimental.cuda import TensorMap

from ..hopper import ptx
from ..hopper.channel import Channel, Turn
from ..serving.tma import prefetch_map
from .arguments import Fakes, measure
from .consumer import Consumer
from .epilogue import Epilogue
from .finish import Finisher
from .geometry import Geometry, Scratch, Sizes
from .loader import Loader, Operands, tensor_map
from .plan import BARRIERS, CONSUMERS, EMPTY_ROW, Plan
from .products import Products
from .schedule import Order, Teams, TileRing
from .scores import Scales, Scores
from .sums import ADDERS, Adder, Handoff, initialize_handoff

CONSUMER_WARPS = 4 * CONSUMERS


def _channel(plan: Plan, shared: cute.Pointer, name: str) -> Channel:
    position = ptx.variable(Uint32(0))
    return Channel(plan, shared, BARRIERS[name], plan.stages(name), position, 1, EMPTY_ROW)


@dataclass(frozen=True)
class Backward:
    plan: Plan

    def __repr__(self) -> str:
        # The DSL puts this in the kernel's symbol. Equal code should get equal names.
        return "backward"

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
        scale: Float32,
        exponent_scale: Float32,
        cap_scale: Float32,
        window: Int32,
        ctas: Int32,
        team_tiles: Int32,
        last_tiles: Int32,
        stream: Any,
    ) -> None:
        plan = self.plan
        operands = zip(Operands._fields, (mQ, mK, mV, mDO), strict=True)
        self.attention(
            *[tensor_map(plan, name, tensor) for name, tensor in operands],
            mDQ,
            mDK,
            mDV,
            measure(mQ, mK, statistics, window, query_starts, key_starts),
            Scratch(*(each.iterator.toint() for each in (statistics, sums, counters))),
            Scales(scale, exponent_scale, cap_scale),
            Teams(team_tiles, last_tiles),
        ).launch(
            grid=(ctas, 1, 1),
            block=(plan.threads, 1, 1),
            smem=plan.shared_bytes,
            min_blocks_per_mp=1,  # without a register cap at entry, setmaxnreg is ignored
            use_pdl=plan.early_launch,
            stream=stream,
        )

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
    ) -> None:
        plan, geometry = self.plan, Geometry(self.plan, sizes)
        shared = cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        channels = Operands(*[_channel(plan, shared, name) for name in Operands._fields])
        tiles = TileRing(_channel(plan, shared, "tile"), geometry)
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
                        _channel(plan, shared, "sums") if const_expr(plan.stage_sums) else None
                    )
                    Finisher(*finisher, roomy=False, staging=staging).run()
        else:
            cute.arch.setmaxregister_increase(plan.consumer_registers)
            Consumer(
                plan,
                geometry,
                tiles,
                channels,
                _channel(plan, shared, "dS"),
                Turn(plan, (warp >> 2) - 1),
                Products.create(plan, shared, warp - 4),
                Scores(plan, shared, warp - 4, sizes.window, scales),
                Handoff(*sums, warp - 4),
                Epilogue(plan, geometry, warp - 4, mDK, mDV, scales.softmax),
            ).run()
            if const_expr(plan.makes_dk):
                Finisher(*finisher, roomy=True).run()

    def _initialize(self, shared: cute.Pointer, maps: Operands) -> None:
        plan = self.plan
        adders = ADDERS if plan.makes_dk else 0
        with cute.arch.elect_one():
            for name, address in maps._asdict().items():
                _channel(plan, shared, name).initialize()
                prefetch_map(address)
            _channel(plan, shared, "tile").initialize(readers=CONSUMER_WARPS + adders)
            _channel(plan, shared, "dS").initialize(writers=CONSUMER_WARPS)
            _channel(plan, shared, "sums").initialize()
            initialize_handoff(shared)
        cute.arch.mbarrier_init_fence()


def compile_backward(plan: Plan, options: str) -> Any:
    fakes = Fakes.create(plan)
    return cute.compile(
        Backward(plan),
        *(fakes.queries("Q"), fakes.keys("K"), fakes.keys("V"), fakes.queries("dO")),
        *(fakes.queries("Q"), fakes.keys("K"), fakes.keys("V")),
        *(fakes.starts() for _ in range(2)),
        *fakes.scratch(),
        *(Float32(1) for _ in range(3)),
        *(Int32(1) for _ in range(4)),
        fakes.stream(),
        options=options,
    )
