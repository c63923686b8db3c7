"""How long a call takes: by the host's clock on the CPU, and by events on CUDA."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from cnnbench.measure.allocator import avoidable_faults
from cnnbench.measure.placement import handover_cost
from cnnbench.records import Mode

Call = Callable[[], object]

FAULT_S = 1e-6  # about what a page fault costs
ATTEMPTS = 8


@contextmanager
def no_collection() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Clock(Protocol):
    def now(self) -> float:
        """Wall time in seconds, for budgets."""

    def prepare(self, call: Call) -> Call:
        """What to time in place of `call`."""

    def seconds(self, call: Call, repeats: int) -> float:
        """The mean time of one call, once its work is finished."""

    def placement(self) -> float:
        """The cost of handing data between the threads that do the work, as they are placed now."""


class HostClock:
    def __init__(
        self,
        now: Callable[[], float] = time.perf_counter,
        faults: Callable[[], int] = lambda: 0,
        placement: Callable[[], float] = lambda: 1.0,
    ) -> None:
        self._now, self._faults, self._placement = now, faults, placement

    def placement(self) -> float:
        return self._placement()

    def now(self) -> float:
        return self._now()

    def prepare(self, call: Call) -> Call:
        return call

    def seconds(self, call: Call, repeats: int) -> float:
        """A sample in which the heap had to grow is taken again: that happens a few times, and to either side."""
        for _ in range(ATTEMPTS):
            faults, start = self._faults(), self._now()
            for _ in range(repeats):
                call()
            elapsed = self._now() - start
            if (self._faults() - faults) * FAULT_S <= 0.02 * elapsed:
                break
        return elapsed / repeats


class CudaClock(HostClock):
    """Times work on the current device and stream."""

    def __init__(self, mode: Mode, now: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(now)
        self.mode = mode
        self._flush = _flush_buffer() if mode.l2 == "flushed" else None

    def prepare(self, call: Call) -> Call:
        return GraphReplay(call) if self.mode.launch == "graph" else call

    def seconds(self, call: Call, repeats: int) -> float:
        # With a flush every call has its own pair of events, which leaves the flush off the clock.
        spans, calls_per_span = (1, repeats) if self._flush is None else (repeats, 1)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(spans)]
        torch.cuda.synchronize()
        for start, end in events:
            if self._flush is not None:
                self._flush.zero_()
            start.record()
            for _ in range(calls_per_span):
                call()
            end.record()
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in events) / 1000 / repeats


def _flush_buffer() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(4 * l2_bytes, dtype=torch.int8, device="cuda")


class GraphReplay:
    """A call captured as a CUDA graph."""

    def __init__(self, call: Call) -> None:
        self._call = call  # the graph reads this call's tensors, so it must keep them alive
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up per stream, which cannot be captured
            for _ in range(3):
                call()
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # an older graph that is collected during a capture would invalidate it
        with no_collection(), torch.cuda.graph(self._graph, stream=stream):
            self._result = call()

    def __call__(self) -> object:
        self._graph.replay()
        return self._result


def clock_for(device: torch.device, mode: Mode = Mode()) -> Clock:  # noqa: B008
    return CudaClock(mode) if device.type == "cuda" else HostClock(faults=avoidable_faults, placement=handover_cost)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
