"""A whole model's inference pass or training step, as the callable that instruments run."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cnnbench.errors import BadInput
from cnnbench.measure.memory import is_out_of_memory
from cnnbench.models.sources import tensors_in
from cnnbench.operands import LAYOUTS
from cnnbench.records import Pass
from cnnbench_layers.surgery import copy_of


@dataclass
class ModelStep:
    """Works on its own copy, since a step changes weights and BatchNorm's statistics."""

    model: nn.Module
    x: Tensor
    pass_name: Pass
    layout: str = "channels-first"
    optimizer: torch.optim.Optimizer | None = dataclasses.field(init=False, default=None)

    def __post_init__(self) -> None:
        training, memory_format = self.pass_name == "train", LAYOUTS[self.layout]
        self.model = copy_of(self.model).train(training).to(memory_format=memory_format)  # type: ignore[call-overload]
        self.x = self.x.contiguous(memory_format=memory_format)
        if training:
            # A rate of zero does all of an update's work, and keeps the values in their range.
            weights = [
                parameter.requires_grad_() for parameter in self.model.parameters() if parameter.is_floating_point()
            ]
            self.optimizer = torch.optim.SGD(weights, lr=0.0, fused=True)

    def __call__(self) -> object:
        if self.optimizer is None:
            with torch.no_grad():
                return self.model(self.x)
        outputs = [output for output in tensors_in(self.model(self.x)) if output.requires_grad]
        if not outputs:
            raise BadInput("No output of the model has a gradient, so it has no training step.")
        torch.autograd.backward([output.square().mean() for output in outputs])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return None


def in_each_layout(model: nn.Module, x: Tensor, pass_name: Pass) -> dict[str, ModelStep]:
    """Channels-last is left out if the model cannot take it, as when it calls `view` on a feature map."""
    steps = {"channels-first": ModelStep(model, x, pass_name)}
    steps["channels-first"]()
    try:
        last = ModelStep(model, x, pass_name, "channels-last")
        last()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return steps
    return steps | {"channels-last": last}
