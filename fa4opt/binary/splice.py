"""Decides which probe goes where."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from fa4opt.binary import probes
from fa4opt.binary.buffer import Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import copy_scoreboards
from fa4opt.binary.probes import LONE_PAIRS, WaitProbe, in_outer_warps, lone_probe
from fa4opt.binary.reader import Binary
from fa4opt.binary.registers import Cursor
from fa4opt.binary.rewrite import Edit, padding
from fa4opt.binary.sass import disassemble
from fa4opt.binary.slots import Deferred, Slots, at_once, join_of, straight_run
from fa4opt.core.errors import BadInput

# A probe that follows another within this many cycles would stall on that one's store.
CLOSE_CYCLES = 60


def splice(
    binary: Binary,
    sites: Collection[int],
    layout: Layout,
    address: int,
    shift: int = 0,
    borrow: bool = False,
) -> Cubin:
    """Probe entry, exit and `sites`, for a buffer at `address`.

    `shift` moves the whole kernel by that many instructions, which alone can change its speed by
    1%. `borrow` takes the path for kernels that have no register to spare.
    """
    edit, cursor = Edit(binary.roomy, binary.code), _cursor(binary, 0)
    edit.prologue = probes.entry_probe(cursor, binary.target, layout, address) + padding(shift)
    deferred: dict[int, Sequence[Deferred]] = {}
    passable = set()
    for probe in _probes(binary, sites, borrow):
        wait, tile = binary.waits[probe.site], []
        if probe.site in binary.tile_sites and binary.labels.tile_offset is not None:
            place = binary.cubin.dynamic_shared_start + binary.labels.tile_offset
            tile = probe.commit_tile(place, binary.in_cluster)
        after, join = probe.after(wait.kind == "barrier"), join_of(binary.code, binary.graph, wait)
        urgent = tile or probe.temporaries.borrowed
        if join is None or urgent or _cursor(binary, join) != probe.cursor:
            after += at_once(probe.commit()) + tile
            # By the time that the kernel wants its registers again, the store has read them.
            until = binary.spare.dead_until(probe.temporaries, _run_after(binary, probe.site))
            (after if until is None else edit.at[until].after).extend(probe.give_back())
        else:
            deferred[join] = probe.commit()
            if len(wait.body) == 1 and not probe.registers_busy:
                passable.add(wait.head)
        for head in wait.heads:
            edit.at[head].before, edit.at[head].bypassed_from = probe.before(), wait.body
        for offset, taken in wait.exits.items():
            (edit.at[offset].if_taken if taken else edit.at[offset].after).extend(after)
    for go, pairs in _after_launch_wait(binary, 2):
        edit.at[go].after += probes.go_probe(_cursor(binary, go), binary.target, pairs)
    stops = set(binary.heads)
    for zone in binary.spare.crowded:
        for source, onward in zone.crossings:
            old, new = _cursor(binary, source), _cursor(binary, onward)
            edit.on_edge(source, onward, probes.hand_over(old, new))
            stops.add(source)
            passable.discard(source)
    Slots(edit, binary.code, binary.graph, stops, passable).fill(deferred)
    firsts = set() if binary.roles.follows else {region.start for region in binary.regions}
    for at, each in binary.code.items():
        if each.name == "USETMAXREG" and at not in firsts:
            edit.at[at].before += probes.settle()  # a record's registers may be about to go
    for at, pairs in _exits(binary, 2):
        edit.at[at].if_taken += probes.exit_probe(_cursor(binary, at), binary.target, pairs)
    made = edit.apply(check=not sites or not binary.checked.issuperset(sites))
    binary.checked.update(sites)
    return made


def splice_ends(binary: Binary, layout: Layout, address: int, shift: int = 0) -> Cubin:
    """Probe entry and exit alone, in the way that asks least of the kernel."""
    assert not layout.recorded_ctas
    edit = Edit(binary.roomy, binary.code)
    entry = lone_probe(binary.target, layout, address, entry=True)
    edit.prologue = in_outer_warps(entry, layout) + padding(shift)
    for go, pairs in _after_launch_wait(binary, len(LONE_PAIRS)):  # the entry is stamped again
        edit.at[go].after += lone_probe(binary.target, layout, address, True, pairs)
    for at, pairs in _exits(binary, len(LONE_PAIRS)):
        leaving, each = lone_probe(binary.target, layout, address, False, pairs), binary.code[at]
        unread = next(n for n in range(3) if f"P{n}" not in f"{each.guard} {each.operands}")
        edit.at[at].if_taken += in_outer_warps(leaving, layout, pairs, unread)
    return edit.apply()


def require_spliceable(cubin: Cubin) -> None:
    """The refusals that need no analysis, the quickest first."""
    cubin.require_movable()
    Edit(cubin, disassemble(cubin))


def obstacle(binary: Binary) -> str | None:
    """Why `splice` would refuse this binary."""
    try:
        Edit(binary.roomy, binary.code)
        _cursor(binary, 0)
    except BadInput as error:
        return str(error).removeprefix(f"{binary.cubin.name} ").removeprefix("cannot be spliced: ")
    return None


def _cursor(binary: Binary, at: int) -> Cursor:
    if cursor := binary.spare.cursor(at):
        return cursor
    raise BadInput(
        f"{binary.cubin.name} cannot be spliced: probes need three unused uniform registers, or "
        "six unused ordinary ones in each role that lacks them"
    )


def _after_launch_wait(binary: Binary, count: int) -> Iterator[tuple[int, list[int]]]:
    """The wait for the previous launch, if it has that many pairs of dead registers."""
    if (go := binary.launch_wait) is not None:
        pairs = binary.spare.dead_pairs(go, min(region.registers for region in binary.regions))
        if len(pairs) >= count:
            yield go, pairs[:count]


def _exits(binary: Binary, count: int) -> Iterator[tuple[int, list[int]]]:
    """Each exit, with that many pairs of registers that may be overwritten there."""
    for at in (at for at, each in binary.code.items() if each.name == "EXIT"):
        caps = [region.registers for region in binary.regions if at in region.offsets]
        if len(free := binary.spare.at_exit(at, min(caps, default=binary.roomy.registers))) < count:
            raise BadInput(
                f"{binary.cubin.name} cannot be spliced: its last stores leave no registers free "
                f"at the exit at {at:#x}"
            )
        yield at, free[:count]


def _probes(binary: Binary, sites: Collection[int], borrow: bool) -> Iterator[WaitProbe]:
    # To wait for asynchronous copies would stop them from overlapping the loop.
    copies = copy_scoreboards(binary.code) | copy_scoreboards(binary.code, "UTMACMDFLUSH")
    of_copies = sum(1 << board for board in copies)
    for site, depth in _depths(binary, sites).items():
        wait = binary.waits[site]
        cursor, regions = _cursor(binary, wait.head), binary.roles.around(wait.head)
        choices = binary.spare.temporaries(wait, regions, borrow, _run_after(binary, site))
        if not choices:
            raise BadInput(f"site {site} has no registers free across it")
        if cursor.address is not None:
            choices = choices[:1]  # all its stores read the one address
        choice, scoreboard = depth % len(choices), binary.spare.scoreboard(regions[0])
        own = choices[choice]
        unsettled = binary.spare.guarding(wait, own) & ~of_copies if own.borrowed else 0
        yield WaitProbe(site, cursor, own, scoreboard, choice == 0, binary.target, unsettled)


def _run_after(binary: Binary, site: int) -> list[int]:
    return straight_run(binary.code, binary.graph, binary.waits[site], binary.heads)


def _depths(binary: Binary, sites: Collection[int]) -> dict[int, int]:
    """How many probes each site is sure to follow closely.

    The first of such a run waits for all earlier stores. The others each take registers of their
    own, and so need not wait.
    """
    arrivals = defaultdict(list)
    for role in binary.program.roles:
        for stretch in role.stretches:
            arrivals[stretch.end].append(stretch)

    def depth(site: int, seen: frozenset[int]) -> int:
        if len(arrivals[site]) != 1:
            return 0
        (stretch,) = arrivals[site]
        follows = stretch.start in sites and stretch.start not in seen
        if not follows or stretch.work.unhindered > CLOSE_CYCLES:
            return 0
        return 1 + depth(stretch.start, seen | {site})

    return {site: depth(site, frozenset()) for site in sites}
