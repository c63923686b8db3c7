"""Images held on the device as bytes, and normalised and augmented a batch at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cnnbench.data import Dataset, Split
from cnnbench.records import Data, Recipe

SIDE = 32  # smaller images are centred on a black square of this size
EVALUATION_BATCH = 500

Batch = tuple[Tensor, Tensor]


def describe(dataset: Dataset) -> Data:
    count, channels, height, width = dataset.train.images.shape
    shape = channels, max(SIDE, height), max(SIDE, width)
    sizes = count, len(dataset.test.labels), len(dataset.classes)
    return Data(dataset.name, *sizes, shape, dataset.complete, dataset.note, dataset.fingerprint)


@dataclass(frozen=True)
class Scaling:
    """input = pixel * scale + shift, by channel."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]


def scaling_for(model: str, train: Split) -> Scaling:
    if model == "lenet":  # the paper's: background -0.1, foreground 1.175
        return Scaling((1.275 / 255,), (-0.1,))
    levels, scale, shift = np.arange(256), [], []
    for channel in range(train.images.shape[1]):  # by histogram, which needs no float copy of the data
        counts = torch.bincount(torch.tensor(train.images[:, channel]).flatten(), minlength=256).numpy()
        mean = np.average(levels, weights=counts)
        deviation = float(np.average((levels - mean) ** 2, weights=counts) ** 0.5) or 1.0
        scale.append(1 / deviation)
        shift.append(float(-mean / deviation))
    return Scaling(tuple(scale), tuple(shift))


class Images:
    """One split. Batches are N x C x H x W floats in channels-last layout."""

    def __init__(self, split: Split, scaling: Scaling, device: torch.device, shape: Sequence[int] = ()) -> None:
        """Batches are scaled to `shape`, if it is given, and grey is repeated to fill its channels."""
        self._shape = tuple(shape)
        pixels = torch.tensor(split.images)
        rows, cols = (max(0, SIDE - size) for size in pixels.shape[2:])
        pixels = F.pad(pixels, (cols // 2, cols - cols // 2, rows // 2, rows - rows // 2))
        self.pixels = pixels.permute(0, 2, 3, 1).contiguous().to(device)
        self.labels = torch.tensor(split.labels, device=device)
        # A whole row of factors, so that the arithmetic vectorises however few the channels.
        self._scale, self._shift = (
            torch.tensor(values, device=device).repeat(self.pixels.shape[2], 1)
            for values in (scaling.scale, scaling.shift)
        )

    def __len__(self) -> int:
        return len(self.labels)

    def _normalised(self, pixels: Tensor) -> Tensor:
        images = pixels.float().mul_(self._scale).add_(self._shift).permute(0, 3, 1, 2)
        if self._shape in ((), images.shape[1:]):
            return images
        images = F.interpolate(images, self._shape[1:], mode="bilinear").expand(-1, *self._shape)
        return images.contiguous(memory_format=torch.channels_last)

    def in_order(self, batch: int = EVALUATION_BATCH) -> Iterator[Batch]:
        for pixels, labels in zip(self.pixels.split(batch), self.labels.split(batch), strict=True):
            yield self._normalised(pixels), labels

    def steps_per_epoch(self, batch: int) -> int:
        # BatchNorm cannot train on a last batch of one image.
        return max(1, (len(self) + batch - 2) // batch) if batch > 1 else len(self)

    def shuffled(self, recipe: Recipe, seed: int, epoch: int) -> Iterator[Batch]:
        """The order and the augmentation depend on the seed and the epoch alone, so a resumed run repeats them."""
        random, device = np.random.default_rng([seed, epoch]), self.pixels.device
        order = torch.from_numpy(random.permutation(len(self))).to(device)
        parts = [each.split(recipe.batch) for each in (order, self.labels.index_select(0, order))]
        if recipe.crop or recipe.flip:
            choices = random.integers([2 * recipe.crop + 1] * 2 + [1 + recipe.flip], size=(len(self), 3))
            parts.append(torch.from_numpy(choices).to(device).split(recipe.batch))
        for chosen, labels, *own in itertools.islice(zip(*parts, strict=True), self.steps_per_epoch(recipe.batch)):
            pixels = self.pixels.index_select(0, chosen)
            yield self._normalised(_augmented(pixels, recipe.crop, *own[0].unbind(1)) if own else pixels), labels


def _augmented(pixels: Tensor, margin: int, top: Tensor, left: Tensor, flipped: Tensor) -> Tensor:
    count, height, width, _ = pixels.shape
    images, rows, cols = (torch.arange(size, device=pixels.device) for size in (count, height, width))
    rows = top[:, None] + rows
    cols = left[:, None] + torch.where(flipped[:, None] == 1, width - 1 - cols, cols)
    padded = F.pad(pixels, (0, 0, margin, margin, margin, margin))
    return padded[images[:, None, None], rows[:, :, None], cols[:, None, :]]
