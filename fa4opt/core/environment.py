"""What a measurement was made on, and whether a GPU should be there at all."""

import math
import os
from pathlib import Path
from typing import Protocol

from fa4opt.core.cards import ARCHS, MEMORY_RATES
from fa4opt.core.errors import RunFailed
from fa4opt.core.records import Record

DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/proc/driver/nvidia"), Path("/dev/dxg"))


class Environment(Record):
    device: str
    arch: str
    sms: int
    driver: str
    torch: str
    toolchain: str
    fa4opt: str


def arch_of(major: int, minor: int) -> str:
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def peak_flops(environment: Environment, dtype: str = "bf16") -> float:
    """What the tensor cores can do, at the highest clock of any such card. FP8 doubles it."""
    arch = ARCHS.get(environment.arch)
    if not (arch and arch.sm_flops_per_cycle and arch.highest_hz):
        return math.inf
    return (
        environment.sms * arch.sm_flops_per_cycle * arch.highest_hz * (2 if dtype == "fp8" else 1)
    )


def peak_cache_bytes(environment: Environment) -> float:
    """The most that any such card can read of cold KV caches in a second."""
    arch = ARCHS.get(environment.arch)
    return (arch and arch.cache_bytes_per_s) or math.inf


def peak_bytes(environment: Environment) -> float | None:
    """What the card's memory can move in a second, if that is known."""
    return next((rate for name, rate in MEMORY_RATES.items() if name in environment.device), None)


class _Targeted(Protocol):
    """A kernel's `KernelInfo`, as far as it is needed here."""

    @property
    def name(self) -> str: ...

    @property
    def archs(self) -> tuple[str, ...]: ...


def require_arch(kernel: _Targeted, device: str, arch: str) -> None:
    if arch not in kernel.archs:
        raise RunFailed(
            f"the {kernel.name} kernel runs on {', '.join(kernel.archs)}, "
            f"and this GPU is an {device} ({arch})"
        )


def sign_of_gpu() -> str | None:
    """Why a GPU is expected here, if one is. Recordings must never hide a broken set-up."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").strip() not in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES is set"
    if os.environ.get("SLURM_JOB_ID"):
        return "this is a Slurm job"
    if any(path.exists() for path in DRIVER_FILES):
        return "an NVIDIA driver is installed"
    return None


def local_arch() -> str | None:
    return local_card()[1]


def local_card() -> tuple[str, str] | tuple[None, None]:
    """The first visible GPU's name and architecture, which NVML gives with no CUDA context."""
    if not sign_of_gpu():
        return None, None
    import pynvml

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    try:
        pynvml.nvmlInit()
        if first.isdecimal():
            card = pynvml.nvmlDeviceGetHandleByIndex(int(first))
        else:
            card = pynvml.nvmlDeviceGetHandleByUUID(first)
        arch = arch_of(*pynvml.nvmlDeviceGetCudaComputeCapability(card))
        return pynvml.nvmlDeviceGetName(card), arch
    except pynvml.NVMLError:
        return None, None
