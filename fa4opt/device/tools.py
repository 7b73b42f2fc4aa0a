"""Runs a variant under one of NVIDIA's command-line tools."""

import os
import shutil
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE, STDOUT, TimeoutExpired

from fa4opt.core.children import Child, kill_group
from fa4opt.core.errors import KernelFailed
from fa4opt.core.remote import module_command
from fa4opt.device.messages import Variant
from fa4opt.workloads import Workload

TIMEOUT = 180
SANITIZER = "compute-sanitizer"


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")


def launching(*words: str) -> list[str]:
    """The command that calls a function of `fa4opt.worker.once`."""
    return [*module_command("fa4opt.worker.once"), *words]


def run_tool(command: Sequence[str], **environment: str) -> tuple[str | None, int]:
    """Its output and exit status. The output is None if it ran out of time."""
    child = Child(command, env=os.environ | environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    try:
        return child.communicate(timeout=TIMEOUT)[0].decode(errors="replace"), child.returncode
    except TimeoutExpired:
        return None, 0
    finally:
        kill_group(child)


def check_memory(
    variant: Variant, workload: Workload, symbol: str | Sequence[str], **environment: str
) -> str:
    """Raise if the memory checker finds an error in these kernels; else say what it did."""
    if not (tool := find_tool(SANITIZER)):
        return f"{SANITIZER} is not installed"
    command = [tool, "--tool", "memcheck", "--report-api-errors", "no"]
    for name in [symbol] if isinstance(symbol, str) else symbol:
        command += ["--kernel-name", f"kne={name}"]
    command += launching("built", variant.model_dump_json(), workload.key, "hard")
    # Without torch's pooling, a step past a tensor is a step past an allocation.
    environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return read_memcheck(*run_tool(command, **environment))


def read_memcheck(output: str | None, status: int = 0) -> str:
    """`status` is the exit status of the checker, which passes on that of its program."""
    if output is None:
        raise KernelFailed("hung", f"{SANITIZER} did not finish in {TIMEOUT} s")
    report = [line.strip("= ") for line in output.splitlines() if line.startswith("=========")]
    faulted = any(line.startswith("at ") for line in report)  # a fault may be an unsupported access
    if not faulted and any("not supported" in line for line in report):
        return f"{SANITIZER} does not support this device"
    if "ERROR SUMMARY: 0 errors" in report and not any(line.startswith("Error") for line in report):
        if status:  # the program stopped early, so the checker did not see every launch
            said = [line for line in output.splitlines() if not line.startswith("=========")]
            last = f": {said[-1][:300]}" if said else ""
            raise KernelFailed("crashed", f"under memcheck, it ended with status {status}{last}")
        return "memcheck found no error"
    first = "; ".join(line for line in report[1:4] if line) or output.strip()[-200:]
    raise KernelFailed("incorrect", f"memcheck: {first[:400]}")
