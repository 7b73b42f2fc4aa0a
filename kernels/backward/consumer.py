"""A consumer warpgroup. It owns 64 of the tile's keys, and keeps their dK and dV in registers."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr
from cutlass.cute.nvgpu import warpgroup

from ..lib import ptx
from ..lib.channel import Channel, Turn
from .epilogue import Epilogue
from .folding import issue_fold
from .geometry import Geometry, Place
from .loader import Operands
from .plan import Plan
from .products import STREAMED, Products
from .relay import Relay
from .schedule import TileRing
from .scores import DELTAS, OFFSETS, Scores
from .sums import Handoff


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    geometry: Geometry
    tiles: TileRing
    channels: Operands
    ds: Channel  # both consumers write each slot of dS, and both read it
    turn: Turn
    products: Products
    scores: Scores
    handoff: Handoff
    epilogue: Epilogue
    relay: Relay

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
        steps = self.geometry.steps(tile)
        if steps > 0:
            self.receive_keys()
            for step in cutlass.range(steps, unroll=1):
                if const_expr(self.plan.makes_dk):
                    self.step(tile, step, step == steps - 1)
                else:
                    self.step_for_dv(tile, step, step == steps - 1)

    def receive_keys(self) -> None:
        for name in self.plan.residents:
            getattr(self.channels, name).wait()

    def step(self, tile: Place, step: Int32, last: Boolean) -> None:
        """Five products for one chunk of queries, in two turns at the tensor core."""
        plan, scores = self.plan, self.scores
        q, _, v, do = self.channels
        s, dp = self.issue_scores("V", "K")[::-1] if plan.dp_first else self.issue_scores("K", "V")
        offsets = scores.statistics(q.slot, OFFSETS)
        if plan.waits_early("ds"):
            self.ds.acquire()

        warpgroup.wait_group(0 if plan.dp_first else 2 if plan.fold_statistics else 1)
        p = scores.exponentiate(s, tile, self.geometry.visit(tile, step).block, offsets)
        deltas = scores.statistics(q.slot, DELTAS)
        if not plan.waits_early("ds"):
            self.ds.acquire()

        warpgroup.wait_group(0)
        v.release(when=last)
        if not plan.makes_dv:
            do.release()
        # In any other order, ptxas runs out of registers for tall chunks.
        exact_ds = scores.ds(s, dp, deltas)
        weights, ds = p(), scores.pack(exact_ds)
        self.products.share_ds(ds, self.ds.slot)
        self.publish()
        self.finish_step(tile, step, last, weights, ds)

    def finish_step(
        self, tile: Place, step: Int32, last: Boolean, weights: list[Int32], ds: list[Int32]
    ) -> None:
        plan, products = self.plan, self.products
        q, k, _, do = self.channels
        self.turn.take()
        if plan.makes_dv:
            products.issue_gradient("V", weights, do.slot)
        products.issue_gradient("K", ds, q.slot)
        self.ds.wait()
        # The tensor core sees ordinary writes only after a fence. Here it hides behind dK.
        cute.arch.fence_view_async_shared()
        dq = products.issue_dq(k.slot, self.ds.slot)
        self.turn.give()

        if plan.makes_dv:
            warpgroup.wait_group(len(dq) + 1)
            do.release()
        warpgroup.wait_group(len(dq))
        q.release()
        if plan.waits_early("dq"):
            self.handoff.acquire()
        warpgroup.wait_group(0)
        self.ds.release()
        k.release(when=last)
        if not plan.waits_early("dq"):
            self.handoff.acquire()
        self.handoff.give(dq, tile, step)

    def step_for_dv(self, tile: Place, step: Int32, last: Boolean) -> None:
        """The two products that dV takes, where it has a launch of its own."""
        q, k, _, do = self.channels
        (s,) = self.issue_scores("K")
        offsets = self.scores.statistics(q.slot, OFFSETS)
        warpgroup.wait_group(0)
        k.release(when=last)
        weights = self.scores.exponentiate(
            s, tile, self.geometry.visit(tile, step).block, offsets
        )()
        do.wait()
        self.turn.take()
        self.products.issue_gradient("V", weights, do.slot)
        self.turn.give()
        q.release()
        warpgroup.wait_group(0)
        do.release()

    def issue_scores(self, *names: str) -> list[cute.Tensor]:
        """In one turn: S from "K", and dP from "V"."""
        plan, q = self.plan, self.channels.Q
        issued: list[cute.Tensor] = []
        for name in names:
            own, streamed = (getattr(self.channels, each) for each in (name, STREAMED[name]))
            streamed.wait()
            if not issued:
                if plan.fold_statistics and name == "V":
                    q.wait()  # the statistics come with it
                self.turn.take()
            issued.append(self.products.issue_scores(name, own.slot, streamed.slot))
            if plan.fold_statistics:
                which = OFFSETS if name == "K" else DELTAS
                issue_fold(plan, self.products.shared, which, issued[-1], q.slot)
        self.turn.give()
        return issued

    def publish(self) -> None:
        """Count this warp among the writers of the slot of dS."""
        cute.arch.sync_warp()
        ptx.arrive(self.ds.full.toint(), 0, cute.arch.lane_idx() == 0)

    @cute.jit
    def store(self, tile: Place) -> None:
        """The epilogue borrows a slot of dS, and passes it on as a step would. Nobody reads what
        another warp writes there, so each counts itself in first, and holds up no other."""
        self.ds.acquire()
        self.publish()
        if const_expr(not self.plan.in_parts):  # noqa: SIM114 (only this is known early)
            self.write(tile)
        elif self.relay.add_up(self.products.gradients, tile):
            self.write(tile)
        self.ds.wait()
        self.ds.release()

    def write(self, tile: Place) -> None:
        for name, gradient in self.products.gradients.items():
            self.epilogue.store(name, gradient, tile, self.products.ds_slot(self.ds.slot))
