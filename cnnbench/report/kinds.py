"""Which tables each kind of profile has, and several profiles as one document."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cnnbench.errors import BadInput
from cnnbench.records import Profile, Race
from cnnbench.report import layer, model, selftest, sweep, training
from cnnbench.report.document import Block, Document, Heading, Picture
from cnnbench.report.machine import describe
from cnnbench.storage import trusting

# Each takes the profile, and whether to list kernels.
DOCUMENTS: dict[str, Callable[[Profile, bool], Document]] = {
    "layer": layer.document,
    "sweep": sweep.document,
    "model": model.document,
    "selftest": selftest.document,
    "train": training.document,
    "reproduce": training.document,
}


def _document(name: str, profile: Profile, kernels: bool) -> Document:
    if profile.kind not in DOCUMENTS:
        raise BadInput(f"{name} is a profile of {profile.kind!r}, which this cnnbench cannot show. Upgrade cnnbench.")
    with trusting(name):
        return DOCUMENTS[profile.kind](profile, kernels)


def combined(profiles: Mapping[str, Profile], kernels: bool, samples: bool) -> Document:
    documents = {name: _document(name, profile, kernels) for name, profile in profiles.items()}
    if samples:
        documents = {name: dataclasses.replace(d, data=list(_samples(profiles[name]))) for name, d in documents.items()}
    if len(documents) == 1:
        return next(iter(documents.values()))
    blocks: list[Block] = []
    data = []
    for number, (name, document) in enumerate(documents.items(), start=1):
        blocks.append(Heading(f"{name}: {document.title}"))
        blocks += [
            dataclasses.replace(b, name=f"{number}-{b.name}") if isinstance(b, Picture) else b for b in document.blocks
        ]
        data += [{"profile": name, "machine": describe(profiles[name].machine)} | row for row in document.data]
    return Document(f"cnnbench report: {len(documents)} profiles", blocks, data)


def _races(profile: Profile) -> Iterator[tuple[dict[str, Any], Race]]:
    study = profile.study
    for result in [*profile.layers, *(study.results if study else ())]:
        if result.measurement:
            yield layer.case_columns(result), result.measurement.race
    for total in study.totals if study else ():
        yield {"name": "total", "filter": total.filter, "pass": total.pass_name}, total.race
    for each in profile.trainings:
        if each.race:
            yield {"name": each.network.label, "filter": each.network.filter, "pass": "step"}, each.race


def _samples(profile: Profile) -> Iterator[dict[str, Any]]:
    for case, race in _races(profile):
        rounds = [{"round": n, "placement": r.placement} for n, r in enumerate(race.rounds) for _ in range(r.blocks)]
        for block, sides in enumerate(zip(race.baseline, race.candidate, strict=True)):
            for baseline, own in zip(*sides, strict=True):
                times = {"time_ms": 1e3 * own, "baseline_time_ms": 1e3 * baseline}
                yield case | rounds[block] | {"block": block} | times
