"""The images that a trained network is shown: test images, or a user's picture files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnbench import data
from cnnbench.data import pictures
from cnnbench.data.limits import reading
from cnnbench.errors import BadInput
from cnnbench.pictures.canvas import label
from cnnbench.train.checkpoints import Checkpoint

UNKNOWN = -1  # the label of a user's picture


@dataclass(frozen=True)
class Subjects:
    split: data.Split
    titles: list[str]


def _standard_name(checkpoint: Checkpoint) -> str | None:
    """The standard set that it was trained on, whole or in part."""
    return max((name for name in data.DATASETS if checkpoint.data.name.startswith(name)), key=len, default=None)


def load_dataset(checkpoint: Checkpoint, source: str | None) -> data.Dataset:
    trained_on, standard = checkpoint.data, _standard_name(checkpoint)
    if source is None and trained_on.name == "mnist-sample":
        source = "sample"
    if source is None and standard is None:
        raise BadInput(f"The network was trained on {trained_on.name}. Give that data with --data, or use --image.")
    channels, side, _ = trained_on.shape
    dataset = data.load(None, source, default=standard or "mnist", image_size=side, image_channels=channels)
    if dataset.train.images.shape[1] != len(checkpoint.scaling.scale) or dataset.classes != tuple(
        checkpoint.class_names
    ):
        raise BadInput(
            f"{dataset.name} has other classes or channels than {trained_on.name}, which the network was trained "
            "on. Give that data with --data, or use --image."
        )
    return dataset


def first_of_each_class(dataset: data.Dataset) -> dict[str, int]:
    """Chosen without looking at any network's result."""
    labels, indices = np.unique(dataset.test.labels, return_index=True)
    return {dataset.classes[number]: int(index) for number, index in zip(labels, indices, strict=True)}


def from_dataset(dataset: data.Dataset, indices: Sequence[int]) -> Subjects:
    test, chosen = dataset.test, list(indices)
    if max(chosen) >= len(test.labels):
        raise BadInput(f"{dataset.name} has no test image {max(chosen)}. Give --index 0 to {len(test.labels) - 1}.")
    titles = [f"test image {index}\nclass {label(dataset.classes[test.labels[index]], 13)}" for index in chosen]
    return Subjects(data.Split(test.images[chosen], test.labels[chosen]), titles)


def from_files(checkpoint: Checkpoint, paths: Sequence[Path], invert: bool) -> Subjects:
    standard = _standard_name(checkpoint)
    # A standard set's own size: MNIST's digits are 28 pixels wide before they are padded.
    channels, *size = data.DATASETS[standard].shape if standard else checkpoint.data.shape
    images = []
    for path in paths:
        if not path.is_file():
            raise BadInput(f"Cannot read {path}: there is no such file. Give --image a picture file.")
        with reading(path):
            picture = pictures.decode(path.read_bytes(), min(size), path)
        pixels = np.atleast_3d(np.asarray(picture.convert("L") if channels == 1 else picture)).transpose(2, 0, 1)
        images.append(255 - pixels if invert else pixels)
    return Subjects(data.Split(np.stack(images), np.full(len(paths), UNKNOWN)), [label(path.name) for path in paths])
