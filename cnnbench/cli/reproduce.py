"""`cnnbench reproduce`."""

import dataclasses
import functools
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput
from cnnbench.presets import EXPERIMENTS, published_size
from cnnbench.records import Network


def command(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help=", ".join(EXPERIMENTS) + ".")],
    data: options.DataOption = None,
    epochs: options.EpochsOption = None,
    seeds: Annotated[int | None, options.count("Runs of each network. [default: the paper's]", most=1000)] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Networks from the plan, filters, or patterns such as 'd8w64*'."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Stop after the plan and its time estimate.")] = False,
    amp: options.AmpOption = False,
    graph: options.GraphOption = False,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    tf32: options.Tf32Option = None,
    ray: options.RayOption = None,
    out: options.OutOption = None,
    resume: options.ResumeOption = False,
    overwrite: options.OverwriteOption = False,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Run one of the papers' experiments, with its figures beside ours."""
    name = options.names([name.replace(",", " ")], "experiment", EXPERIMENTS)[0]
    experiment = EXPERIMENTS[name]
    preset = experiment.preset
    recipe = dataclasses.replace(preset.recipe, epochs=epochs or preset.recipe.epochs, amp=amp, graph=graph)
    options.check_run_flags(resume, overwrite)
    output.check_exports(export, to_be_made=None if dry_run else out)

    from rich.console import Console

    from cnnbench import models
    from cnnbench.cli import training
    from cnnbench.data import load
    from cnnbench.pools import pool_for
    from cnnbench.report import terminal
    from cnnbench.report.plan import document
    from cnnbench.train import estimate
    from cnnbench.train.batches import describe
    from cnnbench.train.job import Job

    pool = context.with_resource(pool_for(ray, device))
    settings = training.settings_for(pool, recipe, device, threads, tf32)
    # A plan alone is not worth a download.
    loaded = (
        None if dry_run and data is None else load(None, data, default=preset.dataset, image_channels=preset.channels)
    )
    described = published_size(preset.dataset) if loaded is None else describe(loaded)
    rivals = [models.equal_cost_rival(network, described.shape, described.classes) for network in experiment.rivals]
    networks = _chosen(sorted([*experiment.networks, *rivals], key=lambda network: network.depth or 0), only)
    job = Job(networks, tuple(range(seeds or experiment.seeds)), recipe, described, settings)
    pool.call(job.check)
    out = out or Path("runs", name)
    with nullcontext() if dry_run else job.claim(out, resume, overwrite):
        with output.status_line() as show:
            show("Timing a few steps of each network")
            estimates = pool.call(
                functools.partial(estimate.for_job, job, estimate.epochs_done(job, out) if resume else {})
            )
        plan = document(f"{name} ({experiment.source})", job.data, recipe, settings, estimates)
        if dry_run or loaded is None:
            output.emit(plan, None, format_name, export)
            return
        terminal.show(plan, Console(stderr=True))
        training.carry_out(pool, job, loaded, out, format_name, export, name, {e.network: e.epoch_s for e in estimates})


def _chosen(networks: list[Network], only: list[str] | None) -> tuple[Network, ...]:
    from cnnbench.filters import ALIASES

    def matches(network: Network, pattern: str) -> bool:
        return fnmatchcase(network.label, pattern) or ALIASES.get(pattern, pattern) in (network.filter, network.model)

    patterns = options.names(only, "--only") if only else ["*"]
    for pattern in patterns:
        if not any(matches(network, pattern) for network in networks):
            raise BadInput(f"--only {pattern} matches none of {', '.join(network.label for network in networks)}.")
    return tuple(network for network in networks if any(matches(network, pattern) for pattern in patterns))
