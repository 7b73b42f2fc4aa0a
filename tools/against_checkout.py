"""Times this checkout's kernels against another checkout's, which take turns on one card.

    python tools/against_checkout.py OTHER OUT.json serving model

It is for changes that `fa4opt verify` cannot span, because each kernel needs its own fa4opt.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent.parent
TURNS, ROUNDS = (0, 1, 1, 0), 5


def serve(names: list[str]) -> None:
    """Says what it can time, and then times each shape that it is sent."""
    from fa4opt.device.choice import open_runner
    from fa4opt.kernel import kernel_for
    from fa4opt.runtime.tuned import config_for
    from fa4opt.workloads.lists import read_mix

    workloads = read_mix([], [Path(name) for name in names]).workloads
    kernels = {each: kernel_for([each], "sm_90a") for each in workloads}
    with open_runner(kernels[workloads[0]]) as runner:
        ours = {w.key: (runner.with_kernel(k), w, config_for(k, w)) for w, k in kernels.items()}
        for own, workload, config in ours.values():
            runner.builder.submit(own.kernel, workload, config)
        identities = {key: own.identity(w, config) for key, (own, w, config) in ours.items()}
        print(json.dumps([runner.environment.device, identities]), flush=True)
        for line in sys.stdin:
            own, workload, config = ours[line.strip()]
            (ms,) = own.gpu.time([own.variant(workload, config)], workload, ROUNDS).ms
            print(json.dumps([round(1000 * each, 2) for each in ms]), flush=True)


def start(checkout: Path, names: list[str]) -> Any:
    paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, __file__, "--serve", *names],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("shapes", nargs="+", help="suites, or files of shapes")
    options, rows = parser.parse_args(), []
    with start(options.other, options.shapes) as other, start(HERE, options.shapes) as this:
        (device, theirs), (_, ours) = (json.loads(each.stdout.readline()) for each in (other, this))
        for shape in (each for each in ours if ours[each] != theirs[each]):
            us: tuple[list[float], ...] = [], []
            for side in TURNS:
                print(shape, file=(server := (other, this)[side]).stdin, flush=True)
                us[side].extend(json.loads(server.stdout.readline()))
            print(f"{shape}: {100 * (median(us[1]) / median(us[0]) - 1):+.2f}% time", flush=True)
            row = {"shape": shape, "other": theirs[shape], "identity": ours[shape]}
            rows.append(row | {"other_us": us[0], "us": us[1]})
    options.out.write_text(json.dumps({"device": device, "rows": rows}) + "\n")


if __name__ == "__main__":
    serve(sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
