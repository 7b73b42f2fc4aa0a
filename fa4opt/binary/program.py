"""What a binary says about itself: its roles, their waits, and the work between the waits."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import model_validator

from fa4opt.core.records import Record

# Site numbers in records. Waits take the numbers in between.
ENTRY, TILE, EXIT = 0, 254, 255
MAX_WAITS = TILE - 1

WaitKind = Literal["mbarrier", "barrier", "product", "store", "load", "probe"]

SOFTMAX = ("max", "exp")  # among what a stretch does
MERGE = "merge"  # the phase that joins the results of split keys

PIPES = {"tensor": "tensor", "exp2": "exp2", "FMA": "fma", "ALU": "alu"}
PIPES |= {"shared memory": "shared", "issue": "instructions"}


def other_side(wait: str) -> str:
    """A ring is a pair of mbarriers: its reader waits at `wait X`, its filler at `wait X slot`."""
    return wait.removesuffix(" slot") if wait.endswith(" slot") else f"{wait} slot"


class Work(Record):
    """Cycles for which one warpgroup's run through some code occupies each pipe of its SM."""

    instructions: int = 0
    tensor: float = 0
    exp2: float = 0
    fma: float = 0
    alu: float = 0
    shared: float = 0
    unhindered: int = 0  # the compiler's own count of cycles to issue it all
    branched: float = 0  # instructions beyond the shortest path's, where branches were counted

    def by_pipe(self) -> dict[str, float]:
        loads = {pipe: getattr(self, field) for pipe, field in PIPES.items()}
        return loads | {"issue": self.instructions + self.branched}


class Site(Record):
    id: int
    name: str
    kind: WaitKind
    offset: int
    unprobed: str | None = None  # why it cannot be probed


class Stretch(Record):
    """The code from the end of one site to the start of another, as a rule by its shortest path."""

    start: int
    end: int
    phase: str
    does: tuple[str, ...]  # a "?" marks what only a longer path does
    lines: str
    work: Work

    @property
    def computes(self) -> bool:
        """Whether it does attention's arithmetic. A Blackwell product runs apart from its warp."""
        return self.work.tensor > 0 or any(name in self.does for name in SOFTMAX)

    def then(self, other: "Stretch") -> "Stretch":
        phases = dict.fromkeys(p for p in (*self.phase.split("+"), other.phase) if p != "other")
        return Stretch(
            start=self.start,
            end=other.end,
            phase="+".join(phases) or "other",
            does=tuple(dict.fromkeys(self.does + other.does)),
            lines=self.lines or other.lines,
            work=Work(**{name: value + getattr(other.work, name) for name, value in self.work}),
        )


class Loop(Record):
    """An innermost loop that waits."""

    sites: tuple[int, ...]
    spine: tuple[int, ...]  # the sites of its shortest lap, in order

    @property
    def hops(self) -> list[tuple[int, int]]:
        return list(pairwise((*self.spine, self.spine[0])))

    def starting_at(self, site: int) -> Self:
        """The same loop, with its iterations counted from that site of its spine."""
        index = self.spine.index(site)
        return self.but(spine=self.spine[index:] + self.spine[:index])


class Role(Record):
    name: str
    registers: int
    waits: tuple[Site, ...]
    stretches: tuple[Stretch, ...]
    loops: tuple[Loop, ...]
    warps: tuple[int, ...] = ()  # that run it, where the binary tells
    unrated: tuple[str, ...] = ()  # pipes whose load is not known on this architecture

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        waits = {site.id for site in self.waits}
        ends = {(stretch.start, stretch.end) for stretch in self.stretches}
        if not all(ENTRY < site < TILE for site in waits):
            raise ValueError("its waits are numbered wrongly")
        if not all(a in waits | {ENTRY} and b in waits | {EXIT} for a, b in ends):
            raise ValueError("its stretches join unknown waits")
        if "exp2" in self.unrated:
            raise ValueError("its exp2 load is not counted")
        for loop in self.loops:
            if not (
                loop.spine
                and set(loop.spine) <= set(loop.sites) <= waits
                and set(loop.hops) <= ends
            ):
                raise ValueError("its loops do not follow its stretches")
        return self

    @property
    def rated(self) -> list[str]:
        return [pipe for pipe in PIPES if pipe not in self.unrated]

    def lap(self, loop: Loop) -> list[Stretch]:
        by_ends = {(stretch.start, stretch.end): stretch for stretch in self.stretches}
        return [by_ends[hop] for hop in loop.hops]

    def lap_pipes(self, loop: Loop) -> dict[str, float]:
        works = [stretch.work.by_pipe() for stretch in self.lap(loop)]
        return {pipe: sum(work[pipe] for work in works) for pipe in self.rated}

    def computes(self, loop: Loop) -> bool:
        return any(stretch.computes for stretch in self.lap(loop))

    def stands_by(self, loop: Loop) -> bool:
        """Whether the loop only passes on the slots that the role's main loop computes with."""
        names = {site.id: site.name for site in self.waits if site.kind == "mbarrier"}

        def slots(each: Loop) -> set[str]:
            return {names[site] for site in each.spine if site in names}

        if not slots(loop) or any(stretch.does for stretch in self.lap(loop)):
            return False
        return any(self.computes(other) and slots(other) == slots(loop) for other in self.loops)


class Program(Record):
    roles: tuple[Role, ...]

    @property
    def sites(self) -> dict[int, Site]:
        return {site.id: site for role in self.roles for site in role.waits}

    @property
    def probeable(self) -> list[int]:
        return [site.id for site in self.sites.values() if not site.unprobed]


def ends_only(registers: int) -> Program:
    """All that entry and exit probes can tell of a kernel."""
    whole = Stretch(start=ENTRY, end=EXIT, phase="running", does=(), lines="", work=Work())
    role = Role(name="warp", registers=registers, waits=(), stretches=(whole,), loops=())
    return Program(roles=(role,))
