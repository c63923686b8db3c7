"""Decoded splits in one `.npz` file: the form of the bundled sample and of the cache."""

import io
import zipfile
from pathlib import Path

import numpy as np

from cnnbench.data.dataset import Split
from cnnbench.data.limits import reading
from cnnbench.files import replacing


def read_splits(path: Path) -> tuple[Split, Split]:
    with reading(path), zipfile.ZipFile(path) as stored:

        def array(name: str) -> np.ndarray:
            if f"{name}.npy" not in stored.namelist():
                raise ValueError(f"it lacks {name}")
            # Reading a member whole verifies its CRC before NumPy acts on its header.
            return np.load(io.BytesIO(stored.read(f"{name}.npy")))

        train, test = (Split(array(f"{s}_images"), array(f"{s}_labels")) for s in ("train", "test"))
        return train, test


def write_splits(path: Path, train: Split, test: Split) -> None:
    with replacing(path) as draft:
        np.savez(
            draft,
            train_images=train.images,
            train_labels=train.labels,
            test_images=test.images,
            test_labels=test.labels,
        )
