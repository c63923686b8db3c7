"""The tables of `cnnbench layer`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cnnbench.analysis import Comparison, Performance, race_warnings
from cnnbench.phrases import describe_workload, square_or_pair
from cnnbench.printed import PRINTED
from cnnbench.records import USERS_CLAIM, LayerResult, Machine, Measurement, Mode, Profile, Telemetry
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
from cnnbench.report.machine import device_line, provenance

METHOD = (
    "Baseline and filter alternate in random order, each in its faster memory layout, after a check against "
    "the float64 reference. FLOPs = 2 x MACs; train is forward plus gradients."
)
_LAYOUTS = {"channels-first": "NCHW", "channels-last": "NHWC"}


@dataclass(frozen=True)
class Metric:
    """A figure that the filter and its baseline both have."""

    column: str  # in CSV; the baseline's is prefixed
    label: str
    value: Callable[[Performance], Any]
    text: Callable[[Any], str] = significant


METRICS = {
    metric.column: metric
    for metric in (
        Metric("layout", "layout", lambda p: p.side.layout, lambda name: _LAYOUTS.get(name, name)),
        Metric("params", "parameters", lambda p: p.side.params, exact),
        Metric("macs", "MACs", lambda p: p.side.macs or None, exact),
        Metric("flops", "FLOPs", lambda p: p.flops or None, exact),
        Metric("executed_macs", "executed MACs", lambda p: p.side.executed_macs, exact),
        Metric("fvcore_macs", "fvcore MACs", lambda p: p.side.fvcore_macs, exact),
        Metric("time_ms", "time, ms", lambda p: p.seconds * 1e3),
        Metric(
            "kernel_ms",
            "kernels, ms",
            lambda p: scaled(p.kernel_s, 1e3),
            lambda v: "unavailable" if v is None else significant(v),
        ),
        Metric("launches", "launches", lambda p: p.launches, exact),
        Metric("peak_bytes", "peak MiB", lambda p: p.side.peak_bytes, lambda v: significant(scaled(v, 2**-20))),
        Metric("gflops", "GFLOP/s", lambda p: p.flops_per_s / 1e9 or None),
        Metric("percent_of_peak", "% of peak", lambda p: p.share_of_peak * 100 or None, exact),
        Metric("energy_j", "energy, mJ", lambda p: p.side.energy_j, lambda v: significant(scaled(v, 1e3))),
        Metric("first_call_s", "first call, s", lambda p: p.side.first_call_s, fixed),
    )
}


@dataclass(frozen=True)
class Row:
    result: LayerResult
    measurement: Measurement
    comparison: Comparison

    @property
    def names(self) -> list[str]:
        return [self.result.filter, self.measurement.candidate.impl, self.result.pass_name]

    @property
    def label(self) -> str:
        return "{} ({}), {}".format(*self.names)


def _row(result: LayerResult) -> Row | None:
    measurement = result.measurement
    return None if measurement is None else Row(result, measurement, Comparison(result, measurement))


def document(profile: Profile, kernels: bool = False) -> Document:
    data = [data_row(result) for result in profile.layers]
    pictures = [*plots.roofline(data), *plots.by_kernel(profile.layers)]
    blocks = [*sections(profile.layers, profile.machine, kernels), *pictures, provenance(profile, METHOD)]
    names = dict.fromkeys(result.filter for result in profile.layers)
    subject = ", ".join(names) if len(names) <= 4 else f"{len(names)} filters"
    return Document(f"cnnbench layer: {subject}", blocks, data)


def sections(results: Sequence[LayerResult], machine: Machine, kernels: bool, brief: bool = False) -> Iterator[Block]:
    """One section for each workload, settings and mode, so that no ratio stands beside another mode's."""
    groups: dict[Any, list[LayerResult]] = {}
    for result in results:
        groups.setdefault((result.workload, result.settings, result.mode), []).append(result)
    for group in groups.values():
        rows = [row for result in group if (row := _row(result))]
        yield Notes(None, list(_setting(group[0], rows, machine)))
        if rows:
            yield _ratios(rows)
        if problems := list(dict.fromkeys(_problems(group, rows))):
            yield Notes("Warnings", problems, warning=True)
        if rows and not brief:
            yield Notes("Verdict", [f"{r.label}: {r.comparison.verdict}. {r.comparison.cause()}" for r in rows])
            yield from _formulas(rows)
            yield from _side_by_side(rows) if len({tuple(row.names[:2]) for row in rows}) == 1 else _overview(rows)
            yield from _footnotes(rows)
        if kernels:
            yield from kernel_tables(group)


def _setting(result: LayerResult, rows: list[Row], machine: Machine) -> Iterator[str]:
    yield f"Layer: {describe_workload(result.workload)}"
    yield device_line(machine, result.settings)
    if result.settings.device != "cpu":
        yield f"Timing: {_mode_text(result.mode)}"
    if rows:
        peaks, telemetry = rows[0].measurement.peaks, rows[-1].measurement.telemetry
        rate, bandwidth = significant(peaks.flops_per_s / 1e9), significant(peaks.bytes_per_s / 1e9)
        yield f"Measured peaks: {rate} GFLOP/s, {bandwidth} GB/s"
        if telemetry:
            yield (
                f"Card: {exact(telemetry.sm_mhz)} MHz, memory {exact(telemetry.memory_mhz)} MHz, "
                f"{exact(telemetry.power_w)} of {exact(telemetry.power_limit_w)} W, {exact(telemetry.temperature_c)} C"
            )


def _mode_text(mode: Mode) -> str:
    return f"{'eager launches' if mode.launch == 'eager' else 'graph replay'}, {mode.l2} L2"


def _ratios(rows: list[Row]) -> Table:
    header = ["filter", "impl", "pass", "paper", "counted", "roofline", "measured", "95% interval"]
    cells = []
    for row in rows:
        claim, found = row.result.claim, row.comparison
        ratios = claim and claim.speedup, found.counted, found.roofline, found.measured.value
        cells.append([*row.names, *map(fixed, ratios), interval(found.measured)])  # type: ignore[arg-type]
    baselines: dict[str, dict[str, None]] = {}
    for row in rows:
        baselines.setdefault(row.measurement.baseline.name, {})[row.result.filter] = None
    over = [name if len(baselines) == 1 else f"{name} ({', '.join(users)})" for name, users in baselines.items()]
    return Table(f"Speed-up over stock {' or '.join(over)}", header, cells, labels=3)


def _problems(results: list[LayerResult], rows: list[Row]) -> Iterator[str]:
    for result in results:
        if result.status != "ok":
            yield f"{result.filter} ({result.impl}) {result.status}: {result.reason}."
    for row in rows:
        yield from race_warnings(row.measurement.race)
        if (telemetry := row.measurement.telemetry) and telemetry.other_processes:
            yield f"Other processes on the GPU: {telemetry.other_processes}. Repeat when the card is free."
        for side in (row.measurement.baseline, row.measurement.candidate):
            # The separable Triton kernel recomputes its strips' edges, which the stock form does not.
            if side.fvcore_macs not in (None, side.executed_macs) and side.impl != "triton":
                yield f"{side.name} executes {side.executed_macs:,} MACs, but fvcore counts {side.fvcore_macs:,}."
        claim, baseline, own = row.result.claim, row.measurement.baseline, row.measurement.candidate
        if row.measurement.error is None and not own.executed_macs:
            yield f"{own.name} has no count, and no claim can be checked: it runs only {', '.join(own.uncounted)}."
        if claim and claim.source == USERS_CLAIM and own.executed_macs * claim.speedup > 1.02 * baseline.executed_macs:
            yield (
                f"{row.label} executes more than it claims: {own.executed_macs:,} MACs, where a speed-up of "
                f"{claim.speedup:g} allows {baseline.executed_macs / claim.speedup:,.0f}."
            )


def _formulas(rows: list[Row]) -> Iterator[Notes]:
    printed_filters = {network.filter for network in PRINTED} - {"standard"}
    passes: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        if row.result.claim or row.result.filter in printed_filters:
            claim = row.result.claim
            text = f" ({claim.source}): {claim.formula}" if claim else ": none applies."
            passes.setdefault((row.result.filter, text), {})[row.result.pass_name] = None
    if passes:
        yield Notes("Paper's formula", [f"{name}, {' and '.join(used)}{text}" for (name, text), used in passes.items()])


def _shown(rows: list[Row]) -> list[Metric]:
    return [m for m in METRICS.values() if m.column != "energy_j" or rows[0].result.settings.energy]


def _side_by_side(rows: list[Row]) -> Iterator[Table]:
    sides = [(row, side) for row in rows for side in (row.comparison.baseline, row.comparison.candidate)]
    header = ["", *(f"{row.result.pass_name}\n{side.side.name}" for row, side in sides)]
    cells = [[metric.label, *(metric.text(metric.value(side)) for _, side in sides)] for metric in _shown(rows)]
    yield Table("Per call, whole batch", header, cells)


def _overview(rows: list[Row]) -> Iterator[Table]:
    """Each baseline once, above its filters. Counts are abbreviated to fit; CSV and JSON have them exactly."""
    sides: dict[tuple[str, ...], Performance] = {}
    for row in sorted(rows, key=lambda row: (row.result.pass_name, row.measurement.baseline.name)):
        for side in (row.comparison.baseline, row.comparison.candidate):
            sides.setdefault((side.side.name, side.side.impl, row.result.pass_name), side)
    counts = {
        "params": "params",
        "macs": "MACs",
        "flops": "FLOPs",
        "executed_macs": "executed",
        "fvcore_macs": "fvcore",
    }
    yield Table(
        "Work per call, whole batch",
        ["filter", "impl", "pass", *counts.values()],
        [[*names, *(abbreviated(METRICS[column].value(side)) for column in counts)] for names, side in sides.items()],
        labels=3,
    )
    timed = ("time_ms", "kernel_ms", "launches", "peak_bytes", "percent_of_peak", "energy_j")
    metrics = [metric for metric in _shown(rows) if metric.column in timed]
    yield Table(
        "Time and memory per call",
        [
            "filter",
            "impl",
            "pass",
            *(m.label.replace(", ", "\n").replace(" MiB", "\nMiB").replace(" peak", "\npeak") for m in metrics),
        ],
        [[*names, *(metric.text(metric.value(side)) for metric in metrics)] for names, side in sides.items()],
        labels=3,
    )


def _footnotes(rows: list[Row]) -> Iterator[Notes]:
    uncounted: dict[str, set[str]] = {}
    sides = [side for row in rows for side in (row.comparison.baseline, row.comparison.candidate)]
    for side in (side.side for side in sides if side.side.uncounted):
        uncounted.setdefault(f"{side.name} ({side.impl})", set()).update(side.uncounted)
    lines = [f"Timed but not counted in {name}: {', '.join(sorted(names))}." for name, names in uncounted.items()]
    if any(row.result.filter == "comb" for row in rows):
        lines.append("Comb's MACs include the uniform mapping's sums; executed and fvcore MACs are convolution only.")
    for name in dict.fromkeys(row.result.filter for row in rows if row.measurement.error is None):
        lines.append(f"{name} has no reference, so its results were not checked, and its MACs are those it executes.")
    if any(side.share_of_peak > 1 for side in sides):
        lines.append("A rate can pass the peak because MACs include taps on padding, which kernels may skip.")
    if lines:
        yield Notes("Notes", lines)


def kernel_tables(results: Sequence[LayerResult]) -> Iterator[Table]:
    return (_kernels(row) for result in results if (row := _row(result)))


def _kernels(row: Row) -> Table:
    cells = []
    for side in (row.measurement.baseline, row.measurement.candidate):
        found = [[side.name, k.name, f"{k.launches:g}", significant(k.seconds * 1e3)] for k in side.kernels or []]
        cells += found or [[side.name, "unavailable", MISSING, MISSING]]
    return Table(
        f"Kernels: {row.result.name + ', ' if row.result.name else ''}{row.label}",
        ["layer", "kernel", "launches", "ms"],
        cells,
        labels=2,
    )


def case_columns(result: LayerResult) -> dict[str, Any]:
    work, conv, settings = result.workload, result.workload.conv, result.settings
    return {
        "name": result.name,
        "filter": result.filter,
        "impl": result.measurement.candidate.impl if result.measurement else result.impl,
        "pass": result.pass_name,
        "k": square_or_pair(conv.kernel),
        "cin": conv.cin,
        "cout": conv.cout,
        "size": square_or_pair(work.size),
        "batch": work.batch,
        "padding": conv.padding if conv.padding == "same" else square_or_pair(conv.padding),
        "stride": square_or_pair(conv.stride),
        "dilation": square_or_pair(conv.dilation),
        **{name: getattr(conv, name) for name in ("groups", "bias", "interleave", "phase", "uniform")},
        "next_k": work.next_k,
        "input_grad": work.input_grad,
        "asked_impl": result.impl,
        **{name: getattr(settings, name) for name in ("device", "dtype", "tf32", "threads", "seed")},
        **vars(result.mode),
    }


def data_row(result: LayerResult) -> dict[str, Any]:
    row = _row(result)
    found, race = (row.comparison, row.measurement.race) if row else (None, None)
    data = case_columns(result) | {
        "baseline": row and row.measurement.baseline.name,
        "paper_speedup": result.claim and result.claim.speedup,
        "counted_speedup": found and found.counted,
        "roofline_speedup": found and found.roofline,
        **speedup_columns(found.measured if found else None),
        "verdict": found and found.verdict,
    }
    for metric, (prefix, side) in itertools.product(METRICS.values(), (("", "candidate"), ("baseline_", "baseline"))):
        data[prefix + metric.column] = found and metric.value(getattr(found, side))
    telemetry = row and row.measurement.telemetry
    return data | {
        "traffic_bytes": row and row.measurement.candidate.traffic_bytes,
        "baseline_traffic_bytes": row and row.measurement.baseline.traffic_bytes,
        "peak_gflops": row and row.measurement.peaks.flops_per_s / 1e9,
        "peak_gb_per_s": row and row.measurement.peaks.bytes_per_s / 1e9,
        "uncounted": row and " ".join(row.measurement.candidate.uncounted),
        "baseline_uncounted": row and " ".join(row.measurement.baseline.uncounted),
        **(asdict(telemetry) if telemetry else dict.fromkeys(Telemetry.__dataclass_fields__)),
        "throttled_pairs": race.throttled_pairs if race and telemetry else None,
        "other_load": race and race.other_load,
        "status": result.status,
        "note": " ".join(dict.fromkeys(_problems([result], [row] if row else []))),
    }
