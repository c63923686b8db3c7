"""Which outputs of a comb layer are convolved, as a picture and as text."""

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from cnnbench.pictures.canvas import CONVOLVED, UNIFORM, cell_borders

PANELS_PER_ROW = 4
GAP = "   "


def _share(mask: Tensor) -> str:
    return f"{int(mask.sum()):,} of {mask.numel():,} convolved"


def as_text(mask: Tensor, title: str, columns: int, unicode: bool) -> str:
    """Channels side by side, as many as fit in `columns`."""
    off, on = "·█" if unicode else ".#"
    repeat = 2 if 2 * mask.shape[2] <= columns else 1  # two characters are about square
    width = max(repeat * mask.shape[2], len(f"channel {len(mask) - 1}"))
    panels = [
        [f"channel {index}", *("".join((on if cell else off) * repeat for cell in row) for row in channel)]
        for index, channel in enumerate(mask.tolist())
    ]
    across, lines = max(1, (columns + len(GAP)) // (width + len(GAP))), [title, ""]
    for first in range(0, len(panels), across):
        for parts in zip(*panels[first : first + across], strict=True):
            lines.append(GAP.join(part.ljust(width) for part in parts).rstrip())
        lines.append("")
    return "\n".join([*lines, f"{on} convolution   {off} uniform mapping   {_share(mask)}"])


def draw(figure: Figure, mask: Tensor, title: str) -> None:
    channels, height, width = mask.shape
    across = min(channels, PANELS_PER_ROW)
    down = -(-channels // across)
    figure.set_size_inches(max(4, 1.9 * across), 0.8 + down * (0.7 + 1.5 * min(2, max(0.3, height / width))))
    figure.suptitle(title)
    for index, channel in enumerate(mask):
        axes = figure.add_subplot(down, across, index + 1, title=f"channel {index}\n{_share(channel)}")
        axes.imshow(channel.numpy(), cmap=ListedColormap([UNIFORM, CONVOLVED]), vmin=0, vmax=1)
        cell_borders(axes, height, width)
        axes.set(xlabel="column q", ylabel="" if index % across else "row p")
    handles = [Patch(color=CONVOLVED, label="convolution"), Patch(color=UNIFORM, label="uniform mapping")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
