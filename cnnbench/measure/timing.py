"""Races two callables against each other, so that drift and interruptions hit both alike."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from cnnbench.analysis import is_tight, median_time, paired_speedup
from cnnbench.measure.clocks import Call, Clock, no_collection
from cnnbench.measure.load import SHORTEST_WINDOW_S, LoadMeter
from cnnbench.records import Race, Round, Settings

Key = TypeVar("Key")
Pairs = list[tuple[float, float]]

SAMPLE_S = 0.002  # shorter calls are repeated within a sample
FEWEST_BLOCKS = 10
LONGEST_BLOCK_S = 0.25
WARM_UP_S, LONGEST_WARM_UP_S = 0.1, 1.0
SLOW_CALL_S = 0.25  # beyond this, caches and placement no longer matter
DRIFT = 1.1
# One of a sweep's rounds takes these shares of the sampling time and of the warm-up, and this many blocks.
ROUND_SAMPLING, ROUND_WARM_UP, ROUND_BLOCKS = 1 / 15, 0.2, 3


def warm_up(calls: Sequence[Call], clock: Clock, share: float = 1) -> list[float]:
    """Run the calls in turn until their times stop falling. Returns each one's latest typical time."""
    start, previous = clock.now(), [clock.seconds(call, 1) for call in calls]
    while True:
        times: list[list[float]] = [[] for _ in calls]
        window = clock.now()
        while clock.now() - window < share * WARM_UP_S / 2:
            for call, seen, estimate in zip(calls, times, previous, strict=True):
                seen.append(clock.seconds(call, _repeats(estimate)))
        current = [statistics.median(seen) for seen in times]
        steady = all(now > 0.97 * before for now, before in zip(current, previous, strict=True))
        if clock.now() - start >= (share * WARM_UP_S if steady else LONGEST_WARM_UP_S):
            return current
        previous = current


def _repeats(seconds: float) -> int:
    return min(1000, math.ceil(SAMPLE_S / max(seconds, 1e-9)))


def fastest(calls: Mapping[Key, Call], clock: Clock) -> Key:
    prepared = {key: clock.prepare(call) for key, call in calls.items()}
    times = dict(zip(prepared, warm_up(list(prepared.values()), clock), strict=True))
    best = min(times.values())
    close = {key: [time] for key, time in times.items() if time < 1.5 * best}
    for _ in range(4 if len(close) > 1 else 0):
        for key, seen in close.items():
            seen.append(clock.seconds(prepared[key], _repeats(best)))
    return min(close, key=lambda key: statistics.median(close[key]))


def race(
    set_up: Callable[[], tuple[Call, Call]],
    clock: Clock,
    seconds: float,
    seed: int | None = None,
    throttled: Callable[[], bool] = lambda: False,
    precision: float = Settings.precision,
    one_round: bool = False,
) -> Race:
    """Sample (baseline, candidate) in random order until the interval is tight or `seconds` have passed.

    `set_up` is called again for each block. With fresh tensors each time, luck in memory placement widens
    the interval instead of shifting it. With `one_round`, it takes only a few short blocks, to be joined with
    those of other processes.
    """
    order = random.Random(seed)
    load, calls = LoadMeter(), [clock.prepare(call) for call in set_up()]
    estimates = warm_up(calls, clock, ROUND_WARM_UP if one_round else 1)
    repeats = _repeats(estimates[0]), _repeats(estimates[1])
    everything: list[Pairs] = []
    clean: list[Pairs] = []
    placements = []
    if one_round:
        fewest, block_s, deadline = ROUND_BLOCKS, ROUND_SAMPLING * seconds / ROUND_BLOCKS, -math.inf
    else:  # ten blocks take most of a short limit, and with a long one they leave room to stop early
        fewest, deadline = FEWEST_BLOCKS, clock.now() + seconds
        block_s = min(0.8 * seconds / FEWEST_BLOCKS, LONGEST_BLOCK_S)
    with no_collection():
        while len(everything) < fewest or (clock.now() < deadline and not _tight(clean, precision)):
            if everything and max(estimates) < SLOW_CALL_S:
                calls = [clock.prepare(call) for call in set_up()]
                for call in calls:
                    clock.seconds(call, 1)
            start, block, kept = clock.now(), Pairs(), Pairs()
            while not block or clock.now() - start < block_s:
                times = {side: clock.seconds(calls[side], repeats[side]) for side in order.sample((0, 1), 2)}
                block.append((times[0], times[1]))
                if not throttled():
                    kept.append(block[-1])
            everything.append(block)
            placements.append(clock.placement())
            clean += [kept] if kept else []

    too_few = len(clean) < max(2, fewest // 2)
    baseline, candidate = _sides(everything if too_few else clean)
    return Race(
        baseline,
        candidate,
        repeats,
        settled=_settled(baseline) and _settled(candidate),
        other_load=load.others(SHORTEST_WINDOW_S / 4 if one_round else SHORTEST_WINDOW_S),  # rounds are averaged
        throttled_pairs=sum(map(len, everything)) - sum(map(len, clean)),
        throttled_kept=too_few,
        rounds=[Round(len(baseline), statistics.median(placements))],
    )


def _sides(blocks: list[Pairs]) -> list[list[list[float]]]:
    return [[[float(f"{pair[side]:.6g}") for pair in block] for block in blocks] for side in (0, 1)]


def _tight(blocks: list[Pairs], precision: float) -> bool:
    baseline, candidate = _sides(blocks)
    return len(blocks) >= FEWEST_BLOCKS and is_tight(paired_speedup(baseline, candidate), precision)


def _settled(blocks: list[list[float]]) -> bool:
    half = len(blocks) // 2
    return 1 / DRIFT < median_time(blocks[:half]) / median_time(blocks[half:]) < DRIFT
