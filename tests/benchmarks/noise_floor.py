"""The standard layer against itself in separate processes, by the tool and by two `torch.utils.benchmark` runs.

python tests/benchmarks/noise_floor.py [RUNS]
"""

import copy
import statistics
import subprocess
import sys
import time

import torch
from torch.utils.benchmark import Timer

from cnnbench.analysis import compared
from cnnbench.bench import run_case
from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure.environment import resolve_settings
from cnnbench.pools import LocalPool
from cnnbench.records import Conv, Workload

SECONDS, BATCH, CHANNELS, SIZE = 0.25, 8, 64, 32
BURSTS = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.02, 0.2)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0.02, 0.2))
"""


def one_run():
    """The tool's ratio with its interval, the two timers' ratio, and how long each instrument took in all."""
    settings = resolve_settings("cpu", "float32", None, None, seconds=SECONDS)
    work = Workload(Conv(CHANNELS, CHANNELS, (3, 3)), BATCH, (SIZE, SIZE), 3)
    start = time.monotonic()
    ours = compared(run_case(Case(FILTERS["standard"], "auto", "forward", work, settings))).measured
    middle = time.monotonic()
    layer = torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1).requires_grad_(False)
    layer.to(memory_format=torch.channels_last)
    x = torch.randn(BATCH, CHANNELS, SIZE, SIZE).contiguous(memory_format=torch.channels_last)
    timers = [Timer("f(x)", globals={"f": copy.deepcopy(layer), "x": x}, num_threads=settings.threads) for _ in "ab"]
    first, second = (timer.blocked_autorange(min_run_time=SECONDS / 2).median for timer in timers)
    return *ours, first / second, middle - start, time.monotonic() - middle


def measure(runs, bursty):
    pool = LocalPool()
    pool.preload += ["torch.utils.benchmark", "cnnbench.sweep.preloaded"]
    with subprocess.Popen([sys.executable, "-c", BURSTS if bursty else ""]) as neighbour:
        try:
            yield from (row for _, row in pool.each([one_run] * runs))
        finally:
            neighbour.kill()


def summarise(name, rows):
    covered = sum(low <= 1 <= high for _, low, high, *_ in rows)
    print(f"{name}: {covered} of {len(rows)} intervals contain 1 (target: 90%)")
    for instrument, ratio, took in (("cnnbench (target: half the other's error)", 0, 4), ("torch's timers", 3, 5)):
        errors = [abs(row[ratio] - 1) for row in rows]
        figures = statistics.median(errors), statistics.quantiles(errors, n=10)[-1], max(errors)
        print(f"  {instrument}, {statistics.median(row[took] for row in rows):.2f} s a run")
        print("    error: median {:.2%}, 90th percentile {:.2%}, largest {:.2%}".format(*figures))


if __name__ == "__main__":
    for name in ("idle", "bursty"):
        summarise(name, list(measure(int(sys.argv[1]) if sys.argv[1:] else 100, name == "bursty")))
