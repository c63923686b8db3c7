"""Convolution geometry: arguments checked and resolved to plain integers."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

IntOrPair = int | Sequence[int]
Padding = IntOrPair | str


class Axis(NamedTuple):
    """A convolution along one spatial axis. `before` and `after` are the zero padding."""

    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def centre_tap(self) -> int:
        return (self.kernel - 1) // 2

    def source(self, position: int, tap: int) -> int:
        """The input coordinate that a tap of an output position reads. It may lie in the padding."""
        return position * self.stride - self.before + tap * self.dilation

    def padded(self, size: int) -> int:
        return size + self.before + self.after

    def output(self, size: int) -> int:
        return (self.padded(size) - self.span) // self.stride + 1


POINTWISE = Axis(1, 1, 0, 0, 1)


class ConvSpec(NamedTuple):
    """All that defines a convolution besides its tensors. The defaults are an ordinary one's."""

    rows: Axis
    cols: Axis
    groups: int
    interleave: bool = False
    phase: int = 0  # or 1
    divisor: int = 0  # of comb's uniform mapping

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.cols

    @property
    def is_comb(self) -> bool:
        return self.divisor > 0

    def flatten(self) -> tuple[int, ...]:
        """Operator schemas take integers, not records."""
        return *self.rows, *self.cols, self.groups, int(self.interleave), self.phase, self.divisor

    @classmethod
    def unflatten(cls, values: Sequence[int]) -> "ConvSpec":
        return _unflattened(*values)

    def convolved_positions(self, channels: int, height: int, width: int) -> int:
        """How many elements of one output image are convolved."""
        if not self.is_comb:
            return channels * height * width
        even_pixels = (height * width + 1 - self.phase) // 2
        if not self.interleave:
            return even_pixels * channels
        return even_pixels * ((channels + 1) // 2) + (height * width - even_pixels) * (channels // 2)


def unflatten_axes(values: Sequence[int]) -> tuple[Axis, Axis]:
    return Axis(*values[:5]), Axis(*values[5:10])


@functools.lru_cache(1024)
def _unflattened(*values: int) -> ConvSpec:
    groups, interleave, phase, divisor = values[10:]
    return ConvSpec(*unflatten_axes(values), groups, bool(interleave), phase, divisor)


def pair(value: IntOrPair, name: str, minimum: int = 1) -> tuple[int, int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    try:
        first, second = map(operator.index, values * 2 if len(values) == 1 else values)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an integer or a pair of integers, not {value!r}") from None
    if min(first, second) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return first, second


def resolve_axes(
    kernel_size: IntOrPair, stride: IntOrPair = 1, padding: Padding = 0, dilation: IntOrPair = 1
) -> tuple[Axis, Axis]:
    """Read `nn.Conv2d`'s arguments as a row axis and a column axis."""
    kernels, strides = pair(kernel_size, "kernel_size"), pair(stride, "stride")
    dilations = pair(dilation, "dilation")
    if padding == "same":
        if strides != (1, 1):
            raise ValueError("padding='same' needs stride 1; give the padding as a number")
        totals = [step * (kernel - 1) for kernel, step in zip(kernels, dilations, strict=True)]
    elif padding == "valid":
        totals = [0, 0]
    elif isinstance(padding, str):
        raise ValueError(f"padding must be 'same', 'valid' or a number, not {padding!r}")
    else:
        totals = [2 * side for side in pair(padding, "padding", minimum=0)]
    rows, cols = (
        Axis(kernels[i], strides[i], totals[i] // 2, totals[i] - totals[i] // 2, dilations[i]) for i in (0, 1)
    )
    return rows, cols


def fused_axes(kernel_size: IntOrPair, padding: Padding) -> tuple[Axis, Axis]:
    """A convolution and the 2x2 mean after it, as one window: a tap longer, in steps of two."""
    rows, cols = (axis._replace(kernel=axis.kernel + 1, stride=2) for axis in resolve_axes(kernel_size, 1, padding))
    return rows, cols


def separable_passes(rows: Axis, cols: Axis, order: str) -> tuple[tuple[Axis, Axis], tuple[Axis, Axis]]:
    """The axes of the two 1-D passes. The first pads both axes, so its bias reaches the padding too."""
    if order == "hv":
        return (Axis(1, 1, rows.before, rows.after, 1), cols), (rows._replace(before=0, after=0), POINTWISE)
    return (rows, Axis(1, 1, cols.before, cols.after, 1)), (POINTWISE, cols._replace(before=0, after=0))


def check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    for name, count in (("groups", groups), ("in_channels", in_channels), ("out_channels", out_channels)):
        if count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")
        if count % groups:
            raise ValueError(f"{name} ({count}) must be divisible by groups ({groups})")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_input(shape: Sequence[int], channels: int, rows: Axis, cols: Axis) -> None:
    """Refuse what `nn.Conv2d` refuses, with the same exception type. Kernels rely on this check."""
    if len(shape) not in (3, 4):
        raise RuntimeError(f"expected a 3-D (unbatched) or 4-D input, got shape {tuple(shape)}")
    if shape[-3] != channels:
        raise RuntimeError(f"expected {channels} input channels, got {shape[-3]} in shape {tuple(shape)}")
    height, width = rows.padded(shape[-2]), cols.padded(shape[-1])
    if height < rows.span or width < cols.span:
        raise RuntimeError(
            f"the kernel's effective size {rows.span}x{cols.span} exceeds the padded input {height}x{width}"
        )
    if (shape[-2] == 0 or shape[-1] == 0) and shape[0] > 0:
        raise RuntimeError(f"only the batch may be empty, got shape {tuple(shape)}")
