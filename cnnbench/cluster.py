"""A pool on a Ray cluster. A task has a whole GPU, or on CPUs a whole node, so that nothing disturbs its timing."""

import logging
import os
import site
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cnnbench.errors import BadInput, Failure, summary
from cnnbench.pools import WORKER_FLAG, Crash, Hosts, Result, environment
from cnnbench_layers.cache import cache_folder

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
ATTEMPTS = 3  # a task that keeps killing its worker is itself the cause


class Slot(NamedTuple):
    node: str
    host: str
    number: int  # among the node's GPUs
    cpus: float
    gpus: int


def _run(task: Callable[[], Any]) -> Any:
    os.environ[WORKER_FLAG] = "1"
    try:
        return task()
    except Failure as error:
        return error


class RayPool:
    def __init__(self, device: str) -> None:
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        if device not in ("auto", "cpu", "cuda") or (device == "cuda" and not has_gpus):
            raise BadInput("With --ray, --device is auto, cpu, or cuda if the cluster has a GPU.")
        self._on_gpus = has_gpus and device != "cpu"
        self._faults = Counter[str]()  # in a row, by node
        self._remote = ray.remote(max_calls=1, max_retries=0)(_run)

    def _slots(self) -> list[Slot]:
        slots = []
        for node in (node for node in ray.nodes() if node["Alive"]):
            cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            names = node["NodeID"], node["NodeManagerHostname"]
            if self._on_gpus:
                slots += [Slot(*names, index, cpus // gpus, 1) for index in range(gpus)]
            elif cpus:
                slots.append(Slot(*names, 0, cpus, 0))
        if not slots:
            raise Failure("The Ray cluster has no worker left. What was finished is saved; add --resume to continue.")
        # A broken node fails at once and so is always free. It gets no more work while a sounder one exists.
        fewest = min(self._faults[slot.node] for slot in slots)
        return [slot for slot in slots if self._faults[slot.node] < max(2, fewest + 1)]

    def _submit(self, task: Callable[[], Any], slot: Slot) -> Any:
        where = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        return self._remote.options(num_cpus=slot.cpus, num_gpus=slot.gpus, scheduling_strategy=where).remote(task)

    def call(self, function: Callable[[], Result]) -> Result:
        ((_, result),) = self.each([function])
        if isinstance(result, Crash):
            raise Failure(f"A Ray worker failed: {result.reason}. Is cnnbench installed on every node?")
        return result

    def each(self, tasks: Sequence[Callable[[], Result]], hosts: Hosts = ()) -> Iterator[tuple[int, Result | Crash]]:
        waiting, losses = defaultdict[str | None, deque[int]](deque), Counter[int]()
        wanted = hosts or [None] * len(tasks)
        for index, host in enumerate(wanted):
            waiting[host].append(index)
        running: dict[Any, tuple[int, Slot]] = {}
        while any(waiting.values()) or running:
            slots, busy = self._slots(), {slot for _, slot in running.values()}
            for gone in set(waiting) - {None, *(slot.host for slot in slots)}:
                waiting[None] += waiting.pop(gone)
            for slot in slots:
                if slot not in busy and (queue := waiting[slot.host] or waiting[None]):
                    index = queue.popleft()
                    running[self._submit(tasks[index], slot)] = index, slot
            for finished in ray.wait(list(running), timeout=5)[0]:  # wakes now and then, to use nodes that joined
                index, slot = running.pop(finished)
                try:
                    result = ray.get(finished)
                    self._faults[slot.node] = 0
                except ray.exceptions.RayError as error:
                    self._faults[slot.node] += 1
                    losses[index] += 1
                    if losses[index] < ATTEMPTS:
                        waiting[wanted[index]].appendleft(index)
                        continue
                    cause = summary(getattr(error, "cause", error))
                    result = Crash(f"it was lost {ATTEMPTS} times: {cause}", slot.host)
                if isinstance(result, Failure):
                    raise result
                yield index, result


def _start_local(stack: ExitStack) -> None:
    """Even with usage statistics off, Ray asks cloud metadata servers where it runs, unless ~ has a cluster file."""
    home = stack.enter_context(tempfile.TemporaryDirectory())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # Workers inherit that home, with the access token that Ray puts there, so they are told where the caches are.
    caches = {
        "XDG_CACHE_HOME": str(cache_folder().parent),
        "TRITON_HOME": os.environ.get("TRITON_HOME", os.path.expanduser("~")),
    }
    with environment(HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0", **caches):
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)


@contextmanager
def connected(address: str, device: str) -> Iterator[RayPool]:
    with ExitStack() as stack:
        try:
            if address == "local":
                _start_local(stack)
            else:
                ray.init(address, **_QUIET)
        except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
            raise BadInput(f"Cannot reach Ray at {address}: {summary(error)}.") from error
        stack.callback(ray.shutdown)
        yield RayPool(device)
