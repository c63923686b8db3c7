"""Measures a model's layers one by one, chooses a plan from them, and measures the model end to end."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from cnnbench import usercode
from cnnbench.analysis import Comparison, compared, paired_speedup, verdict
from cnnbench.bench import run_case
from cnnbench.cases import Case
from cnnbench.errors import BadInput
from cnnbench.filters import FILTERS
from cnnbench.measure import counting, memory, timing
from cnnbench.measure.clocks import clock_for
from cnnbench.measure.environment import card_of
from cnnbench.models.lenet import LeNet
from cnnbench.models.sources import converted
from cnnbench.records import LayerResult, ModelLayer, Pass, Settings, Study, Total, Whole
from cnnbench.study.sites import Site, find_sites
from cnnbench.study.steps import ModelStep, in_each_layout

WORTHWHILE = 1.1  # the least speed-up of a layer, at its interval's low end, that earns it a place in the plan
PLAN = "plan"


def pays(layer: ModelLayer, found: Comparison) -> bool:
    """A gain with no saving in MACs is the kernel's, and is no reason to give up accuracy."""
    return layer.macs < layer.baseline_macs and found.measured.low >= WORTHWHILE


def gains(total: Total) -> bool:
    return verdict(paired_speedup(total.race.baseline, total.race.candidate)) == "faster"


def _assignment(layers: Iterable[ModelLayer]) -> dict[str, str]:
    return {layer.name: layer.filter for layer in layers if layer.reason is None}


class Survey:
    """Use it with the settings applied."""

    def __init__(
        self, source: str, model: nn.Module, x: Tensor, settings: Settings, show: Callable[[str], None]
    ) -> None:
        self.source, self.model, self.x, self.settings, self.show = source, model, x, settings, show
        self.notes: list[str] = []
        self._measured: dict[Case, int] = {}
        self.results: list[LayerResult] = []
        self._baselines: dict[Pass, tuple[ModelStep, Whole]] = {}

    def run(self, filters: Sequence[str], passes: Sequence[Pass], only: Sequence[str] | None) -> Study:
        sites = self._sites(passes)
        layers, totals = [], []
        for name in filters:
            if isinstance(self.model, LeNet):  # its sparse layers exist only as whole variants
                totals += self._totals(name, LeNet(name, classes=self.model.classes).to(self.x), [], list(sites))
                continue
            model, changes = converted(self.model, name, only)
            reasons = {change.layer: change.reason for change in changes if change.replacement is None}
            own = [
                self._layer(name, pass_name, site, calls, reasons.get(site.layer))
                for pass_name, found in sites.items()
                for site, calls in found.items()
            ]
            layers += own
            if any(layer.reason is None for layer in own):
                totals += self._totals(name, model, own, list(sites))
            else:
                self.notes.append(f"{name} can replace no layer of this model.")
        plan = self._plan(layers)
        planned = [layer for layer in layers if plan.get(layer.name) == layer.filter]
        if plan and not any(_assignment(x for x in layers if x.filter == name) == plan for name in filters):
            totals += self._totals(PLAN, converted(self.model, plan)[0], planned, list(sites))
        outcomes = [total for total in totals if total.replaced == plan]
        if plan and not (outcomes and all(map(gains, outcomes))):
            self.notes.append(
                f"{len(plan)} layers are faster alone, but the whole model is not clearly faster with them."
            )
            plan = {}
        wholes = {pass_name: self._baseline(pass_name)[1] for pass_name in sites}
        return Study(
            self.source, tuple(self.x.shape), self.settings, wholes, totals, layers, self.results, plan, self.notes
        )

    def _sites(self, passes: Sequence[Pass]) -> dict[Pass, Counter[Site]]:
        shape = "x".join(map(str, self.x.shape))
        with usercode.explained(f"Running {self.source} on an input of {shape}", "If the shape is wrong, set --input."):
            sites = {"forward": find_sites(ModelStep(self.model, self.x, "forward"))}
        if "train" in passes:
            try:
                with usercode.explained(f"A training step of {self.source} on an input of {shape}"):
                    sites["train"] = find_sites(ModelStep(self.model, self.x, "train"))
            except BadInput as error:
                if "forward" not in passes:
                    raise
                self.notes.append(f"Only inference is measured. {error}")
        return {name: sites[name] for name in passes if name in sites}

    def _layer(self, filter: str, pass_name: Pass, site: Site, calls: int, reason: str | None) -> ModelLayer:
        macs, index = site.macs, None
        if reason is None:
            case = Case(FILTERS[filter], "auto", site.pass_name, site.workload, self.settings)
            if case not in self._measured:
                self.show(f"Measuring {site.layer}: {case.label}")
                self._measured[case] = len(self.results)
                self.results.append(run_case(case))
            macs, index = case.filter.cost(site.workload).macs(site.workload, site.pass_name), self._measured[case]
        return ModelLayer(site.layer, filter, pass_name, calls, calls * macs, calls * site.macs, index, reason)

    def _plan(self, layers: Sequence[ModelLayer]) -> dict[str, str]:
        """For each layer, the filter that saves the most time, of those that pay in every pass and at every size."""
        saved: dict[tuple[str, str], float] = Counter()  # type: ignore[assignment]
        for layer in layers:
            found = compared(None if layer.result is None else self.results[layer.result])
            gain = (
                layer.calls * max(1e-9, found.baseline.seconds - found.candidate.seconds)
                if found and pays(layer, found)
                else -torch.inf
            )
            saved[layer.name, layer.filter] += gain
        best = {name: filter for (name, filter), gain in sorted(saved.items(), key=lambda item: item[1]) if gain > 0}
        plan = {name: best[name] for name, _ in saved if name in best}
        if not plan:
            return plan
        # Layers that are tied, or that share a pooling, can only change together.
        return {change.layer: change.replacement for change in converted(self.model, plan)[1] if change.replacement}

    def _ready(self, model: nn.Module, pass_name: Pass) -> ModelStep:
        steps = in_each_layout(model, self.x, pass_name)
        return steps[timing.fastest(steps, clock_for(self.x.device))]

    def _whole(self, step: ModelStep, macs: Callable[[int], int]) -> Whole:
        executed, uncounted = counting.executed_macs(step)
        return Whole(
            step.layout,
            params=sum(parameter.numel() for parameter in step.model.parameters()),
            macs=macs(executed),
            executed_macs=executed,
            fvcore_macs=counting.fvcore_macs(step.model, step.x) if step.pass_name == "forward" else None,
            uncounted=uncounted,
            peak_bytes=memory.peak_bytes(step, self.x.device),
        )

    def _baseline(self, pass_name: Pass) -> tuple[ModelStep, Whole]:
        if pass_name not in self._baselines:
            with usercode.explained(f"Measuring {self.source}"):
                step = self._ready(self.model, pass_name)
                self._baselines[pass_name] = step, self._whole(step, lambda executed: executed)
        return self._baselines[pass_name]

    def _totals(self, name: str, model: nn.Module, layers: Sequence[ModelLayer], passes: Sequence[Pass]) -> list[Total]:
        totals = []
        for pass_name in passes:
            self.show(f"Measuring the whole model: {name}, {pass_name}")
            try:
                totals.append(self._total(name, model, pass_name, layers))
            except BadInput as error:
                self.notes.append(str(error))
        return totals

    def _total(self, name: str, model: nn.Module, pass_name: Pass, layers: Sequence[ModelLayer]) -> Total:
        baseline, before = self._baseline(pass_name)
        replaced = _assignment(layers)
        saving = sum(layer.baseline_macs - layer.macs for layer in layers if layer.pass_name == pass_name)
        with usercode.explained(f"With {name} in place, the {pass_name} pass"):
            step, device = self._ready(model, pass_name), self.x.device
            whole = self._whole(step, lambda executed: before.macs - saving if layers else executed)
            seconds = 4 * self.settings.seconds
            race = timing.race(
                lambda: (baseline, step), clock_for(device), seconds, throttled=card_of(device).throttled
            )
        return Total(name, pass_name, replaced, whole, race)


def random_input(shape: Sequence[int], settings: Settings) -> Tensor:
    torch.manual_seed(settings.seed)
    return torch.randn(*shape, device=settings.device, dtype=getattr(torch, settings.dtype))
