"""A job's output folder: its settings, what it has finished, and its profile."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cnnbench.errors import BadInput
from cnnbench.files import DRAFT_PREFIX, write_text

SETTINGS, PROFILE = "settings.json", "profile.json"


def _saved_identity(folder: Path) -> dict[str, Any] | None:
    try:
        saved = json.loads((folder / SETTINGS).read_bytes())
        return saved if isinstance(saved["files"], list) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _present(folder: Path, names: Sequence[str]) -> list[Path]:
    """The settings come last, so that they outlast a deletion."""
    present = {path.name for path in folder.iterdir()}
    return [folder / name for name in (*names, PROFILE, SETTINGS) if name in present]


@contextmanager
def claimed(
    folder: Path, identity: dict[str, Any], files: Sequence[str], resume: bool, overwrite: bool
) -> Iterator[None]:
    """Hold the folder for this job alone. What is there is continued or deleted only when asked.

    `identity` is all that the results depend on, and `files` are the names of what the job will write.
    """
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise BadInput(f"Another cnnbench is working in {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise BadInput(f"Cannot use {folder} as the output folder: {error.strerror}. Choose another --out.") from error
    try:
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):  # left by a killed process
            shutil.rmtree(draft, ignore_errors=True)
        _prepare(folder, identity, files, resume, overwrite)
        yield
    finally:
        lock.release()


def _prepare(folder: Path, identity: dict[str, Any], files: Sequence[str], resume: bool, overwrite: bool) -> None:
    saved = _saved_identity(folder)
    if saved is not None and resume:
        changed = [
            f"{name.replace('_', '-')} was {saved[name]} and is now {value}"
            for name, value in identity.items()
            if saved.get(name, value) != value
        ]
        if changed:
            raise BadInput(f"Cannot resume {folder} with other settings: {'; '.join(changed)}.")
        return
    earlier = [] if saved is None else _present(folder, saved["files"])
    if foreign := [path for path in _present(folder, files) if path not in earlier]:
        raise BadInput(
            f"{foreign[0]} is in the way: cnnbench did not write it, or {SETTINGS} is damaged. Choose another --out."
        )
    # Settings alone, from a run that stopped before it saved anything, hold no work.
    if len(earlier) > 1 and not overwrite:
        raise BadInput(
            f"{folder} already holds a run. Continue it with --resume, replace it with --overwrite, "
            "or choose another --out."
        )
    for path in earlier:
        path.unlink()
    write_text(folder / SETTINGS, json.dumps(identity | {"files": list(files)}, indent=1) + "\n")
