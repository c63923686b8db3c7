"""Finds the standard formats in a folder or an archive, and picks the data set that was meant."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from cnnbench.data import cifar, idx, naming
from cnnbench.data.catalogue import MNIST, Standard
from cnnbench.data.dataset import Dataset
from cnnbench.data.sources import Source, open_source
from cnnbench.errors import BadInput


@dataclass(frozen=True)
class Found:
    place: Path
    standard: Standard | None  # the set that it is, or is part of
    dataset: Dataset


@dataclass(frozen=True)
class _Candidate:
    """Files that look like a data set. Only reading them shows which."""

    likely: Standard | None
    possible: tuple[Standard, ...]
    read: Callable[[], Found]


def discover(source: Source, wanted: Standard, *, accept_other: bool) -> Found | None:
    """`wanted` if it is there, or else the only data set there. None if there is no standard format."""
    candidates = sorted(_candidates(source, wanted), key=lambda candidate: candidate.likely != wanted)
    found = []
    for candidate in candidates:
        if wanted in candidate.possible:
            found.append(copy := candidate.read())
            if copy.standard == wanted and copy.dataset.complete:
                return copy
    if matching := [copy for copy in found if copy.standard == wanted]:
        return _only(source, matching)
    if not candidates:
        return None

    unread = [candidate for candidate in candidates if wanted not in candidate.possible]
    kinds = {copy.dataset.name for copy in found} | {c.likely.name if c.likely else "IDX files" for c in unread}
    if not accept_other or len(kinds) > 1:
        raise BadInput(
            f"{source.root} holds {' and '.join(sorted(kinds))}, but not {wanted.name}. "
            "Choose with --dataset, or give --data the folder of the set to use."
        )
    for candidate in unread:
        found.append(copy := candidate.read())
        if copy.dataset.complete and len(candidate.possible) == 1:  # the rest are other editions of it
            return copy
    return _only(source, found)


def _only(source: Source, found: list[Found]) -> Found:
    distinct = {copy.dataset.fingerprint: copy for copy in found}
    if len(distinct) > 1:
        listing = ", ".join(f"{copy.dataset.name} in {copy.place}" for copy in distinct.values())
        raise BadInput(f"{source.root} holds several data sets: {listing}. Give --data the folder of one.")
    return found[0]


def _candidates(source: Source, wanted: Standard) -> Iterator[_Candidate]:
    unnamed = wanted if wanted in naming.IDX_STANDARDS else MNIST
    for place, files in idx.find(source).items():
        likely = naming.suggested_by_path(source.root.resolve() / place, otherwise=unnamed)
        yield _Candidate(likely, naming.IDX_STANDARDS, partial(_read_idx, source, place, files, likely))
    for layout in cifar.LAYOUTS:
        readers = [partial(_read_cifar, source, layout, *copy) for copy in cifar.find(source, layout)]
        # torchvision leaves the archive beside the unpacked files, which are faster to read.
        if not readers and source.root.is_dir():
            archives = [source.root / name for name in source.names if layout.archive_name.search(name)]
            readers = [partial(_read_cifar_archive, archive, layout) for archive in archives]
        for read in readers:
            yield _Candidate(layout.standard, (layout.standard,), read)


def _read_idx(source: Source, place: PurePosixPath, files: idx.Files, likely: Standard | None) -> Found:
    train, test = idx.read(source, place, files)
    if standard := naming.recognise_idx(train, test, likely):
        return Found(source.root / place, standard, naming.as_standard(standard, train, test))
    return Found(source.root / place, None, naming.as_unknown_idx(source.root.resolve() / place, train, test))


def _read_cifar(source: Source, layout: cifar.Layout, folder: PurePosixPath, files: cifar.Files) -> Found:
    train, test = cifar.read(source, layout, folder, files)
    return Found(source.root / folder, layout.standard, naming.as_standard(layout.standard, train, test))


def _read_cifar_archive(archive: Path, layout: cifar.Layout) -> Found:
    found = discover(open_source(archive), layout.standard, accept_other=False)
    if found is None:
        raise BadInput(f"{archive} holds no {layout.standard.title} files. Replace it with a good copy.")
    return found
