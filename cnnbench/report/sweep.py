"""The tables of `cnnbench sweep`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cnnbench.analysis import Interval
from cnnbench.records import Profile
from cnnbench.report import layer, plots
from cnnbench.report.document import MISSING, Block, Document, Notes, Table, fixed, interval, significant
from cnnbench.report.machine import describe, device_line, provenance
from cnnbench.report.trends import Row, break_even, column_of, like_for_like, mean_ratio, series_of

METHOD = (
    "Means are geometric. Along an axis they are over what was measured at all its values, and a break-even point is "
    "interpolated between the two values around it."
)
MOST_WARNINGS = 12
_SHAPE = ("k", "cin", "cout", "size", "batch", "padding", "stride", "dilation", "groups", "dtype", "threads")


def document(profile: Profile, kernels: bool = False) -> Document:
    machines = [result.machine or profile.machine for result in profile.layers]
    rows = [
        layer.data_row(r) | {"machine": describe(m), "hardware": m.gpu or m.processor}
        for r, m in zip(profile.layers, machines, strict=True)
    ]
    statuses = ", ".join(f"{count:,} {status}" for status, count in Counter(row["status"] for row in rows).items())
    shown = [column_of(axis) for axis in profile.axes]
    constant = [key for key in _SHAPE[:-2] if len({row[key] for row in rows}) == 1]
    devices = dict.fromkeys(device_line(m, r.settings) for r, m in zip(profile.layers, machines, strict=True))
    setting = [f"Cases: {statuses}", "In all: " + (", ".join(f"{key} {rows[0][key]}" for key in constant) or MISSING)]
    # Whatever else tells rows apart. A name stands for its shape.
    others = ("launch", "l2") if all(row["name"] for row in rows) else (*_SHAPE, "launch", "l2")
    implied = {"cout"} if "c" in profile.axes else set()
    shown += [key for key in others if key not in {*shown, *implied} and len({row[key] for row in rows}) > 1]

    series = series_of(rows)
    blocks: list[Block] = [Notes(None, [*setting, *devices]), _cases(rows, profile.axes, shown), _means(series)]
    lines = [
        f"{name}, along {axis}: {break_even(like_for_like(own, axis, profile.axes), axis)}."
        for axis in profile.axes
        for name, own in series.items()
    ]
    if lines:
        blocks.append(Notes("Break-even", lines))
    if warnings := list(_warnings(rows)):
        blocks.append(Notes("Warnings", warnings, warning=True))
    if kernels:
        blocks += layer.kernel_tables(profile.layers)
    blocks += [*plots.along_axes(series, profile.axes), *plots.roofline(rows), *plots.by_kernel(profile.layers)]
    method = f"{_processes(profile)} {METHOD}"
    return Document("cnnbench sweep", [*blocks, provenance(profile, layer.METHOD, method)], rows)


def _processes(profile: Profile) -> str:
    counts = sorted({len(result.measurement.race.rounds) for result in profile.layers if result.measurement})
    if counts in ([], [1]):
        return "Each case ran in a fresh process."
    span = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    return f"Each case ran in {span} fresh processes, spread over the sweep, and its interval is from their variation."


def _cases(rows: Sequence[Row], axes: Sequence[str], shown: Sequence[str]) -> Table:
    names = {"name": "name"} if any(row["name"] for row in rows) else {}
    names |= {"filter": "filter"} | ({"impl": "impl"} if len({row["asked_impl"] for row in rows}) > 1 else {})
    names |= {"pass": "pass"}
    labels = len(names)
    names |= {column: "c" if column == "cin" and "c" in axes else column for column in shown}
    cells = []
    for row in rows:
        measured = row["speedup"] and Interval(row["speedup"], row["speedup_low"], row["speedup_high"])
        figures = [significant(row["time_ms"]), fixed(row["paper_speedup"]), fixed(row["counted_speedup"])]
        figures += [fixed(row["speedup"]) if measured else row["status"], interval(measured)]
        cells.append([MISSING if row[key] is None else str(row[key]) for key in names] + figures)
    return Table("Speed-up", [*names.values(), "ms", "paper", "counted", "measured", "95% interval"], cells, labels)


def _means(series: dict[str, list[Row]]) -> Table:
    cells = []
    for name, rows in series.items():
        means = [mean_ratio(rows, column) for column in ("paper_speedup", "counted_speedup", "speedup")]
        extremes = [pick(row["speedup"] for row in rows) for pick in (min, max)]
        cells.append([name, str(len(rows)), *map(fixed, means + extremes)])
    return Table("Geometric mean", ["filter", "cases", "paper", "counted", "measured", "lowest", "highest"], cells)


def _warnings(rows: Sequence[Row]) -> Iterator[str]:
    notes = Counter(row["note"] for row in rows if row["note"])
    for note, count in notes.most_common(MOST_WARNINGS):
        yield f"{count:,} case{'s' * (count > 1)}: {note}"
    if len(notes) > MOST_WARNINGS:
        yield f"{len(notes) - MOST_WARNINGS:,} more are in the CSV's note column."
