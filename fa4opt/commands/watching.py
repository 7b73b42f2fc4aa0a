"""How the commands that write to a run report their progress."""

from fa4opt.agent.driver import Step
from fa4opt.agent.idea_judge import Answer
from fa4opt.judge.session import Session
from fa4opt.ledger.entries import Entry
from fa4opt.workloads.mix import Coverage


class Watcher:
    """Is told what happens in a run, as it happens. This one ignores it all."""

    def covered(self, coverage: Coverage) -> None:
        """A file of shapes was read, and these of its calls will be worked on."""

    def opened(self, session: Session) -> None:
        """The run is locked for writing, and its GPUs have started."""

    def tell(self, entry: Entry) -> None:
        """An entry was added to the ledger."""

    def answered(self, answer: Answer) -> None:
        """One of several ideas was judged on all of the run's shapes."""

    def stepped(self, step: Step) -> None:
        """An agent's step ended."""

    def warn(self, message: str) -> None:
        """Something went wrong that does not end the run."""
