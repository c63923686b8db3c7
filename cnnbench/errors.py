"""What reaches the user on standard error: notes, and errors as one message with no traceback."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


def write_now(text: str, stream: TextIO) -> None:
    """A stream that fails is given up, or Python would try it again on exit and change the exit status."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def note(text: str) -> None:
    with suppress(OSError):  # a closed pipe or a full log must not cost the results
        write_now(f"{text}\n", sys.stderr)


class Failure(Exception):
    """The work was attempted and did not succeed."""

    exit_status = 1


class BadInput(Failure):
    """The request cannot be served as given. The message names the cause and the fix."""

    exit_status = 2


def summary(error: Exception) -> str:
    """One line for a table. A compiler's message ends with its cause, so a long one keeps its end."""
    text = " ".join(str(error).split())[-300:].rstrip(".")
    return text if isinstance(error, Failure) else f"{type(error).__name__}: {text}"


class _OnceEach(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._seen:
            self._seen.add(text)
            note(text)


@contextmanager
def library_notes() -> Iterator[None]:
    """Show what the layers log, such as that kernels are compiling."""
    logger, handler = logging.getLogger("cnnbench_layers"), _OnceEach()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
