"""A sweep's cases as plain values that can travel to another process, and the function that measures one."""

import dataclasses
import functools
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cnnbench import bench, cases, filters, models, usercode
from cnnbench.errors import BadInput, Failure
from cnnbench.fields import is_file_reference, workload_of
from cnnbench.measure.environment import describe_machine, resolve_settings
from cnnbench.own_filter import own_filter
from cnnbench.pools import Pool
from cnnbench.records import LayerResult, Mode, Pass, Settings, Status, Workload
from cnnbench.study.sites import find_sites
from cnnbench.study.steps import ModelStep
from cnnbench.sweep.grid import Values, check_count
from cnnbench.sweep.rounds import same_machine


@dataclass(frozen=True)
class Point:
    name: str | None
    filter: str
    impl: str
    pass_name: Pass
    workload: Workload
    settings: Settings
    mode: Mode
    claimed: float | None

    def unmeasured(self, status: Status, reason: str) -> LayerResult:
        name = Path(self.filter).name  # as a measured row of a user's filter has it
        subject = name, self.impl, self.pass_name, self.workload, self.settings, self.mode
        return LayerResult(*subject, status, reason.rstrip("."), name=self.name)

    def gave(self, result: LayerResult) -> bool:
        outcome = {"reason": "", "claim": None, "measurement": None, "machine": None}
        return dataclasses.replace(result, **outcome) == self.unmeasured(result.status, "")  # type: ignore[arg-type]


def points_of(grid: Iterable[Values], pool: Pool, claimed: float | None, **sampling: Any) -> list[Point]:
    """Names and settings are checked here, before anything runs. Shapes are checked case by case."""

    @functools.cache
    def settings_for(*request: Any) -> Settings:
        return pool.call(functools.partial(resolve_settings, *request, **sampling))

    points: dict[Point, None] = {}
    for values in grid:
        settings = settings_for(*(values[name] for name in ("device", "dtype", "threads", "tf32")))
        settings, mode = dataclasses.replace(settings, seed=values["seed"]), Mode(values["launch"], values["l2"])
        cases.check_modes([mode], settings)
        if is_file_reference(values["type"]):
            usercode.load_factory(values["type"])
            subjects = [(str(Path(values["type"]).absolute()), "auto")]  # a cluster's workers are in another folder
        else:
            try:
                chosen = filters.select([values["type"]])
            except BadInput as error:
                raise BadInput(f"{values['place']}: {error}" if values["place"] else str(error)) from None
            subjects = [(e.name, impl) for e in chosen for impl in cases.impls_for(e, [values["impl"]], settings)]
        for subject in subjects:
            points[Point(values["name"], *subject, values["pass"], workload_of(values), settings, mode, claimed)] = None
        check_count(len(points))
    return list(points)


def measure(point: Point, first: LayerResult | None = None) -> LayerResult:
    """A round of a case, after its `first` if it has had one. It serves this machine and a cluster's workers alike."""
    work, settings = point.workload, point.settings
    machine = describe_machine(torch.device(settings.device))
    try:
        cases.check_workload(work, settings, training=point.pass_name == "train")
        with redirect_stdout(sys.stderr):
            if is_file_reference(point.filter):
                entry = own_filter(point.filter, point.claimed, work, settings, [point.pass_name])
            else:
                entry = filters.FILTERS[point.filter]
            case = cases.Case(entry, point.impl, point.pass_name, work, settings, point.mode)
            if first and first.measurement and same_machine(first.machine, machine):
                result = bench.run_again(case, first.measurement)
            else:
                (result,) = bench.run_cases([case], one_round=True)
    except Failure as error:
        crashed = isinstance(error, usercode.UserCodeFailed)
        result = point.unmeasured("failed" if crashed else "skipped", str(error))
    return dataclasses.replace(result, name=point.name, machine=machine)


def model_rows(source: str, shape: tuple[int, ...] | None, own_batch: bool) -> list[Values]:
    """A model's distinct convolutions, apart from 1x1, each named after the first layer of its shape."""
    model, image = models.original(source, None, None, shape and shape[1:])
    with usercode.explained(f"Running {source}", "If the shape is wrong, set --input."):
        sites = find_sites(ModelStep(model, torch.randn(shape or (1, *image)), "forward"))
    # Only the first layer's input needs no gradient in training.
    first, names = next(iter(sites), None), dict[Workload, str]()
    for site in (site for site in sites if site.workload.conv.kernel != (1, 1)):
        names.setdefault(dataclasses.replace(site.workload, input_grad=site is not first), site.layer)
    if not names:
        raise BadInput(f"{source} has no nn.Conv2d larger than 1x1.")
    kept = ("cin", "cout", "stride", "padding", "dilation", "groups", "bias")
    return [
        {
            "name": name,
            "k": work.conv.kernel,
            "size": work.size,
            "input_grad": work.input_grad,
            **{key: getattr(work.conv, key) for key in kept},
        }
        | ({} if own_batch else {"batch": work.batch})
        for work, name in names.items()
    ]
