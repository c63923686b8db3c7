"""MNIST's file format: a big-endian header, then one byte per pixel or label."""

import math
import re
import struct
from collections import defaultdict
from pathlib import PurePosixPath

import numpy as np

from cnnbench.data.dataset import Split
from cnnbench.data.limits import decompressed, reading
from cnnbench.data.sources import Source
from cnnbench.errors import BadInput

_FILE_NAME = re.compile(
    r"(?P<prefix>[^/]*?)(?P<split>train|t10k|test)[-_](?P<kind>images|labels)[-_.]idx[13][-_.]ubyte(\.gz)?$",
    re.IGNORECASE,
)
_UNSIGNED_BYTES = b"\0\0\x08"

Files = dict[tuple[str, str], str]  # ("train" or "t10k", "images" or "labels") -> name in the source


def find(source: Source) -> dict[PurePosixPath, Files]:
    """Group the IDX files by where they lie. A prefix, as in `emnist-digits-train-...`, is a place too."""
    sets: dict[PurePosixPath, Files] = defaultdict(dict)
    for name in source.names:
        if match := _FILE_NAME.match(name.rpartition("/")[2]):
            folder = PurePosixPath(name).parent
            if _FILE_NAME.match(folder.name):  # Kaggle wraps each file in a folder of its own name
                folder = folder.parent
            split = "train" if match["split"].lower() == "train" else "t10k"
            sets[folder / match["prefix"].rstrip("-_")].setdefault((split, match["kind"].lower()), name)
    return sets


def read(source: Source, place: PurePosixPath, files: Files) -> tuple[Split, Split]:
    missing = [
        f"{split}-{kind}-idx{rank}-ubyte"
        for split in ("train", "t10k")
        for kind, rank in (("images", 3), ("labels", 1))
        if (split, kind) not in files
    ]
    if missing:
        raise BadInput(f"{source.root / place} lacks {' and '.join(missing)}. Add that, gzipped or not.")
    train, test = (_split(source, files[s, "images"], files[s, "labels"]) for s in ("train", "t10k"))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise BadInput(
            f"The images of {source.root / files['t10k', 'images']} differ in size from the training "
            "images. Use four files of one data set."
        )
    return train, test


def _split(source: Source, images_name: str, labels_name: str) -> Split:
    images, labels = _array(source, images_name, rank=3), _array(source, labels_name, rank=1)
    if len(images) != len(labels):
        raise BadInput(
            f"{source.root / images_name} holds {len(images):,} images, but {source.root / labels_name} "
            f"holds {len(labels):,} labels. Use four files of one data set."
        )
    return Split(images[:, None], labels.astype(np.int64))


def _array(source: Source, name: str, rank: int) -> np.ndarray:
    with reading(source.root / name):
        content = decompressed(source.read(name))
        start = 4 + 4 * rank
        if len(content) < start or not content.startswith(_UNSIGNED_BYTES + bytes([rank])):
            raise ValueError(f"it does not begin as a {rank}-dimensional IDX file of bytes")
        shape = struct.unpack_from(f">{rank}I", content, 4)
        claimed, held = math.prod(shape), len(content) - start
        if claimed != held:
            raise ValueError(f"its header announces {claimed:,} bytes of data, but it holds {held:,}")
        if held == 0:
            raise ValueError("it is empty")
        return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()
