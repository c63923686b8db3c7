"""What a report says, before any format says how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cnnbench.analysis import Interval

MISSING = "-"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dv"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # leading columns of text; the others are aligned as numbers


@dataclass(frozen=True)
class Notes:
    title: str | None
    lines: Sequence[str]
    warning: bool = False


@dataclass(frozen=True)
class Picture:
    name: str  # part of its file's name
    caption: str
    draw: Callable[[Any], None]  # on a matplotlib Figure


@dataclass(frozen=True)
class Heading:
    """Starts one profile's part of a document."""

    title: str


Block = Table | Notes | Picture | Heading


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    data: list[dict[str, Any]] = field(default_factory=list)  # plain values, for CSV; None is "not measured"


def fixed(value: float | None, digits: int = 2) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def exact(value: float | None) -> str:
    return fixed(value, 0)


def significant(value: float | None) -> str:
    """Three digits, and never an exponent."""
    if value is None:
        return MISSING
    return fixed(value, max(0, 2 - int(f"{value:.2e}".split("e")[1])))


def abbreviated(value: float | None) -> str:
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if value is not None and value >= 0.9995 * 10**power:
            return significant(value / 10**power) + prefix
    return exact(value)


def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def interval(speedup: Interval | None) -> str:
    return MISSING if speedup is None else f"{speedup.low:.2f}-{speedup.high:.2f}"


def speedup_columns(speedup: Interval | None) -> dict[str, float | None]:
    return dict(zip(("speedup", "speedup_low", "speedup_high"), speedup or [None] * 3, strict=True))
