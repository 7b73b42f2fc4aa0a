"""One more launch, which counts how often each straight run of code is passed. It is not timed."""

from collections import Counter, defaultdict

import numpy as np

from fa4opt.binary.blocks import with_counters
from fa4opt.binary.list_code import Counts
from fa4opt.binary.listing import Listing
from fa4opt.binary.program import Program, Stretch, Work
from fa4opt.binary.reader import Binary
from fa4opt.binary.work import count_work, describe
from fa4opt.core.errors import Fa4optError, GpuLost
from fa4opt.trace.decode import passed_sites
from fa4opt.trace.probing import Probing

MORE_RECORDS = 4  # times as many as the waits make
USUAL = 0.9  # passes for each visit, from which code names its stretch
BUFFER_BYTES = 8 * 2**20


def take_census(probing: Probing) -> Counts:
    """Empty where the counting launch fails. The probes' buffer is replaced."""
    counting, firsts = with_counters(probing.binary)
    if not firsts:
        return {}
    census = probing.of(counting)
    try:
        census.make_room(MORE_RECORDS * probing.layout.capacity, BUFFER_BYTES)
        identical, buffer, layout = census.run(
            census.splice([*counting.program.probeable, *firsts])
        )
        sites = passed_sites(buffer, layout)
    except GpuLost:
        raise
    except Fa4optError:
        return {}
    return tally(sites, firsts) if identical else {}


def as_run(binary: Binary, listing: Listing) -> Program:
    """The program with the work that its stretches did, in place of their shortest paths'."""
    routes = {(each.start, each.end, each.length): each for each in listing.routes}

    def counted(stretch: Stretch) -> Stretch:
        route = routes[stretch.start, stretch.end, stretch.work.instructions]
        if all(block.passes is None for block in route.blocks):
            return stretch
        by_passes = defaultdict(list)
        for at, passes in route.passes.items():
            by_passes[passes].append(binary.code[at])
        totals: Counter[str] = Counter(dict.fromkeys(Work.model_fields, 0))
        for passes, code in by_passes.items():
            totals.update({name: passes * n for name, n in count_work(code, binary.target)})
        length = stretch.work.instructions
        work = Work.model_validate(
            {name: round(total, 1) for name, total in totals.items()}
            | {"instructions": length, "branched": round(totals["instructions"] - length, 1)}
            | {"unhindered": round(totals["unhindered"])}
        )
        usual = [binary.code[at] for at, passes in route.passes.items() if passes >= USUAL]
        phase, does = describe(usual, [], binary.labels)
        does += tuple(name for name in stretch.does if name.rstrip("?") not in does)
        named = phase if stretch.phase == "other" else stretch.phase
        return stretch.but(work=work, phase=named, does=does)

    roles = (r.but(stretches=tuple(map(counted, r.stretches))) for r in binary.program.roles)
    return Program(roles=tuple(roles))


def tally(sites: np.ndarray, firsts: dict[int, int]) -> Counts:
    """`sites` are those that the warps passed, each warp's from its entry to its exit."""
    counts = np.isin(sites, list(firsts))
    waits = sites[~counts]
    spans = 256 * waits[:-1] + waits[1:]
    visits = Counter(spans.tolist())
    within = spans[np.cumsum(~counts)[counts] - 1]
    passes = Counter(zip(within.tolist(), sites[counts].tolist(), strict=True))
    return {
        (span // 256, span % 256): {
            first: round(passes[span, site] / times, 3) for site, first in firsts.items()
        }
        for span, times in visits.items()
    }
