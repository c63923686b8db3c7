"""Plots of layer measurements: along a sweep's axes, on the roofline, and by kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from cnnbench.records import LayerResult
from cnnbench.report.document import COLOURS, MARKERS, Picture
from cnnbench.report.trends import Row, along, is_numeric, like_for_like, mean_ratio

Series = dict[str, list[Row]]
AXIS_LABELS = {
    "k": "kernel size (pixels)",
    "c": "channels",
    "cin": "input channels",
    "cout": "output channels",
    "size": "input size (pixels)",
    "batch": "batch (images)",
}
MOST_PANELS, MOST_TICKS, MOST_BARS = 12, 12, 24


def _panels(figure: Any, count: int, width: float = 4.2, height: float = 3.5) -> list[Any]:
    columns = count if count <= 3 else 2 if count == 4 else 3
    rows = -(-count // columns)
    figure.set_size_inches(max(6.5, width * columns), height * rows + 0.5)
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _ticks(values: Sequence[Any]) -> slice:
    return slice(None, None, 1 + len(values) // MOST_TICKS)


def along_axes(series: Series, axes: Sequence[str]) -> Iterator[Picture]:
    shown = dict(itertools.islice(series.items(), MOST_PANELS))
    cut = f" The first {MOST_PANELS} of {len(series)} series are shown." if len(series) > MOST_PANELS else ""
    for axis in axes if shown else ():
        caption = f"Speed-up along {axis}, as the geometric mean over any other axes, with 95% intervals.{cut}"
        yield Picture(f"along-{axis}", caption, partial(_draw_axis, shown, axis, axes))
    if shown and len(axes) > 1:
        yield Picture(
            "map", f"Measured speed-up by {axes[0]} and {axes[1]}.{cut}", partial(_draw_map, shown, *axes[:2])
        )


def _draw_axis(series: Series, axis: str, axes: Sequence[str], figure: Any) -> None:
    panels = _panels(figure, len(series))
    for panel, (name, rows) in zip(panels, series.items(), strict=True):
        groups = along(like_for_like(rows, axis, axes), axis)
        x = list(groups) if is_numeric(groups) else list(range(len(groups)))

        def curve(column: str, groups: Any = groups) -> list[float]:
            return [mean_ratio(group, column) or math.nan for group in groups.values()]

        value, low, high = map(curve, ("speedup", "speedup_low", "speedup_high"))
        reach = [[abs(v - bound) for v, bound in zip(value, side, strict=True)] for side in (low, high)]
        panel.errorbar(x, value, reach, color=COLOURS[0], marker="o", markersize=4, capsize=3, label="measured")
        panel.plot(x, curve("paper_speedup"), "--", color=COLOURS[1], marker="_", label="paper's formula")
        panel.plot(x, curve("counted_speedup"), ":", color=COLOURS[2], marker="_", label="counted MACs")
        panel.axhline(1, color="grey", linewidth=0.8)
        if x and is_numeric(groups) and x[0] > 0 and x[-1] >= 8 * x[0]:
            panel.set_xscale("log", base=2)
            panel.minorticks_off()
        panel.set_xticks(x[_ticks(x)], [str(value) for value in groups][_ticks(x)])
        panel.set(
            title=name, xlabel=AXIS_LABELS.get(axis, axis), ylabel="speed-up (baseline time / time)", ylim=(0, None)
        )
        panel.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)


def _draw_map(series: Series, first: str, second: str, figure: Any) -> None:
    from matplotlib.colors import LogNorm

    limit = max(2, *(max(row["speedup"], 1 / row["speedup"]) for rows in series.values() for row in rows))
    panels = _panels(figure, len(series))
    for panel, (name, rows) in zip(panels, series.items(), strict=True):
        lines, columns = along(rows, first), list(along(rows, second))
        cells = [
            [mean_ratio(groups.get(value, []), "speedup") or math.nan for value in columns]
            for groups in (along(line, second) for line in lines.values())
        ]
        image = panel.imshow(cells, cmap="PuOr", norm=LogNorm(1 / limit, limit), origin="lower", aspect="auto")
        for i, j in (
            itertools.product(range(len(lines)), range(len(columns))) if max(len(lines), len(columns)) <= 8 else ()
        ):
            if not math.isnan(cells[i][j]):
                dark = abs(math.log(cells[i][j], limit)) > 0.55
                panel.text(
                    j, i, f"{cells[i][j]:.2f}", ha="center", va="center", color="white" if dark else "black", size=9
                )
        for ticks, values in ((panel.set_xticks, columns), (panel.set_yticks, list(lines))):
            ticks(range(len(values))[_ticks(values)], [str(value) for value in values][_ticks(values)])
        panel.set(title=name, xlabel=AXIS_LABELS.get(second, second), ylabel=AXIS_LABELS.get(first, first))
    bar = figure.colorbar(image, ax=panels, label="speed-up (baseline time / time)", format="%.2g")
    bar.set_ticks([1 / limit, limit**-0.5, 1, limit**0.5, limit])
    bar.minorticks_off()


def roofline(rows: Sequence[Row]) -> Iterator[Picture]:
    """A panel for each device, dtype and thread count, since each has its own roof."""
    roofs: Series = {}
    for row in (row for row in rows if row["gflops"]):
        where = f"{row.get('hardware') or row['device']}, {row['dtype']}{', TF32' * row['tf32']}"
        roofs.setdefault(where + (f", {row['threads']} threads" if row["device"] == "cpu" else ""), []).append(row)
    if roofs:
        caption = "Each layer's rate against its FLOPs per byte that must move. The line is the device's measured roof."
        yield Picture("roofline", caption, partial(_draw_roofline, dict(itertools.islice(roofs.items(), MOST_PANELS))))


def _draw_roofline(roofs: Series, figure: Any) -> None:
    for panel, (name, rows) in zip(_panels(figure, len(roofs), 7.5, 4.2), roofs.items(), strict=True):
        points: dict[str, list[tuple[float, float]]] = {}
        for row, prefix in itertools.product(rows, ("baseline_", "")):
            spot = row[f"{prefix}flops"] / row[f"{prefix}traffic_bytes"], row[f"{prefix}gflops"]
            points.setdefault(f"{row['baseline']} (stock)" if prefix else row["filter"], []).append(spot)
        for index, (label, spots) in enumerate(points.items()):
            style = {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
            panel.plot(*zip(*spots, strict=True), linestyle="", markersize=6, alpha=0.8, label=label, **style)
        rate, bandwidth = (max(row[key] for row in rows) for key in ("peak_gflops", "peak_gb_per_s"))
        intensities = [rate / bandwidth, *(x for spots in points.values() for x, _ in spots)]
        corners = [min(intensities) / 2, rate / bandwidth, max(intensities) * 2]
        panel.plot(corners, [min(rate, x * bandwidth) for x in corners], color="grey", label="roof")
        panel.set(xscale="log", yscale="log", xlabel="arithmetic intensity (FLOPs / byte)", ylabel="rate (GFLOP/s)")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(_round_numbers())
            axis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.set_title(name, fontsize=10)
        panel.grid(alpha=0.25)
        panel.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _round_numbers() -> Any:
    from matplotlib.ticker import LogLocator

    return LogLocator(subs=(1, 2, 5), numticks=12)


def by_kernel(results: Sequence[LayerResult]) -> Iterator[Picture]:
    profiled = [
        r for r in results if r.measurement and r.measurement.candidate.kernels and r.measurement.baseline.kernels
    ]
    if 0 < len(profiled) <= MOST_BARS:
        caption = "Profiled time of one call, by kernel. Each filter stands under its baseline."
        yield Picture("kernels", caption, partial(_draw_kernels, profiled))


def _draw_kernels(results: Sequence[LayerResult], figure: Any) -> None:
    several = len({result.workload for result in results}) > 1
    bars = []
    for result in results:
        assert result.measurement is not None
        conv = result.workload.conv
        case = (
            (result.name or f"k{conv.kernel[0]} {conv.cin}>{conv.cout} s{result.workload.size[0]}") + ": "
            if several
            else ""
        )
        for side in (result.measurement.baseline, result.measurement.candidate):
            times = {kernel.name: 1e3 * kernel.seconds for kernel in side.kernels or ()}
            bars.append((f"{case}{side.name} ({side.impl}), {result.pass_name}", times))
    totals = {name: sum(times.get(name, 0) for _, times in bars) for _, own in bars for name in own}
    named = sorted(totals, key=lambda name: -totals[name])[: len(COLOURS) - 1]
    figure.set_size_inches(9, 1.8 + 0.24 * len(bars))
    panel, left = figure.add_subplot(), [0.0] * len(bars)
    y = [index + index // 2 * 0.5 for index in range(len(bars))]
    for name, colour in [*zip(named, COLOURS, strict=False), *[(None, "grey")] * (len(totals) > len(named))]:
        widths = [
            times.get(name, 0) if name else sum(t for k, t in times.items() if k not in named) for _, times in bars
        ]
        panel.barh(y, widths, left=left, color=colour, edgecolor="white", label=(name or "other")[:45])
        left = [a + b for a, b in zip(left, widths, strict=True)]
    panel.set_yticks(y, [label[:60] for label, _ in bars], fontsize=8)
    panel.set(xlabel="kernel time (ms)", ylim=(y[-1] + 0.7, -0.7), xlim=(0, 1.03 * max(left)))
    figure.legend(fontsize=8, loc="outside lower center", ncols=3, frameon=False)
