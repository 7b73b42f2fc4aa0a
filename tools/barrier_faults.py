"""Deletes each wait and release from the dense kernel's roles in turn, and says whether the check
of the barrier protocol notices. Needs no GPU, and compiles about 50 variants.

python tools/barrier_faults.py
"""

import re
import tempfile
from pathlib import Path

from fa4opt.agent.change import unpaired_in
from fa4opt.build.builder import Builder
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import write_diff
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.workloads import parse_workload

FILES = ("roles.py", "chain.py", "../lib/main_loop.py", "../lib/steps.py", "../lib/paced.py")
STATEMENT = re.compile(
    r"(?<= )(?:self\.)?(?:steps\.)?(?:[qkv]|turn)"
    r"\.(?:acquire|wait|release|start|take|give|outlast|pass_on)\(.*"
)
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


def main() -> None:
    kernel, workload = Kernel.named("hopper"), parse_workload("b8s8192d64")
    with (
        tempfile.TemporaryDirectory() as folder,
        Sources(Path(folder), kernel) as sources,
        Builder(kernel.arch) as builder,
    ):
        files = sources.files()
        for name in FILES:
            lines, turned = files[name].split("\n"), NEEDS["def "]
            usual = kernel.info.plain | USUAL | {"chain_tiles": name == "chain.py"}
            for index, line in enumerate(lines):
                for start, needed in NEEDS.items():
                    if line.strip().startswith(start):
                        turned = needed
                if not STATEMENT.search(line):
                    continue
                cut = [*lines[:index], STATEMENT.sub("pass", line), *lines[index + 1 :]]
                patch = write_diff(files, files | {name: "\n".join(cut)}, sources.home)
                patched = sources.kernel((sources.store(patch),))
                built = builder.build(patched, workload, usual | turned)
                faults = [f"{each.fault} ({each.wait})" for each in unpaired_in(built) or ()]
                print(f"{name}:{index + 1} {line.strip()}:", ", ".join(faults) or "NOT CAUGHT")


if __name__ == "__main__":
    main()
