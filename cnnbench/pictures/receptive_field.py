"""The input pixels that reach one output unit (Li et al., Fig. 1), from its gradient."""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from cnnbench.papers.probes import Masks, influence, pixels_seen
from cnnbench.pictures.canvas import without_ticks
from cnnbench.report.document import COLOURS, MARKERS, MISSING, Table

STACKS = {
    "standard": None,
    "comb, interleaved": Masks(interleave=True, alternate=True),
    "comb, alternating only": Masks(interleave=False, alternate=True),
    "comb, one fixed mask": Masks(interleave=False, alternate=False),
}
UNITS = ("convolved unit", "uniform unit")


@dataclass(frozen=True)
class Fields:
    title: str
    gradients: dict[str, list[list[Tensor]]]  # by stack, then by unit, then by depth

    def table(self) -> Table:
        rows = [
            [name, *(f"{pixels_seen(unit[-1]):,}" for unit in units), *[MISSING] * (len(UNITS) - len(units))]
            for name, units in self.gradients.items()
        ]
        return Table(self.title, ["stack", *UNITS], rows)


def measure(layers: int, kernel: int, channels: int) -> Fields:
    gradients = {
        name: [
            influence(masks, uniform, layers, kernel, channels) for uniform in ((False, True) if masks else (False,))
        ]
        for name, masks in STACKS.items()
    }
    return Fields(
        f"Input pixels seen by one unit: depth {layers}, {kernel}x{kernel} kernels, width {channels}", gradients
    )


def draw(figure: Figure, fields: Fields) -> None:
    figure.set_size_inches(9.6, 5.8)
    figure.suptitle(fields.title)
    grid = figure.subplots(len(UNITS), len(STACKS))
    at_input = [unit[-1] for units in fields.gradients.values() for unit in units]
    faintest = min(float(gradient[gradient > 0].log10().min()) for gradient in at_input)
    for column, (name, units) in enumerate(fields.gradients.items()):
        for row, unit in enumerate(units):
            axes, seen = grid[row, column], pixels_seen(unit[-1])
            # The logarithm of zero is left blank, so white is exactly "not seen".
            image = axes.imshow(unit[-1].log10().numpy(), cmap="viridis", vmin=min(faintest, -1), vmax=0)
            axes.set_title(f"{name}\n{UNITS[row]}: {seen:,} {'pixel' if seen == 1 else 'pixels'}")
            without_ticks(axes)
    _draw_growth(grid[1, 0], fields)  # a standard stack has no uniform unit
    figure.colorbar(image, ax=grid, shrink=0.7, aspect=30, label="log10 of the gradient; white is zero")
    figure.legend(loc="outside lower center", ncols=len(STACKS))


def _draw_growth(axes: Any, fields: Fields) -> None:
    for index, (name, units) in enumerate(fields.gradients.items()):
        counts = [pixels_seen(gradient) for gradient in units[0]]
        # Hollow markers of falling size, because curves coincide.
        style = {"marker": MARKERS[index], "markersize": 8 - 1.7 * index, "fillstyle": "none", "linewidth": 0.8}
        axes.plot(range(1, len(counts) + 1), counts, color=COLOURS[index], label=name, **style)
    axes.set(title="growth of a\nconvolved unit's field", xlabel="layers", ylabel="pixels seen", box_aspect=1)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
