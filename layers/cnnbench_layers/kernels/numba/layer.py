"""A convolution at one input size, and which positions its taps link."""

import itertools
import math
from typing import NamedTuple

from cnnbench_layers.geometry import Axis, ConvSpec

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = range(3)
Links = list[tuple[int, int]]  # (tap, the position that it reads)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Layer(NamedTuple):
    spec: ConvSpec
    in_channels: int
    out_channels: int
    height: int
    width: int

    @property
    def in_size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def out_size(self) -> tuple[int, int]:
        return self.spec.rows.output(self.height), self.spec.cols.output(self.width)

    @property
    def in_per_group(self) -> int:
        return self.in_channels // self.spec.groups

    @property
    def out_per_group(self) -> int:
        return self.out_channels // self.spec.groups

    @property
    def taps(self) -> int:
        return self.spec.rows.kernel * self.spec.cols.kernel

    @property
    def period(self) -> int:
        """After how many outputs along an axis the pattern of convolved channels repeats."""
        return 2 if self.spec.is_comb else 1

    @property
    def parities(self) -> int:
        """How many of the two kinds of pixel are convolved. An ordinary convolution has only even pixels."""
        return 2 if self.spec.interleave else 1

    def parity(self, row: int, col: int) -> int:
        return (row + col + self.spec.phase) % self.period

    @property
    def elements(self) -> int:
        """Of one input image and its output."""
        return self.in_channels * math.prod(self.in_size) + self.out_channels * math.prod(self.out_size)

    @property
    def products(self) -> int:
        """Pairs of an output pixel and a tap that reads no padding."""
        return math.prod(sum(run.length * len(run.links) for run in walk.runs()) for walk in self.walks(False))

    def work(self, batch: int) -> int:
        """In multiply-adds. Moving an element takes about as long as sixteen."""
        convolved = self.spec.convolved_positions(self.out_channels, *self.out_size)
        return batch * (convolved * self.in_per_group * self.taps + 16 * self.elements)

    def weight_steps(self, planar: bool) -> dict[str, int]:
        """Of a dense weight. Exactly one of input and tap has step 1, which `copy_box` relies on."""
        inputs, taps = self.in_per_group, self.taps
        in_step, tap_step = (taps, 1) if planar else (1, inputs)
        return {"out_step": inputs * taps, "in_step": in_step, "tap_step": tap_step if taps > 1 else 0}

    def walks(self, backward: bool) -> tuple["Walk", "Walk"]:
        rows, cols = self.spec.axes
        return Walk(rows, self.height, self.period, backward), Walk(cols, self.width, self.period, backward)


class Run(NamedTuple):
    """Positions a `target_step` apart, on which the same taps apply."""

    first: int
    length: int
    links: Links  # of the first


class Walk(NamedTuple):
    """One axis of a pass. Its target is the output, or going backward the input, and its source is the other."""

    axis: Axis
    inputs: int
    period: int
    backward: bool

    @property
    def source_size(self) -> int:
        return self.axis.output(self.inputs) if self.backward else self.inputs

    @property
    def target_size(self) -> int:
        return self.inputs if self.backward else self.axis.output(self.inputs)

    @property
    def source_step(self) -> int:
        return self.period * (1 if self.backward else self.axis.stride)

    @property
    def target_step(self) -> int:
        """Targets this far apart are alike, and their sources are a `source_step` apart."""
        return self.period * (self.axis.stride if self.backward else 1)

    def links(self, position: int) -> Links:
        """With those that fall outside the source."""
        axis = self.axis
        if not self.backward:
            return [(tap, axis.source(position, tap)) for tap in range(axis.kernel)]
        readers = ((tap, *divmod(position - axis.source(0, tap), axis.stride)) for tap in range(axis.kernel))
        return [(tap, reader) for tap, reader, rest in readers if rest == 0]

    def centre(self, links: Links) -> int | None:
        return dict(links).get(self.axis.centre_tap)

    def runs(self) -> list[Run]:
        """Every target position. Taps on padding are left out, so the borders form short runs of their own."""
        runs, size, step = [], self.source_size, self.target_step
        for residue in range(min(step, self.target_size)):
            links = self.links(residue)
            count = ceil_div(self.target_size - residue, step)
            # A run ends wherever a tap enters or leaves the source.
            crossings = {ceil_div(edge - source, self.source_step) for _, source in links for edge in (0, size)}
            for start, stop in itertools.pairwise(sorted({0, count} | {n for n in crossings if 0 < n < count})):
                moved = ((tap, source + start * self.source_step) for tap, source in links)
                runs.append(Run(residue + start * step, stop - start, [link for link in moved if 0 <= link[1] < size]))
        return runs
