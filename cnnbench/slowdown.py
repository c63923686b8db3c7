"""How much slower one case has become between two runs, and how far the data can be trusted on that."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from cnnbench.analysis import Blocks, Interval, around, by_round, log_ratios, paired_speedup, student_t
from cnnbench.records import Race

SAME_PLACEMENT = 1.4  # handing data over costs nearly twice as much between core complexes as within one
FEWEST_DEGREES = 4
# Where the rounds cannot show the variation between runs, these stand for it. docs/method.md has what was observed.
FEW_ROUNDS, OTHER_PLACEMENT = 0.15, 0.5

Groups = list[tuple[list[int], list[int]]]  # of the old and the new run's rounds, by index


class Slowdown(NamedTuple):
    ratio: Interval
    allowance: float  # the fixed part of its range


def between(old: Race, new: Race, cases: int, same_baseline: bool, same_hardware: bool) -> Slowdown:
    """New time over old. The ranges of all `cases` hold together with 95% confidence.

    Any change in the time of a baseline that is the same is the machine's. A change then counts only as far as it
    shows both in the filter's time and relative to the baseline. The range covers either reading.
    """
    everything = [(list(range(len(old.rounds))), list(range(len(new.rounds))))]
    groups = _by_placement(old, new) if same_hardware else everything
    comparable = any(all(group) for group in groups)
    groups = groups if comparable else everything

    def change(yardsticks: Sequence[Blocks]) -> tuple[float, float, float]:
        sides = list(zip((old, new), yardsticks, strict=True))
        centre, error, degrees = _difference(
            groups, *(by_round(log_ratios(r.candidate, y), r.rounds) for r, y in sides)
        )
        if comparable and degrees >= FEWEST_DEGREES:
            return centre, student_t(degrees, 0.025 / cases) * error, 0
        own = (paired_speedup(yardstick, race.candidate, race.rounds) for race, yardstick in sides)
        allowance = FEW_ROUNDS if comparable else OTHER_PLACEMENT
        return centre, math.hypot(*(math.log(i.high / i.value) for i in own)) + math.log1p(allowance), allowance

    centre, reach, allowance = change([[[1.0] * len(block) for block in race.candidate] for race in (old, new)])
    relative = centre
    if same_baseline:
        relative, reach, allowance = change([old.baseline, new.baseline])
        centre = statistics.median((centre, relative, 0))
    low, high = around(min(centre, relative), reach).low, around(max(centre, relative), reach).high
    return Slowdown(Interval(math.exp(centre), low, high), allowance)


def _by_placement(old: Race, new: Race) -> Groups:
    """Rounds whose placement was not recorded are left out."""
    placed = [
        (each.placement, side, index)
        for side, race in enumerate((old, new))
        for index, each in enumerate(race.rounds)
        if each.placement is not None
    ]
    groups, limit = Groups(), -1.0
    for placement, side, index in sorted(placed):
        if placement > limit:
            groups.append(([], []))
            limit = SAME_PLACEMENT * placement
        groups[-1][side].append(index)
    return groups


def _difference(groups: Groups, old: Sequence[float], new: Sequence[float]) -> tuple[float, float, int]:
    """The mean of new less old within groups, its standard error, and the degrees of freedom."""
    cells = [([old[i] for i in before], [new[i] for i in after]) for before, after in groups]
    shared = [(a, b) for a, b in cells if a and b]
    weights = [len(a) * len(b) / (len(a) + len(b)) for a, b in shared]
    centre = statistics.fmean([statistics.fmean(b) - statistics.fmean(a) for a, b in shared], weights)
    filled = [(cell, statistics.fmean(cell)) for pair in cells for cell in pair if cell]
    squares = math.fsum((value - mean) ** 2 for cell, mean in filled for value in cell)
    degrees = sum(len(cell) - 1 for cell, _ in filled)
    return centre, math.sqrt(squares / max(1, degrees) / sum(weights)), degrees
