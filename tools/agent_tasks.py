"""The tasks and the scores of the benchmark for agents.

A task is a kernel with one of the planted faults, and no history. It is solved once 80% of the time
that the fault costs is won back. Each task is given once in each arm, with the same budget:

    timing     the source and the verdicts
    counters   those, and Nsight Compute's report on the pipes, the memory and the warps' stalls
    trace      those, and fa4opt's findings, slopes and cycles by line
"""

import hashlib
import re
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from scipy.stats import binomtest

from fa4opt.core.errors import RunFailed
from fa4opt.core.records import Record, Stored
from fa4opt.core.stats import Comparison, margin_of
from fa4opt.device.messages import Variant
from fa4opt.device.tools import find_tool, run_tool
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload, parse_workload
from tools.source_fault_list import FAULTS
from tools.source_faults import planted

GOAL = 0.8
LEAST_LOSS_PCT = 3  # below that, the noise decides whether a task is solved
ARMS = ("timing", "counters", "trace")
SECTIONS = (
    *("SpeedOfLight", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis", "SchedulerStats"),
    *("WarpStateStats", "LaunchStats", "Occupancy"),
)


class Task(NamedTuple):
    workload: Workload
    config: Config
    sound: Kernel
    faulty: Kernel


def code_of(fault: str) -> str:
    """A folder's name reaches the agent, so it must not tell the fault."""
    return hashlib.sha256(fault.encode()).hexdigest()[:8]


def open_task(fault: str, copy: Path) -> Task:
    """Plants it in `copy`, unless that exists."""
    workload = parse_workload(FAULTS[fault].shape)
    sound = Kernel.here(None, [workload])
    if not copy.exists():
        planted(FAULTS[fault], sound, copy)
    faulty = Kernel.named(str(copy / sound.folder.name))
    return Task(workload, config_for(sound, workload), sound, faulty)


def too_small(loss: Comparison) -> str | None:
    if loss.gain_pct >= LEAST_LOSS_PCT and loss.low_pct > 0:
        return None
    return f"it costs only {loss.gain_pct:.1f}% on this card, and perhaps {loss.low_pct:.1f}%"


def goal_of(sound_speedup: float) -> float:
    """Both are over the faulty kernel."""
    return 1 / (1 - GOAL * (1 - 1 / sound_speedup))


def won_back(speedup: float, sound_speedup: float) -> float:
    return round((1 - 1 / speedup) / (1 - 1 / sound_speedup), 4)


def nsight_reports(calls: Sequence[tuple[Variant, Workload]]) -> list[str]:
    """All in one process, since starting one takes longer than the rest."""
    sent = (word for variant, shape in calls for word in (variant.model_dump_json(), shape.key))
    options = ["--clock-control", "none", "--profile-from-start", "off"]
    options += (f"--section={each}" for each in SECTIONS)
    ours = ["--kernel-name", "regex:cutlass"]  # and not PyTorch's, which may clear a buffer
    program = sys.executable, "-m", "tools.agent_tasks"
    output, status = run_tool([find_tool("ncu") or "ncu", *options, *ours, *program, *sent])
    lines = (" ".join(line.split()) for line in (output or "").splitlines() if line.strip(" -"))
    _, *launches = re.split(r"(?m)^(?=.*, Context \d+, Stream )", "\n".join(lines))
    if status or len(launches) != sum(len(variant.stages) for variant, _ in calls):
        raise RunFailed(
            f"Nsight Compute reported {len(launches)} launches: {(output or '')[-300:]}"
        )
    left = iter(launches)
    return ["Nsight Compute's report:\n" + "".join(islice(left, len(v.stages))) for v, _ in calls]


class Attempt(Record):
    task: str
    arm: str
    loss_pct: float
    won_back: float  # as a share of the time that the fault costs
    rounds: int
    failed_rounds: int = 0  # those that gave no idea

    @property
    def solved(self) -> bool:
        return self.won_back >= GOAL


class Arm(Record):
    tasks: int
    solved: int
    solved_interval: tuple[float, float]  # Wilson's, at 95%, of the share
    mean_rounds: float  # a task that is not solved counts with the whole budget
    rounds_margin: float | None  # half of the 95% interval


class Study(Stored):
    noun = "agent benchmark"

    driven_by: str
    device: str
    budget: int  # rounds for each attempt
    arms: dict[str, Arm]
    attempts: tuple[Attempt, ...]


def study_of(attempts: Sequence[Attempt], driven_by: str, device: str, budget: int) -> Study:
    by_arm = {arm: [each for each in attempts if each.arm == arm] for arm in ARMS}
    arms = {name: _arm(own, budget) for name, own in by_arm.items() if own}
    told = {"driven_by": driven_by, "device": device, "budget": budget}
    return Study.model_validate(told | {"arms": arms, "attempts": attempts})


def _arm(attempts: Sequence[Attempt], budget: int) -> Arm:
    solved = sum(each.solved for each in attempts)
    interval = binomtest(solved, len(attempts)).proportion_ci(method="wilson")
    rounds = [each.rounds if each.solved else budget for each in attempts]
    return Arm(
        tasks=len(attempts),
        solved=solved,
        solved_interval=(round(interval.low, 2), round(interval.high, 2)),
        mean_rounds=round(fmean(rounds), 2),
        rounds_margin=round(margin_of(rounds), 2) if len(rounds) > 1 else None,
    )


if __name__ == "__main__":  # under Nsight Compute
    from fa4opt.worker.once import built

    for variant_json, shape in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        built(variant_json, shape, "target")
