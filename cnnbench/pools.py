"""Where work runs: here, or on a Ray cluster. Each item has a fresh process and a device to itself."""

import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, TypeVar

from cnnbench.errors import BadInput, Failure, summary

Result = TypeVar("Result")
Hosts = Sequence[str | None]  # by task: where it must run, as long as that machine can take work
WORKER_FLAG = "CNNBENCH_WORKER"  # in the environment of a cluster's workers


class Crash(NamedTuple):
    reason: str
    host: str | None = None  # named only on a cluster


class Pool(Protocol):
    def call(self, function: Callable[[], Result]) -> Result:
        """Ask a question of a machine that the work will run on."""

    def each(self, tasks: Sequence[Callable[[], Result]], hosts: Hosts = ()) -> Iterator[tuple[int, Result | Crash]]:
        """Each task's index and result, as it finishes."""


class LocalPool:
    """One task at a time, each forked from a process that has run nothing."""

    def __init__(self) -> None:
        # Modules that the forked processes find already imported. Each runs the main script's imports again.
        self.preload = ["cnnbench.cli"]

    def call(self, function: Callable[[], Result]) -> Result:
        return function()

    def each(self, tasks: Sequence[Callable[[], Result]], hosts: Hosts = ()) -> Iterator[tuple[int, Result | Crash]]:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(self.preload)
        # The server would otherwise import from the current folder, where a user's files may shadow a library.
        with environment(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path)):
            forkserver.ensure_running()
        for index, task in enumerate(tasks):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(task, sender))
            try:
                with sender:
                    process.start()
            except (EOFError, OSError) as error:
                raise Failure(f"Could not start a process to measure in: {summary(error)}.") from error
            try:
                with receiver:
                    result = receiver.recv()
            except EOFError:
                process.join()
                result = Crash(_cause_of_death(process.exitcode or 0))
            finally:
                process.kill()
                process.join()
            yield index, result


@contextmanager
def environment(**values: str) -> Iterator[None]:
    """For the processes that are started meanwhile."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _end_with_parent() -> None:
    """Or a killed sweep's last case would run on beside the resumed one's timings."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _answer(task: Callable[[], Any], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = task()
    except Exception as error:
        result = Crash(summary(error))
    with suppress(BrokenPipeError):  # the parent was killed
        sender.send(result)


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    hint = ", which usually means that memory ran out" if -code == signal.SIGKILL else ""
    return f"its process was ended by {signal.Signals(-code).name}{hint}"


def pool_for(ray_address: str | None, device: str) -> AbstractContextManager[Pool]:
    if ray_address is None:
        return nullcontext(LocalPool())
    if importlib.util.find_spec("ray") is None:
        raise BadInput('--ray needs the ray extra. In the cnnbench folder, run: pip install ".[ray]"')
    if ray_address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read on import, on any system: stay on loopback
    from cnnbench.cluster import connected

    return connected(ray_address, device)
