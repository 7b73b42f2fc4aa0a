"""The benchmark for agents that work away from the GPU: a round's patches are judged in one batch.

python -m tools.agent_rounds counters FOLDER --tasks NAME ...    # these two need a GPU
python -m tools.agent_rounds trace FOLDER --tasks NAME ...
python -m tools.agent_rounds ask FOLDER       # lists a new folder for each unsolved attempt
python -m tools.agent_rounds gate FOLDER      # these two need a GPU
python -m tools.agent_rounds time FOLDER
python -m tools.agent_rounds score FOLDER --llm NAME

Give each folder that `ask` lists to a model that has seen no other. agent_tasks.py describes the
tasks and the arms. Every verb resumes, and the result is FOLDER/agent-benchmark.json.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fa4opt.agent import readings
from fa4opt.agent.change import newly_unpaired
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.records import Stored
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.choice import open_runner
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.patches.races import new_race
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import path_of, write_diff, write_files
from fa4opt.knobs import spell_config
from fa4opt.trace import whatif
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.probing import built_subject
from fa4opt.trace.record import Options, record_subject
from fa4opt.trace.summary import summarize
from tools.agent_tasks import (
    ARMS,
    GOAL,
    Attempt,
    Task,
    code_of,
    goal_of,
    nsight_reports,
    open_task,
    study_of,
    too_small,
    won_back,
)
from tools.source_fault_list import FAULTS

ROUNDS = 6  # of timing
PROFILED_AT_ONCE = 5
TRACING = Options(max_events=30_000, alignments=1, rounds=0, whatif=whatif.BRIEF)
PROMPT = """\
You are making an attention kernel faster. It is written in CuTe DSL and runs on an {device}.
Its source is under kernels/, beside this file, and its entry is in {home}/.

The workload is {shape}, and the knobs are fixed at {config}.
It takes {ms:.4g} ms. A change of a few lines can make it at least {goal:.1f}% faster.

Edit the files in place, and then write your reason, in a sentence or two, to answer.txt. You cannot
compile or run anything. A judge will build your source, check its output and time it.
"""


class Prepared(Stored):
    noun = "task"

    fault: str
    digest: str  # of the faulty kernel
    device: str
    shape: str
    config: str
    home: str
    files: dict[str, str]
    sound_over_faulty: Comparison


class Verdict(Stored):
    noun = "verdict"

    failure: str | None = None
    gain_pct: float | None = None  # None until it has been timed
    won_back: float = 0


@contextmanager
def opened(faults: Sequence[str], jobs: int) -> Iterator[tuple[GpuRunner, dict[str, Task]]]:
    with tempfile.TemporaryDirectory() as copies:
        tasks = {each: open_task(each, Path(copies, code_of(each), "kernels")) for each in faults}
        with open_runner(tasks[faults[0]].sound, jobs=jobs) as runner:
            for task in tasks.values():
                for kernel in (task.faulty, task.sound):
                    runner.builder.submit(kernel, task.workload, task.config)
            yield runner, tasks


def counters(folder: Path, runner: GpuRunner, tasks: dict[str, Task]) -> None:
    paths = {folder / "tasks" / code_of(fault) / "counters.txt": t for fault, t in tasks.items()}
    while batch := [path for path in paths if not path.exists()][:PROFILED_AT_ONCE]:
        own = [paths[path] for path in batch]
        calls = [(runner.with_kernel(t.faulty).variant(*t[:2]), t.workload) for t in own]
        for path, report in zip(batch, nsight_reports(calls), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(report)
            print(path, flush=True)


def trace(folder: Path, runner: GpuRunner, fault: str, task: Task) -> None:
    """Also measures what the fault costs."""
    home, (workload, config, sound, faulty) = folder / "tasks" / code_of(fault), task
    if (home / "task.json").exists():
        return
    pair = [runner.with_kernel(each).variant(workload, config) for each in (sound, faulty)]
    loss = compare(runner.gpu.time(pair, workload, ROUNDS + 1, "short").undisturbed(ROUNDS))
    if objection := too_small(loss):
        raise RunFailed(objection)
    made = record_subject(built_subject(runner.with_kernel(faulty), workload, config), TRACING)
    home.mkdir(parents=True, exist_ok=True)
    save_trace(made, home / "trace.fa4trace")
    Prepared(
        fault=fault,
        digest=faulty.digest,
        device=runner.environment.device,
        shape=workload.key,
        config=spell_config(config),
        home=(sources := Sources(home, faulty)).home,
        files=sources.files(),
        sound_over_faulty=loss,
    ).write(home / "task.json")


def prepared(folder: Path) -> dict[str, Prepared]:
    return {
        each.fault: each for each in map(Prepared.read, sorted(folder.glob("tasks/*/task.json")))
    }


def rounds_of(folder: Path, fault: str, arm: str = "*") -> list[Path]:
    return sorted(folder.glob(f"attempts/{code_of(fault)}-{arm}-*"))


def verdict_of(turn: Path) -> Verdict | None:
    return Verdict.read(path) if (path := turn / "verdict.json").exists() else None


def is_judged(verdict: Verdict | None) -> bool:
    return bool(verdict and (verdict.failure or verdict.gain_pct is not None))


def patch_of(turn: Path, task: Prepared) -> str:
    edited = {name: (turn / path_of(name, task.home)).read_text() for name in task.files}
    return write_diff(task.files, edited, task.home)


def feedback(home: Path, arm: str) -> Iterator[str]:
    if arm == "counters":
        yield (home / "counters.txt").read_text()
    if arm == "trace":
        summary = summarize(made := load_trace(home / "trace.fa4trace"))
        assert summary.whatif
        yield "A trace from inside the kernel, and its findings:"
        yield from (*readings.steps(summary), "", *readings.slopes(summary.whatif), "")
        yield from readings.source_lines(made, summary)


def ask(folder: Path) -> None:
    for fault, task in prepared(folder).items():
        loss, code = task.sound_over_faulty, code_of(fault)
        facts = {"ms": loss.ms * loss.speedup, "goal": 100 * (goal_of(loss.speedup) - 1)}
        for arm in ARMS:
            earlier = {turn: verdict_of(turn) for turn in rounds_of(folder, fault, arm)}
            verdicts = [each for each in earlier.values() if each and is_judged(each)]
            if len(verdicts) < len(earlier) or any(each.won_back >= GOAL for each in verdicts):
                continue
            if arm == "counters" and not (folder / "tasks" / code / "counters.txt").exists():
                continue
            lines = [PROMPT.format(**dict(task), **facts), *feedback(folder / "tasks" / code, arm)]
            for turn, verdict in zip(earlier, verdicts, strict=True):
                said = verdict.failure or f"it gained {verdict.gain_pct:+.1f}%"
                lines += ["", f"This was tried, and taken out again; {said}:", patch_of(turn, task)]
            turn = folder / "attempts" / f"{code}-{arm}-{len(earlier) + 1}"
            write_files(task.files, turn / task.home)
            (turn / "prompt.txt").write_text("\n".join(lines) + "\n")
            print(turn)


def gate(folder: Path, runner: GpuRunner, fault: str, task: Task) -> None:
    workload, config, sound, faulty = task
    before, kept = runner.with_kernel(faulty), prepared(folder)[fault]
    if kept.digest != faulty.digest:
        raise RunFailed("the kernel has changed since the task was made")
    failures: dict[str, str | None] = {runner.with_kernel(sound).identity(workload, config): None}

    def failure_of(after: GpuRunner) -> str | None:
        builds = (each.builder.build(each.kernel, workload, config) for each in (before, after))
        if faults := newly_unpaired(*builds):
            return f"it may hang: {faults[0].detail}"
        if (identity := after.identity(workload, config)) not in failures:
            raced = new_race((before, config), (after, config), workload).failure
            failures[identity] = (
                str(raced) if raced else after.gate(workload, config, False).failure
            )
        return failures[identity]

    for turn in rounds_of(folder, fault):
        if (turn / "answer.txt").exists() and not verdict_of(turn):
            try:
                with ExitStack() as stack:
                    failure = failure_of(patched(stack, before, patch_of(turn, kept)))
            except (BadInput, KernelFailed) as error:
                failure = f"it failed: {error}"
            Verdict(failure=failure).write(turn / "verdict.json")


def patched(stack: ExitStack, runner: GpuRunner, patch: str) -> GpuRunner:
    if not patch:
        raise BadInput("it changes nothing")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    sources = stack.enter_context(Sources(folder, runner.kernel))
    return runner.with_kernel(sources.kernel((sources.store(patch),)))


def time(folder: Path, runner: GpuRunner, fault: str, task: Task) -> None:
    """Beside the faulty and the sound kernel. Those with one identity share their times."""
    workload, config, sound, faulty = task
    gated = [t for t in rounds_of(folder, fault) if (v := verdict_of(t)) and not is_judged(v)]
    runners, kept = [runner.with_kernel(each) for each in (faulty, sound)], prepared(folder)[fault]
    if not gated:
        return
    with ExitStack() as stack:
        runners += [patched(stack, runners[0], patch_of(turn, kept)) for turn in gated]
        identities = [each.identity(workload, config) for each in runners]
        distinct = list(dict.fromkeys(identities))
        variants = [runners[identities.index(e)].variant(workload, config) for e in distinct]
        timings = runner.gpu.time(variants, workload, ROUNDS + 1, "short").undisturbed(ROUNDS)
    _, loss, *gains = (compare(timings, distinct.index(each), 0) for each in identities)
    for turn, gain in zip(gated, gains, strict=True):
        share = won_back(gain.speedup, loss.speedup)
        Verdict(gain_pct=gain.gain_pct, won_back=share).write(turn / "verdict.json")


def score(folder: Path, llm: str) -> None:
    attempts, tasks = [], prepared(folder)
    for fault, task in tasks.items():
        for arm in ARMS:
            verdicts = map(verdict_of, rounds_of(folder, fault, arm))
            if shares := [each.won_back for each in verdicts if each and is_judged(each)]:
                told = {"task": fault, "arm": arm, "loss_pct": task.sound_over_faulty.gain_pct}
                attempts.append(
                    Attempt.model_validate(told | {"won_back": max(shares), "rounds": len(shares)})
                )
    budgets = {each.rounds for each in attempts if not each.solved}
    budget = max((each.rounds for each in attempts), default=0)
    if len(attempts) < len(ARMS) * len(tasks) or budgets - {budget}:
        raise SystemExit("the budgets are not equal: some attempts have a round yet to be judged")
    study = study_of(attempts, llm, ", ".join({each.device for each in tasks.values()}), budget)
    study.write(folder / "agent-benchmark.json")
    print(study.model_dump_json(include={"arms"}, indent=1))


def main() -> None:
    on_gpu = {each.__name__: each for each in (trace, gate, time)}
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=("counters", *on_gpu, "ask", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=FAULTS, help="by default, those in FOLDER")
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--llm", default="a model")
    asked = parser.parse_args()
    if not (faults := asked.tasks or list(prepared(asked.folder))):
        parser.error("FOLDER has no tasks yet; give --tasks")
    if asked.verb in ("ask", "score"):
        return ask(asked.folder) if asked.verb == "ask" else score(asked.folder, asked.llm)
    with opened(faults, asked.jobs) as (runner, tasks):
        if asked.verb == "counters":
            return counters(asked.folder, runner, tasks)
        for fault, task in tasks.items():
            try:
                on_gpu[asked.verb](asked.folder, runner, fault, task)
                print(fault, "done", flush=True)
            except (BadInput, RunFailed) as error:
                print(fault, error, flush=True)


if __name__ == "__main__":
    main()
