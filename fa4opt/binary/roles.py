"""Which code makes up each role, and what to call it.

A region is what runs after one register reallocation, and most roles are just that. A role that
reallocates again is a chain of regions. One whose warps do different jobs splits into branches.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import networkx as nx

from fa4opt.binary import work
from fa4opt.binary.flow import Code, Region, last_passed, own_code, reach
from fa4opt.binary.values import Known
from fa4opt.core.cards import Arch
from fa4opt.spec import Labels

Groups = Mapping[frozenset[int], list[int]]


class Roles:
    def __init__(
        self, graph: nx.DiGraph, regions: list[Region], heads: set[int], known: Known
    ) -> None:
        """`heads` are where the waits start."""
        self._graph, self._regions, self._heads = graph, regions, heads
        self.follows = last_passed(graph, {region.start for region in regions})
        self._chains = sorted(self._find_chains(), key=lambda chain: chain.registers)
        starts = Counter(chain.start for chain in self._chains)
        # Where chains share their first region, data decides which one a warp takes.
        self.warps = {at: warps for at, warps in known.warps.items() if starts[at] == 1}
        self._branches = []
        self._entangled: set[int] = set()  # chains whose branches run on into each other
        for chain in self._chains:
            reached = {w: known.reached.get(w, set()) for w in self.warps.get(chain.start, ())}
            groups = defaultdict(list)  # its warps, by the waits that they may reach
            for warp, offsets in sorted(reached.items()):
                groups[frozenset(heads & offsets & chain.offsets)].append(warp)
            branches = _branches(graph, chain, heads, groups)
            if len(branches) == 1 and (in_turn := _branches_in_turn(chain, groups, reached)):
                branches = in_turn
                self._entangled.add(chain.start)
            self._branches.append(branches)

    @property
    def each(self) -> list[Region]:
        return [branch for branches in self._branches for branch in branches]

    @property
    def branched(self) -> bool:
        return len(self.each) > len(self._chains)

    def around(self, head: int) -> list[Region]:
        """The code whose registers and scoreboards a probe at that wait must leave alone."""
        found = self._regions
        if self.branched and not self.follows:
            found = []
            for chain, branches in zip(self._chains, self._branches, strict=True):
                counts = Counter(at for each in branches for at in self._heads & each.offsets)
                holders = sum(head in each.offsets for each in branches)
                apart = holders == max(counts.values(), default=0) == 1
                found += branches if apart and chain.start not in self._entangled else [chain]
        return [each for each in found if head in each.offsets]

    def names(self, code: Code, labels: Labels, target: Arch) -> list[str]:
        names = []
        for index, (chain, branches) in enumerate(zip(self._chains, self._branches, strict=True)):
            if len(branches) > 1:
                for branch in branches:
                    guess = work.guess_branch([code[at] for at in _own(branch, branches)], target)
                    names.append(labels.warps.get(branch.warps[0], guess))
            elif len(labels.roles) == len(self._chains):
                names.append(labels.roles[index])
            elif len(self._chains) == 1:
                names.append("warp")
            else:
                own = own_code(self._graph, self._chains, chain)
                if self.follows:
                    own = _own(chain, self._chains)
                names.append(work.guess_role([code[at] for at in own], target))
        return [
            name if names.count(name) == 1 else f"{name} {chr(65 + names[:i].count(name))}"
            for i, name in enumerate(names)
        ]

    def _find_chains(self) -> Iterator[Region]:
        """Each region that no other follows, with those that lead to it. The one with the most
        waits gives the chain its number of registers."""
        by_start = {region.start: region for region in self._regions}
        for region in self._regions:
            if region.start in self.follows.values():
                continue
            chain = [region]
            while chain[-1].start in self.follows:
                chain.append(by_start[self.follows[chain[-1].start]])
            registers = max(chain, key=lambda each: len(self._heads & each.offsets)).registers
            offsets = set().union(*(each.offsets for each in chain))
            yield Region(chain[-1].start, registers, offsets)


def _own(region: Region, regions: list[Region]) -> set[int]:
    return region.offsets.difference(*(each.offsets for each in regions if each is not region))


def _branches_in_turn(region: Region, groups: Groups, reached: dict[int, set[int]]) -> list[Region]:
    """Jobs that follow each other in the code, as in `if warp == 0: ...` and then `if warp == 1:`.
    Each branch is only what its warps may run, and no two share a wait."""
    groups = {waits: warps for waits, warps in groups.items() if waits}
    if len(groups) < 2 or sum(map(len, groups)) > len(frozenset().union(*groups)):
        return []
    runs = ((set().union(*map(reached.__getitem__, warps)), warps) for warps in groups.values())
    return [replace(region, offsets=run & region.offsets, warps=tuple(w)) for run, w in runs]


def _branches(graph: nx.DiGraph, region: Region, heads: set[int], groups: Groups) -> list[Region]:
    """Warps that share their registers may still do different jobs, each with waits of its own.

    A branch holds all that comes before or after its own waits, so a register that is unused in
    it is safe for their probes, whichever warp runs them.
    """
    branches, inside = [], region.offsets
    for waits, warps in groups.items():
        if own := waits.difference(*(other for other in groups if other != waits)):
            ways = (reach(s, own, lambda at: at not in inside) for s in (graph.pred, graph.succ))
            offsets = inside & set().union(*ways)
            branches.append(replace(region, offsets=offsets, warps=tuple(warps)))
    # Warps that differ only on their way into the same code have the same job.
    shared = Counter(at for branch in branches for at in heads & branch.offsets)
    apart = all(any(shared[at] == 1 for at in heads & branch.offsets) for branch in branches)
    mostly = sum(count == 1 for count in shared.values()) > len(shared) / 2
    return branches if len(branches) > 1 and apart and mostly else [region]
