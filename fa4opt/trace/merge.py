"""Puts an iteration together from launches that each probed some of its waits."""

from bisect import bisect
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from fa4opt.binary.program import Role
from fa4opt.trace.lanes import Lane, Step, analyse_lanes, step_of, whole_iterations
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import WAIT, kinds_of, stretch_key
from fa4opt.trace.tables import Table, take

USUAL_VISITS = 0.95


def merged_lanes(trace: Trace) -> list[Lane]:
    later = [view for launch in trace.later for view in analyse_lanes(launch) if view.steps]
    roles = {role.name: role for role in trace.header.program.roles}
    merged = []
    for lane in analyse_lanes(trace):
        views = [view for view in later if view.name == lane.name]
        if views and not lane.steps:
            # The first launch probed none of the waits that this lane passes in its loop.
            lane = views.pop(0).but(outside={})
        views = [view for view in views if view.steps[0].key == lane.steps[0].key]
        merged.append(_merge(roles[lane.role], [lane, *views]) if views else lane)
    return merged


def _merge(role: Role, views: Sequence[Lane]) -> Lane:
    """Every launch saw the loop's first wait, so the others are placed by their share of the way
    from one visit of it to the next."""
    length = fmean(view.iteration_cycles for view in views)
    starts: dict[int, float] = {}  # by site
    waits: dict[int, Step] = {}
    for view in views:
        scale, elapsed = length / max(1, view.iteration_cycles), 0.0
        for step in view.steps:
            if step.kind != "work" and (site := step.key - WAIT) not in waits:
                starts[site], waits[site] = elapsed, step.but(cycles=round(step.cycles * scale, 1))
            elapsed += step.cycles * scale
    loop = views[0].loop
    assert loop
    sites = [site for site in loop.spine if site in waits]
    for site in loop.sites:
        # A wait off the loop's shortest lap has a place only if this lane passes it every time.
        if site not in loop.spine and site in waits and waits[site].visits > USUAL_VISITS:
            sites.insert(max(1, bisect(sites, starts[site], key=starts.__getitem__)), site)
    kinds, steps = kinds_of(role, sites), []
    ends = [*(starts[site] for site in sites[1:]), length]
    for site, onward, end in zip(sites, [*sites[1:], sites[0]], ends, strict=True):
        key, cycles = stretch_key(site, onward), end - starts[site] - waits[site].cycles
        steps += [waits[site], step_of(key, kinds[key], max(0, cycles))]
    return views[0].with_steps(steps)


def filled_in(spans: Table, lane: Lane) -> Table:
    """For drawing: each real iteration of one launch, divided as the merged mean iteration is."""
    whole = whole_iterations(spans["key"], lane.loop)
    if not whole.any():
        return spans
    inside = take(spans, whole)
    first = np.flatnonzero(inside["key"] == lane.steps[0].key)
    lengths = np.add.reduceat(inside["cycles"], first)
    shares = np.cumsum([0, *(step.cycles for step in lane.steps)]) / max(1, lane.iteration_cycles)
    edges = inside["start"][first, None] + (lengths[:, None] * shares).astype(np.int64)
    filled = {
        "cta": np.repeat(inside["cta"][first], len(lane.steps)),
        "key": np.tile([step.key for step in lane.steps], len(first)),
        "start": edges[:, :-1].ravel(),
        "cycles": np.diff(edges).ravel(),
    }
    return {name: np.concatenate([spans[name][~whole], filled[name]]) for name in spans}
