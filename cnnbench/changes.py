"""Matches the cases of two profiles, and decides which of them changed."""

import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from cnnbench.analysis import Interval, median_time
from cnnbench.phrases import describe_workload, dimensions
from cnnbench.records import LayerResult, Machine, Profile, Race, Settings
from cnnbench.slowdown import Slowdown, between

# These say nothing about the conditions of a measurement.
_IGNORED = ("seconds", "precision", "seed", "energy", "host", "gpu_uuid", "memory_bytes")
_OURS = ("impl", "cnnbench")  # conditions that cannot change the baseline
_HARDWARE = ("processor", "gpu", "device", "threads")  # placements mean the same only where these do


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
        subject = f"{study.source} at {dimensions(study.input)}, {total.filter}, {total.pass_name}"
        yield _timed(subject, total.race, study.settings, profile.machine, replaced=" ".join(total.replaced))
    for training in (training for training in profile.trainings if training.race):
        subject = f"a step of {training.network.label}, batch {training.recipe.batch}, {training.data.name}"
        more = {"amp": training.recipe.amp, "graph": training.recipe.graph}
        yield _timed(subject, training.race, training.settings, training.machine or profile.machine, **more)


@dataclass(frozen=True)
class Change:
    label: str
    old: Timed
    new: Timed
    cases: int  # how many are compared in all

    @functools.cached_property
    def differing(self) -> dict[str, tuple[Any, Any]]:
        old, new = self.old.conditions, self.new.conditions
        return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}

    @functools.cached_property
    def found(self) -> Slowdown | None:
        old, new, differing = self.old.race, self.new.race, set(self.differing)
        if old is None or new is None:
            return None
        return between(old, new, self.cases, differing <= set(_OURS), differing.isdisjoint(_HARDWARE))

    @property
    def slowdown(self) -> Interval | None:
        """New time over old."""
        return self.found.ratio if self.found else None

    @property
    def margin(self) -> float:
        """In percent: a smaller slowdown would not have been clear."""
        return 100 * (self.slowdown.high / self.slowdown.value - 1) if self.slowdown else 0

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
    shared = [name for name in before if name in after]
    changes = [Change(name, before[name], after[name], len(shared)) for name in shared]
    return Comparison(
        changes, [name for name in before if name not in after], [name for name in after if name not in before]
    )
