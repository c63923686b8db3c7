"""From `--dataset` and `--data` to a data set."""

import os
from pathlib import Path

from cnnbench.data.catalogue import DATASETS, MNIST, Standard
from cnnbench.data.dataset import Dataset
from cnnbench.data.discovery import discover
from cnnbench.data.sample import load_sample
from cnnbench.data.sources import open_source
from cnnbench.errors import BadInput, Failure, note

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def load(
    name: str | None,
    source: str | None,
    *,
    default: str,
    image_size: int = 32,
    image_channels: int | None = None,
) -> Dataset:
    """Load the set `name`, or else the model's `default`, from `source` or from the cache.

    `source` is a folder, an archive or "sample". Without a name, a source that holds one other set yields
    that one. `image_size` and `image_channels` apply only to pictures in class folders.
    """
    wanted = _standard(name or default)
    if source is None:
        return _from_cache(wanted)
    if source == "sample":
        if name and wanted != MNIST:
            raise BadInput(f"The bundled sample is of MNIST, not {wanted.title}. Leave out --dataset.")
        return load_sample()
    if not source:
        raise BadInput("--data is empty. Give it a folder, an archive or the word 'sample'.")

    files = open_source(Path(os.path.expanduser(source)))
    if found := discover(files, wanted, accept_other=not name):
        if found.standard != wanted:
            note(f"{files.root} holds no {wanted.title}; using {found.dataset.name} from {found.place}.")
        return found.dataset
    if not name:
        from cnnbench.data import class_folders  # only this needs Pillow

        if dataset := class_folders.read(files, image_size, image_channels):
            return dataset
    archives = [file for file in files.names if file.lower().endswith(_ARCHIVE_SUFFIXES)]
    if archives and files.root.is_dir():
        fix = f"To read an archive, give --data its own path, such as {files.root / archives[0]}."
    else:
        fix = "Give --data MNIST's four IDX files, CIFAR's batches or, without --dataset, class folders."
    raise BadInput(f"{files.root} holds no {wanted.title if name else 'data set'}. {fix}")


def _standard(name: str) -> Standard:
    letters = name.lower().replace("-", "").replace("_", "")
    for standard in DATASETS.values():
        if letters == standard.name.replace("-", ""):
            return standard
    raise BadInput(f"There is no data set '{name}'. Choose from {', '.join(DATASETS)}, or give your own with --data.")


def _from_cache(standard: Standard) -> Dataset:
    from cnnbench.data.cache import load_cached  # imports torch, which listing the data sets must not

    try:
        return load_cached(standard)
    except Failure as failure:
        if standard != MNIST:
            raise Failure(f"{failure} If you have a copy, give its folder or archive with --data.") from failure
        note(f"{failure} Using the bundled sample of 5,000 digits instead.")
        return load_sample()
