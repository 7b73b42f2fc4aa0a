"""`whatif`: a trace, and what a delay in each of its phases does to the whole launch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fa4opt.commands import tracing
from fa4opt.commands.arguments import Say, ignore
from fa4opt.core.records import Source
from fa4opt.device.choice import Device
from fa4opt.knobs import Config
from fa4opt.trace.capture import Choice
from fa4opt.trace.findings import Finding
from fa4opt.trace.model import Trace
from fa4opt.trace.record import Options
from fa4opt.trace.sensitivity import WhatIf
from fa4opt.trace.summary import Summary
from fa4opt.trace.whatif import FULL, QUICK

# The trace only has to count each phase's visits, so it need not be the most faithful one.
OPTIONS = Options(max_events=60_000, alignments=4, rounds=5, whatif=FULL)


class Report(WhatIf):
    source: Source
    path: str
    device: str
    kernel: str
    shape: str
    config: Config
    ms: float
    findings: tuple[Finding, ...]


class Delayed(NamedTuple):
    """The report is the command's record. The rest is what a timeline draws."""

    report: Report
    summary: Summary
    trace: Trace


def whatif(
    shape: str,
    *,
    settings: Sequence[str] = (),
    output: Path | None = None,
    start: str | None = None,
    kernel: str | None = None,
    patch: Path | None = None,
    quick: bool = False,
    device: Device = "auto",
    say: Say = ignore,
) -> Delayed:
    """With no GPU, find the recording of exactly that config."""
    variant = {"settings": settings, "start": start, "kernel": kernel, "patch": patch}
    options = _options(quick)
    shown = tracing.trace(shape, output=output, options=options, device=device, say=say, **variant)  # type: ignore[arg-type]
    return _delayed(*shown)


def whatif_launch(
    command: Sequence[str] = (),
    *,
    peer: str | None = None,
    shape: str | None = None,
    choice: Choice | None = None,
    output: Path | None = None,
    quick: bool = False,
    device: Device = "auto",
    say: Say = ignore,
) -> Delayed:
    """For the first chosen launch of `command`, or the one that `peer` makes for `shape`."""
    found = tracing.trace_launches(
        command,
        peer=peer,
        shape=shape,
        choice=replace(choice or Choice(), limit=1),
        output=output,
        options=_options(quick),
        device=device,
        say=say,
    )
    return _delayed(found.kernels[0], found.traces[0])


def _options(quick: bool) -> Options:
    return replace(OPTIONS, whatif=QUICK, alignments=1, rounds=3) if quick else OPTIONS


def _delayed(summary: Summary, trace: Trace) -> Delayed:
    assert summary.whatif
    told = {name: value for name, value in summary if name in Report.model_fields}
    return Delayed(Report(**dict(summary.whatif), **told), summary, trace)
