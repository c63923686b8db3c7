"""A case is measured in rounds, each in a fresh process and at another time, since ratios vary with both."""

import dataclasses
import statistics
from collections.abc import Sequence

from cnnbench.analysis import is_tight, paired_speedup
from cnnbench.records import LayerResult, Machine, Race

FEWEST_ROUNDS = 5  # fewer agree by chance too often
DISTURBED_LOAD = 0.2  # a round is too short for the usual limit: an idle one can read 0.1


def same_machine(one: Machine | None, other: Machine | None) -> bool:
    """On a cluster, a node's identical cards take turns, so the card's UUID does not count."""
    names = ("host", "processor", "gpu", "versions")
    return all(getattr(one, name, None) == getattr(other, name, None) for name in names)


def extended(rounds: Sequence[LayerResult], latest: LayerResult) -> list[LayerResult]:
    """A fault that a resumed sweep gets past is dropped. Times from two machines are never mixed."""
    kept = [r for r in rounds if r.measurement and (not latest.measurement or same_machine(r.machine, latest.machine))]
    return [*kept, latest]


def undisturbed(rounds: Sequence[LayerResult]) -> list[LayerResult]:
    """Beside other work a stock kernel can stall, which has flattered a round by a factor of two and more."""
    return [r for r in rounds if r.measurement and (r.measurement.race.other_load or 0) <= DISTURBED_LOAD]


def is_finished(rounds: Sequence[LayerResult], most: int) -> bool:
    if not rounds:
        return False
    result = joined(rounds)
    if result.measurement is None or rounds[-1].measurement is None or len(rounds) >= most:
        return True
    race = result.measurement.race
    speedup = paired_speedup(race.baseline, race.candidate, race.rounds)
    return len(race.rounds) >= FEWEST_ROUNDS and is_tight(speedup, result.settings.precision)


def joined(rounds: Sequence[LayerResult]) -> LayerResult:
    """The first round's record with every round's samples, or the fault that ended the case.

    Disturbed rounds are left out if two others remain. Otherwise their load stays in the record, and is a warning.
    """
    measured = [result for result in rounds if result.measurement]
    if rounds[-1].status == "failed" or not measured:  # a late skip, as for a dip in free memory, loses nothing
        return rounds[-1]
    first, *others = quiet if len(quiet := undisturbed(measured)) > 1 else measured
    assert first.measurement is not None
    races = [result.measurement.race for result in (first, *others) if result.measurement]
    loads = [race.other_load for race in races if race.other_load is not None]
    race = Race(
        [block for race in races for block in race.baseline],
        [block for race in races for block in race.candidate],
        races[0].calls_per_sample,
        settled=2 * sum(race.settled for race in races) >= len(races),
        other_load=round(statistics.fmean(loads), 3) if loads else None,
        throttled_pairs=sum(race.throttled_pairs for race in races),
        throttled_kept=any(race.throttled_kept for race in races),
        rounds=[each for race in races for each in race.rounds],
    )
    return dataclasses.replace(first, measurement=dataclasses.replace(first.measurement, race=race))
