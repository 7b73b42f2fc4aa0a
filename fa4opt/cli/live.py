"""A run's progress, as it happens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import RenderableType

from fa4opt.agent.driver import Step
from fa4opt.agent.idea_judge import Answer
from fa4opt.cli.output import say_coverage
from fa4opt.commands.watching import Watcher
from fa4opt.judge.session import Session
from fa4opt.knobs import Config
from fa4opt.ledger.entries import Entry
from fa4opt.render.search import disturbances, draw_answer, entry_row
from fa4opt.render.text import console, heading, recorded_banner, text, warning
from fa4opt.workloads import parse_workload
from fa4opt.workloads.mix import Coverage
from fa4opt.workloads.suites import title_of


class Live(Watcher):
    def __init__(self, quiet: bool, first: str) -> None:
        self._console, self._quiet, self._shape = console(stderr=True), quiet, ""
        self.spinner = self._console.status(text(first))
        self.configs: dict[int, Config] = {}
        self.folder: Path | None = None  # of the run, once it is open
        self._classes: dict[str, tuple[str, str]] = {}  # headings, by typical batch
        self._warned: set[tuple[str, str | None]] = set()
        self._rejected: Counter[str] = Counter()  # the search's trials since the last row shown

    def say(self, line: RenderableType) -> None:
        self._console.print(line)

    def warn(self, message: str) -> None:
        self.say(warning(message))

    def covered(self, coverage: Coverage) -> None:
        say_coverage(coverage)

    def opened(self, session: Session) -> None:
        reopened = self.folder == session.run.folder
        self.folder, settings = session.run.folder, session.run.settings
        self.configs |= {entry.id: entry.config for entry in session.run.ledger.entries}
        sampled = (each for each in session.classes.values() if len(each.tuning) > 1)
        self._classes = {e.shape: (e.name, f"about {e.share:.1%} of the load") for e in sampled}
        if reopened:
            return
        if settings.source == "recorded":
            self.say(recorded_banner(settings.device))
        else:
            count = f"{1 + len(session.more_labs)} x " if session.more_labs else ""
            self.say(text(count + settings.device, "dim"))
        if caveat := session.sources.original.info.caveat:
            self.warn(caveat)

    def answered(self, answer: Answer) -> None:
        self.say(draw_answer(answer)[0])

    def stepped(self, step: Step) -> None:
        if step.failure:
            self.warn(f"Step {step.number} failed: {step.failure}")
        elif step.stopped:
            self.say(text(f"The agent stopped at step {step.number}."))

    def tell(self, entry: Entry) -> None:
        self.configs[entry.id] = entry.config
        counted = entry.searched and entry.verdict == "rejected"
        if counted:
            self._rejected[str(entry.reason)] += 1
        tally = f"{self._tally()}; " if counted else ""
        self.spinner.update(
            text(f"{tally}working on #{entry.id + 1}; Ctrl-C stops, and the same --out resumes")
        )
        for kind, message in disturbances(entry).items():
            if (kind, entry.card) not in self._warned:
                self._warned.add((kind, entry.card))
                self.warn(message)
        if counted or (self._quiet and entry.parent is not None):
            return
        self.show_rejected()
        if entry.shape != self._shape:
            self._shape = entry.shape
            described = title_of(entry.shape), parse_workload(entry.shape).description
            self.say(heading(*self._classes.get(entry.shape, described)))
        self.say(entry_row(entry, self.configs, brief=True))

    def show_rejected(self) -> None:
        """One line stands for a stretch of rejections. `fa4opt log` lists each of them."""
        if self._rejected and not self._quiet:
            self.say(text(f"{'':5}{self._tally()}", "dim"))
        self._rejected.clear()

    def _tally(self) -> str:
        reasons = ", ".join(f"{count} {reason}" for reason, count in self._rejected.most_common())
        return f"{self._rejected.total()} rejected ({reasons})"


@contextmanager
def watching(quiet: bool = False, first: str = "starting") -> Iterator[Live]:
    """`quiet` shows only new baselines. The spinner says `first` until there is an entry."""
    live = Live(quiet, first)
    with live.spinner if console(stderr=True).is_terminal else nullcontext():
        try:
            yield live
            live.show_rejected()
        except (KeyboardInterrupt, SystemExit, OSError):
            if live.folder:
                live.say(text(f"Stopped. Resume with --out {live.folder}"))
            raise
