"""A sweep's rows by filter and along an axis. Rows are the CSV's."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from cnnbench.analysis import Interval, verdict

Row = dict[str, Any]
# What must never be averaged together, wherever a sweep has more than one of it.
_SERIES = ("filter", "asked_impl", "pass", "launch", "l2", "hardware")


def column_of(axis: str) -> str:
    return "cin" if axis == "c" else axis


def series_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    measured = [row for row in rows if row["speedup"] is not None]
    keys = [key for key in _SERIES if key in ("filter", "pass") or len({row[key] for row in measured}) > 1]
    series: dict[str, list[Row]] = {}
    for row in measured:
        series.setdefault(", ".join(str(row[key]) for key in keys), []).append(row)
    return series


def mean_ratio(rows: Iterable[Row], column: str) -> float | None:
    """The geometric mean, or None unless every row has the figure."""
    values = [row[column] for row in rows]
    return statistics.geometric_mean(values) if values and all(values) else None


def value_of(row: Row, axis: str) -> Any:
    if axis == "groups" and row["groups"] == row["cin"] > 1:
        return "depthwise"
    return row[column_of(axis)]


def along(rows: Sequence[Row], axis: str) -> dict[Any, list[Row]]:
    """By the axis's value; in rising order if the values are numbers."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(value_of(row, axis), []).append(row)
    return dict(sorted(groups.items())) if is_numeric(groups) else groups


def like_for_like(rows: Sequence[Row], axis: str, axes: Sequence[str]) -> list[Row]:
    """The combinations of the other axes that were measured at every value, so that skipped cases shift no mean."""

    def rest(row: Row) -> tuple[Any, ...]:
        return row["name"], *(value_of(row, other) for other in axes if other != axis)

    everywhere = set.intersection(*(set(map(rest, group)) for group in along(rows, axis).values()))
    return [row for row in rows if rest(row) in everywhere]


def is_numeric(values: Iterable[Any]) -> bool:
    return all(type(value) is int for value in values)


def break_even(rows: Sequence[Row], axis: str) -> str:
    """Where the geometric mean over the other axes passes 1."""
    columns = ("speedup", "speedup_low", "speedup_high")
    means = {v: Interval(*(mean_ratio(g, column) or 1 for column in columns)) for v, g in along(rows, axis).items()}
    verdicts = {value: verdict(mean) for value, mean in means.items()}
    if len(set(verdicts.values())) < 2:
        return f"{next(iter(verdicts.values()))} at every value measured" if means else "no case ran at every value"
    texts = [
        f"{word} at {', '.join(str(v) for v in verdicts if verdicts[v] == word)}"
        for word in dict.fromkeys(verdicts.values())
    ]
    for a, b in itertools.pairwise(means) if is_numeric(means) else ():
        if {verdicts[a], verdicts[b]} == {"faster", "slower"}:
            share = math.log(means[a].value) / math.log(means[a].value / means[b].value)
            point = a * (b / a) ** share if a else b * share
            texts.append(f"even at about {point:.{int(point < 10)}f}")
    return "; ".join(texts)
