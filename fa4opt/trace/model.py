"""A trace: a header and three tables."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from fa4opt.binary.listing import Listing
from fa4opt.binary.program import Program
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, Source, Stored
from fa4opt.knobs import Config
from fa4opt.spec import MAIN

if TYPE_CHECKING:
    import pandas

Level = Literal["roles", "grid"]
Column = NDArray[np.int64]
Table = dict[str, Column]

# `start` and `cycles` count SM cycles, from the CTA's entry. The `_ns` columns anchor each CTA to
# the global timer, since the cycle counters of different SMs are unrelated.
COLUMNS = {
    "ctas": ("cta", "sm", "start_ns", "end_ns", "cycles"),
    "tiles": ("cta", "tile", "start", "cycles"),
    "events": ("cta", "warp", "site", "start", "cycles"),
}


class SelfTest(Record):
    """A trial launch, made where probes have seldom or never run on such a binary."""

    caveat: str | None = None  # what no GPU had run
    failure: str | None = None  # why the trace fell back to entry and exit probes
    dropped_capsule: bool = False  # it passed only without Blackwell's second form of the code

    def warning(self) -> str:
        if self.failure:
            outcome = f"The self-test fell back to entry and exit probes: {self.failure}."
        else:
            outcome = "The self-test passed here: the probes record and change no output."
        dropped = (
            "The binary's Mercury sections had to be left out." if self.dropped_capsule else ""
        )
        return " ".join(filter(None, (self.caveat, outcome, dropped)))


class Fidelity(Record):
    overhead_pct: float  # probed over plain time, on samples that did not choose the alignment
    overhead_low_pct: float
    overhead_high_pct: float
    bit_identical: bool
    records: int
    dropped: int
    corrupt: int  # records that the binary's control flow or the clocks rule out
    recorded_ctas: int
    empty_probe_cycles: int
    timer_step_ns: int
    code_shift: int  # instructions by which the probed code was moved
    launches: int = 1
    self_test: SelfTest | None = None
    timed: bool = True  # else the overhead is unknown, and its fields are zero
    within_budget: bool = False  # launches do not repeat bit for bit, so the gate judged the output
    by_spread: bool = False  # or, with no gate, the spread of the kernel's own launches did
    in_graph: bool = False  # the launch was captured in a replay of a program's CUDA graph

    def warnings(self) -> list[str]:
        said = {
            "The probed kernel's output differs from the plain one's; do not trust this trace.": (
                not self.bit_identical and not self.within_budget
            ),
            f"The buffer filled and {self.dropped:,} records were dropped.": self.dropped,
            f"{self.corrupt:,} corrupt records were left out.": self.corrupt,
            "The probes' cost was not timed.": not self.timed,
        }
        tested = (
            [self.self_test.warning()] if self.self_test and self.self_test != SelfTest() else []
        )
        return tested + [warning for warning, applies in said.items() if applies]


class Advice(Record):
    """A remedy from the kernel's spec, worked out for the traced config."""

    kind: str
    causes: tuple[str, ...]
    change: Config
    why: str
    recovers: float | None = None


class Counters(Record):
    percent_of_peak: dict[str, float] = {}
    missing: str | None = None  # why there are none


class Call(Record):
    """A call of several stages. It is timed whole, and each stage is traced apart."""

    stages: tuple[str, ...]  # in launch order
    ms: PositiveFloat  # without probes
    untraced: dict[str, str] = {}  # a stage -> why it has no trace


class Header(Stored):
    noun = "trace"

    source: Source = "measured"
    time: str
    environment: Environment
    kernel: str
    shape: str
    flops: float
    config: Config
    turned: Config = {}  # the knobs that are not at their plain value
    identity: str
    level: Level
    ms: PositiveFloat  # of a launch without probes; with a `call`, of this stage as recorded
    program: Program
    probed: tuple[int, ...]
    lanes: dict[int, int]  # recorded warp -> index of its role
    fidelity: Fidelity
    advice: tuple[Advice, ...] = ()
    counters: Counters | None = None
    stage: str = MAIN
    call: Call | None = None
    bytes: int = 0  # that the workload must move to or from memory; 0 where that is not known
    memory_bound: bool = False  # if so, it was timed on caches that L2 does not hold

    def lane_names(self) -> dict[int, str]:
        """Warps that share a role are numbered: `consumer 1`, `consumer 2`."""
        names = {}
        for warp, role in self.lanes.items():
            peers = [other for other, same in self.lanes.items() if same == role]
            number = f" {peers.index(warp) + 1}" if len(peers) > 1 else ""
            names[warp] = self.program.roles[role].name + number
        return names


@dataclass(frozen=True)
class Trace:
    """`ctas` and `tiles` cover the grid. `events` covers every CTA of a sample of the SMs, sorted
    by CTA, warp and time; each warp's run begins with an entry event and ends with an exit."""

    header: Header
    ctas: Table
    tiles: Table
    events: Table
    later: tuple["Trace", ...] = ()  # more launches, which probed the waits that this one left out
    others: tuple["Trace", ...] = ()  # the main stage's trace carries those of the call's others
    listing: Listing | None = None  # the code, for the first launch of a stage

    @property
    def stages(self) -> dict[str, "Trace"]:
        """Each stage's trace, in launch order."""
        traces = {each.header.stage: each for each in (self, *self.others)}
        order = self.header.call.stages if self.header.call else ()
        return {name: traces[name] for name in order if name in traces} | traces

    def stage(self, name: str) -> "Trace":
        """The trace of that stage alone."""
        if name not in self.stages:
            raise BadInput(f"the trace has no stage {name!r}; it has {', '.join(self.stages)}")
        return replace(self.stages[name], others=())

    @property
    def launches(self) -> tuple["Trace", ...]:
        return (self, *self.later)

    @property
    def fidelity(self) -> Fidelity:
        """Of all launches together, with the overhead of the worst."""
        each = [launch.header.fidelity for launch in self.launches]
        totals = {n: sum(getattr(f, n) for f in each) for n in ("records", "dropped", "corrupt")}
        return max(each, key=lambda f: f.overhead_pct).but(
            bit_identical=all(f.bit_identical for f in each),
            within_budget=all(f.within_budget for f in each),
            launches=len(each),
            **totals,
        )

    def to_pandas(self, table: str = "spans") -> "pandas.DataFrame":
        """`spans` (every wait and every stretch between waits, named), `tiles` or `ctas`."""
        from fa4opt.trace.export import data_frame

        return data_frame(self, table)

    def with_counters(self, counters: Counters) -> "Trace":
        return replace(self, header=self.header.but(counters=counters))

    def sampled_ctas(self) -> Column:
        """The CTAs that `events` covers."""
        return np.flatnonzero(np.bincount(self.events["cta"]))

    def to_ns(self, cta: Column, cycle: Column) -> NDArray[np.float64]:
        """Time since the kernel's start. Clocks vary with load, so the rate is measured too."""
        ctas = self.ctas
        ns_per_cycle = (ctas["end_ns"] - ctas["start_ns"]) / np.maximum(ctas["cycles"], 1)
        return ctas["start_ns"][cta] + cycle * ns_per_cycle[cta]


def take(table: Table, rows: np.ndarray) -> Table:
    if isinstance(rows, np.ndarray) and rows.dtype == bool:
        rows = np.flatnonzero(rows)  # searching a mask once is faster than once for each column
    return {name: column[rows] for name, column in table.items()}


def run_starts(*keys: Column) -> NDArray[np.bool_]:
    """True at each row where any of the sorted keys changes."""
    starts = np.zeros(len(keys[0]), dtype=bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts
