"""Draws docs/core.svg from experiments/bench/core.json: python tools/chart.py"""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from fa4opt.commands.benchmarking import OURS, Bench
from fa4opt.workloads import parse_workload
from fa4opt.workloads.suites import CORE_SUITE

ROOT = Path(__file__).parent.parent
BARS = {OURS: ("fa4opt", "#0072b2"), "fa3": ("FA3", "#009e73")}
BARS |= {"upstream": ("flash-attn-4", "#e69f00"), "cudnn": ("cuDNN", "#999999")}
HEIGHT = 0.21


def main() -> None:
    bench = Bench.read(ROOT / "experiments" / "bench" / "core.json")
    names = {parse_workload(shape).key: shape for shape in CORE_SUITE}
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    axes = figure.subplots()
    for turn, (name, (label, colour)) in enumerate(BARS.items()):
        places = [row + (turn - (len(BARS) - 1) / 2) * HEIGHT for row in range(len(bench.rows))]
        rates = [row.tflops[name] or 0 for row in bench.rows]
        bars = axes.barh(places, rates, HEIGHT, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
    axes.set_yticks(range(len(bench.rows)), [names[row.shape] for row in bench.rows])
    axes.set(xlabel=f"TFLOPS on an {bench.device}, bf16", ylim=(len(bench.rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "core"}):
        figure.savefig(ROOT / "docs" / "core.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
