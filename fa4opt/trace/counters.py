"""Utilization from the hardware's counters, through Nsight Compute."""

import csv
from collections.abc import Mapping

from fa4opt.device.messages import Variant
from fa4opt.device.tools import TIMEOUT, find_tool, launching, run_tool
from fa4opt.trace.model import Counters
from fa4opt.workloads import Workload

METRICS = {
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "exp2": "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed",
    "L2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}
DRAM_BYTES = {"read": "dram__bytes_read.sum", "written": "dram__bytes_write.sum"}


def read_counters(variant: Variant, workload: Workload | None = None) -> Counters:
    """Profile one launch of the kernel without probes, at the clocks that the card has. With no
    workload, the launch is one that was captured from a program."""
    return _profile(variant, workload, METRICS)


def read_dram_bytes(variant: Variant) -> int | None:
    """What a captured launch moves to and from memory when it follows itself, as it is timed."""
    found = _profile(variant, None, DRAM_BYTES, "--cache-control", "none", "--print-units", "base")
    return None if found.missing else round(sum(found.percent_of_peak.values()))


def _profile(
    variant: Variant, workload: Workload | None, metrics: Mapping[str, str], *more: str
) -> Counters:
    if not (ncu := find_tool("ncu")):
        return Counters(missing="Nsight Compute (ncu) is not on PATH; the CUDA toolkit has it")
    options = ["--csv", "--clock-control", "none", "--profile-from-start", "off", *more]
    sent = variant.model_dump_json()
    words = ("built", sent, workload.key, "target") if workload else ("captured", sent)
    output, _ = run_tool(
        [ncu, *options, "--metrics", ",".join(metrics.values()), *launching(*words)]
    )
    if output is None:
        return Counters(missing=f"Nsight Compute did not finish in {TIMEOUT} s")
    return parse_report(output, metrics)


def parse_report(output: str, metrics: Mapping[str, str] = METRICS) -> Counters:
    if "ERR_NVGPUCTRPERM" in output:
        return Counters(
            missing="this user may not read the GPU's counters (ERR_NVGPUCTRPERM). Run as root, "
            "or have the driver loaded with NVreg_RestrictProfilingToAdminUsers=0"
        )
    lines = output.splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    values = {
        row.get("Metric Name"): (row.get("Metric Value") or "").replace(",", "") for row in rows
    }
    found = {
        name: float(values[metric])
        for name, metric in metrics.items()
        if values.get(metric, "").replace(".", "", 1).isdigit()
    }
    if found:
        return Counters(percent_of_peak=found)
    complaint = next((line for line in lines if "ERROR" in line), lines[-1] if lines else "nothing")
    return Counters(missing=f"Nsight Compute gave no counters; it said: {complaint.strip()[:200]}")
