"""The device's peak arithmetic rate and memory bandwidth, measured once and cached."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from cnnbench.analysis import is_busy
from cnnbench.errors import Failure
from cnnbench.files import write_text
from cnnbench.measure.clocks import Call, Clock, clock_for
from cnnbench.measure.environment import card_of, describe_machine
from cnnbench.measure.load import LoadMeter
from cnnbench.measure.timing import warm_up
from cnnbench.records import Peaks, Settings
from cnnbench_layers.cache import cache_folder

LONGEST_PROBE_S = 0.02  # problems grow until one takes this long
PROBE_S = 0.15


def device_peaks(settings: Settings) -> Peaks:
    """Call it with the settings applied."""
    return _cached_peaks(settings.device, settings.dtype, settings.threads, settings.tf32)


@functools.cache
def _cached_peaks(device_name: str, dtype: str, threads: int, tf32: bool) -> Peaks:
    device = torch.device(device_name)
    identity = repr((describe_machine(device), dtype, threads, tf32))
    path = cache_folder() / "peaks" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, TypeError, ValueError, RecursionError):  # a damaged file is replaced
        return Peaks(**json.loads(path.read_bytes()))
    load = LoadMeter()
    peaks = measure_peaks(device, getattr(torch, dtype))
    telemetry = card_of(device).telemetry()
    # A figure taken beside other work is too low, and must not outlive this run.
    if not is_busy(load.others()) and not (telemetry and telemetry.other_processes):
        with contextlib.suppress(OSError, Failure):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(dataclasses.asdict(peaks)))
    return peaks


def _best_time(call: Call, clock: Clock) -> float:
    repeats = max(1, round(0.002 / warm_up([call], clock)[0]))
    start, best = clock.now(), clock.seconds(call, repeats)
    while clock.now() - start < PROBE_S:
        best = min(best, clock.seconds(call, repeats))
    return best


def _best_rate(problems: Iterator[tuple[int, Call]], clock: Clock) -> float:
    """Operations per second on the first problem that is large enough, or else on the last."""
    for operations, call in problems:  # noqa: B007
        call()
        if clock.seconds(call, 1) > LONGEST_PROBE_S / 4:
            break
    return operations / _best_time(call, clock)


def measure_peaks(device: torch.device, dtype: torch.dtype) -> Peaks:
    clock, random = clock_for(device), functools.partial(torch.randn, device=device, dtype=dtype)

    def products() -> Iterator[tuple[int, Call]]:
        for size in (128, 256, 512, 1024, 2048, 4096, 8192):
            yield 2 * size**3, functools.partial(torch.mm, random(size, size), random(size, size))

    def convolutions() -> Iterator[tuple[int, Call]]:
        """Unpadded, so that every counted operation is performed."""
        weight = random(128, 128, 3, 3).contiguous(memory_format=torch.channels_last)
        for batch in (1, 4, 16, 64, 256):
            x = random(batch, 128, 26, 26).contiguous(memory_format=torch.channels_last)
            yield 2 * batch * 24 * 24 * weight.numel(), functools.partial(F.conv2d, x, weight)

    # Libraries favour one or the other, depending on the processor.
    flops = max(_best_rate(products(), clock), _best_rate(convolutions(), clock))
    source = torch.rand(2**26, device=device)  # 256 MiB, beyond the caches
    copy = functools.partial(torch.empty_like(source).copy_, source)
    smallest = functools.partial(F.conv2d, random(2, 8, 3, 3), random(8, 8, 3, 3))
    return Peaks(flops, 2 * source.nbytes / _best_time(copy, clock), _best_time(smallest, clock))
