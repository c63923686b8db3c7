"""The tables of `cnnbench model`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cnnbench.analysis import Interval, compared, is_uncertain, median_time, paired_speedup, race_warnings
from cnnbench.phrases import describe_workload, dimensions
from cnnbench.records import ModelLayer, Profile, Study, Total, Whole
from cnnbench.report import plots
from cnnbench.report.document import (
    MISSING,
    Block,
    Document,
    Notes,
    Table,
    abbreviated,
    exact,
    fixed,
    interval,
    scaled,
    significant,
    speedup_columns,
)
from cnnbench.report.layer import data_row
from cnnbench.report.machine import device_line, provenance

METHOD = (
    "Totals are whole passes that alternate with the original model's, each in its faster layout; train is forward, "
    "backward and an SGD update of every weight. The limit is the speed-up if the replaced layers took no time, "
    "estimated from their times alone. A ? marks a ratio uncertain by over 10%. Accuracy is not measured here."
)


@dataclass(frozen=True)
class Outcome:
    """A total with what follows from it."""

    study: Study
    total: Total

    @property
    def baseline(self) -> Whole:
        return self.study.baselines[self.total.pass_name]

    @property
    def replaced(self) -> list[ModelLayer]:
        layers = (layer for layer in self.study.layers if layer.pass_name == self.total.pass_name)
        return [layer for layer in layers if self.total.replaced.get(layer.name) == layer.filter]

    @property
    def speedup(self) -> Interval:
        return paired_speedup(self.total.race.baseline, self.total.race.candidate)

    @property
    def counted(self) -> float | None:
        return self.baseline.macs / self.total.whole.macs if self.total.whole.macs else None

    @property
    def limit(self) -> float | None:
        """The speed-up if the replaced layers took no time. None where their times alone cannot tell."""
        found = [(x.calls, each.baseline) for x in self.replaced if (each := compared(self.study.result_of(x)))]
        if any(baseline.side.name != "conv" for _, baseline in found):
            return None  # a filter that subsamples also shrinks what lies between it and the pooling
        share = sum(calls * baseline.seconds for calls, baseline in found) / median_time(self.total.race.baseline)
        return 1 / (1 - share) if 0 < share < 0.95 and self.speedup.low < 1 / (1 - share) else None


def document(profile: Profile, kernels: bool = False) -> Document:
    study = profile.study
    assert study is not None
    outcomes = [Outcome(study, total) for total in study.totals]
    blocks: list[Block] = [
        Notes(None, [f"Input: {dimensions(study.input)}", device_line(profile.machine, study.settings)])
    ]
    if outcomes:
        blocks.append(_totals(outcomes))
    blocks.append(Notes("Recommendation", list(_recommendation(study, outcomes))))
    if problems := list(dict.fromkeys(_problems(study))):
        blocks.append(Notes("Warnings", problems, warning=True))
    blocks += [
        _costs(study),
        *_layer_tables(study),
        *_left_alone(study),
        *_uncounted(study),
        *plots.roofline(list(map(data_row, study.results))),
        provenance(profile, METHOD),
    ]
    data = [_layer_row(study, layer) for layer in study.layers] + [_total_row(outcome) for outcome in outcomes]
    return Document(f"cnnbench model: {study.source}", blocks, data)


def _totals(outcomes: list[Outcome]) -> Table:
    header = ["filter", "pass", "layers", "was, ms", "ms", "counted", "limit", "measured", "95% interval"]
    rows = [
        [
            o.total.filter,
            o.total.pass_name,
            str(len({layer.name for layer in o.replaced}) or MISSING),
            *(significant(1e3 * median_time(side)) for side in (o.total.race.baseline, o.total.race.candidate)),
            *map(fixed, (o.counted, o.limit, o.speedup.value)),
            interval(o.speedup),
        ]
        for o in outcomes
    ]
    return Table("Speed-up of the whole model", header, rows, labels=2)


def _costs(study: Study) -> Table:
    wholes = [("original", name, whole) for name, whole in study.baselines.items()]
    wholes += [(total.filter, total.pass_name, total.whole) for total in study.totals]
    rows = [
        [
            *names,
            abbreviated(w.params),
            exact(w.macs),
            abbreviated(w.executed_macs),
            abbreviated(w.fvcore_macs),
            _mib(w.peak_bytes),
        ]
        for *names, w in sorted(wholes, key=lambda row: row[1])
    ]
    header = ["filter", "pass", "params", "MACs", "executed", "fvcore", "peak MiB"]
    return Table("Cost of the whole model", header, rows, labels=2)  # type: ignore[arg-type]


def _mib(size: int | None) -> str:
    return significant(scaled(size, 2**-20))


def _recommendation(study: Study, outcomes: list[Outcome]) -> Iterator[str]:
    if not study.plan:
        yield "Replace nothing. A plan needs layers that save MACs and 10% of their time, and a faster whole model."
        return
    counts = " and ".join(f"{count} with {name}" for name, count in Counter(study.plan.values()).items())
    yield f"Of {len({layer.name for layer in study.layers})} convolutions, replace {counts} (marked * below)."
    for outcome in (outcome for outcome in outcomes if outcome.total.replaced == study.plan):
        figures = f"{outcome.speedup.value:.2f} times as fast ({interval(outcome.speedup)})"
        yield f"With that plan the whole {outcome.total.pass_name} pass is {figures}."
    yield "A converted model needs training. `--plan FILE` saves this plan for `convert` and `cnnbench train`."


def _problems(study: Study) -> Iterator[str]:
    yield from study.notes
    for layer in study.layers:
        if (result := study.result_of(layer)) and result.status != "ok":
            yield f"{layer.name} ({layer.filter}) {result.status}: {result.reason}."
    for race in [total.race for total in study.totals] + [r.measurement.race for r in study.results if r.measurement]:
        yield from race_warnings(race)
    for whole in (*study.baselines.values(), *(total.whole for total in study.totals)):
        # A masked layer executes more than the stock form that fvcore is given; comb's sums are in neither.
        if whole.fvcore_macs is not None and not 0.98 * whole.macs <= whole.fvcore_macs <= whole.executed_macs:
            yield f"fvcore counts {whole.fvcore_macs:,} MACs, not {whole.macs:,}: the two cover different operators."


def _layer_tables(study: Study) -> Iterator[Table]:
    """Layers of one shape share a row, with the figures of one call."""
    tables: dict[tuple[str, str], dict[int, list[ModelLayer]]] = {}
    for layer in study.layers:
        if layer.result is not None:
            tables.setdefault((layer.filter, layer.pass_name), {}).setdefault(layer.result, []).append(layer)
    header = ["layer", "shape", "MACs\nwas/now", "ms\nwas/now", "MiB\nwas/now", "speed\n-up"]
    for (name, pass_name), groups in tables.items():
        rows = [row for layers in groups.values() if (row := _group_row(study, layers))]
        yield Table(f"One call of each layer: {name}, {pass_name}", header, rows, labels=2)


def _group_row(study: Study, layers: list[ModelLayer]) -> list[str] | None:
    first, result = layers[0], study.result_of(layers[0])
    if result is None or (found := compared(result)) is None:
        return None
    conv, sides = result.workload.conv, (found.baseline, found.candidate)
    shape = f"{dimensions(conv.kernel)} {conv.cin}>{conv.cout} {dimensions(result.workload.size)}"
    marks = {"s": max(conv.stride), "d": max(conv.dilation), "g": conv.groups}
    return [
        first.name + (f" +{len(layers) - 1}" if len(layers) > 1 else ""),
        shape + "".join(f" {mark}{value}" for mark, value in marks.items() if value > 1),
        "/".join(abbreviated(side.side.macs) for side in sides),
        "/".join(fixed(side.seconds * 1e3, 2 if side.seconds < 0.01 else 1) for side in sides),
        "/".join(fixed(scaled(side.side.peak_bytes, 2**-20), 1) for side in sides),
        ("*" if study.plan.get(first.name) == first.filter else "")
        + fixed(found.measured.value)
        + "?" * is_uncertain(found.measured),
    ]


def _left_alone(study: Study) -> Iterator[Notes]:
    names: dict[tuple[str, str], dict[str, None]] = {}
    for layer in study.layers:
        if layer.reason:
            names.setdefault((layer.filter, layer.reason), {})[layer.name] = None
    if names:
        lines = [f"By {name}, because {reason}: {', '.join(layers)}." for (name, reason), layers in names.items()]
        yield Notes("Left alone", lines)


def _uncounted(study: Study) -> Iterator[Notes]:
    lines = [f"{name}: {', '.join(whole.uncounted)}." for name, whole in study.baselines.items() if whole.uncounted]
    if lines:
        yield Notes("Operators of the original model that are timed but not counted", lines)


def _figures(layer: str, filter: str, pass_name: str, macs: int, baseline_macs: int, **more: Any) -> dict[str, Any]:
    empty = dict.fromkeys(
        "time_ms baseline_time_ms speedup speedup_low speedup_high limit peak_bytes baseline_peak_bytes params "  # noqa: SIM905
        "baseline_params fvcore_macs baseline_fvcore_macs calls shape recommended status note".split()
    )
    names = {"layer": layer, "filter": filter, "pass": pass_name, "macs": macs, "baseline_macs": baseline_macs}
    return names | empty | more


def _paired(own: Any, baseline: Any, seconds: tuple[float, float], speedup: Interval) -> dict[str, Any]:
    figures = {"time_ms": 1e3 * seconds[0], "baseline_time_ms": 1e3 * seconds[1], **speedup_columns(speedup)}
    for name in ("peak_bytes", "params", "fvcore_macs"):
        figures |= {name: getattr(own, name), f"baseline_{name}": getattr(baseline, name)}
    return figures


def _layer_row(study: Study, layer: ModelLayer) -> dict[str, Any]:
    result = study.result_of(layer)
    more: dict[str, Any] = {"status": "left alone", "note": layer.reason}
    if result is not None:
        more = {"status": result.status, "note": result.reason, "shape": describe_workload(result.workload)}
    if found := compared(result):
        seconds = layer.calls * found.candidate.seconds, layer.calls * found.baseline.seconds
        more |= _paired(found.candidate.side, found.baseline.side, seconds, found.measured)
    more |= {"calls": layer.calls, "recommended": study.plan.get(layer.name) == layer.filter}
    return _figures(layer.name, layer.filter, layer.pass_name, layer.macs, layer.baseline_macs, **more)


def _total_row(outcome: Outcome) -> dict[str, Any]:
    total = outcome.total
    seconds = median_time(total.race.candidate), median_time(total.race.baseline)
    more = _paired(total.whole, outcome.baseline, seconds, outcome.speedup)
    more |= {"limit": outcome.limit, "status": "ok", "note": " ".join(race_warnings(total.race))}
    name = "planned total" if total.filter == "plan" else "total"
    return _figures(name, total.filter, total.pass_name, total.whole.macs, outcome.baseline.macs, **more)
