"""Goes through a sweep's cases again and again, a round of each, until all are finished."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cnnbench.filters import FILTERS
from cnnbench.phrases import duration
from cnnbench.pools import Crash, LocalPool, Pool
from cnnbench.records import LayerResult, Machine
from cnnbench.sweep import journal, points
from cnnbench.sweep.points import Point
from cnnbench.sweep.rounds import extended, is_finished, joined, undisturbed


def run(
    planned: Sequence[Point], pool: Pool, path: Path, most: int, here: Machine | None, show: Callable[[str], None]
) -> list[LayerResult]:
    """Continues from the journal at `path`. A case has `most` rounds at most. On a cluster, `here` is None."""
    saved = _recovered(path, planned)
    machines: dict[str | None, Machine] = {None: here} if here else {}  # by host, for a crashed case's row
    if isinstance(pool, LocalPool):
        on_cpu = {point.filter for point in planned if point.settings.device == "cpu"}
        uses_kernels = any("numba" in entry.impls for name, entry in FILTERS.items() if name in on_cpu)
        pool.preload += ["cnnbench.sweep.preloaded", *["cnnbench.sweep.preloaded_kernels"] * uses_kernels]
    left = list(range(len(planned)))
    while left := [index for index in left if not is_finished(saved[index], most)]:
        number = 1 + min(len(saved[index]) for index in left)
        due = [index for index in left if len(saved[index]) < number]  # a resumed sweep first completes its round
        # A disturbed round may have chosen a slow layout, so the next one chooses again.
        firsts = [next(iter(undisturbed(saved[index])), None) for index in due]
        tasks = [functools.partial(points.measure, planned[i], first) for i, first in zip(due, firsts, strict=True)]
        hosts = [next((r.machine.host for r in saved[index] if r.machine), None) for index in due]
        to_do, start = sum(most - len(saved[index]) for index in left), None
        if number == 1:
            show(f"Measuring {len(left)} of {len(planned)} cases, in up to {most} rounds")
        for done, (position, result) in enumerate(pool.each(tasks, hosts), start=1):
            index = due[position]
            if isinstance(result, Crash):
                machine = machines.get(result.host) or Machine("unknown", 0, 0, "", "", "", {}, host=result.host)
                result = dataclasses.replace(planned[index].unmeasured("failed", result.reason), machine=machine)
            elif result.machine:
                machines[result.machine.host] = result.machine
            journal.append(path, index, result)
            saved[index] = extended(saved[index], result)
            start = start or time.monotonic()  # the first case includes the start-up
            seconds = (time.monotonic() - start) / max(1, done - 1) * (to_do - done)
            rest = f", up to {duration(seconds)} left" if done > 1 else ""
            show(f"Round {number} of {most}: {done} of {len(due)} cases done{rest}")
    return [joined(rounds) for rounds in saved]


def _recovered(path: Path, planned: Sequence[Point]) -> list[list[LayerResult]]:
    """Each case's saved rounds, without a failed one, which is tried again."""

    def belongs(index: int, result: LayerResult) -> bool:
        return index < len(planned) and planned[index].gave(result)

    saved: list[list[LayerResult]] = [[] for _ in planned]
    for index, result in journal.recover(path, belongs):
        saved[index] = extended(saved[index], result)
    return [[result for result in rounds if result.status != "failed"] for rounds in saved]
