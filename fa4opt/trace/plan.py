"""Which waits each launch probes."""

from collections.abc import Iterator

from fa4opt.binary.program import Loop, Program, Role
from fa4opt.spec import Labels
from fa4opt.trace.model import Level

MOST_SHARES = 10  # each takes a launch, at several alignments, and its own timing
Plan = list[list[int]]  # the sites of each launch


def plans(program: Program, labels: Labels, level: Level) -> Iterator[Plan]:
    """Ever lighter ways to cover the level: one launch, two, four, and one for each costly wait.

    Only the main loops of roles that compute cost much. Each launch keeps such a loop's first wait
    and the waits just outside it, which mark whole iterations. The first has all the rest too.
    """
    usable = program.probeable
    if level == "grid":
        yield [[site for site in usable if program.sites[site].name == labels.tile_wait]]
        return
    yield [usable]
    costly, markers = _costly_and_markers(program)
    halves = [[costly[1::2], costly[0::2]]] if len(costly) > 1 else []
    quarters = [[costly[n::4] for n in range(4)]] if len(costly) > MOST_SHARES else []
    shares = [costly[n::MOST_SHARES] for n in range(min(len(costly), MOST_SHARES))]
    for own, *others in halves + quarters + ([[[], *shares]] if costly else []):
        first = [site for site in usable if site in own or site not in costly]
        yield [first, *(sorted({*share, *markers}) for share in others)]


def loop_ends(program: Program, labels: Labels) -> list[int]:
    """The fewest probes that still show whole iterations, and the time outside them."""
    _, markers = _costly_and_markers(program)
    loops = [loop for role in program.roles for loop in role.loops]
    firsts, inside = {loop.spine[0] for loop in loops}, {s for loop in loops for s in loop.sites}
    tiles = {site.id for site in program.sites.values() if site.name == labels.tile_wait}
    return sorted((markers - inside | firsts | tiles) & set(program.probeable)) if markers else []


def _costly_and_markers(program: Program) -> tuple[list[int], set[int]]:
    usable, costly, markers = program.probeable, [], set()
    for role, loop in _computing_loops(program):
        costly += [site for site in loop.spine[1:] if site in usable]
        ends = {stretch.end for stretch in role.stretches if stretch.start in loop.sites}
        markers |= (ends - set(loop.spine[1:])) & set(usable)
        # A warpgroup that stands by goes round a loop of its own, which every launch must show.
        idle = (each.spine[0] for each in role.loops if role.stands_by(each))
        markers |= set(usable) & set(idle)
    return costly, markers


def weight(program: Program, plan: Plan) -> int:
    """How many probes the plan's heaviest launch has in loops that compute."""
    hot = {site for _, loop in _computing_loops(program) for site in loop.spine}
    return max(len(hot.intersection(sites)) for sites in plan)


def _computing_loops(program: Program) -> list[tuple[Role, Loop]]:
    return [(r, loop) for r in program.roles for loop in r.loops if r.computes(loop)]
