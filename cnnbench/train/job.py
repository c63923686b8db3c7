"""What one command trains: networks by seeds, with one recipe on one data set."""

import dataclasses
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cnnbench import models, usercode
from cnnbench.data import Dataset
from cnnbench.errors import BadInput
from cnnbench.folder import claimed
from cnnbench.measure.memory import available_bytes
from cnnbench.models.sources import tensors_in
from cnnbench.records import Data, Network, Recipe, Settings
from cnnbench.train.batches import Images, describe, scaling_for


@dataclass(frozen=True)
class Job:
    networks: tuple[Network, ...]
    seeds: tuple[int, ...]
    recipe: Recipe
    data: Data
    settings: Settings

    def identity(self) -> dict[str, Any]:
        """All that the weights depend on, by the names that users know. Threads change the order of sums."""
        return {
            "networks": ", ".join(network.label for network in self.networks),
            "seeds": ", ".join(map(str, self.seeds)),
            "model": self.networks[0].model,
            "weights": self.networks[0].weights,
            "plan": ", ".join("=".join(step) for network in self.networks for step in network.plan),
            "input": "x".join(map(str, self.data.shape)),
            **dataclasses.asdict(self.recipe),
            "data": f"{self.data.name} ({self.data.fingerprint[:12]})",
            "device": self.settings.device.partition(":")[0],
            "threads": self.settings.threads if self.settings.device == "cpu" else None,
            "tf32": self.settings.tf32,
        }

    def checkpoint(self, folder: Path, network: Network, seed: int) -> Path:
        return folder / f"{network.label}-seed{seed}.pt"

    def claim(self, folder: Path, resume: bool, overwrite: bool) -> AbstractContextManager[None]:
        files = [self.checkpoint(folder, network, seed).name for network in self.networks for seed in self.seeds]
        return claimed(folder, self.identity(), files, resume, overwrite)

    def check(self) -> None:
        """Refuse a network that cannot be built, or whose training cannot fit in memory."""
        available = available_bytes(torch.device(self.settings.device))
        for network in self.networks:
            needed = sum(self._needed_bytes(each) for each in {network, network.baseline})
            if needed > available:
                raise BadInput(
                    f"Training {network.label} needs about {needed / 2**30:,.1f} GiB, and {self.settings.device} has "
                    f"{available / 2**30:,.1f} GiB free. Lower --batch or the network's width."
                )

    def _needed_bytes(self, network: Network) -> int:
        """Weights with their gradients, momentum and a spare copy, and each layer's output."""
        model = models.skeleton(network, self.data.shape, self.data.classes)
        elements: list[int] = []
        for block in model.modules():
            if next(block.parameters(recurse=False), None) is not None or hasattr(block, "replaces"):
                block.register_forward_hook(
                    lambda _, __, output: elements.extend(t.numel() for t in tensors_in(output))
                )
        shape = "x".join(map(str, self.data.shape))
        with usercode.explained(f"Running {network.model} on images of {shape}", "If the shape is wrong, set --input."):
            logits = next(tensors_in(model(torch.zeros(1, *self.data.shape, device=next(model.parameters()).device))))
        if logits.dim() != 2 or logits.shape[1] < self.data.classes:
            raise BadInput(
                f"{network.model} returns shape {tuple(logits.shape)} for one image, and the data has "
                f"{self.data.classes} classes. Give its factory a num_classes argument."
            )
        weights = sum(parameter.numel() for parameter in model.parameters())
        return 4 * (5 * weights + min(self.recipe.batch, self.data.train) * sum(elements))


class Feed:
    """A data set on the device."""

    def __init__(self, dataset: Dataset, model: str, device: torch.device, data: Data | None = None) -> None:
        """`data` may ask for another shape than the data set's own."""
        self.data, self.class_names = data or describe(dataset), dataset.classes
        self.scaling = scaling_for(model, dataset.train)
        self.train, self.test = (
            Images(split, self.scaling, device, self.data.shape) for split in (dataset.train, dataset.test)
        )
