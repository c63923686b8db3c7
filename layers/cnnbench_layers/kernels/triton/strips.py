"""How the separable kernel cuts up the intermediate map. This file imports no compiler.

The map's lines along the second pass's axis are laid end to end, and cut into strips that overlap by the
second pass's halo. Only that overlap is computed twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cnnbench_layers.geometry import Axis, separable_passes
from cnnbench_layers.kernels.triton.tiles import STRIP_ROWS, ceil_div

LONGEST_SPAN = STRIP_ROWS // 4


class Strips(NamedTuple):
    rows: Axis  # of the first pass
    cols: Axis
    axis: Axis  # of the second pass
    vertical: bool  # whether that axis runs down the rows
    lines: int  # in an image
    pitch: int  # places for outputs on a line; the last few only make room for the halo
    outputs: int  # places that one strip serves

    @classmethod
    def of(cls, x_shape: Sequence[int], rows: Axis, cols: Axis, order: str) -> "Strips":
        height, width = rows.output(x_shape[2]), cols.output(x_shape[3])
        axis, length, lines = (rows, height, width) if order == "hv" else (cols, width, height)
        pitch = length - 1 + ceil_div(axis.span, axis.stride)
        first, _ = separable_passes(rows, cols, order)
        return cls(*first, axis, order == "hv", lines, pitch, (STRIP_ROWS - axis.span) // axis.stride + 1)

    def count(self, batch: int) -> int:
        return ceil_div(batch * self.lines * self.pitch, self.outputs)

    def computed_pixels(self, batch: int) -> int:
        """Pixels of the intermediate map, with the overlaps. Idle lanes past its end are not counted."""
        full = max(0, self.count(batch) - 1)
        remaining = (batch * self.lines * self.pitch - full * self.outputs) * self.axis.stride
        return full * STRIP_ROWS + min(STRIP_ROWS, remaining)


def obstacle(rows: Axis, cols: Axis, order: str) -> str | None:
    span = rows.span if order == "hv" else cols.span
    if span > LONGEST_SPAN:
        return f"its second pass may span {LONGEST_SPAN} pixels, and this one spans {span}"
    return None
