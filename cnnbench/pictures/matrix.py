"""A convolution as a matrix, standard above comb (Li et al., Section 3.2)."""

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cnnbench.papers import probes
from cnnbench.phrases import dimensions
from cnnbench.pictures.canvas import CONVOLVED, UNIFORM, cell_borders

MOST_LABELLED_COLUMNS = 36


def draw(figure: Figure, size: tuple[int, int], kernel: int, phase: int) -> list[str]:
    """Returns the panels' titles, which hold the counts."""
    matrices = {
        "standard": probes.matrix(size, kernel, None),
        f"comb, phase {phase}": probes.matrix(size, kernel, phase),
    }
    outputs, inputs = matrices["standard"].shape
    width = min(11, max(7, 0.32 * inputs))
    figure.set_size_inches(width, 1.9 + 2 * (width - 0.6) * outputs / inputs)
    figure.suptitle(f"A {kernel}x{kernel} kernel on a {dimensions(size)} input, as a matrix")
    titles = []
    for axes, (name, matrix) in zip(figure.subplots(2), matrices.items(), strict=True):
        titles.append(f"{name}: {int(matrix.count_nonzero()):,} non-zeros")
        axes.imshow(matrix.clamp(max=2).numpy(), cmap=ListedColormap(["white", UNIFORM, CONVOLVED]), vmin=0, vmax=2)
        cell_borders(axes, outputs, inputs, "0.8")
        axes.set(title=titles[-1], ylabel="output pixel")
        if inputs <= MOST_LABELLED_COLUMNS:
            for row, col in matrix.nonzero().tolist():
                tap = int(matrix[row, col]) - probes.FIRST_WEIGHT
                text, colour = ("1", "black") if tap < 0 else (f"$w_{{{tap // kernel}{tap % kernel}}}$", "white")
                axes.text(col, row, text, color=colour, ha="center", va="center", parse_math=True)
    axes.set_xlabel("input pixel, row by row")
    handles = [Patch(color=CONVOLVED, label="kernel weight"), Patch(color=UNIFORM, label="uniform mapping")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return titles
