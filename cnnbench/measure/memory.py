"""The most memory that a call holds at once, beyond what was allocated before it."""

import itertools
from pathlib import Path

import psutil
import torch

from cnnbench.measure.clocks import Call
from cnnbench.measure.trace import profiler


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """Call it warm: a first call's autotuning inflates the peak."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device) - before
    with profiler(device, profile_memory=True) as recorded:
        call()
    # The raw events: per-operator figures miss what is allocated and freed inside one operator.
    events = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes), default=None)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's CPU allocator, the CUDA runtime and cuBLAS raise a plain RuntimeError."""
    words = ("can't allocate memory", "CUDA error: out of memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
