"""Draws docs/fp8.svg from experiments/fp8/tradeoff.json: python tools/fp8_chart.py"""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

ROOT = Path(__file__).parent.parent
TITLES = {"random": "Normal random inputs", "model": "SmolLM2-135M-Instruct"}
PEERS = {"fa3": "FA3 from its source", "vllm": "vLLM's FA3", "flashinfer": "FlashInfer"}
LABELS = PEERS | {"fa4opt": "fa4opt in FP8", "bf16": "fa4opt in bf16"}
COLOURS = ("#0072b2", "#000000", "#56b4e9", "#cc79a7", "#009e73", "#e69f00", "#999999", "#d55e00")


def main() -> None:
    study = json.loads((ROOT / "experiments" / "fp8" / "tradeoff.json").read_text())
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    for axes, (inputs, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        plain, rotated = (row for row in study["rows"] if row["inputs"] == inputs)
        for name, colour in zip(plain["tflops"], COLOURS, strict=False):
            style = {"color": colour, "marker": "s" if name in PEERS else "o", "linestyle": ""}
            label = LABELS.get(name, f"fa4opt, {name}")
            axes.plot(plain["tflops"][name], plain["error"][name], label=label, **style)
            if name != "bf16":
                axes.plot(rotated["tflops"][name], rotated["error"][name], mfc="none", **style)
        axes.plot([], [], "o", color="#555555", mfc="none", label="hollow: with the rotation")
        axes.set_title(f"{title}\n{plain['shape']}", fontsize=10)
        axes.set(xlabel=f"TFLOPS on an {study['device']}", ylabel="Error against float64")
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
        fontsize=9,
    )
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fp8"}):
        figure.savefig(ROOT / "docs" / "fp8.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
