"""A job's output folder: its settings, one checkpoint a run, and its profile."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cnnbench.errors import BadInput
from cnnbench.files import DRAFT_PREFIX, write_text
from cnnbench.records import Network
from cnnbench.train.job import Job

SETTINGS, PROFILE = "settings.json", "profile.json"
_CHECKPOINT = "{}-seed{}.pt"


def checkpoint_path(folder: Path, network: Network, seed: int) -> Path:
    return folder / _CHECKPOINT.format(network.label, seed)


def _files(folder: Path, identity: dict[str, Any]) -> list[Path]:
    """What a job with this identity has written. The settings come last, so that they outlast a deletion."""
    labels, seeds = (str(identity[name]).split(", ") for name in ("networks", "seeds"))
    names = [*(_CHECKPOINT.format(*run) for run in itertools.product(labels, seeds)), PROFILE, SETTINGS]
    present = {path.name for path in folder.iterdir()}
    return [folder / name for name in names if name in present]


def _saved_identity(folder: Path) -> dict[str, Any] | None:
    try:
        saved = json.loads((folder / SETTINGS).read_bytes())
        return saved if {"networks", "seeds"} <= saved.keys() else None
    except (OSError, ValueError, AttributeError):
        return None


@contextmanager
def claimed(folder: Path, job: Job, resume: bool, overwrite: bool) -> Iterator[None]:
    """Hold the folder for this job alone. What is there is continued or deleted only when asked."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise BadInput(f"Another cnnbench is training in {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise BadInput(f"Cannot use {folder} as the output folder: {error.strerror}. Choose another --out.") from error
    try:
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):  # left by a killed process
            shutil.rmtree(draft, ignore_errors=True)
        _prepare(folder, job.identity(), resume, overwrite)
        yield
    finally:
        lock.release()


def _prepare(folder: Path, identity: dict[str, Any], resume: bool, overwrite: bool) -> None:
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
    earlier = [] if saved is None else _files(folder, saved)
    if foreign := [path for path in _files(folder, identity) if path not in earlier]:
        raise BadInput(
            f"{foreign[0]} is in the way: cnnbench did not write it, or {SETTINGS} is damaged. Choose another --out."
        )
    # Settings alone, from a run that stopped in its first epoch, hold no work.
    if len(earlier) > 1 and not overwrite:
        raise BadInput(
            f"{folder} already holds a run. Continue it with --resume, replace it with --overwrite, "
            "or choose another --out."
        )
    for path in earlier:
        path.unlink()
    write_text(folder / SETTINGS, json.dumps(identity, indent=1) + "\n")
