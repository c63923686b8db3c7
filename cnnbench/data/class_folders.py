"""Users' own pictures, in one folder for each class."""

import hashlib
import os
from collections import defaultdict

import numpy as np

from cnnbench.data import pictures
from cnnbench.data.console import progress_bars
from cnnbench.data.dataset import Dataset, Split, fingerprint, sizes_in_words
from cnnbench.data.limits import MIB, reading
from cnnbench.data.sources import Source
from cnnbench.errors import BadInput, note
from cnnbench.files import readable

MAX_DECODED_BYTES = 4096 * MIB
HELD_OUT_EVERY = 5
_TRAIN_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")  # in order of preference

Tree = dict[str, list[str]]  # a folder's name -> the pictures anywhere below it


def read(source: Source, size: int, channels: int | None) -> Dataset | None:
    """None if the source holds no pictures."""
    names = [name for name in source.names if name.lower().endswith(pictures.SUFFIXES)]
    if not names:
        return None
    if size < 1 or channels not in (None, 1, 3):
        raise BadInput(f"Pictures need a positive size and 1 or 3 channels, not {size} and {channels}.")
    train_tree, test_tree, how_split = _divide(source, names)
    classes = tuple(sorted(train_tree))
    count = sum(len(files) for tree in (train_tree, test_tree) for files in tree.values())
    if count * (channels or 3) * size**2 > MAX_DECODED_BYTES:
        raise BadInput(
            f"The {count:,} pictures of {source.root} would pass the limit of {MAX_DECODED_BYTES // MIB:,} "
            f"MiB at {size}x{size}. Use fewer pictures or a smaller size."
        )
    if count < len(names):
        note(f"Left out {len(names) - count:,} of the pictures in {source.root}: they are in no class in use.")
    train, test = (_decode(source, tree, classes, size, channels or 3) for tree in (train_tree, test_tree))
    if channels is None and _is_grey(train) and _is_grey(test):
        train, test = (Split(split.images[:, :1].copy(), split.labels) for split in (train, test))
    about = f"{sizes_in_words(train, test)} in {len(classes)} classes, scaled to {size}x{size}; {how_split}."
    name = f"images:{readable(source.root.resolve().name)}"
    return Dataset(name, train, test, tuple(map(readable, classes)), False, about, fingerprint(train, test))


def _folders(names: list[str], depth: int) -> Tree:
    tree = defaultdict(list)
    for name in names:
        parts = name.split("/")
        if len(parts) > depth + 1:
            tree[parts[depth]].append(name)
    return tree


def _divide(source: Source, names: list[str]) -> tuple[Tree, Tree, str]:
    depth = 0
    while len(top := _folders(names, depth)) == 1:  # a wrapping folder, as archives have
        depth += 1

    def splits_called(options: tuple[str, ...]) -> list[tuple[str, Tree]]:
        # A `train` folder with no subfolders is a class, such as one of vehicles.
        folders = (folder for option in options for folder in top if folder.lower() == option)
        return [(folder, tree) for folder in folders if (tree := _folders(top[folder], depth + 1))]

    train_splits = splits_called(_TRAIN_FOLDERS)
    by_class = train_splits[0][1] if train_splits else top
    if len(by_class) < 2:
        raise BadInput(
            f"{source.root} holds pictures, but fewer than two classes. Put each class in a folder of its "
            "own: DIR/cat/, DIR/dog/, or DIR/train/cat/ and DIR/test/cat/."
        )
    test_splits = splits_called(_TEST_FOLDERS)
    if not test_splits:
        return *_hold_out(source, by_class), "a fixed fifth of each class is held out for testing"
    test_folder, test_tree = test_splits[0]
    if not train_splits:
        raise BadInput(f"{source.root} has classes in {test_folder}/ but none in train/. Add that folder.")
    if unknown := sorted(test_tree.keys() - by_class.keys()):
        raise BadInput(
            f"The class '{unknown[0]}' is in {test_folder}/ of {source.root} but has no training pictures. "
            "Give the class folders the same names in both."
        )
    return by_class, test_tree, f"tested on {test_folder}/"


def _hold_out(source: Source, by_class: Tree) -> tuple[Tree, Tree]:
    train, test = {}, {}
    for label, names in by_class.items():
        if len(names) < 2:
            raise BadInput(
                f"{source.root / names[0]} is the only picture of the class '{label}', which leaves none "
                "for testing. Add more, or remove the class."
            )
        # Ordering by a hash of the name shuffles alike on every machine and with every NumPy.
        shuffled = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(name.split("/")[-1])).digest())
        held_out = max(1, round(len(names) / HELD_OUT_EVERY))
        test[label], train[label] = shuffled[:held_out], shuffled[held_out:]
    return train, test


def _decode(source: Source, tree: Tree, classes: tuple[str, ...], size: int, channels: int) -> Split:
    labelled = [(name, label) for label, folder in enumerate(classes) for name in tree.get(folder, [])]
    with reading(source.root):
        images = np.empty((len(labelled), channels, size, size), np.uint8)
    with progress_bars() as progress:
        for index, (name, _) in enumerate(progress.track(labelled, description="Reading pictures")):
            file = source.root / name
            with reading(file):
                picture = pictures.decode(source.read(name), size, file)
            pixels = np.asarray(picture.convert("L") if channels == 1 else picture)
            images[index] = np.atleast_3d(pixels).transpose(2, 0, 1)
    return Split(images, np.array([label for _, label in labelled], np.int64))


def _is_grey(split: Split) -> bool:
    return all((image == image[0]).all() for image in split.images)
