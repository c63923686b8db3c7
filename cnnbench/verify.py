"""Checks an implementation against the float64 reference."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cnnbench.errors import Failure
from cnnbench.operands import LayerCall
from cnnbench.records import Settings

# Of the largest value. Rounding stays well below these, and one wrong tap lands well above.
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 2e-2}
SLICE_ELEMENTS = 2**18  # the reference unfolds its input, so it takes a few images at a time
SMALLEST_SCALE = 0.5  # a tensor of one or two values can be near zero by chance


class WrongResult(Failure):
    pass


def images_per_slice(image_elements: int) -> int:
    return max(1, SLICE_ELEMENTS // image_elements)


def error_against(reference: nn.Module, calls: Sequence[LayerCall], settings: Settings) -> float:
    """The largest relative error in the output and the gradients. Raises if it is more than rounding.

    The calls hold the same values, in different layouts.
    """
    reference = reference.to(calls[0].x.device, torch.float64)
    reference.load_state_dict(calls[0].module.state_dict())
    names = ["output", "input gradient"][: 1 + calls[0].x.requires_grad]
    names += [f"{name} gradient" for name, _ in reference.named_parameters()]
    results = [call() for call in calls]
    differences, scales = dict.fromkeys(names, 0.0), dict.fromkeys(names, SMALLEST_SCALE)
    for index, part, expected in _expected(reference, calls[0], results[0][0][0].numel()):
        name = names[index]
        scales[name] = max(scales[name], expected.abs().max().item())
        for got in (result[index][part] for result in results):
            if got.shape != expected.shape:
                raise WrongResult(f"its {name} has shape {tuple(got.shape)}, not {tuple(expected.shape)}")
            difference = (expected - got).abs_().max().nan_to_num(math.inf, math.inf).item()
            differences[name] = max(differences[name], difference)
    error, worst = max((differences[name] / scales[name], name) for name in names)
    tolerance = TOLERANCES["tf32" if settings.tf32 else settings.dtype]
    if error > tolerance:
        raise WrongResult(f"its {worst} differs from the reference by {error:.1e} (allowed: {tolerance:.0e})")
    return error


def _expected(reference: nn.Module, call: LayerCall, outputs: int) -> Iterator[tuple[int, slice, Tensor]]:
    """(which result, which part of it, its true value), a few images at a time and then the parameters'."""
    per_image, step = 1 + call.x.requires_grad, images_per_slice(max(call.x[0].numel(), outputs))
    sums: dict[int, Tensor] = {}
    for start in range(0, len(call.x), step):
        images = slice(start, start + step)
        grad = None if call.grad is None else call.grad[images].double().contiguous()
        x = call.x.detach()[images].double().contiguous()
        for index, value in enumerate(LayerCall.of(reference, x, grad, call.x.requires_grad)()):
            if index < per_image:
                yield index, images, value
            else:
                sums[index] = sums.get(index, 0) + value
    for index, value in sums.items():
        yield index, slice(None), value
