"""Measures what traces are worth to an agent, through `fa4opt agent`. Needs a GPU.

python -m tools.agent_benchmark FOLDER --endpoint URL --llm NAME [--tasks NAME ...] [--steps N]
python -m tools.agent_benchmark FOLDER -- COMMAND

agent_tasks.py describes the tasks and the arms. The same FOLDER resumes, and the result is
FOLDER/agent-benchmark.json. An agent that can read the whole disk can find the sound kernel, so
confine a COMMAND to its working directory.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from fa4opt.agent.driver import Limits
from fa4opt.agent.endpoint import Endpoint
from fa4opt.commands.ideas import agent
from fa4opt.commands.session import Request
from fa4opt.core.errors import Fa4optError, RunFailed
from fa4opt.core.records import Stored
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.choice import open_runner
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.session import Session
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.run import entries_in
from fa4opt.runtime.tuned import Store, Tuned
from tools.agent_tasks import (
    ARMS,
    Attempt,
    code_of,
    goal_of,
    nsight_reports,
    open_task,
    study_of,
    too_small,
    won_back,
)
from tools.source_fault_list import FAULTS

ROUNDS, STEP_SECONDS = 12, 900


class Loss(Stored):
    noun = "planted fault"

    device: str
    sound_over_faulty: Comparison


def history_of(folder: Path) -> ShapeHistory:
    (history,) = histories_by_shape(entries_in(folder)).values()
    return history


def counters(session: Session) -> str:
    best, lab = history_of(session.run.folder).incumbent, session.labs[0]
    assert isinstance(lab, MeasuredLab)
    if not (kept := session.run.folder / f"ncu-{best.id}.txt").exists():
        variant = lab.patched(best.patches).runner.variant(lab.workload, best.config)
        kept.write_text(nsight_reports([(variant, lab.workload)])[0])
    return kept.read_text()


def loss_of(fault: str, folder: Path) -> Loss:
    if not (path := folder / code_of(fault) / "loss.json").exists():
        workload, config, sound, faulty = open_task(fault, path.with_name("kernels"))
        with open_runner(sound) as runner:
            pair = [runner.with_kernel(k).variant(workload, config) for k in (sound, faulty)]
            timing = compare(runner.gpu.time(pair, workload, ROUNDS))
        Loss(device=runner.environment.device, sound_over_faulty=timing).write(path)
    return Loss.read(path)


def attempt(
    fault: str, arm: str, folder: Path, driver: Sequence[str] | Endpoint, steps: int
) -> Attempt:
    home, loss = folder / code_of(fault) / arm, loss_of(fault, folder).sound_over_faulty
    # Ideas are remembered by their kernel's folder, so each arm has its own.
    workload, config, _, faulty = open_task(fault, home / "kernels")
    # The copy starts from the sound kernel's config, and leaves the user's own files alone.
    own = {"FA4OPT_IDEAS": str(home / "ideas"), "FA4OPT_TUNED": str(home / "tuned.json")}
    unknown = dict.fromkeys(("device", "identity", "toolchain", "time"), "")
    start = {"kernel": faulty.reference, "shape": workload.key, "config": config} | unknown
    Store(entries=(Tuned.model_validate(start),)).write(Path(own["FA4OPT_TUNED"]))
    feedback = {"timing": lambda _: "", "counters": counters}.get(arm)
    limits = Limits(steps, STEP_SECONDS, speedup=goal_of(loss.speedup), feedback=feedback)
    request = Request(run := home / "run", [workload], faulty.reference, device="cuda")
    with patch.dict(os.environ, own):
        taken = agent(request, driver, limits).steps
    made = Attempt(
        task=fault,
        arm=arm,
        loss_pct=loss.gain_pct,
        won_back=won_back(history_of(run).result().speedup, loss.speedup),
        rounds=len(taken),
        failed_rounds=sum(bool(each.failure) for each in taken),
    )
    if made.failed_rounds == made.rounds:  # that measures the set-up, and not the model
        raise RunFailed(f"no step of {run} gave an idea. Mend that, delete the folder and resume")
    return made


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs="*")
    parser.add_argument("--endpoint")
    parser.add_argument("--llm")
    parser.add_argument("--tasks", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--steps", type=int, default=6)
    asked = parser.parse_intermixed_args()
    if bool(asked.command) == bool(asked.endpoint) or bool(asked.endpoint) != bool(asked.llm):
        parser.error("give either a command after --, or --endpoint and --llm")
    if asked.steps < 1:
        parser.error("--steps must be at least 1")
    driver, folder = asked.command or Endpoint(asked.endpoint, asked.llm), asked.folder.absolute()
    name, attempts = asked.llm or " ".join(asked.command), []
    for task in dict.fromkeys(asked.tasks):
        if objection := too_small((loss := loss_of(task, folder)).sound_over_faulty):
            print(task, "is left out:", objection, flush=True)
            continue
        for arm in dict.fromkeys(asked.arms):
            attempts.append(attempt(task, arm, folder, driver, asked.steps))
            print(attempts[-1].model_dump_json(), flush=True)
        study_of(attempts, name, loss.device, asked.steps).write(folder / "agent-benchmark.json")


if __name__ == "__main__":
    try:
        main()
    except Fa4optError as error:
        sys.exit(str(error))
