"""A quick timing, good enough to rank candidates. This file imports no compiler."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name")

ROUNDS = 5
CALLS = 4
HEAD_START_CYCLES = 1_000_000  # about half a millisecond, in which the host queues all the calls


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, in which case nothing may wait for the device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def milliseconds(call: Callable[[], object], device: torch.device, hide_launch: bool) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.current_stream().synchronize()
        if hide_launch:
            torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / CALLS


def quickest(calls: Mapping[Name, Callable[[], object]], device: torch.device, *, hide_launch: bool) -> Name:
    """Race calls that are already warm. They take turns, so that a rising clock favours none."""
    if len(calls) == 1:
        return next(iter(calls))
    laps = [(milliseconds(call, device, hide_launch), name) for _ in range(ROUNDS) for name, call in calls.items()]
    return min(laps, key=lambda lap: lap[0])[1]
