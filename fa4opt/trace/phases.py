"""Chooses where `whatif` puts its delays: at the start of each phase that a trace saw run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from fa4opt.binary.delays import Scratch, scratch_at
from fa4opt.binary.program import ENTRY, Role, Stretch
from fa4opt.binary.reader import Binary
from fa4opt.binary.slots import join_of
from fa4opt.trace.lanes import Lane
from fa4opt.trace.merge import merged_lanes
from fa4opt.trace.model import Trace
from fa4opt.trace.sensitivity import Phase, SourcePlace
from fa4opt.trace.source import RoleCode
from fa4opt.trace.spans import KEYS, WAIT, stretch_key

OWN_INSTRUCTIONS = 24  # a rarer way on from a wait is a phase of its own if it has this many
MOST_SLIDE = 24  # instructions that a delay may move on by, to find a free predicate


@dataclass
class _Use:
    """Of a wait or a stretch, by the role's warp that runs it most."""

    visits: float = 0
    cycles: float = 0


@dataclass
class _Place:
    offset: int
    stretches: list[Stretch] = field(default_factory=list)  # the most visited first
    follows_wait: bool = True


class Phases:
    def __init__(self, binary: Binary, trace: Trace) -> None:
        self._binary, self._trace = binary, trace
        self._cycles = max(1, int(trace.ctas["cycles"][trace.sampled_ctas()].sum()))
        self._sms = max(1, len(set(trace.ctas["sm"][trace.sampled_ctas()].tolist())))
        # A delay in a loop that has no wait would run more often than the trace can tell.
        between = nx.restricted_view(binary.graph, binary.heads, [])
        loops = (part for part in nx.strongly_connected_components(between) if len(part) > 1)
        self._uncounted = set().union(*loops)
        self.scratches: dict[int, Scratch] = {}  # by offset
        self.left_out: list[str] = []
        lanes = merged_lanes(trace)
        self.found = [
            phase
            for role in trace.header.program.roles
            for phase in self._of_role(role, [lane for lane in lanes if lane.role == role.name])
        ]

    def _of_role(self, role: Role, lanes: Sequence[Lane]) -> Iterator[Phase]:
        uses = self._uses(role, lanes)
        ran = [each for each in role.stretches if uses[_key(each)].visits]
        ran.sort(key=lambda each: (each.start, -uses[_key(each)].visits))
        in_loop = {step.key for lane in lanes for step in lane.steps}
        waits = {site.id: site.name for site in role.waits}
        for place in self._places(role, ran):
            first = place.stretches[0]
            keys = [_key(each) for each in place.stretches]
            passing = (each for each in ran if place.offset in self._way(each))
            visits = sum(uses[_key(each)].visits for each in passing)
            work = sum(uses[key].cycles for key in keys)
            wait = [WAIT + first.start] if place.follows_wait and first.start != ENTRY else []
            # A phase that only some SMs run counts as it does on those, since they end the launch.
            cycles = self._cycles * min(1, visits / self._sms)
            yield Phase(
                role=role.name,
                name=first.phase,
                after=waits.get(first.start, "entry"),
                source=self._source(role, first),
                offset=place.offset,
                spans=(*keys, *wait),
                in_loop=keys[0] in in_loop,
                cycles=round(work / sum(uses[key].visits for key in keys), 1),
                share=round(work / cycles, 5),
                wait_share=round(sum(uses[key].cycles for key in wait) / cycles, 5),
                period=round(cycles / visits, 1),
            )

    def _uses(self, role: Role, lanes: Sequence[Lane]) -> defaultdict[int, _Use]:
        """By key. A span that passes waits with no probe is shared out among its stretches."""
        most: defaultdict[int, _Use] = defaultdict(_Use)
        steps = {lane.name: lane.steps for lane in lanes}
        for warp in self._trace.warps(role.name):
            visits = np.bincount(warp.spans["key"], minlength=KEYS)
            cycles = np.bincount(warp.spans["key"], warp.spans["cycles"], minlength=KEYS)
            uses: defaultdict[int, _Use] = defaultdict(_Use)
            for key in np.flatnonzero(visits).tolist():
                hops = warp.kinds[key].hops
                weights = {_key(hop): 1 + hop.work.unhindered for hop in hops} or {key: 1}
                weights |= {WAIT + hop.start: 0 for hop in hops[1:]}
                for part, weight in weights.items():
                    uses[part].visits += int(visits[key])
                    uses[part].cycles += cycles[key] * weight / sum(weights.values())
            for step in steps.get(warp.name, ()) if self._trace.later else ():
                uses[step.key].cycles = uses[step.key].visits * step.cycles / step.visits
            most |= {key: use for key, use in uses.items() if use.visits > most[key].visits}
        return most

    def _places(self, role: Role, ran: Sequence[Stretch]) -> list[_Place]:
        roles = self._binary.program.roles
        others = (each for other in roles if other.name != role.name for each in other.stretches)
        shared = {at for each in others if each.start == ENTRY for at in self._way(each)}
        places: list[_Place] = []
        for stretch in ran:
            if not (way := self._way(stretch)):  # the wait ends the thread
                continue
            siblings = [place for place in places if place.stretches[0].start == stretch.start]
            taken = {at for place in siblings for at in self._way(place.stretches[0])}
            own = [at for at in way if at not in taken and at not in shared]
            passed = [place for place in siblings if place.offset in way]
            if passed and len(own) < OWN_INSTRUCTIONS:
                passed[-1].stretches.append(stretch)
            elif not (fit := self._first_fit(own)):
                why = "no predicate is free there" if own else "other roles share its code"
                self.left_out.append(f"{role.name}'s {stretch.phase} at {way[0]:#x}: {why}")
            elif fit[0] not in self.scratches:  # else another role runs the same code
                self.scratches.update([fit])
                places.append(_Place(fit[0], [stretch], follows_wait=not siblings))
        return places

    def _first_fit(self, offsets: Sequence[int]) -> tuple[int, Scratch] | None:
        code = self._binary.code
        usable = [at for at in offsets if at not in self._uncounted]
        usable = [at for at in usable if code[at].name != "USETMAXREG"][:MOST_SLIDE]
        return next(((at, s) for at in usable if (s := scratch_at(self._binary, at))), None)

    def _way(self, stretch: Stretch) -> list[int]:
        """From where its wait's exits meet, up to and with the start of the next wait."""
        binary = self._binary
        way = binary.paths[stretch.start, stretch.end, stretch.work.instructions]
        if stretch.end in binary.waits:
            way = [*way, binary.waits[stretch.end].head]
        wait = binary.waits.get(stretch.start)
        join = wait and join_of(binary.code, binary.graph, wait)
        return way[way.index(join) :] if join in way else way

    def _source(self, role: Role, stretch: Stretch) -> SourcePlace | None:
        if not (listing := self._trace.listing):
            return None
        sites, keys = [site.id for site in role.waits], [_key(each) for each in role.stretches]
        context = [*keys, *(WAIT + site for site in sites)]
        lines = RoleCode(listing, role).lines("loop", {_key(stretch): 1000}, sites, context)
        line = max((each for each in lines if each.file), key=lambda e: e.cycles, default=None)
        return SourcePlace(file=line.file, line=line.line) if line else None


def _key(stretch: Stretch) -> int:
    return stretch_key(stretch.start, stretch.end)
