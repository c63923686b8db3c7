"""Fetches a standard set's published files from whichever mirror answers first."""

import os
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import requests
from rich.progress import Progress, TaskID

from cnnbench.data.catalogue import Standard
from cnnbench.data.console import progress_bars
from cnnbench.data.limits import MIB, TooLarge, check_size
from cnnbench.errors import Failure, note

ANSWER_SECONDS = 4.0
STALL_SECONDS = 20.0
MAX_DOWNLOAD_BYTES = 256 * MIB  # the largest published file has 163 MiB


@dataclass
class _Bar:
    """The progress interface that pooch drives. It also ends a download that would never end."""

    progress: Progress
    task: TaskID
    total: int = 0
    received: int = 0

    def update(self, size: int) -> None:
        self.received += size
        check_size(self.received, MAX_DOWNLOAD_BYTES)
        self.progress.update(self.task, total=self.total or None, completed=self.received)

    def reset(self) -> None:
        self.received = 0

    def close(self) -> None:
        self.progress.stop_task(self.task)


def download(standard: Standard, file: str, folder: Path) -> None:
    """Put `file` in `folder` if some mirror has it with the published checksum."""
    own_mirrors = os.environ.get("CNNBENCH_MIRRORS", "").replace(",", " ").split()
    mirrors = [f"{mirror.rstrip('/')}/{standard.name}/" for mirror in own_mirrors] or standard.mirrors
    faults = {mirror + file: f"no answer in {ANSWER_SECONDS:g} s" for mirror in mirrors}
    for url, fault in _answers(list(faults)):
        fault = fault or _fetch(url, standard.md5_by_file[file], folder / file)
        if fault is None:
            return
        faults[url] = fault
    listing = "; ".join(f"{url}: {fault}" for url, fault in faults.items())
    raise Failure(f"{standard.title} could not be downloaded ({listing}).")


def _answers(urls: list[str]) -> Iterator[tuple[str, str | None]]:
    """Ask all mirrors at once; yield each as it answers, with its fault if it has one.

    A socket's timeout applies to each address of a host in turn, and not at all to the name look-up, so only
    threads that can be abandoned keep a dead network to one short wait.
    """
    answers: queue.Queue[tuple[str, str | None]] = queue.Queue()

    def ask(url: str) -> None:
        try:
            with requests.get(url, stream=True, timeout=STALL_SECONDS) as response:
                response.raise_for_status()
            answers.put((url, None))
        except (OSError, ValueError) as error:
            answers.put((url, _in_words(error)))

    for url in urls:
        threading.Thread(target=ask, args=(url,), daemon=True).start()
    deadline = time.monotonic() + ANSWER_SECONDS
    for _ in urls:
        try:
            yield answers.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return


def _fetch(url: str, md5: str, target: Path) -> str | None:
    """The fault, or None once the file is in place."""
    # Imported only once a mirror has answered, so that a machine with no network does without it.
    import pooch  # type: ignore[import-untyped]

    note(f"Downloading {url}")
    pooch.get_logger().setLevel("WARNING")
    try:
        with progress_bars() as progress:
            bar = _Bar(progress, progress.add_task(target.name, total=None))
            downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=16_384, timeout=STALL_SECONDS)
            pooch.retrieve(url, f"md5:{md5}", target.name, target.parent, downloader=downloader)
    except requests.RequestException as error:
        return _in_words(error)
    except (ValueError, TooLarge):
        return "not the published file, by its checksum"
    return None


def _in_words(error: Exception) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection"
    return "not a valid address" if isinstance(error, ValueError) else "the connection failed"
