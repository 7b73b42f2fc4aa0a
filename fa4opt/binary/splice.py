"""Decides which probe goes where."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from fa4opt.binary import encode as op
from fa4opt.binary.buffer import Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import copy_scoreboards
from fa4opt.binary.probes import (
    EXIT_PAIRS,
    LONE_PAIRS,
    WaitProbe,
    entry_probe,
    exit_probe,
    go_probe,
    hand_over,
    lone_probe,
    settle,
)
from fa4opt.binary.reader import Binary
from fa4opt.binary.registers import Cursor
from fa4opt.binary.rewrite import Edit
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
    edit, cursor = _open(binary), _cursor(binary, 0)
    edit.prologue = entry_probe(cursor, binary.target, layout, address)
    edit.prologue += [op.timed(op.nop(), 1)] * shift
    deferred: dict[int, Sequence[Deferred]] = {}
    passable = set()
    for probe in _probes(binary, sites, borrow):
        wait, tile = binary.waits[probe.site], []
        if probe.site in binary.tile_sites and binary.labels.tile_offset is not None:
            place = binary.cubin.dynamic_shared_start + binary.labels.tile_offset
            tile = probe.commit_tile(place, binary.in_cluster)
        after, join = probe.after(wait.kind == "barrier"), join_of(binary.code, binary.graph, wait)
        if (
            join is None
            or tile
            or probe.temporaries.borrowed
            or _cursor(binary, join) != probe.cursor
        ):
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
    if (go := binary.launch_wait) is not None:
        pairs = binary.spare.dead_pairs(go, min(r.registers for r in binary.regions))[:2]
        if len(pairs) == 2:
            edit.at[go].after += go_probe(_cursor(binary, go), binary.target, pairs)
    stops = set(binary.heads)
    for zone in binary.spare.crowded:
        for source, onward in zone.crossings:
            edit.on_edge(
                source, onward, hand_over(*(_cursor(binary, at) for at in (source, onward)))
            )
            stops.add(source)
            passable.discard(source)
    Slots(edit, binary.code, binary.graph, stops, passable).fill(deferred)
    firsts = set() if binary.roles.follows else {region.start for region in binary.regions}
    for at, each in binary.code.items():
        if each.name == "USETMAXREG" and at not in firsts:
            edit.at[at].before += settle()  # a record's registers may be about to go
    for each in binary.code.values():
        if each.name == "EXIT":
            cursor, pairs = _cursor(binary, each.offset), _at_exit(binary, each.offset, EXIT_PAIRS)
            edit.at[each.offset].if_taken += exit_probe(cursor, binary.target, pairs)
    return edit.apply()


def splice_ends(binary: Binary, layout: Layout, address: int, shift: int = 0) -> Cubin:
    """Probe entry and exit alone, in the way that asks least of the kernel."""
    assert not layout.recorded_ctas
    edit = _open(binary)
    edit.prologue = lone_probe(binary.target, layout, address, entry=True)
    edit.prologue += [op.timed(op.nop(), 1)] * shift
    if (go := binary.launch_wait) is not None:  # the entry is stamped again, once the wait is over
        pairs = binary.spare.dead_pairs(go, min(r.registers for r in binary.regions))
        if len(pairs := pairs[: len(LONE_PAIRS)]) == len(LONE_PAIRS):
            edit.at[go].after += lone_probe(binary.target, layout, address, True, pairs)
    for each in binary.code.values():
        if each.name == "EXIT":
            pairs = _at_exit(binary, each.offset, LONE_PAIRS)
            edit.at[each.offset].if_taken += lone_probe(
                binary.target, layout, address, False, pairs
            )
    return edit.apply()


def obstacle(binary: Binary) -> str | None:
    """Why `splice` would refuse this binary."""
    try:
        _open(binary)
        _cursor(binary, 0)
    except BadInput as error:
        return str(error).removeprefix(f"{binary.cubin.name} ").removeprefix("cannot be spliced: ")
    return None


def _open(binary: Binary) -> Edit:
    return Edit(binary.roomy, binary.code)


def _cursor(binary: Binary, at: int) -> Cursor:
    if cursor := binary.spare.cursor(at):
        return cursor
    raise BadInput(
        f"{binary.cubin.name} cannot be spliced: probes need three unused uniform registers, or "
        "six unused ordinary ones in each role that lacks them"
    )


def _at_exit(binary: Binary, at: int, usual: Sequence[int]) -> list[int]:
    caps = [region.registers for region in binary.regions if at in region.offsets]
    free = binary.spare.at_exit(at, min(caps, default=binary.roomy.registers))
    if len(free) < len(usual):
        raise BadInput(
            f"{binary.cubin.name} cannot be spliced: its last stores leave no registers free at "
            f"the exit at {at:#x}"
        )
    return free[: len(usual)]


def _probes(binary: Binary, sites: Collection[int], borrow: bool) -> Iterator[WaitProbe]:
    # To wait for asynchronous copies would stop them from overlapping the loop.
    copies = copy_scoreboards(binary.code) | copy_scoreboards(binary.code, "UTMACMDFLUSH")
    unsettled = op.ALL_SCOREBOARDS - sum(1 << board for board in copies)
    for site, depth in _depths(binary, sites).items():
        cursor = _cursor(binary, binary.waits[site].head)
        regions = binary.regions_of(binary.waits[site])
        run = _run_after(binary, site)
        choices = binary.spare.temporaries(binary.waits[site], regions, borrow, run)
        if not choices:
            raise BadInput(f"site {site} has no registers free across it")
        if cursor.address is not None:
            choices = choices[:1]  # all its stores read the one address
        choice, scoreboard = depth % len(choices), binary.spare.scoreboard(regions[0].offsets)
        yield WaitProbe(
            site, cursor, choices[choice], scoreboard, choice == 0, binary.target, unsettled
        )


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
        if (
            stretch.start not in sites
            or stretch.start in seen
            or stretch.work.unhindered > CLOSE_CYCLES
        ):
            return 0
        return 1 + depth(stretch.start, seen | {site})

    return {site: depth(site, frozenset()) for site in sites}
