"""A GPU's clocks, power, energy and throttling, through NVML. What cannot be read is None."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from cnnbench.measure.clocks import Call
from cnnbench.records import Telemetry

# NVML's clock event bits: software power cap, hardware slowdown, software and hardware thermal, power brake.
THROTTLING = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
ENERGY_WINDOW_S = 2.0


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


class Card:
    def __init__(self, uuid: str | None) -> None:
        """By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES. None stands for no GPU."""
        self._handle = None
        if uuid is not None:
            _ask(pynvml.nvmlInit)
            self._handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    def _read(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._handle is None else _ask(query, self._handle, *arguments)

    def _watts(self, query: Callable[..., Any]) -> float | None:
        milliwatts = self._read(query)
        return None if milliwatts is None else milliwatts / 1000

    def driver(self) -> str | None:
        return None if self._handle is None else _ask(pynvml.nvmlSystemGetDriverVersion)

    def throttled(self) -> bool:
        return bool((self._read(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0) & THROTTLING)

    def telemetry(self) -> Telemetry | None:
        if self._handle is None:
            return None
        # Counted, not matched by process ID: in a container NVML reports the host's IDs.
        processes = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return Telemetry(
            sm_mhz=self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            memory_mhz=self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            power_w=self._watts(pynvml.nvmlDeviceGetPowerUsage),
            power_limit_w=self._watts(pynvml.nvmlDeviceGetEnforcedPowerLimit),
            temperature_c=self._read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            other_processes=len(processes) - 1 if processes else None,
        )

    def joules_per_call(
        self, call: Call, wait: Callable[[], object], calls_per_wait: int, now: Callable[[], float] = time.perf_counter
    ) -> float | None:
        """The whole card's energy. The counter moves in steps, so the window runs from one step to another."""
        steps: list[tuple[float, int, int]] = []  # time, millijoules, calls so far
        start, calls, reading = now(), 0, self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        while reading is not None and now() - (steps[-1][0] if steps else start) < ENERGY_WINDOW_S:
            for _ in range(calls_per_wait):
                call()
            wait()
            calls += calls_per_wait
            previous, reading = reading, self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
            if reading is not None and reading != previous:
                steps.append((now(), reading, calls))
                if steps[-1][0] - steps[0][0] >= ENERGY_WINDOW_S:
                    return (reading - steps[0][1]) / 1000 / (calls - steps[0][2])
        return None
