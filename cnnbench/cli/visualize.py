"""`cnnbench visualize`."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput, note
from cnnbench.files import check_writable, readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cnnbench.pictures.subjects import Subjects
    from cnnbench.pictures.trained import Trained

EXTENSIONS = (".png", ".svg")
MOST_IMAGES = 16
DEFAULT_IMAGES = 6

app = typer.Typer(help="Draw the papers' figures as PNG or SVG.", no_args_is_help=True, rich_markup_mode=None)

Out = Annotated[Path, typer.Option(metavar="FILE", help="A .png or .svg file.")]
Phase = Annotated[int, options.count("1 swaps the two kinds of output.", least=0, most=1)]
Kernel = Annotated[int, options.count("The kernel's side; odd.", "--k", most=7)]
Checkpoints = Annotated[
    list[Path], typer.Argument(metavar="CHECKPOINT...", help="Up to 8 .pt files, or the --out folder of a training.")
]
Data = Annotated[
    str | None, typer.Option(metavar="DIR", help="For test images, or `sample`. [default: the checkpoint's data set]")
]
Invert = Annotated[bool, typer.Option("--invert", help="Invert --image: MNIST's digits are light on dark.")]


@app.command()
def mask(
    size: Annotated[str, typer.Option(metavar="N|HxW", help="Of the output; at most 64.")] = "8",
    channels: Annotated[int, options.count("Output channels.", most=16)] = 4,
    interleave: Annotated[bool, typer.Option(help="Alternate the mask between channels.")] = True,
    phase: Phase = 0,
    out: Out = Path("mask.png"),
) -> None:
    """Which outputs a comb layer convolves. Also printed."""
    sides = _size(size, most=64)
    with _picture(out) as figure:
        from cnnbench.papers import probes
        from cnnbench.pictures import mask as picture

        convolved = probes.convolved(channels, sides, interleave, phase)
        title = f"Comb mask, {'' if interleave else 'not '}interleaved, phase {phase}"
        picture.draw(figure, convolved, title)
    unicode = (sys.stdout.encoding or "ascii").lower().startswith("utf")
    _print([picture.as_text(convolved, title, shutil.get_terminal_size().columns, unicode)])


@app.command()
def matrix(
    size: Annotated[str, typer.Option(metavar="N|HxW", help="Of the input; from --k to 16.")] = "4",
    kernel: Kernel = 3,
    phase: Phase = 0,
    out: Out = Path("matrix.png"),
) -> None:
    """Standard and comb convolution as matrices (Section 3.2)."""
    sides = _size(size, most=16)
    _check_odd(kernel)
    if min(sides) < kernel:
        raise BadInput(f"A {kernel}x{kernel} kernel does not fit in --size {size}. Raise --size or lower --k.")
    with _picture(out) as figure:
        from cnnbench.pictures import matrix as picture

        counts = picture.draw(figure, sides, kernel, phase)
    _print(counts)


@app.command("receptive-field")
def receptive_field(
    layers: Annotated[int, options.count("The stack's depth.", most=24)] = 8,
    kernel: Kernel = 3,
    channels: Annotated[int, options.count("The stack's width; with 1 nothing interleaves.", most=8)] = 2,
    out: Out = Path("receptive-field.png"),
) -> None:
    """The input pixels that reach one unit (Figure 1)."""
    _check_odd(kernel)
    with _picture(out) as figure:
        from cnnbench.pictures import receptive_field as picture
        from cnnbench.report.document import Document

        fields = picture.measure(layers, kernel, channels)
        picture.draw(figure, fields)
    output.emit(Document("cnnbench visualize receptive-field", [fields.table()]), None, "table", None)


@app.command()
def features(
    checkpoints: Checkpoints,
    data: Data = None,
    index: Annotated[int | None, options.count("A test image. [default: the first 8]", least=0)] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own picture instead.")] = None,
    invert: Invert = False,
    out: Out = Path("features.png"),
) -> None:
    """LeNet's feature maps (Mamalet and Garcia, Figure 3)."""
    images, indices = [image] if image else [], [] if index is None else [index]
    _check_images(images, data, indices, invert, out)
    with _picture(out) as figure:
        from cnnbench.pictures import features as picture
        from cnnbench.pictures import trained

        networks = trained.load(checkpoints)
        picture.check(networks)
        subject = _subjects(networks[0], images, invert, data, indices, lambda firsts: [firsts.get("8", 0)])
        predictions = picture.draw(figure, networks, subject)
    _print(predictions)


@app.command()
def gradcam(
    checkpoints: Checkpoints,
    data: Data = None,
    index: Annotated[
        str | None, typer.Option(metavar="N,N", help="Up to 16 test images. [default: the first of six classes]")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Your own picture. Repeatable.")] = None,
    invert: Invert = False,
    class_name: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="To explain. [default: the true class, else the prediction]"),
    ] = None,
    out: Out = Path("gradcam.png"),
) -> None:
    """Grad-CAM of standard and comb networks (Figure 4)."""
    if index is not None and not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", index):
        raise BadInput(f"--index must be whole numbers from 0, such as 3,14,15, not {index!r}.")
    images, indices = image or [], [int(number) for number in index.split(",")] if index else []
    _check_images(images, data, indices, invert, out)
    with _picture(out) as figure:
        from cnnbench.pictures import gradcam as picture
        from cnnbench.pictures import trained

        networks = trained.load(checkpoints)
        picture.check(networks)
        classes = networks[0].checkpoint.class_names
        chosen = None if class_name is None else picture.class_number(readable(class_name), classes)
        shown = _subjects(
            networks[0], images, invert, data, indices, lambda firsts: [*firsts.values()][:DEFAULT_IMAGES]
        )
        predictions = picture.draw(figure, networks, shown, chosen)
    _print(predictions)


@contextmanager
def _picture(out: Path) -> Iterator["Figure"]:
    if out.suffix.lower() not in EXTENSIONS:
        raise BadInput(f"Cannot tell what to write to {out}. End its name in {' or '.join(EXTENSIONS)}.")
    check_writable(out)

    from cnnbench.pictures.canvas import drawing

    with drawing(out) as figure:
        yield figure
    note(f"Wrote {out}")


def _size(text: str, most: int) -> tuple[int, int]:
    sides = options.parsed("size", text)
    if max(sides) > most:
        raise BadInput(f"--size {text} is too large to read in a picture. Give at most {most}.")
    return sides


def _check_odd(kernel: int) -> None:
    if kernel % 2 == 0:
        raise BadInput(f"The paper's kernels have a centre, and --k {kernel} has none. Give an odd number.")


def _check_images(images: Sequence[Path], data: str | None, indices: Sequence[int], invert: bool, out: Path) -> None:
    if images and (data is not None or indices):
        raise BadInput("--image takes the place of test images. Leave out --data and --index.")
    if invert and not images:
        raise BadInput("--invert applies to your own pictures. Add --image, or leave it out.")
    if len(images) + len(indices) > MOST_IMAGES:
        raise BadInput(f"One picture holds {MOST_IMAGES} images. Give fewer.")
    if out.exists() and any(image.exists() and image.samefile(out) for image in images):
        raise BadInput(f"Writing {out} would replace your --image. Choose another --out.")


def _subjects(
    network: "Trained",
    images: Sequence[Path],
    invert: bool,
    data: str | None,
    indices: Sequence[int],
    choose: Callable[[dict[str, int]], list[int]],
) -> "Subjects":
    """Without images or indices, `choose` picks among each class's first test image."""
    from cnnbench.pictures import subjects

    if images:
        return subjects.from_files(network.checkpoint, images, invert)
    dataset = subjects.load_dataset(network.checkpoint, data)
    return subjects.from_dataset(dataset, indices or choose(subjects.first_of_each_class(dataset)))


def _print(lines: Sequence[str]) -> None:
    output.show("\n".join(lines) + "\n")
