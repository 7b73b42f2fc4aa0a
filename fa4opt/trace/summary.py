"""All that `trace` and `show` report, as data."""

from collections.abc import Iterator

from fa4opt.core.records import Record, Source
from fa4opt.core.stats import tflops
from fa4opt.knobs import Config
from fa4opt.spec import MAIN
from fa4opt.trace import physics
from fa4opt.trace.critical_path import PathShare, path_shares
from fa4opt.trace.culprits import culprits
from fa4opt.trace.executed import executed_by_role
from fa4opt.trace.findings import UNKNOWN, Finding, ranked
from fa4opt.trace.grid import Grid, analyse_grid
from fa4opt.trace.lanes import Lane
from fa4opt.trace.losses import losses
from fa4opt.trace.merge import merged_lanes
from fa4opt.trace.model import Call, Counters, Fidelity, Level, Trace
from fa4opt.trace.placing import placed, with_lines
from fa4opt.trace.sensitivity import WhatIf
from fa4opt.trace.stakes import Stakes
from fa4opt.trace.stream import Stream, analyse_stream
from fa4opt.trace.surplus import Task
from fa4opt.trace.weighing import weighed


class Summary(Record):
    """A field that the trace's header also has is the header's."""

    source: Source
    path: str
    device: str
    time: str
    kernel: str
    shape: str
    config: Config
    turned: Config
    level: Level
    ms: float
    tflops: float
    fidelity: Fidelity
    warnings: tuple[str, ...]
    sampled_sms: tuple[int, ...]
    roles: tuple[Lane, ...]
    grid: Grid
    findings: tuple[Finding, ...]
    counters: Counters | None
    stage: str = MAIN
    call: Call | None = None  # if it has several stages; `tflops` is then the whole call's
    others: tuple["Summary", ...] = ()  # of the call's other stages
    stream: Stream | None = None
    tensor_pct: float | None = None  # of the launch, for which the counted products keep it busy
    critical_path: tuple[PathShare, ...] = ()
    whatif: WhatIf | None = None

    def lanes_of(self, role: str | None) -> list[Lane]:
        return [lane for lane in self.roles if lane.role == role]


def summarize(trace: Trace, path: object = "") -> Summary:
    header, lanes, grid = trace.header, merged_lanes(trace), analyse_grid(trace)
    stream, doubts = analyse_stream(trace), list(physics.doubts(header, lanes, grid))
    tensor, own = physics.tensor_share(lanes, grid), Summary.model_fields.keys() - {"fidelity"}
    found = list(losses(header, lanes, grid, stream, doubts))
    if roles := executed_by_role(trace, lanes):
        lanes = [with_lines(lane, roles) for lane in lanes]
        found = [placed(loss, roles) for loss in found]
        if not any(loss.cause in (UNKNOWN, "memory") for loss in found):
            room = physics.room(header, grid)
            task = Task(physics.is_backward(header), capped="-softcap" in header.shape)
            for loss in culprits(roles, Stakes(lanes, grid, stream, task.backward), task):
                found.append(loss._replace(share=min(loss.share, room)))
    findings = ranked(found, header.advice)
    return Summary(
        **{name: value for name, value in header if name in own},
        path=str(path),
        device=header.environment.device,
        tflops=round(tflops(header.flops, (header.call or header).ms), 1),
        fidelity=trace.fidelity,
        warnings=(*_warnings(trace), *physics.warnings(header, lanes, grid)),
        sampled_sms=tuple(sorted(set(trace.ctas["sm"][trace.sampled_ctas()].tolist()))),
        roles=tuple(lanes),
        grid=grid,
        findings=tuple(weighed(findings, lanes, header.whatif) if header.whatif else findings),
        tensor_pct=round(100 * tensor, 1) if tensor and not doubts else None,
        critical_path=path_shares(trace),
        stream=stream,
        others=tuple(summarize(other, path) for other in trace.others),
    )


def _warnings(trace: Trace) -> Iterator[str]:
    header, ctas = trace.header, len(trace.ctas["cta"])
    yield from trace.fidelity.warnings()
    if header.call and header.stage == MAIN:
        for stage, reason in header.call.untraced.items():
            yield f"The {stage} stage has no trace: {reason}"
    if header.fidelity.recorded_ctas < ctas:
        yield f"Waits and tiles come from {header.fidelity.recorded_ctas:,} of {ctas:,} CTAs."
    if header.level == "roles" and (spared := set(header.program.probeable) - trace.probed):
        yield f"To keep the probes' cost down, {len(spared)} waits have none, and count as work."
    for role in header.program.roles:
        for reason in dict.fromkeys(site.unprobed for site in role.waits if site.unprobed):
            first, *others = (site for site in role.waits if site.unprobed == reason)
            wait = f"{role.name}'s {first.name} at {first.offset:#x}"
            also = ", ".join(f"{site.name} at {site.offset:#x}" for site in others)
            yield f"The {wait} has no probe: {reason}." + (f" Nor has {also}." if others else "")
