"""A model with its optimiser: one training step, and evaluation."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.sgd import sgd

from cnnbench import models
from cnnbench.measure.clocks import GraphReplay
from cnnbench.models.lenet import LeNet
from cnnbench.models.sources import tensors_in
from cnnbench.records import Data, Network, Recipe
from cnnbench.train.batches import Batch

DROPS = (0.5, 0.75)  # of the run, where the step schedule divides the rate by ten


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    progress = step / steps
    decay = {
        "step": 10.0 ** -sum(progress >= drop for drop in DROPS),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1.0,
    }[recipe.schedule]
    return recipe.lr * decay * min(1.0, (step + 1) / (recipe.warmup * steps or 1))


def new_model(network: Network, data: Data, seed: int, device: torch.device) -> nn.Module:
    torch.manual_seed(seed)
    model = models.build(network, data.shape, data.classes).to(device)
    # LeNet's layers choose their own layout.
    if network.model == "lenet":
        return model
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if network.is_converted and not _takes_channels_last(model, data, device):
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model


@torch.no_grad()
def _takes_channels_last(model: nn.Module, data: Data, device: torch.device) -> bool:
    """A model that calls `view` on a feature map does not."""
    try:
        model.eval()(torch.zeros(2, *data.shape, device=device).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


class Learner:
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self.recipe = model.train(), recipe
        self.device = next(model.parameters()).device
        # Made now, so that the first step is like any other and a state can be loaded in place.
        self.momentum = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
        self._pairs = list(zip(model.parameters(), self.momentum.values(), strict=True))
        # A captured graph reads the rate from memory; a number would be frozen into it.
        self._graph_rate = torch.tensor(recipe.lr, device=self.device)
        self._captured: tuple[GraphReplay, Batch] | None = None

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {"model": self.model.state_dict(), "momentum": self.momentum}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for name, buffer in self.momentum.items():
            buffer.copy_(state["momentum"][name])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.amp, cache_enabled=False)

    def _logits(self, images: Tensor) -> Tensor:
        """The first output; auxiliary heads are not trained."""
        return next(tensors_in(self.model(images)))

    def _backpropagate(self, images: Tensor, labels: Tensor) -> Tensor:
        model, smoothing = self.model, self.recipe.label_smoothing
        with self._autocast():
            if isinstance(model, LeNet) and (loss := model.backpropagate(images, labels, smoothing)) is not None:
                return loss
            loss = F.cross_entropy(self._logits(images), labels, label_smoothing=smoothing)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _update(self, rate: Any) -> None:
        """What a fused `torch.optim.SGD` calls. Its own bookkeeping takes longer than a small network's update."""
        recipe = self.recipe
        reached = [
            (parameter, grad, buffer) for parameter, buffer in self._pairs if (grad := parameter.grad) is not None
        ]
        parameters, gradients, buffers = map(list, zip(*reached, strict=True))
        sgd(
            parameters,
            gradients,
            buffers,
            fused=True,
            lr=rate,
            momentum=recipe.momentum,
            nesterov=recipe.nesterov,
            weight_decay=recipe.weight_decay,
            dampening=0.0,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None

    def _eager_step(self, batch: Batch, rate: float | Tensor) -> Tensor:
        loss = self._backpropagate(*batch)
        self._update(rate)
        return loss

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Returns the loss, still on the device. The next step may overwrite it."""
        if not self.recipe.graph:
            return self._eager_step(batch, rate)
        self._graph_rate.fill_(rate)
        if self._captured is None:
            self._captured = self._capture(batch)
        replay, static = self._captured
        if len(batch[1]) != len(static[1]):  # an epoch's last batch
            return self._eager_step(batch, self._graph_rate)
        for target, source in zip(static, batch, strict=True):
            target.copy_(source)
        return replay()  # type: ignore[return-value]

    def _capture(self, batch: Batch) -> tuple[GraphReplay, Batch]:
        static = batch[0].clone(), batch[1].clone()
        before = copy.deepcopy(self.state())
        replay = GraphReplay(lambda: self._eager_step(static, self._graph_rate))
        self.load(before)  # capturing needs warm-up steps, which must not count as training
        return replay, static

    def warm_up(self, batch: Batch) -> None:
        """Compile, tune and capture now, off the clock, and leave the weights as they were."""
        before = copy.deepcopy(self.state())
        self.step(batch, 0.0)
        self.load(before)

    @torch.no_grad()
    def error(self, batches: Iterable[Batch]) -> float:
        """Percent of wrong predictions. An output that is not a number is wrong."""
        self.model.eval()
        wrong, seen = torch.zeros((), dtype=torch.int64, device=self.device), 0
        for images, labels in batches:
            with self._autocast():
                score, predicted = self._logits(images).max(1)
            wrong += ((predicted != labels) | score.isnan()).sum()
            seen += len(labels)
        self.model.train()
        return 100 * wrong.item() / seen
