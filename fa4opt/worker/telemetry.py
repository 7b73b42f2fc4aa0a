"""Clocks, power, energy and throttle reasons from NVML. They are only ever read."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import median

import pynvml
import torch

from fa4opt.core.stats import Telemetry

_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "hardware thermal"}
_REASONS |= {0x80: "power brake"}
Reading = tuple[float, int | None]  # seconds, and millijoules


class Monitor:
    """Measuring works without NVML; there is then nothing to report."""

    def __init__(self) -> None:
        self.driver, self._card = "unknown", None
        self._readings: list[tuple[int, int, int]] = []
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self.driver = pynvml.nvmlSystemGetDriverVersion()
            uuid = torch.cuda.get_device_properties(0).uuid
            self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def read(self) -> None:
        if self._card is not None:
            with suppress(pynvml.NVMLError):
                mhz = pynvml.nvmlDeviceGetClockInfo(self._card, pynvml.NVML_CLOCK_SM)
                milliwatts = pynvml.nvmlDeviceGetPowerUsage(self._card)
                reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._card)
                self._readings.append((mhz, milliwatts, reasons))

    def millijoules(self) -> int | None:
        """The card's energy counter, which moves in steps."""
        if self._card is not None:
            with suppress(pynvml.NVMLError):
                return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._card))
        return None

    def _other_processes(self) -> int:
        # Process ids differ inside a container, so this process is only known to be one of them.
        with suppress(pynvml.NVMLError):
            return max(0, len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)) - 1)
        return 0

    def take(self) -> Telemetry | None:
        """Summarize the readings since the last call."""
        readings, self._readings = self._readings, []
        if not readings:
            return None
        mhz, milliwatts, masks = zip(*readings, strict=True)
        return Telemetry(
            sm_mhz=median(mhz),
            watts=round(median(milliwatts) / 1000),
            throttle_reasons=tuple(
                name for bit, name in _REASONS.items() if any(mask & bit for mask in masks)
            ),
            other_processes=self._other_processes(),
        )


def mean_watts(readings: Sequence[Reading]) -> float | None:
    """Between the energy counter's first step and its last. A reading between steps is stale."""
    known = [(seconds, count) for seconds, count in readings if count is not None]
    steps = [later for earlier, later in pairwise(known) if later[1] != earlier[1]]
    if len(steps) < 3:
        return None
    (start, before), (end, after) = steps[0], steps[-1]
    return (after - before) / 1000 / (end - start)
