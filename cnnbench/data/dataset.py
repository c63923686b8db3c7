"""What every reader delivers."""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Split:
    images: np.ndarray  # uint8, N x C x H x W
    labels: np.ndarray  # int64, N


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split
    test: Split
    classes: tuple[str, ...]
    complete: bool  # the whole standard set: the only case that may be set beside a paper's result
    note: str | None  # one sentence for tables and exports
    fingerprint: str  # changes with any pixel, label or their order; not with the file format


def fingerprint(train: Split, test: Split) -> str:
    digest = hashlib.sha256()
    for array in (train.images, train.labels, test.images, test.labels):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def sizes_in_words(train: Split, test: Split) -> str:
    return f"{len(train.labels):,} training and {len(test.labels):,} test images"
