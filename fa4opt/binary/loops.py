"""Finds a role's innermost loops that wait."""

from collections.abc import Iterator, Mapping, Sequence

import networkx as nx

from fa4opt.binary.flow import Code, Region, Wait, reach
from fa4opt.binary.program import Loop, Stretch


def innermost_loops(
    graph: nx.DiGraph, region: Region, waits: Mapping[int, Wait], stretches: Sequence[Stretch]
) -> tuple[Loop, ...]:
    """Loops are told apart by their backward branches. The order of the waits is not enough, since
    an inner loop and the one around it may both come back to the same wait."""
    hops = nx.DiGraph()
    hops.add_weighted_edges_from((s.start, s.end, 1 + s.work.instructions) for s in stretches)
    usable = {site: wait for site, wait in waits.items() if site in hops and not wait.problem}
    found = set(_sites_in_cycles(graph, region.offsets, usable))
    innermost = [sites for sites in found if not any(other < sites for other in found)]
    innermost = [
        sites for sites in innermost if not _only_meets(sites, waits, stretches)
    ] or innermost
    loops = (_with_spine(hops, sites) for sites in innermost)
    return tuple(sorted(filter(None, loops), key=lambda loop: loop.spine))


def within_products(code: Code) -> set[int]:
    """The code of loops that only multiply, inside a loop that has the softmax too. Each is one
    product of that main loop, and too tight for probes, so its waits count as its work."""
    if any(each.name == "SYNCS" for each in code.values()):  # their retries jump back as well
        return set()
    back = (e for e in code.values() if e.name == "BRA" and e.target and e.target < e.offset)
    loops = [{at for at in code if (each.target or 0) <= at <= each.offset} for each in back]
    attending = [loop for loop in loops if any(code[at].opcode == "MUFU.EX2" for at in loop)]
    products = (
        loop
        for loop in loops
        if loop not in attending and any(code[at].name == "HMMA" for at in loop)
    )
    return set().union(*(loop for loop in products if any(loop < main for main in attending)))


def _sites_in_cycles(
    graph: nx.DiGraph, offsets: set[int], waits: Mapping[int, Wait]
) -> Iterator[frozenset[int]]:
    """For each backward branch, the waits on the ways from its target back to it."""
    onward, back = ({at: offsets & {*s[at]} for at in offsets} for s in (graph.succ, graph.pred))
    for source, target in ((at, to) for at in offsets for to in onward[at]):
        if target <= source and not any({source, target} <= w.body for w in waits.values()):
            behind = reach(back, [source], target.__eq__)
            body = reach(onward, [target], lambda at: at not in behind) & behind  # noqa: B023
            sites = [site for site, wait in waits.items() if wait.head in body]
            # A probe that a user puts in a small loop must not hide the loop around that.
            if len(body) > 1 and any(waits[site].kind != "probe" for site in sites):
                yield frozenset(sites)


def _only_meets(
    sites: frozenset[int], waits: Mapping[int, Wait], stretches: Sequence[Stretch]
) -> bool:
    """Whether a loop does nothing but pass named barriers, as Triton's warps do between jobs."""
    inside = (each for each in stretches if {each.start, each.end} <= sites)
    return all(waits[site].kind == "barrier" for site in sites) and not any(s.does for s in inside)


def _with_spine(hops: nx.DiGraph, sites: frozenset[int]) -> Loop | None:
    cycle = hops.subgraph(sites)
    if not cycle.number_of_edges() or not nx.is_strongly_connected(cycle):
        return None
    entrances = sorted(site for site in sites if set(hops.predecessors(site)) - sites)
    # Some warps may skip some waits, so iterations start at one that every lap passes.
    starts = (*entrances, *sorted(sites))
    header = next((site for site in starts if _breaks_cycles(cycle, site)), starts[0])
    lengths, paths = nx.single_source_dijkstra(cycle, header)
    last = min(cycle.predecessors(header), key=lambda s: lengths[s] + cycle[s][header]["weight"])
    return Loop(sites=tuple(sorted(sites)), spine=tuple(paths[last]))


def _breaks_cycles(graph: nx.DiGraph, site: int) -> bool:
    return bool(nx.is_directed_acyclic_graph(nx.restricted_view(graph, [site], [])))
