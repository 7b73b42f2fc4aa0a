"""A consumer warpgroup. It owns 64 of the tile's keys, and keeps their dK and dV in registers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr
from cutlass.cute.nvgpu import warpgroup

from ..hopper import ptx
from ..hopper.channel import Channel, Turn
from .epilogue import Epilogue
from .geometry import Geometry, Place
from .loader import Operands
from .plan import Plan
from .products import STREAMED, Products
from .schedule import TileRing
from .scores import DELTAS, OFFSETS, Scores
from .sums import Handoff

# For each product in flight, oldest first: what to do once it is done.
Pending = list[Callable[[], None]]


def _settle(pending: Pending) -> None:
    for done, then in enumerate(pending, start=1):
        warpgroup.wait_group(len(pending) - done)
        then()


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    geometry: Geometry
    tiles: TileRing
    channels: Operands
    ds_out: Channel  # both consumers write each slot of dS, and both read it
    ds_in: Channel
    turn: Turn
    products: Products
    scores: Scores
    handoff: Handoff
    epilogue: Epilogue

    @cute.jit
    def run(self) -> None:
        self.turn.start()
        more = self.tiles.wait()
        while more:
            self.products.clear()
            self.attend(self.tiles.read())
            self.store(self.tiles.read())
            self.tiles.release()
            more = self.tiles.wait()

    @cute.jit
    def attend(self, tile: Place) -> None:
        steps, late = self.geometry.steps(tile), self.plan.late_dq
        if steps > 0:
            self.receive_keys()
            if const_expr(late):
                self.step(tile, Int32(0), steps == 1, makes_dq=False)
            for step in cutlass.range(int(late), steps, unroll=1):
                self.step(tile, step, step == steps - 1)
            if const_expr(late):
                _settle(self.issue_dq(tile, steps - 1, Boolean(True)))

    def receive_keys(self) -> None:
        for name in self.plan.residents:
            getattr(self.channels, name).wait()

    def step(self, tile: Place, step: Int32, last: Boolean, makes_dq: bool = True) -> None:
        """Five products for one chunk of queries, in two turns at the tensor core."""
        plan, scores = self.plan, self.scores
        q, _, v, do = self.channels
        block = self.geometry.visit(tile, step).block
        if not plan.makes_dk:
            return self.step_for_dv(tile, block, last)
        s, dp = self.issue_scores("V", "K")[::-1] if plan.dp_first else self.issue_scores("K", "V")

        offsets = scores.statistics(q.slot, OFFSETS)
        warpgroup.wait_group(0 if plan.dp_first else 1)
        p = scores.exponentiate(s, tile, block, offsets)
        deltas = scores.statistics(q.slot, DELTAS)
        self.ds_out.acquire()
        warpgroup.wait_group(0)
        v.release(when=last)
        if not plan.makes_dv:
            do.release()
        # In any other order, ptxas runs out of registers for tall chunks.
        exact_ds = scores.ds(s, dp, deltas)
        weights, ds = p(), scores.pack(exact_ds)
        self.share_ds(ds)

        self.turn.take()
        pending = []
        if plan.late_dq and makes_dq:
            pending += self.issue_dq(tile, step - 1, Boolean(False))
        if plan.makes_dv:
            pending += self.issue_dv(weights)
        if not plan.dk_last:
            pending += self.issue_dk(ds)
        if not plan.late_dq:
            pending += self.issue_dq(tile, step, last)
        if plan.dk_last:
            pending += self.issue_dk(ds)
        self.turn.give()
        return _settle(pending)

    def step_for_dv(self, tile: Place, block: Int32, last: Boolean) -> None:
        """The two products that dV takes, where it has a launch of its own."""
        q, k = self.channels.Q, self.channels.K
        (s,) = self.issue_scores("K")
        offsets = self.scores.statistics(q.slot, OFFSETS)
        warpgroup.wait_group(0)
        k.release(when=last)
        weights = self.scores.exponentiate(s, tile, block, offsets)()
        self.channels.dO.wait()
        self.turn.take()
        pending = self.issue_dv(weights)
        self.turn.give()
        q.release()
        _settle(pending)

    def issue_scores(self, *names: str) -> list[cute.Tensor]:
        """In one turn: S from "K", and dP from "V"."""
        issued: list[cute.Tensor] = []
        for name in names:
            own, streamed = (getattr(self.channels, each) for each in (name, STREAMED[name]))
            streamed.wait()
            if not issued:
                self.turn.take()
            issued.append(self.products.issue_scores(name, own.slot, streamed.slot))
        self.turn.give()
        return issued

    def issue_dk(self, ds: list[Int32]) -> Pending:
        self.products.issue_gradient("K", ds, self.channels.Q.slot)
        return [self.channels.Q.release]

    def issue_dv(self, weights: list[Int32]) -> Pending:
        self.products.issue_gradient("V", weights, self.channels.dO.slot)
        return [self.channels.dO.release]

    def issue_dq(self, tile: Place, step: Int32, last: Boolean) -> Pending:
        self.ds_in.wait()
        if self.plan.fences_late("ds"):
            cute.arch.fence_view_async_shared()
        panels = self.products.issue_dq(self.channels.K.slot, self.ds_in.slot)
        earlier: Pending = [lambda: None for _ in panels[1:]]
        return [*earlier, partial(self.give_dq, panels, tile, step, last)]

    def give_dq(self, panels: list[cute.Tensor], tile: Place, step: Int32, last: Boolean) -> None:
        self.ds_in.release()
        self.channels.K.release(when=last)
        self.handoff.give(panels, tile, step)

    def share_ds(self, ds: list[Int32]) -> None:
        self.products.share_ds(ds, self.ds_out.slot)
        if not self.plan.fences_late("ds"):
            cute.arch.fence_view_async_shared()
        self.publish()

    def publish(self) -> None:
        cute.arch.sync_warp()
        ptx.arrive(self.ds_out.full.toint(), 0, cute.arch.lane_idx() == 0)
        self.ds_out.advance()

    def store(self, tile: Place) -> None:
        """The epilogue borrows a slot of dS, and passes it on as a step would."""
        self.ds_out.acquire()
        for name, gradient in self.products.gradients.items():
            self.epilogue.store(name, gradient, tile, self.products.ds_slot(self.ds_out.slot))
        self.publish()
        self.ds_in.wait()
        self.ds_in.release()
