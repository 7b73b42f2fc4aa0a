"""Straight runs of code, and probes that count how often each runs.

A trace times the way from one wait to the next, and cannot see which branches lay on it.
"""

from collections.abc import Collection
from copy import copy

from fa4opt.binary.encode import INSTRUCTION
from fa4opt.binary.flow import CONTROL
from fa4opt.binary.marks import mark
from fa4opt.binary.program import MAX_WAITS
from fa4opt.binary.reader import Binary
from fa4opt.binary.work import slowness

COUNTED = 8  # instructions that make a run worth a probe


def straight_runs(binary: Binary, offsets: Collection[int]) -> list[list[int]]:
    """These instructions in runs that are entered only at the top and left only at the bottom."""
    graph, runs = binary.graph, list[list[int]]()
    for at in sorted(offsets):
        last = runs[-1][-1] if runs else None
        if (
            last == at - INSTRUCTION
            and list(graph.pred[at]) == [last]
            and list(graph[last]) == [at]
        ):
            runs[-1].append(at)
        else:
            runs.append([at])
    return runs


def with_counters(binary: Binary) -> tuple[Binary, dict[int, int]]:
    """The binary with a site in each run that matters, and the first offset of each site's run."""
    code, waits, _ = binary.code, dict(binary.waits), binary.program  # that fills `surroundings`
    in_waits = set().union(*(wait.body for wait in waits.values() if not wait.problem))
    runs = straight_runs(binary, set().union(*binary.surroundings.values()) - in_waits)
    crowded = (zone.offsets for zone in binary.spare.crowded)
    taken = set().union(*(wait.body for wait in waits.values()), *crowded)
    firsts: dict[int, int] = {}
    for run in sorted(runs, key=len, reverse=True):
        if len(run) < COUNTED and not any(slowness(code[at].opcode) for at in run):
            continue
        if not binary.roles.around(run[0]) or any(code[at].name == "USETMAXREG" for at in run):
            continue
        marks = (mark(code[at]) for at in run if at not in taken and code[at].name not in CONTROL)
        fitting = (m for m in marks if binary.spare.temporaries(m, binary.roles.around(m.head)))
        if len(waits) < MAX_WAITS and (found := next(fitting, None)):
            waits[len(waits) + 1] = found
            firsts[len(waits)] = run[0]
    counting = copy(binary)
    counting.waits, counting.heads = waits, binary.heads | {waits[site].head for site in firsts}
    return counting, firsts
