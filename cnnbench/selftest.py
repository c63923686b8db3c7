"""Checks every implementation and instrument on a device. A failure is recorded, and the rest go on."""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from cnnbench import bench
from cnnbench.analysis import paired_speedup
from cnnbench.cases import Case
from cnnbench.errors import Failure, summary
from cnnbench.filters import FILTERS
from cnnbench.measure import counting, memory, timing, trace
from cnnbench.measure.clocks import Call, clock_for, synchronize
from cnnbench.measure.environment import card_of, configured
from cnnbench.measure.peaks import device_peaks
from cnnbench.presets import published_size
from cnnbench.records import Check, Conv, Data, LayerResult, Mode, Network, Pass, Recipe, Settings, Workload
from cnnbench.train.learner import Learner, new_model

PASSES: tuple[Pass, ...] = ("forward", "train")
CUDA_MODES = (Mode(), Mode("graph"), Mode("eager", "flushed"), Mode("graph", "flushed"))

# Small and awkward. Every further dtype and shape is a compilation on a GPU, so the list is short.
CHECKED = (
    Workload(Conv(32, 48, (3, 3)), 3, (9, 11), 3),
    Workload(Conv(10, 14, (4, 3), (2, 1), (2, 1), (1, 2), groups=2, phase=1), 2, (11, 10), 3),
    Workload(Conv(12, 12, (5, 5), groups=12, interleave=False, bias=False), 2, (8, 7), 5),
)
TIMED = tuple(Workload(Conv(c, c, (3, 3)), 32, (size, size), 3) for c, size in ((64, 32), (256, 8)))
TIMED_ON_GPU = tuple(Workload(Conv(c, c, (3, 3)), 64, (size, size), 3) for c, size in ((64, 56), (256, 28)))
TIMED_S = 0.5
UNPROFILED = ("synchronisation", "counting", "fvcore", "peaks", "strict_float32", "telemetry", "energy")
PROFILED = ("kernels", "chrome_trace", "memory")


class Unavailable(Exception):
    """There is nothing to check here."""


def _precisions(settings: Settings) -> list[Settings]:
    kinds = [("float32", False), ("float32", True), ("float16", False), ("bfloat16", False), ("float64", False)]
    usable = [(dtype, tf32) for dtype, tf32 in kinds if settings.tf32 or not tf32]
    return [dataclasses.replace(settings, dtype=dtype, tf32=tf32) for dtype, tf32 in usable]


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", check())
    except Unavailable as reason:
        return Check(name, "skipped", str(reason))
    except Exception as error:
        return Check(name, "failed", summary(error))


def run(settings: Settings, timings: bool, show: Callable[[str], None]) -> tuple[list[Check], list[LayerResult]]:
    """Stock code comes before the GPU kernels, whose faults can end a CUDA context, and the profiler comes last."""

    def check(named: Iterable[tuple[str, Callable[[], str]]]) -> list[Check]:
        checks = []
        for name, each in named:
            show(f"Checking {name}")
            checks.append(_attempt(name, each))
        return checks

    modes = CUDA_MODES[: 1 if settings.device == "cpu" else None]
    checks = check(_instrument_checks(settings, modes, UNPROFILED))
    checks += check(_implementation_checks(settings, ("reference", "torch")))
    checks += check(_implementation_checks(settings, ("numba" if settings.device == "cpu" else "triton", "auto")))
    checks += check(_training_checks(settings))
    results = bench.run_cases(_standard_cases(settings, modes), show) if timings else []
    return checks + check(_instrument_checks(settings, (), PROFILED)), results


def _implementation_checks(settings: Settings, impls: Sequence[str]) -> Iterator[tuple[str, Callable[[], str]]]:
    for impl, entry, precision in itertools.product(impls, FILTERS.values(), _precisions(settings)):
        if impl in entry.impls or (impl == "auto" and "numba" in entry.impls):
            works = CHECKED[:1] if impl == "auto" else CHECKED
            cases = [Case(entry, impl, name, work, precision) for work in works for name in PASSES]
            yield f"{entry.name} {impl} {'tf32' if precision.tf32 else precision.dtype}", partial(_verify, cases)


def _training_checks(settings: Settings) -> Iterator[tuple[str, Callable[[], str]]]:
    networks = {Network("lenet", "cs"): "mnist", Network("stack", "comb", 3, 32): "cifar10"}
    graphs = (False,) if settings.device == "cpu" else (False, True)
    for (network, data), amp, graph in itertools.product(networks.items(), (False, True), graphs):
        recipe = Recipe(1, 16, 0.05, "constant", amp=amp, graph=graph)
        name = f"train {network.label}{' amp' * amp}{' graph' * graph}"
        yield name, partial(_learns, network, published_size(data), recipe, settings)


def _learns(network: Network, data: Data, recipe: Recipe, settings: Settings) -> str:
    with configured(settings, recipe.graph) as device:
        learner = Learner(new_model(network, data, 0, device), recipe)
        images = torch.randn(recipe.batch, *data.shape, device=device).contiguous(memory_format=torch.channels_last)
        batch = images, torch.arange(recipe.batch, device=device) % 3
        losses = [learner.step(batch, recipe.lr).item() for _ in range(20)]
    return _require(losses[-1] < 0.7 * losses[0], f"loss from {losses[0]:.2f} to {losses[-1]:.2f}")


def _verify(cases: list[Case]) -> str:
    runnable = [case for case in cases if not case.obstacle()]
    if not runnable:
        raise Unavailable(cases[0].obstacle())
    with configured(cases[0].settings):
        error = max(bench.verified_candidate(case)[1] or 0 for case in runnable)
    return f"{len(runnable)} cases, error {error:.0e}"


def _require(condition: bool, detail: str) -> str:
    if not condition:
        raise Failure(detail)
    return detail


class _Instruments:
    """Each check gives an instrument work whose answer is known."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.device = settings, torch.device(settings.device)
        self.side = 512 if settings.device == "cpu" else 2048

    def product(self, times: int = 1) -> Call:
        matrix = torch.randn(self.side, self.side, device=self.device)
        return lambda: [matrix @ matrix for _ in range(times)]

    def timing(self, mode: Mode) -> str:
        race = timing.race(lambda: (self.product(4), self.product(2)), clock_for(self.device, mode), TIMED_S)
        ratio = paired_speedup(race.baseline, race.candidate).value
        return _require(1.6 < ratio < 2.4, f"twice the work reads {ratio:.2f}")

    def synchronisation(self) -> str:
        call, clock = self.product(8), clock_for(self.device)
        share = 0.0
        for _ in range(4):  # the clock takes a disturbed sample again, and reports only the last
            start = time.perf_counter()
            seconds = clock.seconds(call, 4) * 4
            synchronize(self.device)
            share = max(share, seconds / (time.perf_counter() - start))
        return _require(0.7 < share < 1.05, f"the clock saw {share:.0%} of the wall time")

    def kernels(self) -> str:
        found = trace.kernel_times(self.product(3), self.device, 2)
        if found is None:
            raise Failure("the profiler recorded no kernels")
        launches = sum(kernel.launches for kernel in found)
        return _require(launches >= 3 and launches % 3 == 0, f"3 products make {launches:g} launches")

    def chrome_trace(self) -> str:
        recorded = trace.ChromeTrace()
        recorded.record({"probe": self.product()}, self.device)
        events = json.loads(recorded.dumps())["traceEvents"]
        return _require(any(event.get("name") == "probe" for event in events), f"{len(events)} events")

    def memory(self) -> str:
        peak = memory.peak_bytes(lambda: torch.ones(2**21, device=self.device), self.device)
        # CUDA's allocator may hand out a cached block that is slightly larger.
        return _require(peak is not None and 2**23 <= peak <= 2**23 + 2**20, f"8 MiB reads {peak} bytes")

    def counting(self) -> str:
        macs, _ = counting.executed_macs(self.product())
        return _require(macs == self.side**3, f"{self.side}^3 reads {macs:,} MACs")

    def fvcore(self) -> str:
        layer = torch.nn.Conv2d(3, 8, 3, padding="same", device=self.device)
        macs = counting.fvcore_macs(layer, torch.randn(1, 3, 8, 8, device=self.device))
        if macs is None:
            raise Unavailable("fvcore is not installed")
        return _require(macs == 8 * 8 * 8 * 27, f"13,824 reads {macs:,} MACs")

    def peaks(self) -> str:
        peaks = device_peaks(self.settings)
        detail = f"{peaks.flops_per_s / 1e9:,.0f} GFLOP/s, {peaks.bytes_per_s / 1e9:,.0f} GB/s"
        return _require(min(dataclasses.astuple(peaks)) > 0, detail)

    def strict_float32(self) -> str:
        x = torch.full((8, 64, 16, 16), 1 + 2**-12, device=self.device)
        with configured(dataclasses.replace(self.settings, tf32=False)):
            y = torch.nn.functional.conv2d(x, torch.eye(64, device=self.device).view(64, 64, 1, 1))
        return _require(torch.equal(x, y), f"1 + 2^-12 comes back as {y.max().item():.6f}")

    def telemetry(self) -> str:
        telemetry = card_of(self.device).telemetry()
        if telemetry is None:
            raise Unavailable("NVML finds no card")
        return f"{telemetry.sm_mhz} MHz, {telemetry.power_w} W"

    def energy(self) -> str:
        joules = card_of(self.device).joules_per_call(self.product(), partial(synchronize, self.device), 8)
        if joules is None:
            raise Unavailable("there is no energy counter")
        return _require(joules > 0, f"{joules * 1e3:.3g} mJ a product")


def _instrument_checks(
    settings: Settings, modes: Sequence[Mode], names: Sequence[str]
) -> Iterator[tuple[str, Callable[[], str]]]:
    def applied(check: Callable[[], str]) -> str:
        with configured(settings):
            return check()

    instruments = _Instruments(settings)
    for mode in modes:
        yield f"timing {mode.launch} {mode.l2}", partial(applied, partial(instruments.timing, mode))
    for name in names:
        yield name.replace("_", " "), partial(applied, getattr(instruments, name))


def _standard_cases(settings: Settings, modes: Sequence[Mode]) -> list[Case]:
    on_gpu = settings.device != "cpu"
    precisions = [settings, dataclasses.replace(settings, dtype="bfloat16", tf32=False)] if on_gpu else [settings]
    # On a GPU the kernels are timed by name, because `auto` would hide one that loses.
    kernel, works = ("triton", TIMED_ON_GPU) if on_gpu else ("auto", TIMED)
    rivals = [("standard", "torch"), ("comb", kernel), ("comb", "reference"), ("cs", "torch")]
    rivals += [("sep-hv", kernel), ("cs-sep-hv", kernel)]
    grid = itertools.product(works, precisions, rivals, PASSES)
    cases = [Case(FILTERS[name], impl, pass_name, work, precision) for work, precision, (name, impl), pass_name in grid]
    return cases + [Case(FILTERS["comb"], "auto", "train", works[0], settings, mode) for mode in modes[1:]]
