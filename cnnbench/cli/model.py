"""`cnnbench model`."""

from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput


def command(
    model: options.ModelArgument,
    filters: Annotated[list[str], typer.Option(metavar="NAMES", help="Separated by commas, or all.")] = ["comb"],  # noqa: B006
    input_shape: Annotated[
        str | None, typer.Option("--input", metavar="NxCxHxW", help="[default: one image of the model's usual size]")
    ] = None,
    weights: options.WeightsOption = None,
    classes: Annotated[int | None, options.count("The classifier's outputs. [default: the model's]")] = None,
    layers: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Only these, such as 'layer3.*'. [default: all but 1x1]")
    ] = None,
    passes: options.PassesOption = options.Passes.both,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the recommended layers as JSON.")] = None,
    dtype: options.DtypeOption = options.Dtype.float32,
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
    tf32: options.Tf32Option = None,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Sampling for a layer; a total gets four times that.")
    ] = 0.3,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Measure what other filters would do to a whole network."""
    source = options.model_source(model)
    shape = None if input_shape is None else options.shape(input_shape, "--input", "1x3x224x224")
    options.check_seconds(seconds)
    output.check_exports(export, plan)

    import torch

    from cnnbench import models, usercode
    from cnnbench.filters import select
    from cnnbench.measure.environment import configured, new_profile, resolve_settings
    from cnnbench.report.model import document
    from cnnbench.study.survey import Survey, random_input
    from cnnbench_layers.plans import plan_text

    usable = [name for name in models.filters_for(source) if name != "standard"]
    names = [entry.name for entry in select(options.names(filters, "--filters"), usable)]
    if unusable := [name for name in names if name not in usable]:
        raise BadInput(f"{unusable[0]} replaces nothing in {source}. Choose from {', '.join(usable)}.")
    settings = resolve_settings(device, dtype.value, threads, tf32, seconds=seconds)
    only = layers and [name.strip() for value in layers for name in value.split(",")]
    with configured(settings), output.status_line() as show:
        torch.manual_seed(settings.seed)
        original, image = models.original(source, classes, weights, shape and shape[1:])
        with usercode.explained(f"Moving {source} and its input to {settings.device}"):
            x = random_input(shape or (1, *image), settings)
            original.to(x.device, x.dtype)
        study = Survey(source, original, x, settings, show).run(names, options.each(passes), only)
    profile = new_profile("model", settings.device, study=study)
    device_name = profile.machine.gpu or profile.machine.processor
    planned = plan_text(study.plan, model=source, input="x".join(map(str, study.input)), device=device_name)
    output.emit(document(profile), profile, format_name, export, (plan, planned) if plan else None)
    output.fail_on(study.results)
