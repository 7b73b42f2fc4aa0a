"""The serving kernel's entry, with a converter warpgroup between its producers and consumers."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr
from cutlass.cute.runtime import make_fake_tensor

from ..lib.channel import Channel
from ..serving.geometry import Geometry
from ..serving.items import ItemRing
from ..serving.kernel import Serving, Tensors
from ..serving.loaders import Loader
from .consumer import ConsumerItems, Fp8Consumer, Fp8Epilogue
from .converter import Transposer, Widener
from .plan import CONVERTER_WARPS, Plan
from .products import Fp8Products
from .queries import ScaledQueryLoader


class Fp8(Serving):
    symbol = "fp8"
    plan: Plan

    def operand_types(self) -> tuple[str, str]:
        return "bf16" if self.plan.wide_queries else "fp8", "fp8"

    def fake_descale(self) -> cute.Tensor:
        shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), cute.sym_int64())
        return make_fake_tensor(Float32, shape, strides, assumed_align=4)

    def query_loader(self, geometry: Geometry, q: Channel, source: Any, tensors: Tensors) -> Loader:
        return ScaledQueryLoader(self.plan, geometry, q, source, tensors.descales)

    @cute.jit
    def compute(
        self, warp: Int32, items: ItemRing, rings: Any, tensors: Tensors, *others: Any
    ) -> None:
        plan, (q, k, v) = self.plan, rings
        # V and its converted copy move together, so they share a position.
        converted = Channel(plan, v.shared, "converted", v.position, 1)
        if warp < CONVERTER_WARPS:
            cute.arch.setmaxregister_decrease(plan.converter_registers)
            kind = Transposer if const_expr(plan.narrow) else Widener
            kind(plan, items, v, converted, warp).run()
        else:
            own = warp - CONVERTER_WARPS
            parts = Fp8Consumer, Fp8Epilogue, Fp8Products.create(plan, q, own)
            self.consume(
                *parts, own, ConsumerItems(items.mailbox), (q, k, converted), tensors, *others
            )
