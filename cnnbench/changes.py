"""Matches the cases of two profiles, and decides which of them changed."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from cnnbench.analysis import Interval, median_time, paired_speedup
from cnnbench.records import LayerResult, Machine, Profile, Race, Settings
from cnnbench.report.layer import describe_workload

# Two processes running the same code have differed by a fifth, which no interval within one process shows.
BETWEEN_RUNS = 0.3
# These say nothing about the conditions of a measurement.
_IGNORED = ("seconds", "precision", "seed", "energy", "host", "gpu_uuid", "memory_bytes")
_OURS = ("impl", "cnnbench")  # conditions that cannot change the baseline


class Timed(NamedTuple):
    subject: str
    options: dict[str, Any]  # which tell cases apart only where a profile has several values of them
    conditions: dict[str, Any]
    race: Race | None

    @property
    def seconds(self) -> float | None:
        return None if self.race is None else median_time(self.race.candidate)


def _timed(subject: str, race: Race | None, settings: Settings, machine: Machine, **more: Any) -> Timed:
    options = {name: value for name, value in (vars(settings) | more).items() if name not in _IGNORED or name == "seed"}
    described = {name: value for name, value in vars(machine).items() if name != "versions"} | machine.versions
    return Timed(subject, options, {k: v for k, v in (options | described).items() if k not in _IGNORED}, race)


def _layer(result: LayerResult, profile: Profile) -> Timed:
    name = f"{result.name}: " if result.name else ""
    subject = f"{name}{result.filter}, {result.pass_name}, {describe_workload(result.workload)}"
    race, more = (
        result.measurement.race if result.measurement else None,
        {"next_k": result.workload.next_k, **asdict(result.mode)},
    )
    return _timed(subject, race, result.settings, result.machine or profile.machine, impl=result.impl, **more)


def _cases(profile: Profile) -> Iterator[Timed]:
    study = profile.study
    for result in [*profile.layers, *(study.results if study else ())]:
        yield _layer(result, profile)
    for total in study.totals if study else ():
        assert study is not None
        subject = f"{study.source} at {'x'.join(map(str, study.input))}, {total.filter}, {total.pass_name}"
        yield _timed(subject, total.race, study.settings, profile.machine, replaced=" ".join(total.replaced))
    for training in (training for training in profile.trainings if training.race):
        subject = f"a step of {training.network.label}, batch {training.recipe.batch}, {training.data.name}"
        more = {"amp": training.recipe.amp, "graph": training.recipe.graph}
        yield _timed(subject, training.race, training.settings, training.machine or profile.machine, **more)


def _reach(interval: Interval) -> float:
    return math.log(interval.high / interval.value)


def _own_reach(race: Race) -> float:
    """How uncertain the filter's time alone is."""
    return _reach(paired_speedup([[1.0] * len(block) for block in race.candidate], race.candidate))


@dataclass(frozen=True)
class Change:
    label: str
    old: Timed
    new: Timed

    @property
    def differing(self) -> dict[str, tuple[Any, Any]]:
        old, new = self.old.conditions, self.new.conditions
        return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}

    @property
    def slowdown(self) -> Interval | None:
        """New time over old.

        Under the same conditions the stock baseline cannot have changed, so any change in its time is the
        machine's.
        A change then counts only as far as it shows both in the filter's time and relative to the baseline.
        """
        old, new = self.old.race, self.new.race
        if old is None or new is None:
            return None
        value, reaches = median_time(new.candidate) / median_time(old.candidate), (_own_reach(old), _own_reach(new))
        if set(self.differing) <= set(_OURS):
            before, after = (paired_speedup(race.baseline, race.candidate) for race in (old, new))
            value, reaches = statistics.median((value, before.value / after.value, 1)), (_reach(before), _reach(after))
        margin = math.exp(math.hypot(*reaches) + math.log1p(BETWEEN_RUNS))
        return Interval(value, value / margin, value * margin)

    @property
    def verdict(self) -> str:
        slowdown = self.slowdown
        if slowdown is None:
            return "no longer runs" if self.old.race else "now runs" if self.new.race else "not measured"
        return "slower" if slowdown.low > 1 else "faster" if slowdown.high < 1 else "no clear difference"

    def regressed(self, percent: float) -> bool:
        slowdown = self.slowdown
        return self.verdict == "no longer runs" or bool(
            slowdown and slowdown.low > 1 and slowdown.value > 1 + percent / 100
        )


class Comparison(NamedTuple):
    changes: list[Change]
    only_old: list[str]
    only_new: list[str]


def compare(old: Profile, new: Profile) -> Comparison:
    sides = [list(_cases(profile)) for profile in (old, new)]
    varying = set()
    for cases in sides:
        first: dict[str, Timed] = {}
        for case in cases:
            usual = first.setdefault(case.subject, case).options
            varying |= {name for name, value in case.options.items() if value != usual.get(name)}

    def label(case: Timed) -> str:
        return ", ".join([case.subject, *(f"{k} {v}" for k, v in case.options.items() if k in varying)])

    before, after = ({label(case): case for case in cases} for cases in sides)
    changes = [Change(name, case, after[name]) for name, case in before.items() if name in after]
    return Comparison(
        changes, [name for name in before if name not in after], [name for name in after if name not in before]
    )
