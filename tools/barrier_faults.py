"""Deletes each wait and release from the dense kernel's roles in turn, and says whether the check
of the barrier protocol notices. That needs no GPU, and compiles about 50 variants. With --race,
each fault that it misses is also run with bounded waits: under random delays, and without them.

python tools/barrier_faults.py [--race] [--only WORD ...]
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fa4opt.agent.change import unpaired_in
from fa4opt.build.builder import Builder
from fa4opt.device.choice import open_runner
from fa4opt.judge.patches.races import race_test
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import write_diff
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.workloads import parse_workload

SHAPE = "b2s4096d64"
FILES = ("roles.py", "chain.py", "../lib/main_loop.py", "../lib/steps.py", "../lib/paced.py")
STATEMENT = re.compile(
    r"(?<= )(?:self\.)?(?:steps\.)?(?:[qkv]|turn)"
    r"\.(?:acquire|wait|release|start|take|give|outlast|pass_on)\(.*"
)
LATER_STEPS_TOO = "if first or not self.plan.q_in_registers:"
OVERRIDDEN = "self.q.release(when=block == 0)"  # the dense kernel does not compile it
USUAL: Config = {"overlap": True, "pingpong": True, "persistence": "dynamic", "cluster": 2}
PACED: Config = {"lazy_max": True, "rescale_threshold": 8, "paced_exps": 4, "late_turn": True}
# What it takes for a function to be compiled.
NEEDS: dict[str, Config] = {
    "def ": {},
    "def lazy_step": {"lazy_max": True, "rescale_threshold": 8, "late_turn": True},
    "def start_lazily": {"lazy_max": True, "rescale_threshold": 8},
    "def _wait_for_pv": PACED,
    "def serial_step": {"overlap": False},
    "def take": {"strips": True},
    "def skip_block": {"strips": True},
}


def cuts(line: str) -> Iterator[tuple[str, str]]:
    """What is deleted, and what is left of the line. `pass_on` is a wait and then a release."""
    if line.strip() == LATER_STEPS_TOO:
        yield "Q's release in the main loop", line.replace(LATER_STEPS_TOO, "if first:")
    if not STATEMENT.search(line) or line.strip() == OVERRIDDEN:
        return
    if "pass_on" not in line:
        yield line.strip(), STATEMENT.sub("pass", line)
        return
    pair = ("take", "give") if "turn" in line else ("wait", "release")
    for gone, kept in (pair, pair[::-1]):
        yield line.strip().replace("pass_on", gone), line.replace("pass_on", kept)


def faults(sources: Sources) -> Iterator[tuple[str, str, Config]]:
    """Each one's name, its patch, and a config under which its line is compiled."""
    files = sources.files()
    for name in FILES:
        lines, turned = files[name].split("\n"), NEEDS["def "]
        usual = sources.original.info.plain | USUAL | {"chain_tiles": name == "chain.py"}
        for index, line in enumerate(lines):
            for start, needed in NEEDS.items():
                if line.strip().startswith(start):
                    turned = needed
            for what, left in cuts(line):
                cut = "\n".join([*lines[:index], left, *lines[index + 1 :]])
                patch = write_diff(files, files | {name: cut}, sources.home)
                yield f"{name}:{index + 1} {what}", patch, usual | turned


def main(race: bool, only: Sequence[str]) -> None:
    kernel, workload = Kernel.named("hopper"), parse_workload(SHAPE)
    with ExitStack() as stack:
        sources = stack.enter_context(
            Sources(Path(stack.enter_context(TemporaryDirectory())), kernel)
        )
        runner = stack.enter_context(open_runner(kernel)) if race else None
        builder = runner.builder if runner else stack.enter_context(Builder(kernel.arch))
        for name, patch, config in faults(sources):
            if only and not any(word in name for word in only):
                continue
            patched = sources.kernel((sources.store(patch),))
            built = builder.build(patched, workload, config)
            found = [f"{each.fault} ({each.wait})" for each in unpaired_in(built) or ()]
            print(f"{name}:", ", ".join(found) or "NOT CAUGHT", flush=True)
            for pauses in (True, False) if runner and not found else ():
                assert runner
                note, failure = race_test(runner.with_kernel(patched), workload, config, pauses)
                how = "with" if pauses else "without"
                print(f"  {how} delays:", failure or f"NOT CAUGHT; {note}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--race", action="store_true")
    parser.add_argument("--only", nargs="+", default=[], help="words of the faults' names")
    main(**vars(parser.parse_args()))
