"""What every picture shares: its file, its colours, and plain text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from cnnbench.files import readable, replacing
from cnnbench.report.document import COLOURS

CONVOLVED, UNIFORM = COLOURS[0], COLOURS[4]  # blue and orange, which also differ in grey
DPI = 150
_STYLE = {
    "text.parse_math": False,  # class and file names may hold dollar signs
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10.5,
    "figure.labelsize": 8,
    "legend.frameon": False,
    "image.interpolation": "nearest",
    "svg.hashsalt": "cnnbench",  # the same picture gives the same bytes
}


@contextmanager
def drawing(path: Path) -> Iterator[Figure]:
    """Yield a figure, and write it in the format of the path's extension. A user's matplotlibrc has no effect."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it shows as a box, which says the same
        figure, kind = Figure(layout="constrained"), path.suffix.lower()[1:]
        yield figure
        metadata = {"Date": None} if kind == "svg" else {"Software": None}
        with replacing(path) as draft:
            figure.savefig(draft, format=kind, dpi=DPI, metadata=metadata, bbox_inches="tight")


def label(text: str, most: int = 18) -> str:
    """A user's text, short enough for a panel and without characters that a font or XML refuses."""
    text = "".join(character if character.isprintable() else "?" for character in readable(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def without_ticks(axes: Any) -> None:
    axes.set(xticks=[], yticks=[])


def cell_borders(axes: Any, rows: int, cols: int, colour: str = "white") -> None:
    width = min(1.0, 12 / max(rows, cols))
    axes.hlines([row + 0.5 for row in range(rows - 1)], -0.5, cols - 0.5, colour, linewidth=width)
    axes.vlines([col + 0.5 for col in range(cols - 1)], -0.5, rows - 0.5, colour, linewidth=width)
    axes.set(xlim=(-0.5, cols - 0.5), ylim=(rows - 0.5, -0.5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
