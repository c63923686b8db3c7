"""A case in, a record out: verify, choose layouts, race, then trace, count and weigh in separate passes."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from cnnbench.analysis import median_time
from cnnbench.cases import Case
from cnnbench.costs import Cost
from cnnbench.errors import summary
from cnnbench.measure import counting, memory, timing, trace
from cnnbench.measure.clocks import Call, clock_for, synchronize
from cnnbench.measure.environment import card_of, configured
from cnnbench.measure.peaks import device_peaks
from cnnbench.operands import LayerCall, random_call
from cnnbench.records import LayerResult, Measurement, Race, Side
from cnnbench.verify import WrongResult, error_against

PROFILED_S = 0.05  # of calls, for kernel times


def run_cases(
    cases: Sequence[Case],
    show: Callable[[str], None] = lambda text: None,
    chrome_trace: trace.ChromeTrace | None = None,
    one_round: bool = False,
) -> list[LayerResult]:
    """Every race comes before any profiling, because on CUDA a profiler that has run slows later launches."""
    results = []
    for index, case in enumerate(cases, start=1):
        show(f"Measuring {case.label} on {case.settings.device}, {index} of {len(cases)}")
        results.append(run_case(case, one_round))
    show("Profiling")
    return [
        _attempt(case, functools.partial(_with_kernels, case, result.measurement, chrome_trace))
        if result.measurement
        else result
        for case, result in zip(cases, results, strict=True)
    ]


def run_case(case: Case, one_round: bool = False) -> LayerResult:
    """All but the kernel times."""
    if reason := case.obstacle():
        return case.result("skipped", reason)
    return _attempt(case, functools.partial(_measure, case, one_round))


def run_again(case: Case, first: Measurement) -> LayerResult:
    """One more round of a case that has been verified, in the layouts that were chosen then."""

    def measure(device: torch.device) -> Measurement:
        candidate, baseline = _candidate(case, [first.candidate.layout]), _baseline(case, [first.baseline.layout])
        candidate.keep(first.candidate.layout)
        baseline.keep(first.baseline.layout)
        return dataclasses.replace(first, race=_race(case, baseline, candidate, device, one_round=True))

    return _attempt(case, measure)


def _attempt(case: Case, measure: Callable[[torch.device], Measurement]) -> LayerResult:
    """A fault in one case must not cost the others' results."""
    try:
        with configured(case.settings, graphs=case.mode.launch == "graph") as device:
            return case.result("ok", None, measure(device))
    except WrongResult as error:
        return case.result("failed", f"not timed, because {error}")
    except Exception as error:
        if memory.is_out_of_memory(error):
            return case.result("skipped", f"{case.settings.device} ran out of memory; lower --batch or --size")
        return case.result("failed", summary(error))


def _new_call(case: Case, module: nn.Module) -> LayerCall:
    device = torch.device(case.settings.device)
    return random_call(module, case.workload, case.output_size, case.pass_name, device, case.settings.dtype)


class Entrant:
    """One side of a race, ready in both layouts until `keep` picks one."""

    def __init__(self, case: Case, name: str, cost: Cost, module: nn.Module, layouts: Iterable[str]) -> None:
        self.name, self.cost, device = name, cost, torch.device(case.settings.device)
        call = _new_call(case, module)
        self.calls = {layout: call.copy(layout) for layout in layouts}
        start = time.perf_counter()
        for each in self.calls.values():
            each()
        synchronize(device)
        self.first_call_s = time.perf_counter() - start

    def keep(self, layout: str) -> None:
        self.layout, self.call = layout, self.calls[layout]
        self.calls.clear()


def _candidate(case: Case, layouts: Iterable[str]) -> Entrant:
    entry, work = case.filter, case.workload
    torch.manual_seed(case.settings.seed)
    return Entrant(case, entry.name, entry.cost(work), entry.build(work.conv, case.impl), layouts)


def _baseline(case: Case, layouts: Iterable[str]) -> Entrant:
    stock, work = case.filter.baseline, case.workload
    return Entrant(case, stock.name, stock.cost(work), stock.build(work.conv), layouts)


def verified_candidate(case: Case) -> tuple[Entrant, float | None]:
    """The filter and its error against the reference. Call it with the settings applied."""
    entry, conv = case.filter, case.workload.conv
    candidate = _candidate(case, [each for each in entry.layouts if each in case.stock_layouts] or entry.layouts)
    if not entry.has_reference:
        return candidate, None
    return candidate, error_against(entry.build(conv, "reference"), list(candidate.calls.values()), case.settings)


def _fresh_pair(baseline: Entrant, candidate: Entrant) -> tuple[Call, Call]:
    first = baseline.call.copy(baseline.layout)
    return first, candidate.call.copy(candidate.layout, first if candidate.layout == baseline.layout else None)


def _race(case: Case, baseline: Entrant, candidate: Entrant, device: torch.device, one_round: bool) -> Race:
    settings = case.settings
    # Three times the work, as many pairs. A round gains more from being repeated than from being longer.
    seconds = settings.seconds * (3 if case.pass_name == "train" and not one_round else 1)
    return timing.race(
        lambda: _fresh_pair(baseline, candidate),
        clock_for(device, case.mode),
        seconds,
        throttled=card_of(device).throttled,
        precision=settings.precision,
        one_round=one_round,
    )


def _measure(case: Case, one_round: bool, device: torch.device) -> Measurement:
    peaks, clock = device_peaks(case.settings), clock_for(device, case.mode)
    candidate, error = verified_candidate(case)
    candidate.keep(timing.fastest(candidate.calls, clock))
    baseline = _baseline(case, case.stock_layouts)
    # Against itself, a layer must not win or lose by a different layout.
    baseline.keep(candidate.layout if candidate.name == "standard" else timing.fastest(baseline.calls, clock))
    race = _race(case, baseline, candidate, device, one_round)
    telemetry = card_of(device).telemetry()
    sides = [
        _examine(case, entrant, median_time(times), device)
        for entrant, times in ((baseline, race.baseline), (candidate, race.candidate))
    ]
    return Measurement(sides[0], sides[1], race, peaks, error, telemetry)


def _with_kernels(
    case: Case, found: Measurement, chrome_trace: trace.ChromeTrace | None, device: torch.device
) -> Measurement:
    conv, sides, calls = case.workload.conv, {}, {}
    modules = {"baseline": case.filter.baseline.build(conv), "candidate": case.filter.build(conv, case.impl)}
    for name, module in modules.items():
        side, seconds = getattr(found, name), median_time(getattr(found.race, name))
        call = calls[name] = _new_call(case, module).copy(side.layout)
        call()
        kernels = trace.kernel_times(call, device, min(20, math.ceil(PROFILED_S / seconds)))
        sides[name] = dataclasses.replace(side, kernels=kernels)
    if chrome_trace is not None:
        labels, clock = {"baseline": f"{case.label}: baseline", "candidate": case.label}, clock_for(device, case.mode)
        chrome_trace.record({labels[name]: clock.prepare(call) for name, call in calls.items()}, device)
    return dataclasses.replace(found, **sides)


def _examine(case: Case, entrant: Entrant, seconds: float, device: torch.device) -> Side:
    work, call = case.workload, entrant.call
    impl, params = call.implementation(), sum(parameter.numel() for parameter in call.module.parameters())
    executed, uncounted = counting.executed_macs(call)
    energy = None
    if case.settings.energy:
        timed, wait = clock_for(device, case.mode).prepare(call), functools.partial(synchronize, device)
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
        kernels=None,
        peak_bytes=memory.peak_bytes(call, device),
        energy_j=energy,
    )
