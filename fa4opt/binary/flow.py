"""Control flow: which code each warp role runs, and where it waits."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import networkx as nx

from fa4opt.binary.encode import signalled
from fa4opt.binary.program import WaitKind
from fa4opt.binary.sass import Instruction

Code = dict[int, Instruction]

MAX_RETRY_DISTANCE = 24  # instructions between a failed try and the next
MAX_BRANCH_DISTANCE = 64  # instructions between a try and the branch on its result
MAX_GROUPS = 32  # a DEPBAR that leaves more in flight only keeps its counter from overflowing
CONTROL = {"BRA", "BRX", "BRXU", "BSSY", "BSYNC", "BPT", "CALL", "EXIT", "LEPC", "RET"}
CONTROL |= {"USETMAXREG", "WARPSYNC", "YIELD"}
_NO_FALL_THROUGH = ("BRA", "BRX", "BRXU", "EXIT", "RET")
_SIMPLE_WAITS: dict[str, WaitKind] = {
    "BAR.SYNC": "barrier",
    "BAR.RED": "barrier",
    "UCGABAR_WAIT": "barrier",
    "WARPGROUP.DEPBAR": "product",
    "DEPBAR.LE": "store",
}


@dataclass
class Wait:
    """One place where a warp blocks. An mbarrier wait is a try, a branch and a loop of retries."""

    kind: WaitKind
    blocker: Instruction
    head: int  # where it starts; a loop of retries may start ahead of its try
    body: set[int] = field(default_factory=set)
    # Where it ends: each instruction, and whether by taking it (True) or by falling through.
    exits: dict[int, bool] = field(default_factory=dict)
    problem: str | None = None  # why its end could not be found
    other_heads: tuple[int, ...] = ()  # jumps from elsewhere into its loop of retries
    name: str = ""  # of a probe that a user asked for, which stands around one instruction

    @property
    def heads(self) -> tuple[int, ...]:
        return (self.head, *self.other_heads)

    def resumes(self, code: Code) -> list[int | None]:
        """Where each of its exits leads. One that ends the thread leads nowhere."""
        return [code[at].target if taken else code[at].next for at, taken in self.exits.items()]


@dataclass
class Region:
    """The code of one role, or the part of it that runs with one number of registers."""

    start: int
    registers: int
    offsets: set[int]
    warps: tuple[int, ...] = ()  # in a branch: those of the region that take it


def flow_graph(code: Code) -> nx.DiGraph:
    """A call leads to the instruction after it, so subroutines lie apart from the kernel."""
    graph = nx.DiGraph()
    graph.add_nodes_from(code)
    for each in code.values():
        targets = (each.target,) if each.name == "BRA" else each.table
        graph.add_edges_from((each.offset, target) for target in targets if target in code)
        always = not each.guard and (each.operands in ("", "`") or each.name != "BRA")
        if each.next in code and not (each.name in _NO_FALL_THROUGH and always):
            graph.add_edge(each.offset, each.next)
    return graph


def reach(
    steps: Mapping[int, Iterable[int]], starts: Iterable[int], ends: Callable[[int], object]
) -> set[int]:
    """All on the ways from `starts` along a graph's `succ` or `pred`, up to and with their ends."""
    found, todo = set(), list(starts)
    while todo:
        if (at := todo.pop()) not in found:
            found.add(at)
            todo += () if ends(at) else steps[at]
    return found


def descendants(graph: nx.DiGraph, start: int, avoiding: Iterable[int]) -> set[int]:
    avoided = set(avoiding)
    return reach(dict(graph.adjacency()), [start], avoided.__contains__) - avoided - {start}


def writers(code: Code, graph: nx.DiGraph, start: int, register: str) -> set[int]:
    """The instructions that last name this register as their result, on each way to `start`."""

    def writes(at: int) -> bool:
        return code[at].name != "BRA" and code[at].operands.startswith(f"{register},")

    return set(filter(writes, reach(graph.pred, graph.pred[start], writes)))


def failed_checks(code: Code) -> set[int]:
    """The calls that print a failed assertion, and then end the launch."""
    calls = (each for each in code.values() if each.opcode.startswith("CALL.ABS"))
    return {e.offset for e in calls if e.next in code and code[e.next].opcode == "BPT.TRAP"}


def subroutine(code: Code, graph: nx.DiGraph, call: Instruction) -> set[int]:
    """All the code that a call can run."""
    found: set[int] = set()
    starts = [call.target]
    while starts:
        if (start := starts.pop()) is not None and start in graph and start not in found:
            body = {start} | nx.descendants(graph, start)
            starts += (code[at].target for at in body if code[at].name == "CALL")
            found |= body
    return found


def own_code(graph: nx.DiGraph, regions: list[Region], region: Region) -> set[int]:
    """What only this role runs, once it has its registers. Roles run on into the tests that pick
    the next role, so their regions overlap."""
    if not region.start:
        return region.offsets
    shared = descendants(graph, 0, [each.start for each in regions])
    others = (each.offsets for each in regions if each is not region)
    retries = nx.ancestors(graph, region.start) | {region.start}
    return region.offsets.difference(shared, retries, *others)


def divergent_code(code: Code, graph: nx.DiGraph) -> set[int]:
    """What lies between a branch and the instruction that gathers the warp's threads again."""
    backward = nx.DiGraph(graph.reverse(copy=False))
    backward.add_node(-1)
    backward.add_edges_from((-1, at) for at, each in code.items() if each.name == "EXIT")
    joins, found = nx.immediate_dominators(backward, -1), set()
    for at, each in code.items():
        join = code.get(joins.get(at, -1))
        if each.name == "BRA" and each.guard and join and join.name in ("BSYNC", "WARPSYNC"):
            found |= descendants(graph, at, [join.offset])
    return found


def copy_scoreboards(code: Code, commit: str = "LDGDEPBAR") -> set[int]:
    """Those that count asynchronous copies and nothing else: by default, those to shared memory."""
    copies, others = (
        set().union(*(signalled(e.word) for e in code.values() if (e.name == commit) == copy))
        for copy in (True, False)
    )
    return copies - others


def find_regions(code: Code, graph: nx.DiGraph, registers: int) -> list[Region]:
    """A role is what runs after a register reallocation. With none, the kernel is one role."""
    asked = {at: e.operands.split()[-1] for at, e in code.items() if e.name == "USETMAXREG"}
    if not asked:
        return [Region(0, registers, {0} | nx.descendants(graph, 0))]
    # A role may ask again for the registers that it has, and stay the same role.
    last = last_passed(graph, asked)
    starts = [at for at in asked if asked.get(last.get(at, -1)) != asked[at]]
    regions = (
        Region(at, int(asked[at], 16), {at} | descendants(graph, at, set(starts) - {at}))
        for at in starts
    )
    return sorted(regions, key=lambda region: region.registers)


def launch_wait(code: Code, graph: nx.DiGraph, heads: set[int]) -> int | None:
    """The instruction at which every warp waits for the previous launch to end, ahead of all
    these waits. Only a kernel that is launched early, beside the previous one, has it."""
    for at, each in code.items():
        if each.name == "ACQBULK" and not each.guard and at not in nx.descendants(graph, at):
            ahead = descendants(graph, 0, [at])
            if not any(other in heads or code[other].name == "EXIT" for other in ahead):
                return at
    return None


def last_passed(graph: nx.DiGraph, marks: Collection[int]) -> dict[int, int]:
    """For each of these instructions, the last other one that every way to it passes, if any."""
    dominators, found = nx.immediate_dominators(graph, 0), {}
    for mark in marks:
        at = dominators.get(mark, 0)
        while at and at not in marks:
            at = dominators[at]
        if at:
            found[mark] = at
    return found


def find_waits(code: Code, graph: nx.DiGraph) -> list[Wait]:
    copies = copy_scoreboards(code)
    waits = [
        Wait(kind, each, each.offset, {each.offset}, {each.offset: False})
        for each in code.values()
        if (kind := _simple_kind(each, copies))
    ]
    retries: set[int] = set()
    for each in code.values():
        if _is_try(each) and each.offset not in retries:
            waits.append(_follow_spin(code, graph, each))
            retries |= waits[-1].body
    early = {at for wait in waits for at in _join_early_tries(code, graph, wait)}
    waits = [wait for wait in waits if not (wait.problem and wait.head in early)]
    return sorted(waits, key=lambda wait: wait.head)


def _join_early_tries(code: Code, graph: nx.DiGraph, wait: Wait) -> set[int]:
    """Code may try a barrier early, do other work, and enter a loop of retries only if that try
    failed. The wait then starts at the branch on the try's result. Returns such tries."""
    if wait.kind != "mbarrier" or wait.problem:
        return set()
    ways_in = [code[at] for at in graph.predecessors(wait.head) if at not in wait.body]
    branches = [each for each in ways_in if graph.out_degree(each.offset) == 2]
    if len(branches) != 1 or any(each.opcode != "BRA" for each in ways_in):
        return set()
    (branch,) = branches
    (onward,) = set(graph[branch.offset]) - {wait.head}
    resumes = set(wait.resumes(code))
    resumes |= {code[at].target for at in resumes if at in code and code[at].opcode == "BRA"}
    predicate = (branch.guard or branch.operands.partition(",")[0]).lstrip("!")
    tries = writers(code, graph, branch.offset, predicate)
    if onward not in resumes or not tries or not all(_is_try(code[at]) for at in tries):
        return set()
    wait.head, wait.exits[branch.offset] = branch.offset, onward == branch.target
    wait.other_heads = tuple(each.offset for each in ways_in if each is not branch)
    wait.body.update(wait.heads)
    return tries


def literal_offset(instruction: Instruction) -> int:
    """The constant in an address such as [R3+UR8+0x40]."""
    match = re.search(r"[\[+](0x[0-9a-f]+)\]", instruction.operands)
    return int(match[1], 16) if match else 0


def _simple_kind(each: Instruction, copies: set[int]) -> WaitKind | None:
    if each.name == "DEPBAR" and (counted := re.match(r"SB(\d), (0x\w+)", each.operands)):
        if int(counted[2], 16) > MAX_GROUPS:
            return None
        if int(counted[1]) in copies:
            return "load"
    kinds = (kind for text, kind in _SIMPLE_WAITS.items() if each.opcode.startswith(text))
    return next(kinds, None)


def _is_try(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("SYNCS.PHASECHK")


def _follow_spin(code: Code, graph: nx.DiGraph, first: Instruction) -> Wait:
    wait, attempt = Wait("mbarrier", first, first.offset, {first.offset}), first
    while True:
        predicate = attempt.operands.partition(",")[0]
        stretch = list(_up_to_branch(code, graph, attempt, predicate))
        branch = stretch[-1]
        decides = branch.opcode in ("BRA", "EXIT") and branch.operands in ("", "`")
        if attempt.guard or branch.guard.lstrip("!") != predicate or not decides:
            wait.problem = "its result is not branched on directly"
            return wait
        wait.body |= {each.offset for each in stretch}
        taken_on_success = not branch.guard.startswith("!")
        wait.exits[branch.offset] = taken_on_success
        retry = _path_to_retry(code, graph, branch.next if taken_on_success else branch.target)
        if not retry or not _same_test(code[retry[-1]], first):
            wait.problem = "it tests the barrier without retrying"
            return wait
        attempt, seen = code[retry[-1]], retry[-1] in wait.body
        wait.body.update(retry)
        if seen:
            break
    entrances = [at for at in wait.body if set(graph.predecessors(at)) - wait.body]
    if len(entrances) == 1:
        wait.head = entrances[0]
    else:
        wait.problem = "its loop of retries has several entrances"
    return wait


def _same_test(one: Instruction, other: Instruction) -> bool:
    """A retry may hold the whole address in a register. It then still names the same phase."""
    phases = {each.operands.rpartition(",")[2] for each in (one, other)}
    folded = not literal_offset(one) and len(phases) == 1
    return folded or literal_offset(one) == literal_offset(other)


def _up_to_branch(
    code: Code, graph: nx.DiGraph, attempt: Instruction, predicate: str
) -> Iterator[Instruction]:
    """The straight line from a try to whatever first uses its result or breaks the line."""
    each = attempt
    yield each
    for _ in range(MAX_BRANCH_DISTANCE):
        if each.next not in code or graph.in_degree(each.next) != 1:
            return
        each = code[each.next]
        yield each
        if each.guard == f"!{predicate}" and (
            each.name == "NANOSLEEP" or (_is_try(each) and each.operands == attempt.operands)
        ):
            continue  # a failed try may sleep and look again before it branches
        uses = re.search(rf"\b{re.escape(predicate)}\b", f"{each.guard} {each.operands}")
        if uses or _is_try(each) or each.opcode.startswith(("BRA", "EXIT", *_SIMPLE_WAITS)):
            return


def _path_to_retry(code: Code, graph: nx.DiGraph, start: int | None) -> list[int] | None:
    if start is None or start not in graph:
        return None
    paths = nx.single_source_shortest_path(graph, start, cutoff=MAX_RETRY_DISTANCE)
    return next((path for end, path in paths.items() if _is_try(code[end])), None)
