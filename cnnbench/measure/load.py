"""Detects other work on the cores that this process may use."""

import os
import time

import psutil

SHORTEST_WINDOW_S = 0.2  # the system counts in ticks of 10 ms


def usable_cores() -> list[int]:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(os.cpu_count() or 1))


class LoadMeter:
    """Measures from its creation."""

    def __init__(self) -> None:
        self._cores = usable_cores()
        self._start = self._read()

    def _read(self) -> tuple[float, float, float]:
        per_core = psutil.cpu_times(percpu=True)
        # Steal is time that a hypervisor gave to other guests.
        kinds = ("user", "nice", "system", "irq", "softirq", "steal")
        ours = [times for core, times in enumerate(per_core) if core in self._cores] or per_core
        busy = sum(getattr(times, kind, 0.0) for times in ours for kind in kinds)
        return time.perf_counter(), busy, time.process_time()

    def others(self, shortest_s: float = SHORTEST_WINDOW_S) -> float | None:
        """The share of those cores' time that went to other processes."""
        wall, busy, own = (end - start for start, end in zip(self._start, self._read(), strict=True))
        if wall < shortest_s:
            return None
        return round(min(1.0, max(0.0, (busy - own) / (wall * len(self._cores)))), 3)
