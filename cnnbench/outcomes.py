"""What a network's runs amount to: mean and spread, and whether two networks really differ."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cnnbench.analysis import Interval, paired_speedup, student_t95
from cnnbench.presets import PRESETS, PUBLISHED, published_size
from cnnbench.printed import PRINTED, Printed
from cnnbench.records import Run, Training


def mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


@dataclass(frozen=True)
class Outcome:
    training: Training

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.training.runs if run.failure is None and run.history]

    @cached_property
    def errors(self) -> list[float]:
        """Each finished run's test error after its last epoch."""
        return [run.history[-1].test_error for run in self.finished]

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.errors) if len(self.errors) > 1 else None

    @property
    def epoch_s(self) -> float | None:
        times = [epoch.seconds for run in self.training.runs for epoch in run.history]
        return statistics.median(times) if times else None

    @cached_property
    def speedup(self) -> Interval | None:
        race = self.training.race
        return None if race is None else paired_speedup(race.baseline, race.candidate)

    @property
    def printed(self) -> Printed | None:
        return PRINTED.get(self.training.network)

    @property
    def printed_errors(self) -> Printed | None:
        """The paper's row, only where the data is the paper's."""
        data, printed = self.training.data, self.printed
        same = printed and data.complete and data.name == printed.dataset and self._has_published_shape
        return printed if same else None

    @property
    def _has_published_shape(self) -> bool:
        data = self.training.data
        return data.name not in PUBLISHED or tuple(data.shape) == published_size(data.name).shape

    def departures(self, seeds: int | None = None) -> list[str]:
        """How the runs differ from the paper's protocol. `seeds` is its number of runs, where that matters."""
        if self.training.network.is_converted:
            return []  # no paper trained it
        training, preset = self.training, PRESETS[self.training.network.model]
        recipe, usual = training.recipe, preset.recipe
        changed = {name for name, value in vars(recipe).items() if value != getattr(usual, name)}
        found = {
            training.data.name: not training.data.complete or training.data.name != preset.dataset,
            f"{recipe.epochs} of {usual.epochs} epochs": recipe.epochs < usual.epochs,
            f"{recipe.epochs} epochs, not {usual.epochs}": recipe.epochs > usual.epochs,
            f"{len(self.finished)} of {seeds or 1} runs": len(self.finished) < (seeds or 1),
            f"{len(self.finished)} runs, not {seeds}": len(self.finished) > (seeds or math.inf) > 1,
            "other input size": training.data.complete and not self._has_published_shape,
            "other recipe": bool(changed - {"epochs", "graph"}),
        }
        return [text for text, applies in found.items() if applies]


def error_difference(own: Outcome, other: Outcome) -> tuple[float, float, bool]:
    """Mean test error minus the other's; the 95% noise on that; and whether the noise covers seeds.

    With two or more runs each this is Welch's interval. With one, all that is known is the sampling error of
    the test set, which leaves out the variation between seeds.
    """
    difference = statistics.fmean(own.errors) - statistics.fmean(other.errors)
    if min(len(own.errors), len(other.errors)) > 1:
        parts = [(statistics.variance(o.errors) / len(o.errors), len(o.errors) - 1) for o in (own, other)]
        if variance := sum(part for part, _ in parts):
            degrees = variance**2 / sum(part**2 / freedom for part, freedom in parts)
            return difference, student_t95(degrees) * math.sqrt(variance), True
    rates = [statistics.fmean(outcome.errors) for outcome in (own, other)]
    return difference, 1.96 * math.sqrt(sum(rate * (100 - rate) for rate in rates) / own.training.data.test), False
