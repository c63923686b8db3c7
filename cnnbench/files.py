"""Writing files so that an interruption never leaves half of one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cnnbench.errors import BadInput, Failure

DRAFT_PREFIX = ".cnnbench-"


def readable(name: str) -> str:
    """A file's name for showing and storing. Bytes that the locale could not decode are taken as UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def check_writable(path: Path) -> None:
    """Refuse a destination before the work whose result it would hold."""
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"Cannot write {path}: it is not a regular file. Give a file name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise BadInput(f"Cannot write {path}: the file is read-only. Choose another path.")
        if not path.parent.exists():
            raise BadInput(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path that takes the place of `path` only if the block completes."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFT_PREFIX) as folder:
            draft = Path(folder, target.name)
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    except OSError as error:
        raise Failure(f"Could not write {path}: {error.strerror}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        # A file name that the locale could not decode has no UTF-8 form.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
