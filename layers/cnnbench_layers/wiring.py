"""Connection tables, and chains of layers described by value, for the kernels to be generated from."""

import functools
import json
import math
from typing import Literal, NamedTuple

Shape = tuple[int, ...]


class Wiring(NamedTuple):
    """An unpadded convolution whose output map `j` reads the input maps `table[j]`, one kernel for each."""

    inputs: int
    table: tuple[tuple[int, ...], ...]
    kernel: tuple[int, int]
    stride: tuple[int, int]

    @property
    def connections(self) -> list[tuple[int, int]]:
        """(output map, input map), in the order of the weight's first dimension."""
        return [(target, source) for target, sources in enumerate(self.table) for source in sources]

    @property
    def weight_shape(self) -> Shape:
        return sum(map(len, self.table)), *self.kernel

    def output(self, shape: Shape) -> Shape:
        if len(shape) != 3 or shape[0] != self.inputs or shape[1] < self.kernel[0] or shape[2] < self.kernel[1]:
            height, width = self.kernel
            raise ValueError(f"expected {self.inputs} maps of at least {height}x{width}, got shape {shape}")
        sizes = zip(shape[1:], self.kernel, self.stride, strict=True)
        return len(self.table), *((size - kernel) // stride + 1 for size, kernel, stride in sizes)


class Dense(NamedTuple):
    """`nn.Linear`."""

    inputs: int
    outputs: int


Step = Wiring | Dense | Literal["subsample", "tanh", "flatten"]


class Stage(NamedTuple):
    """A step applied to one image of a known shape."""

    step: Step
    source: Shape
    target: Shape
    parameters: tuple[Shape, ...]  # the weight's and the bias's, or none
    macs: int  # of convolutions and neurons; subsampling counts none


def depthwise_table(maps: int) -> tuple[tuple[int, ...], ...]:
    return tuple((index,) for index in range(maps))


def mean_wiring(maps: int) -> Wiring:
    return Wiring(maps, depthwise_table(maps), (2, 2), (2, 2))


def _stage(step: Step, shape: Shape) -> Stage:
    if isinstance(step, Wiring):
        target, weight = step.output(shape), step.weight_shape
        return Stage(step, shape, target, (weight, target[:1]), math.prod(weight + target[1:]))
    if isinstance(step, Dense):
        if shape != (step.inputs,):
            raise ValueError(f"expected {step.inputs} features, got shape {shape}")
        weight = (step.outputs, step.inputs)
        return Stage(step, shape, weight[:1], (weight, weight[:1]), math.prod(weight))
    if step == "subsample":
        return Stage(step, shape, mean_wiring(shape[0]).output(shape), (shape[:1], shape[:1]), 0)
    return Stage(step, shape, shape if step == "tanh" else (math.prod(shape),), (), 0)


def stages(steps: tuple[Step, ...], shape: Shape) -> list[Stage]:
    """Follow one image through the steps. Raises ValueError where it does not fit."""
    result = []
    for step in steps:
        result.append(_stage(step, shape))
        shape = result[-1].target
    return result


@functools.cache
def encode(steps: tuple[Step, ...], shape: Shape) -> str:
    """A chain as text, which an operator can take as an argument."""
    stages(steps, shape)
    return json.dumps([steps, shape], separators=(",", ":"))


@functools.cache
def decode(chain: str) -> list[Stage]:
    def step(value: list) -> Step:
        if len(value) == len(Dense._fields):
            return Dense(*value)
        inputs, table, kernel, stride = value
        return Wiring(inputs, tuple(map(tuple, table)), tuple(kernel), tuple(stride))

    steps, shape = json.loads(chain)
    return stages(tuple(step(value) if isinstance(value, list) else value for value in steps), tuple(shape))


@functools.cache
def parameter_shapes(chain: str) -> list[Shape]:
    return [shape for stage in decode(chain) for shape in stage.parameters]
