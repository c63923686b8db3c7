"""Says truthfully what a set of images is. File names prove nothing: many sets reuse MNIST's."""

import math
import re
from pathlib import Path

import numpy as np

from cnnbench.data.catalogue import FASHION_MNIST, MNIST, Standard
from cnnbench.data.dataset import Dataset, Split, fingerprint, sizes_in_words
from cnnbench.files import readable

IDX_STANDARDS = (MNIST, FASHION_MNIST)
# MNIST's mean pixel is 33 and Fashion-MNIST's 73; EMNIST's digits and KMNIST lie between 44 and 49.
_BRIGHTNESS_TOLERANCE = 0.15
_OTHER_IDX_SET = re.compile(r"(?<![a-z])([a-z]|not|kuzushiji|kannada)[-_]?mnist")


def as_standard(standard: Standard, train: Split, test: Split) -> Dataset:
    """The whole of `standard`, a subset or an altered copy."""
    whole_sizes = f"{standard.sizes[0]:,} and {standard.sizes[1]:,}"
    if _is_whole(standard, train, test):
        suffix, note = "", None
    elif _is_smaller(standard, train, test):
        suffix = "-subset"
        note = f"A subset: {sizes_in_words(train, test)}, where {standard.title} has {whole_sizes}."
    else:
        suffix = "-altered"
        note = f"These {sizes_in_words(train, test)} differ in content from the published {standard.title}."
    return Dataset(standard.name + suffix, train, test, standard.classes, not suffix, note, fingerprint(train, test))


def as_unknown_idx(place: Path, train: Split, test: Split) -> Dataset:
    name = place.parent.name if place.name == "raw" else place.name  # torchvision's NAME/raw
    classes = tuple(map(str, range(_class_count(train, test))))
    note = f"Neither MNIST nor Fashion-MNIST: {sizes_in_words(train, test)} from IDX files."
    return Dataset(f"idx:{readable(name)}", train, test, classes, False, note, fingerprint(train, test))


def suggested_by_path(place: Path, otherwise: Standard) -> Standard | None:
    """The IDX set that the nearest folder names speak of; None if that is no standard one."""
    for part in reversed(place.parts[-3:]):
        if "fashion" in part.lower() or "fmnist" in part.lower():
            return FASHION_MNIST
        if "mnist" in part.lower():
            return None if _OTHER_IDX_SET.search(part.lower()) else MNIST
    return otherwise


def recognise_idx(train: Split, test: Split, suggested: Standard | None) -> Standard | None:
    """Content decides. The suggestion counts only for a subset that looks like neither standard set."""
    if train.images.shape[1:] != MNIST.shape or _class_count(train, test) > len(MNIST.classes):
        return None
    brightness = _pixel_sums(train).mean() / math.prod(MNIST.shape)
    for standard in IDX_STANDARDS:
        expected = standard.train_pixel_sum / standard.sizes[0] / math.prod(standard.shape)
        if abs(brightness / expected - 1) < _BRIGHTNESS_TOLERANCE:
            return standard if suggested or _is_whole(standard, train, test) else None
    return suggested if suggested and _is_smaller(suggested, train, test) else None


def _class_count(train: Split, test: Split) -> int:
    return int(max(train.labels.max(), test.labels.max())) + 1


def _pixel_sums(split: Split) -> np.ndarray:
    # 32 bits hold the sum of any standard image, and add several times faster than 64.
    return split.images.reshape(len(split.images), -1).sum(axis=1, dtype=np.uint32).astype(np.int64)


def _is_smaller(standard: Standard, train: Split, test: Split) -> bool:
    sizes = (len(train.labels), len(test.labels))
    return sizes != standard.sizes and sizes[0] <= standard.sizes[0] and sizes[1] <= standard.sizes[1]


def _is_whole(standard: Standard, train: Split, test: Split) -> bool:
    if (len(train.labels), len(test.labels)) != standard.sizes:
        return False
    train_sums = _pixel_sums(train)
    if train_sums.sum() != standard.train_pixel_sum:
        return False
    if standard.labelled_sum is None:  # CIFAR-100, whose classes are all of one size
        counts = (np.bincount(split.labels, minlength=len(standard.classes)) for split in (train, test))
        return all(count.min() == count.max() for count in counts)
    return bool(train_sums @ (train.labels + 1) + _pixel_sums(test) @ (test.labels + 1) == standard.labelled_sum)
