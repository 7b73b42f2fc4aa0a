"""Kills a replayed search at random moments and resumes it: `kills FOLDER COUNT`.

It forks, so that no kill is wasted on imports. Each entry that the user would have seen is noted in
FOLDER/told.
"""

import os
import random
import signal
import sys
import time
from itertools import count
from pathlib import Path

import scipy.special  # noqa: F401 (the judge imports it late)

from fa4opt.cli.process import stoppable
from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.search.loop import Budget, search

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def sitting(folder, workers, seconds, how):
    """Whether the search finished before the signal came."""
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            told = os.open(folder.parent / "told", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

            class Teller(Watcher):
                def tell(self, entry):
                    os.write(told, f"{folder.name} {entry.model_dump_json()}\n".encode())

            request = Request(folder, device="recorded", gpus=range(workers))
            with stoppable(), open_session(request, Teller()) as session:
                search(session, Budget())
            status = 0
        except (KeyboardInterrupt, SystemExit):
            status = 2
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    if how:
        time.sleep(seconds)
        os.kill(child, how)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 1, "the search failed"
    return status == 0


def main(root, kills):
    chance = random.Random(0)
    for number in count():
        folder, finished = root / f"run-{number}", False
        while not finished:
            how = chance.choice(SIGNALS) if kills else None
            finished = sitting(folder, chance.choice((1, 3)), chance.uniform(0.02, 0.25), how)
            kills -= not finished
        if not kills:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
