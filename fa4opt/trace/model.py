"""A trace: a header and three tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import PositiveFloat

from fa4opt.binary.listing import Listing
from fa4opt.binary.program import Program
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, Source, Stored
from fa4opt.core.stats import Comparison
from fa4opt.knobs import Config
from fa4opt.spec import MAIN
from fa4opt.trace.findings import Advice
from fa4opt.trace.sensitivity import WhatIf
from fa4opt.trace.spans import Warp, kinds_of, spans_of
from fa4opt.trace.tables import Column, Table, take

if TYPE_CHECKING:
    import pandas

Level = Literal["roles", "grid"]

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
        outcome = "The self-test passed here: the probes record and change no output."
        if self.failure:
            outcome = f"The trace fell back to entry and exit probes: {self.failure}."
        if self.dropped_capsule:
            outcome += " The binary's Mercury sections had to be left out."
        return f"{self.caveat} {outcome}" if self.caveat else outcome


class Fidelity(Record):
    overhead_pct: float = 0  # probed over plain time, on samples that did not choose the alignment
    overhead_low_pct: float = 0
    overhead_high_pct: float = 0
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

    def warnings(self) -> Iterator[str]:
        if self.self_test and self.self_test != SelfTest():
            yield self.self_test.warning()
        if not self.bit_identical and not self.within_budget:
            yield "The probed kernel's output differs from the plain one's; do not trust it."
        if self.dropped:
            yield f"The buffer filled and {self.dropped:,} records were dropped."
        if self.corrupt:
            yield f"{self.corrupt:,} corrupt records were left out."
        if not self.timed:
            yield "The probes' cost was not timed."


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
    dram_bytes: int | None = None  # that the card's counters saw move, where `bytes` is not known
    whatif: WhatIf | None = None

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

    @property
    def probed(self) -> set[int]:
        """The waits that any launch probed."""
        return {site for launch in self.launches for site in launch.header.probed}

    @property
    def unit(self) -> str:
        return "tile" if len(self.tiles["cta"]) else "CTA"

    @property
    def units(self) -> Table:
        """The tiles. Where they are not known, each CTA counts as one."""
        cta = self.ctas["cta"]
        whole = {"cta": cta, "tile": cta, "start": 0 * cta, "cycles": self.ctas["cycles"]}
        return self.tiles if self.unit == "tile" else whole

    def with_header(self, **changes: object) -> "Trace":
        return replace(self, header=self.header.but(**changes))

    def with_cost(self, overhead: Comparison, ms: float) -> "Trace":
        """Once the probes' cost has been timed, and a launch without them has taken `ms`."""
        fidelity = self.header.fidelity.but(
            overhead_pct=overhead.gain_pct,
            overhead_low_pct=overhead.low_pct,
            overhead_high_pct=overhead.high_pct,
            timed=True,
        )
        return self.with_header(ms=ms, fidelity=fidelity)

    def sampled_ctas(self) -> Column:
        """The CTAs that `events` covers."""
        return np.flatnonzero(np.bincount(self.events["cta"]))

    def only(self, ctas: Column) -> "Trace":
        """With only the events of these CTAs, which must be in rising order."""
        edges = (np.searchsorted(self.events["cta"], ctas, side) for side in ("left", "right"))
        return replace(self, events=take(self.events, np.concatenate([*map(np.arange, *edges)])))

    def on_sm(self, sm: int) -> "Trace":
        return self.only(np.flatnonzero(self.ctas["sm"] == sm))

    def warps(self, *names: str) -> Iterator[Warp]:
        """The first launch's, or those of these lanes or roles. Each is made when it is reached."""
        for number, name in self.header.lane_names().items():
            role = self.header.program.roles[self.header.lanes[number]]
            if not names or name in names or role.name in names:
                spans = spans_of(self.events, number)
                yield Warp(number, name, role, kinds_of(role, self.header.probed), spans)

    def to_ns(self, cta: Column, cycle: Column) -> Column:
        """Time since the kernel's start. Clocks vary with load, so the rate is measured too."""
        ctas = self.ctas
        ns_per_cycle = (ctas["end_ns"] - ctas["start_ns"]) / np.maximum(ctas["cycles"], 1)
        return ctas["start_ns"][cta] + cycle * ns_per_cycle[cta]

    def placed(self, rows: Table) -> Table:
        """Tiles or spans, with the SM and the times of each."""
        cta, start, end = rows["cta"], rows["start"], rows["start"] + rows["cycles"]
        times = {"start_ns": self.to_ns(cta, start), "end_ns": self.to_ns(cta, end)}
        return {"sm": self.ctas["sm"][cta], **rows, **times}

    def to_pandas(self, table: str = "spans") -> "pandas.DataFrame":
        """`spans` (every wait and every stretch between waits, named), `tiles` or `ctas`."""
        import pandas as pd

        if table in ("ctas", "tiles"):
            return pd.DataFrame(self.ctas if table == "ctas" else self.placed(self.tiles))
        if table != "spans":
            raise BadInput(f"a trace has the tables spans, tiles and ctas, not {table!r}")
        frames = []
        for number, launch in enumerate(self.launches, 1):
            for warp in launch.warps():
                frame = pd.DataFrame(launch.placed(warp.spans)).assign(launch=number)
                keys = frame.pop("key")
                frame.insert(2, "role", warp.name)
                frame.insert(3, "name", keys.map({k: warp.kinds[k].name for k in keys.unique()}))
                frame.insert(4, "waiting", warp.each(lambda kind: bool(kind.site)))
                frames.append(frame)
        return pd.concat(frames, ignore_index=True).astype({"role": "category", "name": "category"})
