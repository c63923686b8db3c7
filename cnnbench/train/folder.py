"""A job's output folder: its settings, one checkpoint a run, and its profile."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cnnbench.errors import BadInput
from cnnbench.files import DRAFT_PREFIX, write_text
from cnnbench.records import Network
from cnnbench.train.job import Job

SETTINGS, PROFILE = "settings.json", "profile.json"


def checkpoint_path(folder: Path, network: Network, seed: int) -> Path:
    return folder / f"{network.label}-seed{seed}.pt"


def _contents(folder: Path) -> list[Path]:
    return [path for pattern in ("*-seed*.pt", PROFILE, SETTINGS) for path in folder.glob(pattern)]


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
        if overwrite:
            for path in _contents(folder):
                path.unlink()
        if not _contents(folder):
            write_text(folder / SETTINGS, json.dumps(job.identity(), indent=1) + "\n")
        elif resume:
            _check_same(folder, job)
        else:
            raise BadInput(
                f"{folder} already holds a run. Continue it with --resume, replace it with --overwrite, "
                "or choose another --out."
            )
        yield
    finally:
        lock.release()


def _check_same(folder: Path, job: Job) -> None:
    try:
        saved = dict(json.loads((folder / SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"Cannot resume: {folder / SETTINGS} is missing or damaged. Choose another --out.") from error
    changed = [
        f"{name.replace('_', '-')} was {saved[name]} and is now {value}"
        for name, value in job.identity().items()
        if saved.get(name, value) != value
    ]
    if changed:
        raise BadInput(f"Cannot resume {folder} with other settings: {'; '.join(changed)}.")
