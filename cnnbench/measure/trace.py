"""Kernel time and launches from torch's profiler, and Chrome traces."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile, record_function

from cnnbench.measure.clocks import Call, synchronize
from cnnbench.records import KernelTime

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "as_strided_"}


def does_work(operator: str) -> bool:
    """False for views and allocations. `operator` is a name such as aten::slice."""
    namespace, _, name = operator.partition("::")
    if namespace != "aten":
        return namespace != "profiler"
    packet = getattr(torch.ops.aten, name, None)
    is_view = packet is not None and any(getattr(packet, kind).is_view for kind in packet.overloads())
    return not is_view and name not in _ALLOCATIONS


def profiler(device: torch.device, **options: Any) -> profile:
    # The autograd-level class: `torch.profiler.profile` imports the compiler stack, which takes seconds.
    return profile(use_kineto=True, use_device="cuda" if device.type == "cuda" else None, **options)


def kernel_times(call: Call, device: torch.device, calls: int) -> list[KernelTime] | None:
    with profiler(device) as recorded:
        for _ in range(calls):
            call()
        synchronize(device)
    return summarise(recorded.function_events, device.type, calls)


def summarise(events: Iterable[Any], device_type: str, calls: int) -> list[KernelTime] | None:
    """Per call and by name, slowest first. None where the profiler missed work, which is not a time of 0."""
    microseconds = defaultdict(list)
    if device_type == "cuda":
        # Operators and annotations repeat the time of the kernels inside them.
        for event in events:
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                microseconds[event.name].append(event.self_device_time_total)
    else:
        for event in _outermost_operators(event for event in events if event.cpu_parent is None):
            microseconds[event.name].append(event.cpu_time_total)
    if any(len(times) % calls for times in microseconds.values()):
        return None  # events were dropped, so the sum would be too low
    kernels = [KernelTime(name, len(times) / calls, sum(times) / calls / 1e6) for name, times in microseconds.items()]
    return sorted(kernels, key=lambda kernel: -kernel.seconds) or None


def _outermost_operators(events: Iterable[Any]) -> Iterator[Any]:
    """The CPU has no launches; the nearest thing is an operator that Python or autograd called."""
    for event in events:
        if event.name.startswith(("aten::", "cnnbench::")) and does_work(event.name):
            yield event
        else:
            yield from _outermost_operators(event.cpu_children)


class ChromeTrace:
    """Collects labelled calls into one file for chrome://tracing or Perfetto."""

    def __init__(self) -> None:
        self._content: dict[str, Any] = {"traceEvents": []}

    def record(self, calls: Mapping[str, Call], device: torch.device) -> None:
        with profiler(device) as recorded:
            for label, call in calls.items():
                with record_function(label):
                    call()
                    synchronize(device)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            recorded.export_chrome_trace(str(path))
            part = json.loads(path.read_bytes())
        part.pop("traceName", None)
        self._content = part | {"traceEvents": self._content["traceEvents"] + part["traceEvents"]}

    def dumps(self) -> str:
        return json.dumps(self._content)
