"""A case in, a record out: verify, choose layouts, race, then trace, count and weigh in separate passes."""

import functools
import math
import time
from collections.abc import Iterable

import torch
from torch import nn

from cnnbench.analysis import median_time
from cnnbench.cases import Case
from cnnbench.costs import Cost
from cnnbench.measure import counting, memory, timing, trace
from cnnbench.measure.clocks import Call, clock_for, synchronize
from cnnbench.measure.environment import card_of, configured
from cnnbench.measure.peaks import device_peaks
from cnnbench.operands import LAYOUTS, random_call
from cnnbench.records import LayerResult, Measurement, Side
from cnnbench.verify import WrongResult, error_against

PROFILED_S = 0.05  # of calls, for kernel times


def run_case(case: Case, chrome_trace: trace.ChromeTrace | None = None) -> LayerResult:
    try:
        if reason := case.obstacle():
            return case.result("skipped", reason)
        with configured(case.settings) as device:
            measurement = _measure(case, device, chrome_trace)
    except WrongResult as error:
        return case.result("failed", f"not timed, because {error}")
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
        return case.result("skipped", f"{case.settings.device} ran out of memory; lower --batch or --size")
    return case.result("ok", None, measurement)


class Entrant:
    """One side of a race, ready in both layouts until `keep` picks one."""

    def __init__(self, case: Case, name: str, cost: Cost, module: nn.Module, layouts: Iterable[str] = LAYOUTS) -> None:
        self.name, self.cost, device = name, cost, torch.device(case.settings.device)
        call = random_call(module, case.workload, case.output_size, case.pass_name, device, case.settings.dtype)
        self.calls = {layout: call.copy(layout) for layout in layouts}
        start = time.perf_counter()
        for each in self.calls.values():
            each()
        synchronize(device)
        self.first_call_s = time.perf_counter() - start

    def keep(self, layout: str) -> None:
        self.layout, self.call = layout, self.calls[layout]
        self.calls.clear()


def verified_candidate(case: Case) -> tuple[Entrant, float | None]:
    """The filter and its error against the reference. Call it with the settings applied."""
    entry, conv = case.filter, case.workload.conv
    torch.manual_seed(case.settings.seed)
    candidate = Entrant(case, entry.name, entry.cost(case.workload), entry.build(conv, case.impl), entry.layouts)
    if not entry.has_reference:
        return candidate, None
    return candidate, error_against(entry.build(conv, "reference"), list(candidate.calls.values()), case.settings)


def _fresh_pair(baseline: Entrant, candidate: Entrant) -> tuple[Call, Call]:
    first = baseline.call.copy(baseline.layout)
    return first, candidate.call.copy(candidate.layout, first if candidate.layout == baseline.layout else None)


def _measure(case: Case, device: torch.device, chrome_trace: trace.ChromeTrace | None) -> Measurement:
    work, settings, stock = case.workload, case.settings, case.filter.baseline
    peaks, clock, card = device_peaks(settings), clock_for(device, case.mode), card_of(device)
    candidate, error = verified_candidate(case)
    candidate.keep(timing.fastest(candidate.calls, clock))
    baseline = Entrant(case, stock.name, stock.cost(work), stock.build(work.conv))
    # Against itself, a layer must not win or lose by a different layout.
    baseline.keep(candidate.layout if candidate.name == "standard" else timing.fastest(baseline.calls, clock))
    race = timing.race(lambda: _fresh_pair(baseline, candidate), clock, settings.seconds, throttled=card.throttled)
    telemetry = card.telemetry()
    sides = [
        _examine(case, entrant, median_time(times), device)
        for entrant, times in ((baseline, race.baseline), (candidate, race.candidate))
    ]
    if chrome_trace is not None:
        calls = {f"{case.label}: baseline": baseline.call, case.label: candidate.call}
        chrome_trace.record({label: clock.prepare(call) for label, call in calls.items()}, device)
    return Measurement(sides[0], sides[1], race, peaks, error, telemetry)


def _examine(case: Case, entrant: Entrant, seconds: float, device: torch.device) -> Side:
    work, call = case.workload, entrant.call
    impl, params = call.implementation(), sum(parameter.numel() for parameter in call.module.parameters())
    executed, uncounted = counting.executed_macs(call)
    repeats = min(20, math.ceil(PROFILED_S / seconds))
    timed = clock_for(device, case.mode).prepare(call)
    energy = None
    if case.settings.energy:
        wait = functools.partial(synchronize, device)
        energy = card_of(device).joules_per_call(timed, wait, math.ceil(0.01 / seconds))
    return Side(
        name=entrant.name,
        impl=impl,
        layout=entrant.layout,
        params=params,
        macs=entrant.cost.macs(work, case.pass_name),
        traffic_bytes=entrant.cost.traffic(work, case.pass_name, params) * call.x.element_size(),
        executed_macs=executed,
        fvcore_macs=counting.fvcore_macs(call.module, call.x, masked=impl == "reference")
        if case.pass_name == "forward"
        else None,
        uncounted=uncounted,
        first_call_s=entrant.first_call_s,
        kernels=trace.kernel_times(call, device, repeats),
        peak_bytes=memory.peak_bytes(call, device),
        energy_j=energy,
    )
