"""Ranks findings by what delays showed, where a trace has them."""

from collections.abc import Sequence

from fa4opt.binary.program import MERGE
from fa4opt.trace.findings import UNKNOWN, Finding
from fa4opt.trace.lanes import Lane
from fa4opt.trace.sensitivity import Sensitivity, WhatIf


def weighed(findings: Sequence[Finding], lanes: Sequence[Lane], whatif: WhatIf) -> list[Finding]:
    """Each gets the slope of the steepest phase that it is about. No delay speaks for the grid."""
    workers = {lane.role for lane in lanes if lane.computes}

    def with_slope(finding: Finding) -> Finding:
        slopes = (site.sure_slope for site in _sites(finding, whatif, workers) if site.is_known)
        return finding.but(slope=max(slopes, default=None))

    return sorted(map(with_slope, findings), key=lambda finding: finding.rank)


def _sites(finding: Finding, whatif: WhatIf, workers: set[str]) -> list[Sensitivity]:
    if finding.spans:
        return [site for span in finding.spans if (site := whatif.site(*span))]
    own = [site for site in whatif.sites if site.role in workers]
    loop = [site for site in own if site.in_loop]
    outside = [site for site in own if not site.in_loop]

    def named(sites: list[Sensitivity]) -> list[Sensitivity]:
        return [site for site in sites if finding.cause in (site.name, site.after)] or sites

    match finding.kind, finding.cause:
        case ("stall" | "pipe", cause) if cause != UNKNOWN:
            return named(loop)
        case "bandwidth", "slow consumer":
            return loop
        case "boundary", _:
            return named(outside)
        case "ramp", _:
            return [site for site in whatif.sites if site.after == "entry"]
        case "merge", "split keys":
            return [site for site in outside if MERGE in site.name]
    return []
