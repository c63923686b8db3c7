"""The files of a folder or an archive, behind one interface. Nothing is ever extracted to disk."""

import io
import os
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cnnbench.data.limits import check_size, decompressed, read_up_to, reading, unpacked_limit
from cnnbench.errors import BadInput

MAX_FILES = 500_000
MAX_DEPTH = 8


@dataclass(frozen=True)
class Source:
    root: Path
    names: list[str]  # sorted, relative to the root, with forward slashes
    read: Callable[[str], bytes]


def open_source(root: Path) -> Source:
    with reading(root):
        if root.is_dir():
            return Source(root, sorted(_walk(root)), lambda name: _read_file(root / name))
        if not root.is_file():
            raise BadInput(f"There is no folder or archive at {root}. Give --data one, or the word 'sample'.")
        content = _read_file(root)
        return _open_zip(root, content) if content.startswith(b"PK\3\4") else _open_tar(root, content)


def _read_file(path: Path) -> bytes:
    check_size(path.stat().st_size)
    return path.read_bytes()


def _is_clutter(part: str) -> bool:
    return (part.startswith(".") and part != "..") or part == "__MACOSX"


def _check_count(root: Path, count: int) -> None:
    if count > MAX_FILES:
        raise BadInput(f"{root} holds over {MAX_FILES:,} files. Give --data the folder of one data set.")


def _walk(root: Path) -> Iterator[str]:
    pending: deque[tuple[str, tuple[Path, ...]]] = deque([("", ())])
    count = 0
    while pending:
        prefix, ancestors = pending.popleft()
        folder = (root / prefix).resolve()
        # Links are followed, as users link to shared copies, but not in a circle.
        if folder in ancestors or len(ancestors) > MAX_DEPTH or folder.name == "lost+found":
            continue
        with reading(root / prefix), os.scandir(folder) as entries:
            for entry in entries:
                count += 1
                _check_count(root, count)
                if _is_clutter(entry.name):
                    continue
                if os.path.isdir(entry):
                    pending.append((f"{prefix}{entry.name}/", (*ancestors, folder)))
                # A broken link is listed, so that it is named if the data set needs it.
                elif os.path.isfile(entry) or not os.path.exists(entry):
                    yield prefix + entry.name


def _archive(root: Path, member_names: list[str], read_member: Callable[[str], bytes]) -> Source:
    _check_count(root, len(member_names))
    members = {
        str(path).lstrip("/"): name
        for name in member_names
        if not any(map(_is_clutter, (path := PurePosixPath(name)).parts))
    }
    return Source(root, sorted(members), lambda name: read_member(members[name]))


def _open_zip(root: Path, content: bytes) -> Source:
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    # zipfile stops at a member's stated size, but only these two methods let it stop in time.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise BadInput(f"{root} uses an unusual compression method. Unpack it and give --data the folder.")
    limit = unpacked_limit(len(content))
    check_size(sum(member.file_size for member in members), limit)

    def read_member(name: str) -> bytes:
        with archive.open(name) as stream:
            return read_up_to(stream, limit)

    return _archive(root, [member.filename for member in members], read_member)


def _open_tar(root: Path, packed: bytes) -> Source:
    content = decompressed(packed)
    if content[257:262] != b"ustar":
        raise BadInput(f"{root} is not a tar or zip archive. If it is one file of a data set, give --data its folder.")
    spans = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for count, member in enumerate(archive):
            _check_count(root, count)
            if member.isfile():
                spans[member.name] = slice(member.offset_data, member.offset_data + member.size)
            elif member.islnk() and member.linkname in spans:
                spans[member.name] = spans[member.linkname]
        # tarfile takes a cut or garbled header for the end, which would pass off part of a set as a subset.
        if not content.startswith(bytes(tarfile.BLOCKSIZE), archive.offset):
            raise ValueError("it breaks off before its end")
    return _archive(root, list(spans), lambda name: content[spans[name]])
