"""`cnnbench train`."""

import dataclasses
import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput, note
from cnnbench.presets import PRESETS, USUAL_STACK, preset_for
from cnnbench.records import Network, Recipe

Schedule = StrEnum("Schedule", ["step", "cosine", "constant"])
Norm = StrEnum("Norm", ["pre", "post"])


def _number(help: str, most: float | None = None) -> Any:
    return typer.Option(min=0, max=most, metavar="X", help=help)


def command(
    context: typer.Context,
    model: options.ModelArgument,
    filters: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Separated by commas, or all. [default: standard]")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also train this plan from `cnnbench model`.")
    ] = None,
    weights: options.WeightsOption = None,
    input_shape: Annotated[
        str | None, typer.Option("--input", metavar="CxHxW", help="Scale the images to this. [default: the data's]")
    ] = None,
    data: options.DataOption = None,
    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="mnist, fashion-mnist, cifar10 or cifar100. [default: the paper's]"),
    ] = None,
    epochs: options.EpochsOption = None,
    seeds: Annotated[int, options.count("Runs of each network.", most=1000)] = 1,
    seed: Annotated[int, options.count("The first run's seed.", least=0)] = 0,
    depth: Annotated[int | None, options.count("stack: blocks. [default: 8]", least=3, most=1000)] = None,
    width: Annotated[int | None, options.count("stack: channels. [default: 64]", most=2**16)] = None,
    width_multiplier: Annotated[float, typer.Option(min=0.01, max=100, metavar="X", help="Scales the channels.")] = 1.0,
    rival: Annotated[bool, typer.Option("--rival", help="Also train a standard network of equal MACs.")] = False,
    interleave: Annotated[bool, typer.Option(help="comb: alternate the mask between channels.")] = True,
    norm: Annotated[Norm, typer.Option(help="comb: BatchNorm before or after the merge.")] = Norm.pre,
    batch: Annotated[int | None, options.count("Images per step.")] = None,
    lr: Annotated[float | None, _number("The highest learning rate.")] = None,
    schedule: Annotated[Schedule | None, typer.Option(help="step divides by 10 at 50% and 75%.")] = None,
    warmup: Annotated[float | None, _number("The share of the run in which the rate rises.", 1)] = None,
    momentum: Annotated[float | None, _number("SGD's momentum.", 1)] = None,
    nesterov: Annotated[bool | None, typer.Option("--nesterov/--no-nesterov", help="Nesterov's momentum.")] = None,
    weight_decay: Annotated[float | None, _number("On every parameter.")] = None,
    label_smoothing: Annotated[float | None, _number("Of the cross-entropy's targets.", 1)] = None,
    crop: Annotated[int | None, options.count("Padding for the random crop; 0 for none.", least=0, most=32)] = None,
    flip: Annotated[bool | None, typer.Option("--flip/--no-flip", help="Mirror at random; off for digits.")] = None,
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
    """Train a network, and measure its error and speed.

    Recipe options that are left out follow the model's paper, or else the comb paper.
    """
    model = options.model_source(model)
    preset = preset_for(model)
    shape: Any = None if input_shape is None else options.shape(input_shape, "--input", "3x224x224")
    if model == "lenet" and (plan or weights):
        raise BadInput("lenet's sparse layers cannot be converted. Leave out --plan and --weights.")
    if (":" in model and width_multiplier != 1) or (rival and (":" in model or plan or weights)):
        raise BadInput("--width-multiplier and --rival need a built-in model, without --plan or --weights.")
    if model != "stack" and (depth or width):
        raise BadInput(f"--depth and --width shape the stack, not {model}. Use --width-multiplier to scale a network.")
    if model == "lenet" and (width_multiplier != 1 or rival):
        raise BadInput("lenet's wiring fixes its width. Leave out --width-multiplier and --rival.")
    if math.isnan(width_multiplier):
        raise BadInput("--width-multiplier must be a number.")
    recipe = _overridden(
        preset.recipe,
        epochs=epochs, batch=batch, lr=lr, schedule=schedule and schedule.value, warmup=warmup, momentum=momentum,
        nesterov=nesterov, weight_decay=weight_decay, label_smoothing=label_smoothing, crop=crop, flip=flip,
        amp=amp, graph=graph,
    )  # fmt: skip
    options.check_run_flags(resume, overwrite)
    output.check_exports(export, to_be_made=out)

    from cnnbench import models
    from cnnbench.cli import training
    from cnnbench.data import load
    from cnnbench.filters import select
    from cnnbench.pools import pool_for
    from cnnbench.train.batches import describe
    from cnnbench.train.job import Job

    asked = options.names(filters, "--filters") if filters else ["standard"]
    names = [entry.name for entry in select(asked, models.filters_for(model))]
    if model == "stack":
        depth, width = depth or USUAL_STACK[0], width or USUAL_STACK[1]
    usual = Network(
        model, "standard", depth, width, width_multiplier, interleave, norm.value, (), str(weights) if weights else None
    )
    networks = [dataclasses.replace(usual, filter=name) for name in names]
    if plan is not None:
        networks.append(dataclasses.replace(usual, filter="plan", plan=_planned(plan)))
    networks = [models.configure(network) for network in networks]
    pool = context.with_resource(pool_for(ray, device))
    settings = training.settings_for(pool, recipe, device, threads, tf32)
    sizes = {"image_channels": shape[0], "image_size": max(shape[1:])} if shape else {"image_channels": preset.channels}
    loaded = load(dataset and dataset.lower(), data, default=preset.dataset, **sizes)
    described = describe(loaded)
    if shape is None and model.partition(":")[0] in models.sources.HUBS:
        shape = (3, *described.shape[1:])
    if shape is not None:
        if described.shape[0] not in (1, shape[0]):
            raise BadInput(f"--input has {shape[0]} channels, and the data has {described.shape[0]}.")
        described = dataclasses.replace(described, shape=shape)
    if flip is None and described.name.startswith(("mnist", "idx:")):  # a mirrored character is another character
        recipe = dataclasses.replace(recipe, flip=False)
    if rival:
        cheaper = [network for network in networks if network.filter != "standard"]
        for network in cheaper:
            networks.append(models.equal_cost_rival(network, described.shape, described.classes))
            if networks[-1].multiplier == network.multiplier:
                note(f"{network.label} saves so little that its rival is the standard network itself.")
    job = Job(tuple(dict.fromkeys(networks)), tuple(range(seed, seed + seeds)), recipe, described, settings)
    pool.call(job.check)
    out = out or Path(
        "runs",
        "-".join(
            [model if model in PRESETS else usual.label.removesuffix("-standard"), *names, *["plan"] * bool(plan)]
        ),
    )
    with job.claim(out, resume, overwrite):
        training.carry_out(pool, job, loaded, out, format_name, export)


def _planned(path: Path) -> tuple[tuple[str, str], ...]:
    from cnnbench_layers.plans import read_plan

    try:
        layers = read_plan(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise BadInput(f"{error}.") from error
    if not layers:
        raise BadInput(f"{path} replaces no layer, so there is nothing to train beside the standard model.")
    return tuple(layers.items())


def _overridden(recipe: Recipe, **changes: Any) -> Recipe:
    given = {name: value for name, value in changes.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput(f"--{name.replace('_', '-')} must be a finite number.")
    if given.get("momentum") == 0 and given.setdefault("nesterov", False):
        raise BadInput("--nesterov needs a --momentum above 0.")
    return dataclasses.replace(recipe, **given)
