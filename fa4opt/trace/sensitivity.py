"""What delays did to a launch: a slope and a slack for each phase of each role."""

from collections.abc import Iterator, Sequence

from fa4opt.core.records import Record
from fa4opt.trace.spans import WAIT

USEFUL_MARGIN = 0.4  # of a slope; a delay that is too short to give one is passed over


class SourcePlace(Record):
    file: str
    line: int
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Point(Record):
    """One length of delay at one site."""

    cycles: int  # at each visit
    added_pct: float  # of the launch's time, if it all counted
    slower_pct: float  # than with a delay of zero
    margin_pct: float  # half of the 95% interval, widened for the number of sites

    @property
    def shows(self) -> bool:
        return abs(self.slower_pct) > self.margin_pct


class Phase(Record):
    """A place at which a delay is put, and the work that starts there."""

    role: str
    name: str
    after: str  # the wait that it follows
    source: SourcePlace | None  # the line of the role's own code that takes the most of it
    offset: int
    spans: tuple[int, ...]  # the keys of those that it stands for
    in_loop: bool
    cycles: float  # of work, at each visit
    share: float  # of its role's time, in that work
    wait_share: float  # and in the wait before it
    period: float  # the role's cycles from one visit to the next


class Sensitivity(Phase):
    slope: (
        float  # cycles added to the launch for each cycle added here, at the shortest useful delay
    )
    slope_margin: float
    slack_cycles: int  # that can be added at each visit before the launch slows
    slack_is_least: bool  # the longest delay that was tried did not slow it
    splice_pct: float  # what a delay of zero costs, against the binary as it ships
    points: tuple[Point, ...]
    same_output: bool

    @property
    def matters(self) -> bool:
        return self.slope > self.slope_margin

    @property
    def is_known(self) -> bool:
        return self.slope_margin <= USEFUL_MARGIN or abs(self.slope) > self.slope_margin

    @property
    def sure_slope(self) -> float:
        """From 0 to 1, and 0 unless it clears its margin."""
        return min(1, self.slope) if self.matters else 0

    @property
    def slope_text(self) -> str:
        if abs(self.slope) > self.slope_margin:
            return f"{self.slope:.2f}"
        return "0" if self.is_known else "?"

    @property
    def slack_text(self) -> str:
        return f"{'>' if self.slack_is_least else ''}{self.slack_cycles:,}"

    def describe(self) -> str:
        slack = f", slack {self.slack_text} cycles" if self.slack_cycles else ""
        return f"slope {self.slope_text} ±{self.slope_margin:.2f}{slack}"


class WhatIf(Record):
    sites: tuple[Sensitivity, ...]
    rounds: int
    seconds: float  # that the measurement took
    stage_share: float  # of the timed call, for which the traced CTAs run
    left_out: tuple[str, ...] = ()  # phases that could have no delay, and why

    def site(self, role: str, key: int) -> Sensitivity | None:
        """For a stretch, the delay at its start. For a wait, the one just after it."""
        own = [site for site in self.sites if site.role == role]
        exact = next((site for site in own if key in site.spans), None)
        if exact or key >= WAIT:
            return exact
        # A span that runs on through waits with no probe starts where its first stretch does.
        return self.site(role, WAIT + key // 256)

    def gain_pct(self, role: str, key: int, share: float) -> float | None:
        """The speed-up if that share of the role's time went from that span."""
        site = self.site(role, key)
        return self.worth_pct(site, share) if site and site.is_known else None

    def worth_pct(self, site: Sensitivity, share: float | None = None) -> float:
        """By default, of the whole phase. Another limit may take over on the way, so the gain is
        this at most."""
        share = site.share if share is None else share
        saved = site.sure_slope * share * self.stage_share
        return round(100 * saved / max(0.01, 1 - saved), 1)

    @property
    def controls(self) -> str:
        """How far the slopes can be trusted."""
        margin = max(site.slope_margin for site in self.sites)
        zeros = [point for site in self.sites for point in site.points if not point.cycles]
        shown = sum(point.shows for point in zeros) or "none"
        nulls = f" Delays of zero cycles show an effect at {shown} of {len(zeros)} sites."
        cost = max(abs(site.splice_pct) for site in self.sites)
        splices = f"Splicing alone moves the time by at most {cost:.2f}%."
        return f"Slopes are within ±{margin:.2f}.{nulls if zeros else ''} {splices}"

    def warnings(self) -> Iterator[str]:
        for site in self.sites:
            if not site.same_output:
                where = f"{site.role}'s {site.name} at {site.source or hex(site.offset)}"
                yield f"A delay in {where} changed the output: the kernel may have a race."
        yield from (f"No delay in {each}." for each in self.left_out)


def fit(phase: Phase, points: Sequence[Point], splice_pct: float, same_output: bool) -> Sensitivity:
    """`points` are in order of length."""
    delays = [point for point in points if point.cycles]
    while len(delays) > 1 and delays[0].margin_pct > USEFUL_MARGIN * delays[0].added_pct:
        del delays[0]
    slack, is_least = _slack(delays)
    return Sensitivity(
        **dict(phase),
        slope=round(delays[0].slower_pct / delays[0].added_pct, 2),
        slope_margin=round(delays[0].margin_pct / delays[0].added_pct, 2),
        slack_cycles=slack,
        slack_is_least=is_least,
        splice_pct=splice_pct,
        points=tuple(points),
        same_output=same_output,
    )


def _slack(delays: Sequence[Point]) -> tuple[int, bool]:
    """It lies between the last delay that did no harm and the first that did. The line through
    that one and the next tells where; with no next, a slope of 1 gives the most that it can be."""
    first = next((n for n, each in enumerate(delays) if each.slower_pct > each.margin_pct), None)
    if first is None:
        return delays[-1].cycles, True
    if not first:
        return 0, False
    harmless, harmful, *longer = delays[first - 1 :]
    rate = harmful.added_pct / harmful.cycles
    if longer and longer[0].slower_pct > harmful.slower_pct:
        rate = (longer[0].slower_pct - harmful.slower_pct) / (longer[0].cycles - harmful.cycles)
    return max(harmless.cycles, round(harmful.cycles - harmful.slower_pct / rate)), False
