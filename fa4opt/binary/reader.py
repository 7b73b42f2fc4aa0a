"""Turns a cubin into a `Program`, and keeps what the splicer needs to know about its code."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import networkx as nx

from fa4opt.binary import flow, work
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import Region, Wait, literal_offset
from fa4opt.binary.loops import innermost_loops, within_products
from fa4opt.binary.marks import marks_at
from fa4opt.binary.naming import guessed_labels, name_by_use
from fa4opt.binary.program import ENTRY, EXIT, MAX_WAITS, MERGE, Program, Role, Site, Stretch
from fa4opt.binary.register_limits import rebalance_registers, roomier, with_register_limits
from fa4opt.binary.registers import Spare
from fa4opt.binary.roles import Roles
from fa4opt.binary.sass import Instruction, disassemble, read_ahead, register_usage, target_of
from fa4opt.binary.values import follow_warps
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.symbols import kernel_name
from fa4opt.spec import Labels

PATIENCE = 60  # seconds, for reading a binary and again for following its roles
_END = -1  # a node that every EXIT leads to


class Binary:
    def __init__(
        self, cubin: Cubin, labels: Labels, block: tuple[int, ...] = (), probes: Sequence[str] = ()
    ) -> None:
        """`block` is that of the launch, for a cubin that does not insist on one. `probes` are
        lines of source or addresses, which then count as waits."""
        self.cubin, self.labels, block = cubin, labels, cubin.block or block
        self._given, self._started = (labels, block), time.monotonic()
        read_ahead(cubin)
        self.target = target_of(cubin)
        self.code = disassemble(cubin)
        # The offsets of each stretch, by its ends and length. Reading `program` fills it.
        self.paths: dict[tuple[int, int, int], list[int]] = {}
        self.surroundings: dict[tuple[int, int, int], set[int]] = {}  # on any way between its ends
        self.checked: set[int] = set()  # sites whose probes have been disassembled again
        self._opcodes = Counter(each.name for each in self.code.values())
        self.graph = flow.flow_graph(self.code)
        self.regions = flow.find_regions(self.code, self.graph, cubin.registers)
        in_roles = set().union(*(region.offsets for region in self.regions))
        apart = in_roles - within_products(self.code)
        waits = [wait for wait in flow.find_waits(self.code, self.graph) if wait.head in apart]
        for text in probes:
            usable = in_roles.difference(*(wait.body for wait in waits))
            waits += marks_at(text, cubin, self.code, usable)
        waits.sort(key=lambda wait: wait.head)
        if len(waits) > MAX_WAITS:
            raise BadInput(f"{cubin.name} has {len(waits)} waits; a trace can name {MAX_WAITS}")
        self.waits = dict(enumerate(waits, 1))
        self._guessed = labels == Labels() and not self.target.blackwell
        if self._guessed:
            self.labels = guessed_labels(self.code, self.graph, waits)
        self.heads = {head for wait in waits for head in wait.heads}  # where the waits start
        usage = register_usage(cubin)
        self._known = follow_warps(cubin, self.code, self.graph, usage, block)
        self._mind_the_time()
        self.roles = Roles(self.graph, self.regions, self.heads, self._known)
        plain = len(self.regions) > 1 and not self.roles.branched and not self.roles.follows
        mind_queues = self.target.blackwell or not plain
        self.spare = Spare(self.code, self.graph, self.regions, usage, mind_queues)
        self._granted = {region.start: region.registers for region in self.regions}
        self.roomy = cubin  # what gets spliced: the same code, perhaps with more registers
        if regions := self._find_room(block or cubin.largest_block or ()):
            self.regions, self.roles = regions, Roles(self.graph, regions, self.heads, self._known)
            self.spare = Spare(self.code, self.graph, regions, usage, mind_queues)

    def with_probes(self, probes: Sequence[str]) -> "Binary":
        return Binary(self.cubin, *self._given, probes)

    def _mind_the_time(self) -> None:
        if time.monotonic() - self._started > PATIENCE:
            raise RunFailed(
                f"gave up on {kernel_name(self.cubin.kernel)[:60]} after {PATIENCE} s: its "
                f"{len(self.code):,} instructions and {len(self.waits)} waits are too many"
            )

    def _find_room(self, block: tuple[int, ...]) -> list[Region] | None:
        """The regions with more registers for probes, if they need them and can have them."""
        if not self._opcodes["USETMAXREG"]:
            larger = roomier(self.regions[0], math.prod(block) if block else None, self.spare)
            if larger != self.regions[0]:
                self.roomy = self.cubin.with_registers(larger.registers)
                return [larger]
        if self._opcodes["USETMAXREG"] != len(self.regions) or self.target.blackwell:
            return None
        at_launch = self.cubin.registers
        if fairer := rebalance_registers(self.regions, self._known.warps, at_launch, self.spare):
            # From here on `code` is what gets spliced, and no longer quite the cubin's.
            self.code = with_register_limits(self.code, fairer)
        return fairer

    @cached_property
    def caveat(self) -> str | None:
        """What splicing this binary takes that no GPU is known to have run well."""
        needs = {
            f"{self.target.name} code": self.target.blackwell,
            "code with jump tables": bool(self.cubin.jump_targets),
            "a role that reallocates its registers": bool(self.roles.follows),
        }
        if need := next((need for need, applies in needs.items() if applies), None):
            return f"Splicing {need} is not yet run on hardware."
        return None

    @property
    def unusual(self) -> bool:
        """Whether probes take a path on it that few kernels have tried, and so test themselves."""
        rare = self.caveat or self.cubin.old_arch or "CALL" in self._opcodes
        return bool(rare or len(self.regions) == 1 or self.spare.crowded)

    @property
    def in_cluster(self) -> bool:
        return "UCGABAR_ARV" in self._opcodes

    @property
    def cancels_ctas(self) -> bool:
        """Whether it uses cluster launch control, under which most of the grid never starts."""
        return work.CANCEL in self._opcodes

    @cached_property
    def _divergent(self) -> set[int]:
        return flow.divergent_code(self.code, self.graph)

    @cached_property
    def launch_wait(self) -> int | None:
        return flow.launch_wait(self.code, self.graph, self.heads)

    @property
    def has_lone_warps(self) -> bool:
        """Whether a role may be one warp, so that the first does not stand for its warpgroup."""
        return self.roles.branched or (self.target.blackwell and len(self.regions) > 1)

    @cached_property
    def tile_sites(self) -> list[int]:
        sites = self.program.sites.values()
        return [site.id for site in sites if site.name == self.labels.tile_wait]

    @cached_property
    def program(self) -> Program:
        roles, given, self._started = [], self._granted, time.monotonic()
        names = self.roles.names(self.code, self.labels, self.target)
        for name, region in zip(names, self.roles.each, strict=True):
            waits = {site: w for site, w in self.waits.items() if w.head in region.offsets}
            stretches = _with_merging(tuple(self._stretches(region, waits)))
            roles.append(
                Role(
                    name=name,
                    registers=region.registers if self.roles.follows else given[region.start],
                    waits=tuple(self._site(site, wait) for site, wait in waits.items()),
                    stretches=stretches,
                    loops=innermost_loops(self.graph, region, waits, stretches),
                    warps=region.warps or self.roles.warps.get(region.start, ()),
                    unrated=self.target.unrated,
                )
            )
        return Program(roles=tuple(roles))

    def _site(self, site: int, wait: Wait) -> Site:
        self._mind_the_time()
        problem = wait.problem
        if not problem and not self.spare.temporaries(wait, self.roles.around(wait.head)):
            problem = "no registers are free across it"
        crowded = any(wait.head in zone.offsets for zone in self.spare.crowded)
        if not problem and crowded and wait.head in self._divergent:
            problem = "only some threads run it"  # and each keeps its own place in the buffer
        name = wait.name or self._name(wait)
        return Site(id=site, name=name, kind=wait.kind, offset=wait.head, unprobed=problem)

    def _name(self, wait: Wait) -> str:
        if wait.kind == "mbarrier":
            if (offset := self._barrier_offset(wait.blocker)) is None:
                return "wait mbarrier"
            if self._guessed and not offset:
                return name_by_use(self.code, self.graph, wait, self.waits.values())
            if self._guessed:
                return self.labels.mbarriers.get(offset, f"wait mbarrier {offset:#x}")
            # The compiler may fold a slot's index into the literal.
            rows = [start for start in self.labels.mbarriers if 0 <= offset - start < 32]
            return self.labels.mbarriers[max(rows)] if rows else f"wait mbarrier {offset:#x}"
        if wait.kind == "product":
            left_running = int(wait.blocker.operands.split()[-1], 16)
            return f"wait {self._awaited_product(wait.head, left_running)}"
        if wait.kind != "barrier":
            return f"wait {wait.kind}"
        threads = re.search(r", (0x[0-9a-f]+)$", wait.blocker.operands)
        size = int(threads[1], 16) if threads else 0
        return self.labels.barrier_sizes.get(size, self.labels.named_barrier)

    def _barrier_offset(self, attempt: Instruction) -> int | None:
        """Blackwell's roles keep whole addresses in registers, with no constant to know them by."""
        if not self.target.blackwell:
            return literal_offset(attempt)
        if (address := self._known.addresses.get(attempt.offset)) is None:
            return literal_offset(attempt) or None
        start = self.cubin.dynamic_shared_start
        return address - start if address >= start else None

    def _awaited_product(self, offset: int, left_running: int) -> str:
        """Walk back to the group that this wait is for. A group ends at a product with gsb0."""
        for _, earlier in nx.bfs_edges(self.graph, offset, reverse=True):
            each = self.code[earlier]
            if work.is_product(each) and "gsb0" in each.operands:
                if not left_running:
                    return work.product_name(each, self.labels)
                left_running -= 1
        return "MMA"

    def _stretches(self, region: Region, waits: dict[int, Wait]) -> Iterator[Stretch]:
        waits = {site: wait for site, wait in waits.items() if not wait.problem}
        ends = {at: site for site, wait in waits.items() for at in wait.heads} | {_END: EXIT}
        # With the waits cut out, all that can be reached from one lies before the next.
        between, inside = nx.DiGraph(), region.offsets
        between.add_nodes_from(at for at in self.graph if at in inside)
        between.add_edges_from(edge for edge in self.graph.edges if inside.issuperset(edge))
        between.add_edges_from((at, _END) for at in region.offsets if self.code[at].name == "EXIT")
        bodies = set().union(*(wait.body for wait in waits.values()))
        between.remove_edges_from(list(between.out_edges(bodies)))
        starts = {site: [at or _END for at in w.resumes(self.code)] for site, w in waits.items()}
        for site, resumes in ({ENTRY: [region.start]} | starts).items():
            self._mind_the_time()
            sources = [at for at in resumes if at in between]
            paths = nx.multi_source_dijkstra_path(between, sources) if sources else {}
            # Of a wait's several heads, the nearest stands for it.
            nearest = sorted(paths.keys() & ends.keys(), key=lambda at: -len(paths[at]))
            heads = sorted({ends[at]: at for at in nearest}.values())
            ahead = {head: nx.ancestors(between, head) & paths.keys() for head in heads}
            for head in heads:
                own = ahead[head].difference(*(ahead[other] for other in heads if other != head))
                way = self._by_own_stores(between, sources, paths[head], own)[:-1]
                self.paths[site, ends[head], len(way)] = way
                self.surroundings[site, ends[head], len(way)] = ahead[head]
                path, off_path = [self.code[at] for at in way], ahead[head] - set(way)
                phase, does = work.describe(path, [self.code[at] for at in off_path], self.labels)
                if does and ends[head] in waits and waits[ends[head]].kind == "store":
                    phase = "store"  # scaling O on its way out is no rescale
                yield Stretch(
                    start=site,
                    end=ends[head],
                    phase=phase,
                    does=does,
                    lines=work.source_lines(path, self.labels),
                    work=work.count_work(path, self.target),
                )

    def _by_own_stores(
        self, graph: nx.DiGraph, sources: list[int], shortest: list[int], own: set[int]
    ) -> list[int]:
        """A stretch's way is its shortest, unless that one only passes stores that lead on to other
        waits too, and another has stores of its `own`. So a whole tile's store is not taken for the
        shorter one of a split tile's piece."""
        stores = {at for at in (*shortest[1:-1], *own) if self.code[at].name in work.STORES}
        if not stores - own or not stores & own or stores & own & set(shortest):
            return shortest
        around = nx.restricted_view(graph, stores - own - set(sources), [])
        other = nx.multi_source_dijkstra_path(around, sources).get(shortest[-1], [])
        return other if stores & own & set(other) else shortest


def _with_merging(stretches: tuple[Stretch, ...]) -> tuple[Stretch, ...]:
    """Counting a piece in, to learn whether it is the last, belongs to the merge that follows."""
    merges = {each.start for each in stretches if each.phase == MERGE}
    return tuple(
        each.but(phase=MERGE) if each.end in merges and each.phase == "other" else each
        for each in stretches
    )
