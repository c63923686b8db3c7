"""Standard sets in the user's cache: the published files, and their decoded arrays, which load faster."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from cnnbench.data.arrays import read_splits, write_splits
from cnnbench.data.catalogue import Standard
from cnnbench.data.dataset import Dataset
from cnnbench.data.discovery import discover
from cnnbench.data.naming import as_standard
from cnnbench.data.sources import open_source
from cnnbench.errors import BadInput, Failure, note
from cnnbench_layers.cache import cache_folder


def load_cached(standard: Standard) -> Dataset:
    folder = cache_folder() / "datasets" / standard.name
    decoded = folder.with_suffix(".npz")
    try:
        if decoded.exists():
            try:
                return as_standard(standard, *read_splits(decoded))
            except BadInput:
                note(f"{decoded} is damaged, and will be rebuilt.")
        for file, md5 in standard.md5_by_file.items():
            if not _is_intact(folder / file, md5):
                _download_once(standard, file, folder)
    except OSError as error:
        raise Failure(
            f"{standard.title} cannot be kept in {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder with free space."
        ) from error
    found = discover(open_source(folder), standard, accept_other=False)
    assert found is not None, "the published files are in place"
    try:
        write_splits(decoded, found.dataset.train, found.dataset.test)
    except Failure as failure:
        note(f"{failure} The next run will decode {standard.title} again.")
    return found.dataset


def _is_intact(path: Path, md5: str) -> bool:
    return path.is_file() and hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() == md5


def _download_once(standard: Standard, file: str, folder: Path) -> None:
    if os.environ.get("CNNBENCH_OFFLINE", "0").lower() not in ("", "0", "false", "no"):
        state = "is damaged" if (folder / file).exists() else "is missing"
        raise Failure(
            f"{standard.title} is not in the cache ({folder / file} {state}), and CNNBENCH_OFFLINE forbids "
            "downloading it."
        )
    from cnnbench.data.download import download  # only this needs the network libraries

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_intact(folder / file, standard.md5_by_file[file]):  # another process may have fetched it
            download(standard, file, folder)
