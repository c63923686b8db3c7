"""Softmax cross-entropy of one block. Scalar code, as a block has few logits."""

import math
from typing import Any

from cnnbench_layers.kernels.numba.compiling import routine
from cnnbench_layers.kernels.numba.copying import clear
from cnnbench_layers.kernels.numba.target import LANES


@routine
def cross_entropy(grad: Any, logits: Any, labels: Any, count: int, classes: int, smoothing: float, batch: int) -> float:
    """Fill `grad` with the gradient of the batch's mean loss, and return these `count` images' part of that loss."""
    clear(grad, classes * LANES)  # idle lanes must add nothing to the gradients
    loss, floor, peak = 0.0, smoothing / classes, 1 - smoothing
    for image in range(count):
        cells, right = range(image, classes * LANES, LANES), image + labels[image] * LANES
        top, total = logits[image], 0.0
        for cell in cells:
            top = max(top, logits[cell])
        for cell in cells:
            grad[cell] = math.exp(logits[cell] - top)
            total += grad[cell]
        loss += math.log(total) + peak * (top - logits[right])
        scale = 1 / (total * batch)
        for cell in cells:
            grad[cell] = (grad[cell] - total * (floor + peak * (cell == right))) * scale
            if smoothing:  # without it, a wrong class's logit may be minus infinity
                loss += floor * (top - logits[cell])
    return loss / batch
