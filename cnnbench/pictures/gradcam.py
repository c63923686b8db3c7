"""Grad-CAM (Selvaraju et al., 2017) for several networks on the same images (Li et al., Fig. 4)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from cnnbench.errors import BadInput
from cnnbench.phrases import dimensions
from cnnbench.pictures.canvas import label, without_ticks
from cnnbench.pictures.subjects import UNKNOWN, Subjects
from cnnbench.pictures.trained import Trained

PANEL = 1.3  # inches


class Explanation(NamedTuple):
    logits: Tensor  # N x classes
    maps: Tensor  # N x H x W, at the layer's own size


def check(networks: Sequence[Trained]) -> None:
    for network in networks:
        if network.checkpoint.network.model == "lenet":
            raise BadInput(f"{network.path} is a lenet, which has no Grad-CAM here. Use `cnnbench visualize features`.")


def class_number(name: str, class_names: Sequence[str]) -> int:
    if name not in class_names:
        shown = ", ".join(class_names[:20]) + (", ..." if len(class_names) > 20 else "")
        raise BadInput(f"The network has no class {name!r}. Choose from {shown}.")
    return class_names.index(name)


def target_layer(model: Any, model_name: str) -> nn.Module:
    if "xception" in model_name:  # the penultimate convolution is the last depthwise one
        return [module for module in model.modules() if hasattr(module, "replaces")][-1]
    # After the last convolution's ReLU and BatchNorm, which a comb block does not expose separately.
    return [layer for layer in model.features[-1] if not isinstance(layer, nn.MaxPool2d)][-1]


def explain(model: nn.Module, layer: nn.Module, x: Tensor, classes: Tensor) -> Explanation:
    """ReLU of the layer's maps, each weighted by the mean gradient of a logit. UNKNOWN stands for the prediction."""
    outputs = []

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1]

    with layer.register_forward_hook(keep):
        logits = model(x)
    classes = torch.where(classes == UNKNOWN, logits.argmax(1), classes)
    # In evaluation mode images do not mix, so one backward pass serves them all.
    (gradient,) = torch.autograd.grad(logits.gather(1, classes[:, None]).sum(), outputs)
    maps = (gradient.mean((2, 3), keepdim=True) * outputs[0]).sum(1).relu()
    return Explanation(logits.detach(), maps.detach())


def draw(figure: Figure, networks: Sequence[Trained], subjects: Subjects, chosen_class: int | None) -> list[str]:
    """Returns a line of predictions for each network."""
    count, classes = len(subjects.titles), torch.tensor(subjects.split.labels)
    explained = "each network's predicted class" if UNKNOWN in classes else "the true class"
    if chosen_class is not None:
        classes.fill_(chosen_class)
        explained = f"the class {label(networks[0].checkpoint.class_names[chosen_class], 30)}"
    figure.set_size_inches(PANEL * count + 2.6, (PANEL + 0.2) * (len(networks) + 1) + 0.6)
    figure.suptitle(f"Grad-CAM for {explained}")
    grid, lines = figure.subplots(len(networks) + 1, count, squeeze=False), []
    for row, network in zip(grid[1:], networks, strict=True):
        described, x = network.checkpoint.network, network.inputs(subjects.split)
        result = explain(network.model, target_layer(network.model, described.model), x, classes)
        predictions = [network.prediction(logits) for logits in result.logits]
        pixels = _pixels(x, network)
        for axes, image, heat, prediction in zip(row, pixels, result.maps, predictions, strict=True):
            overlay = _draw_map(axes, image, heat)
            axes.set_title(f"predicts {prediction}", fontsize=8 if len(prediction) < 14 else 6)
        heading = f"{described.label}\n{network.record}\n{dimensions(result.maps.shape[1:])} map"
        row[0].set_ylabel(heading.replace(", ", "\n"), rotation=0, ha="right", va="center")
        lines.append(f"{described.label} predicts {', '.join(predictions)}")
    for axes, image, title in zip(grid[0], pixels, subjects.titles, strict=True):
        axes.imshow(image.expand(-1, -1, 3).numpy())
        axes.set_title(title, fontsize=8)
    grid[0, 0].set_ylabel("input", rotation=0, ha="right", va="center")
    for axes in grid.flat:
        without_ticks(axes)
    figure.colorbar(overlay, ax=grid, shrink=0.6, ticks=(0, 1), label="relative to peak")
    return lines


def _pixels(x: Tensor, network: Trained) -> Tensor:
    """The padded input without its normalisation, as N x H x W x C from 0 to 1."""
    scaling = network.checkpoint.scaling
    return ((x.permute(0, 2, 3, 1) - torch.tensor(scaling.shift)) / torch.tensor(scaling.scale) / 255).clamp(0, 1)


def _draw_map(axes: Any, image: Tensor, heat: Tensor) -> Any:
    axes.imshow(image.mean(2).numpy(), cmap="gray", vmin=0, vmax=1)
    if heat.max() > 0:
        heat = heat / heat.max()
    else:
        axes.text(0.5, 0.05, "map is zero", transform=axes.transAxes, ha="center", color="white", fontsize=8)
    enlarged = F.interpolate(heat[None, None], image.shape[:2], mode="bilinear")[0, 0]
    return axes.imshow(enlarged.numpy(), cmap="viridis", vmin=0, vmax=1, alpha=0.7)
