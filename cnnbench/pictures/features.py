"""LeNet's feature maps for one image (Mamalet and Garcia, Fig. 3)."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from cnnbench.errors import BadInput
from cnnbench.models.lenet import LeNet
from cnnbench.phrases import dimensions
from cnnbench.pictures.canvas import without_ticks
from cnnbench.pictures.subjects import Subjects
from cnnbench.pictures.trained import Trained

# In inches.
WIDTH = 7.0
TALLEST = 0.9
GAP = 0.07


def check(networks: Sequence[Trained]) -> None:
    for network in networks:
        if not isinstance(network.model, LeNet):
            model = network.checkpoint.network.model
            raise BadInput(f"{network.path} is a {model}, and features draws lenet. Use `cnnbench visualize gradcam`.")


def draw(figure: Figure, networks: Sequence[Trained], subject: Subjects) -> list[str]:
    """Returns each network's heading, which holds its prediction."""
    layers, headings = [], []
    for network in networks:
        assert isinstance(network.model, LeNet)
        x = network.inputs(subject.split)
        layers.append({name: maps[0] for name, maps in network.model.feature_maps(x).items()})
        prediction = network.prediction(network.model(x)[0])
        headings.append(f"{network.checkpoint.network.label} ({network.record}) predicts {prediction}")
    heights = [[_height(maps) + GAP for name, maps in each.items() if name != "input"] for each in layers]
    totals = [sum(rows) + 0.4 for rows in heights]
    figure.set_size_inches(WIDTH + 2, sum(totals) + 0.6)
    figure.suptitle("Feature maps for " + subject.titles[0].replace("\n", ", "))
    figure.supxlabel(
        "Each map runs from its own lowest value (black) to its highest (white). Sizes are rows x columns."
    )
    panels = figure.subfigures(len(networks), squeeze=False, height_ratios=totals)[:, 0]
    for panel, heading, each, rows in zip(panels, headings, layers, heights, strict=True):
        panel.suptitle(heading, fontsize=9, fontweight="bold")
        grid = panel.add_gridspec(len(rows), 2, height_ratios=rows, width_ratios=(1, WIDTH))
        image = panel.add_subplot(grid[:, 0], title="input")
        image.imshow(each.pop("input")[0].numpy(), cmap="gray")
        without_ticks(image)
        for row, (name, maps) in enumerate(each.items()):
            _draw_row(panel.add_subplot(grid[row, 1]), name, maps)
    return headings


def _height(maps: Tensor) -> float:
    """As large as the row allows, with square pixels."""
    count, rows, cols = maps.shape
    return min(TALLEST, (WIDTH / count - GAP) * rows / cols)


def _draw_row(axes: Any, name: str, maps: Tensor) -> None:
    (count, rows, cols), height = maps.shape, _height(maps)
    width = height * cols / rows
    for index, values in enumerate(maps):
        left = index * WIDTH / count
        axes.imshow(values.numpy(), cmap="gray", extent=(left, left + width, height, 0))
        axes.add_patch(Rectangle((left, 0), width, height, fill=False, linewidth=0.5, clip_on=False))
    axes.set(xlim=(0, WIDTH), ylim=(height, 0), frame_on=False, anchor="W")
    axes.set_ylabel(f"{name}\n{dimensions((rows, cols))}", rotation=0, ha="right", va="center")
    without_ticks(axes)
