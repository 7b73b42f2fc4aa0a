"""Plants faults in the kernels' source, and tests whether findings and diffs name their lines.

python -m tools.source_faults build FOLDER [--only NAME ...] [--jobs N]
python -m tools.source_faults record FOLDER     # needs a GPU; traces the faults that are built
python -m tools.source_faults score FOLDER      # writes experiments/source-faults.json
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path

from pydantic_core import to_json

from fa4opt.build.builder import Builder, cached_artifact
from fa4opt.commands.arguments import config_of
from fa4opt.core.errors import Fa4optError
from fa4opt.core.folders import COPIES_MARK
from fa4opt.core.paths import bundled
from fa4opt.core.stats import compare
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.trace.file import SUFFIX, save_trace
from fa4opt.trace.model import Trace
from fa4opt.trace.probing import Subject, built_subject
from fa4opt.trace.record import Options, record_subject
from fa4opt.workloads import Workload, parse_workload
from tools.source_fault_list import FAULTS, Fault
from tools.source_fault_scores import report

ROUNDS = 5
AT_ONCE = 8  # faults that one process takes
OPTIONS = Options(max_events=40_000, alignments=1, rounds=0, buffer_bytes=12 * 2**20)


def edited(fault: Fault) -> dict[str, str]:
    files: dict[str, str] = {}
    for file, old, new in fault.edits:
        text = files.get(file) or (bundled("kernels") / file).read_text()
        if text.count(old) != 1:
            raise ValueError(f"{file} has {old!r} {text.count(old)} times")
        files[file] = text.replace(old, new)
    return files


def planted(fault: Fault, sound: Kernel, root: Path) -> Kernel:
    shutil.copytree(bundled("kernels"), root, ignore=shutil.ignore_patterns("__pycache__"))
    (root / COPIES_MARK).touch()
    for file, text in edited(fault).items():
        (root / file).write_text(text)
    return Kernel.named(str(root / sound.folder.name))


def variants(names: Sequence[str], copies: Path) -> tuple[Workload, Config, dict[str, Kernel]]:
    """Of faults on one shape. The sound kernel comes first, under the shape's name."""
    workload = parse_workload(shape := FAULTS[names[0]].shape)
    kernels = {shape: (sound := Kernel.here(None, [workload]))}
    for name in names:
        try:
            kernels[name] = planted(FAULTS[name], sound, copies / name)
        except ValueError as error:
            print(name, error, flush=True)
    return workload, config_of(sound, workload, None, ()), kernels


def build(names: Sequence[str], folder: Path, first: bool) -> None:
    with tempfile.TemporaryDirectory() as copies:
        workload, config, kernels = variants(names, Path(copies))
        with Builder(next(iter(kernels.values())).arch, 1) as builder:
            for name, kernel in kernels.items():
                try:
                    made = builder.build(kernel, workload, config)
                    print(name, made.manifest.code_sha256[:8], made.cubin, flush=True)
                except Fa4optError as error:
                    print(name, error, flush=True)


def record(names: Sequence[str], folder: Path, first: bool) -> None:
    """Times the faults that are built against the sound kernel, and traces them."""
    with tempfile.TemporaryDirectory() as copies:
        workload, config, kernels = variants(names, Path(copies))
        kernels = {n: k for n, k in kernels.items() if cached_artifact(k, workload, config)}
        with open_runner(next(iter(kernels.values()))) as runner:
            runners = {name: runner.with_kernel(kernel) for name, kernel in kernels.items()}
            plain = [each.variant(workload, config) for each in runners.values()]
            timings = runner.gpu.time(plain, workload, ROUNDS + 1, "short").undisturbed(ROUNDS)
            same = runner.gpu.same_outputs(plain, plain[0], workload)
            traced = [*runners][0 if first else 1 :]
            subjects = [built_subject(runners[name], workload, config) for name in traced]
            for name, trace in zip(traced, trace_each(subjects), strict=True):
                save_trace(trace, folder / f"{name}{SUFFIX}")
                timing = compare(timings, 0, index := [*runners].index(name))
                lines = changed_lines(FAULTS[name]) if index else {}
                facts = {"timing": timing, "same_output": same[index], "lines": lines}
                (folder / f"{name}.json").write_bytes(to_json(facts))
                print(name, timing.gain_pct, same[index], flush=True)


def trace_each(subjects: Sequence[Subject]) -> Iterable[Trace]:
    return (record_subject(each, OPTIONS) for each in subjects)


def changed_lines(fault: Fault) -> dict[str, list[int]]:
    """By file: the lines of the faulty source that are new, or that follow one that was removed."""
    found = {}
    for file, text in edited(fault).items():
        sound = (bundled("kernels") / file).read_text()
        edits = SequenceMatcher(None, sound.splitlines(), text.splitlines(), False).get_opcodes()
        spans = (range(a, max(a + 1, b)) for how, _, _, a, b in edits if how != "equal")
        found[file] = [number + 1 for span in spans for number in span]
    return found


def main(verb: str, folder: Path, only: Sequence[str], jobs: int) -> None:
    if verb == "score":
        scores = report(folder)
        (bundled("experiments") / "source-faults.json").write_bytes(
            to_json(scores, indent=1) + b"\n"
        )
        print(to_json(scores["summary"], indent=1).decode())
        return
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs) as processes:
        started = []
        for shape in dict.fromkeys(FAULTS[name].shape for name in only):
            names = [name for name in only if FAULTS[name].shape == shape]
            for at in range(0, len(names), AT_ONCE):
                work = {"build": build, "record": record}[verb]
                started.append(processes.submit(work, names[at : at + AT_ONCE], folder, not at))
        for each in started:
            if error := each.exception():
                print(repr(error), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=("build", "record", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--jobs", type=int, default=1, help="more than one disturb the timings")
    main(**vars(parser.parse_args()))
