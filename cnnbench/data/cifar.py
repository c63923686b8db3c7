"""CIFAR-10 and CIFAR-100, in the binary and the pickled edition."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from cnnbench.data import pickles
from cnnbench.data.catalogue import CIFAR10, CIFAR100, Standard
from cnnbench.data.dataset import Split
from cnnbench.data.limits import reading
from cnnbench.data.sources import Source
from cnnbench.errors import BadInput

_PIXELS = math.prod(CIFAR10.shape)


@dataclass(frozen=True)
class Layout:
    standard: Standard
    train_files: tuple[str, ...]
    test_file: str
    archive_name: re.Pattern[str]
    label_bytes: int  # in a binary record; the last is the class, after CIFAR-100's coarse label
    label_field: str  # in a pickle


LAYOUTS = (
    Layout(
        CIFAR10,
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        re.compile(r"cifar-?10-(python|binary)\.(tar(\.gz)?|tgz|zip)$", re.IGNORECASE),
        label_bytes=1,
        label_field="labels",
    ),
    Layout(
        CIFAR100,
        ("train",),
        "test",
        re.compile(r"cifar-?100-(python|binary)\.(tar(\.gz)?|tgz|zip)$", re.IGNORECASE),
        label_bytes=2,
        label_field="fine_labels",
    ),
)

Files = dict[str, str]  # a layout's file -> name in the source


def find(source: Source, layout: Layout) -> list[tuple[PurePosixPath, Files]]:
    """Each copy with its folder. The two editions are separate copies, even in one folder."""
    copies: dict[tuple[PurePosixPath, bool], Files] = defaultdict(dict)
    for name in source.names:
        file = name.rpartition("/")[2].lower().removesuffix(".bin")
        if file in layout.train_files or file == layout.test_file:
            copies[PurePosixPath(name).parent, _is_binary(name)][file] = name
    # A lone file called `train` or `test` could be anything, unless its folder says CIFAR.
    return [
        (folder, files)
        for (folder, _), files in copies.items()
        if len(files) > 1 or layout.standard is CIFAR10 or "cifar" in (source.root / folder).name.lower()
    ]


def read(source: Source, layout: Layout, folder: PurePosixPath, files: Files) -> tuple[Split, Split]:
    def joined(wanted: tuple[str, ...]) -> Split:
        batches = [_batch(source, layout, files[file]) for file in wanted if file in files]
        if not batches:
            raise BadInput(
                f"{source.root / folder} lacks {layout.standard.title}'s file '{wanted[0]}' (or "
                f"'{wanted[0]}.bin' in the binary edition). Unpack the whole archive there."
            )
        pixels, labels = zip(*batches, strict=True)
        images = np.ascontiguousarray(np.concatenate(pixels)).reshape(-1, *layout.standard.shape)
        return Split(images, np.concatenate(labels).astype(np.int64))

    return joined(layout.train_files), joined((layout.test_file,))


def _is_binary(name: str) -> bool:
    return name.lower().endswith(".bin")


def _batch(source: Source, layout: Layout, name: str) -> tuple[np.ndarray, np.ndarray]:
    with reading(source.root / name):
        pixels, labels = (_binary if _is_binary(name) else _pickled)(source.read(name), layout)
        if len(labels) == 0:
            raise ValueError("it is empty")
        class_count = len(layout.standard.classes)
        if labels.min() < 0 or labels.max() >= class_count:
            raise ValueError(f"it has labels outside {layout.standard.title}'s 0 to {class_count - 1}")
        return pixels, labels


def _binary(content: bytes, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    record_bytes = layout.label_bytes + _PIXELS
    if len(content) % record_bytes:
        raise ValueError(f"its {len(content):,} bytes are no whole number of {record_bytes:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
    return records[:, layout.label_bytes :], records[:, layout.label_bytes - 1]


def _pickled(content: bytes, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    fields = pickles.read_fields(content)
    if not {"data", layout.label_field} <= fields.keys():
        raise ValueError(f"it lacks the field 'data' or '{layout.label_field}'")
    pixels, labels = pickles.integers(fields["data"]), pickles.integers(fields[layout.label_field])
    if pixels.dtype != np.uint8 or labels.ndim != 1 or pixels.shape != (len(labels), _PIXELS):
        raise ValueError(f"it does not hold one row of {_PIXELS:,} bytes for each label")
    return pixels, labels
