"""Ratios, intervals and verdicts, derived from records."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cnnbench.records import LayerResult, Measurement, Peaks, Race, Round, Side

TRIM = 0.2
# Separate runs differ by about this much, so a smaller difference is never called one.
SMALLEST_DIFFERENCE = 1.01
BUSY_LOAD = 0.1


class Interval(NamedTuple):
    value: float
    low: float
    high: float


Blocks = Sequence[Sequence[float]]


@functools.lru_cache
def student_t(degrees: float, tail: float) -> float:
    """The factor on a standard error that leaves the chance `tail` beyond each end of an interval."""
    from scipy.special import stdtrit  # slow to import, and only intervals need it

    return float(stdtrit(degrees, 1 - tail))


def student_t95(degrees: float) -> float:
    return student_t(degrees, 0.025)


def around(log_centre: float, log_reach: float) -> Interval:
    return Interval(*(math.exp(log_centre + offset) for offset in (0, -log_reach, log_reach)))


def log_ratios(baseline: Blocks, candidate: Blocks) -> list[float]:
    """Neighbouring pairs are correlated, so each block counts once, by its median."""
    return [
        statistics.median(math.log(a / b) for a, b in zip(*block, strict=True))
        for block in zip(baseline, candidate, strict=True)
    ]


def by_round(blocks: Sequence[float], rounds: Sequence[Round]) -> list[float]:
    """One process's blocks are correlated too, so each round counts once, by its median."""
    rest = iter(blocks)
    return [statistics.median(itertools.islice(rest, each.blocks)) for each in rounds]


def paired_speedup(baseline: Blocks, candidate: Blocks, rounds: Sequence[Round] = ()) -> Interval:
    """Baseline time over candidate time, with a 95% interval.

    From one process it is the blocks' trimmed mean, with Tukey and McLaughlin's interval. From several it is the
    rounds' mean. None of those is trimmed: the state that a machine was in for one round can last a whole run.
    """
    values = log_ratios(baseline, candidate)
    values, cut = (by_round(values, rounds), 0) if len(rounds) > 1 else (values, int(TRIM * len(values)))
    kept = sorted(values)[cut : len(values) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    middle = statistics.fmean(winsorised)
    error = math.sqrt(math.fsum((value - middle) ** 2 for value in winsorised) / (len(kept) * (len(kept) - 1)))
    return around(statistics.fmean(kept), student_t95(len(kept) - 1) * error)


def is_tight(speedup: Interval, precision: float) -> bool:
    return speedup.high < (1 + precision) * speedup.value


def median_time(blocks: Blocks) -> float:
    return statistics.median(time for block in blocks for time in block)


def verdict(speedup: Interval) -> str:
    if speedup.low > SMALLEST_DIFFERENCE:
        return "faster"
    return "slower" if speedup.high < 1 / SMALLEST_DIFFERENCE else "no clear difference"


def is_uncertain(speedup: Interval) -> bool:
    return speedup.high > 1.1 * speedup.value


def is_busy(load: float | None) -> bool:
    return load is not None and load > BUSY_LOAD


def race_warnings(race: Race) -> list[str]:
    warnings = []
    if is_busy(race.other_load):
        warnings.append("The machine was busy with other work, which can change a ratio. Repeat when it is idle.")
    if not race.settled:
        warnings.append("Times had not settled: they drifted by over 10% while sampling. Measure again.")
    if is_uncertain(paired_speedup(race.baseline, race.candidate, race.rounds)):
        warnings.append("A speed-up is uncertain by more than 10%. Measure again before quoting it.")
    if race.throttled_kept:
        warnings.append("The GPU was throttled almost throughout, so the throttled samples were kept.")
    elif race.throttled_pairs:
        warnings.append(f"{race.throttled_pairs} pairs of samples were dropped because the GPU was throttled.")
    return warnings


@dataclass(frozen=True)
class Performance:
    """One side's figures."""

    side: Side
    seconds: float
    peaks: Peaks

    @property
    def flops(self) -> int:
        return 2 * self.side.macs

    @property
    def flops_per_s(self) -> float:
        return self.flops / self.seconds

    @property
    def share_of_peak(self) -> float:
        return self.flops_per_s / self.peaks.flops_per_s

    @property
    def roofline_s(self) -> float:
        return max(self.flops / self.peaks.flops_per_s, self.side.traffic_bytes / self.peaks.bytes_per_s)

    @property
    def kernel_s(self) -> float | None:
        return sum(kernel.seconds for kernel in self.side.kernels) if self.side.kernels else None

    @property
    def launches(self) -> float | None:
        return sum(kernel.launches for kernel in self.side.kernels) if self.side.kernels else None

    def overhead_s(self, result: LayerResult) -> float:
        """Time that goes into starting kernels."""
        if result.settings.device == "cpu":  # an operator's own time includes its dispatch
            return min(self.seconds, (self.launches or 1) * self.peaks.call_s)
        between = 0.0 if self.kernel_s is None else max(0.0, self.seconds - self.kernel_s)
        # Kernels are profiled with a warm L2, so after a flush the difference is not overhead.
        return between if result.mode.l2 == "warm" else 0.0


def compared(result: LayerResult | None) -> "Comparison | None":
    return Comparison(result, result.measurement) if result and result.measurement else None


class Comparison:
    """A filter against its baseline."""

    def __init__(self, result: LayerResult, measurement: Measurement) -> None:
        race, self.result = measurement.race, result
        self.baseline = Performance(measurement.baseline, median_time(race.baseline), measurement.peaks)
        self.candidate = Performance(measurement.candidate, median_time(race.candidate), measurement.peaks)
        self.measured = paired_speedup(race.baseline, race.candidate, race.rounds)
        self.verdict = verdict(self.measured)
        self.counted = self.baseline.flops / self.candidate.flops if self.candidate.flops else None
        self.roofline = self.counted and self.baseline.roofline_s / self.candidate.roofline_s

    def cause(self) -> str:
        """One sentence on what most separates the measured ratio from the counted one."""
        base, own, counted = self.baseline, self.candidate, self.counted
        if counted is None or self.roofline is None:
            return "It has no counted operations."
        reached = self.measured.value / counted
        rates = f"it runs at {own.share_of_peak:.0%} of the peak rate and the baseline at {base.share_of_peak:.0%}"
        if own.side.executed_macs > 1.25 * own.side.macs and reached < 0.9:
            excess = own.side.executed_macs / own.side.macs
            return f"Unskipped work: it executes {excess:.2f} times the MACs that it needs."
        if self.measured.low / SMALLEST_DIFFERENCE <= counted <= self.measured.high * SMALLEST_DIFFERENCE:
            return "It matches the counted ratio."
        if reached > 1:
            return f"It passes the counted ratio only because the baseline is less efficient: {rates}."

        gap = f"It reaches {reached:.0%} of the counted ratio, mainly because of"
        if base.overhead_s(self.result) > 0.25 * base.seconds:
            return f"{gap} launch overhead: the layer is too small for its arithmetic to decide."

        # Split the time above the counted ideal into three parts, and name the largest.
        ideal = base.seconds / counted
        memory = min(own.seconds, base.seconds / self.roofline) - ideal
        overhead = own.overhead_s(self.result) - base.overhead_s(self.result) / counted
        efficiency = own.seconds - ideal - memory - max(overhead, 0)
        if overhead > max(memory, efficiency) and own.overhead_s(self.result) > 0.2 * own.seconds:
            share = own.overhead_s(self.result) / own.seconds
            return f"{gap} launch overhead, about {share:.0%} of its time."
        if memory > max(efficiency, 0):
            return f"{gap} memory traffic, which limits the ratio to about {self.roofline:.2f}."
        return f"{gap} kernel efficiency: {rates}."
