"""Options that several commands share, and the parsing of their values."""

import math
import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnbench.errors import BadInput
from cnnbench.fields import FIELDS, is_file_reference
from cnnbench.presets import PRESETS

Format = StrEnum("Format", ["table", "csv", "md", "json"])
Passes = StrEnum("Passes", ["forward", "train", "both"])
Dtype = StrEnum("Dtype", ["float32", "float16", "bfloat16", "float64"])


def count(help: str, *flags: str, least: int = 1, most: int = 10**9) -> Any:
    return typer.Option(*flags, min=least, max=most, metavar="N", help=help)


FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False, help="Format of standard output.")]
ExportOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Also write a .csv, .md, .html or .json (the profile). Repeatable."),
]
DeviceOption = Annotated[str, typer.Option(metavar="NAME", help="auto (a GPU if there is one), cpu, cuda or cuda:N.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="CPU threads. [default: torch's]")]
Tf32Option = Annotated[
    bool | None, typer.Option("--tf32/--no-tf32", help="TF32 for float32 on CUDA. [default: on, as in torch]")
]
DataOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Data that you have, or `sample`. [default: download once]")
]
EpochsOption = Annotated[int | None, count("Epochs; the schedule scales to fit. [default: the paper's]")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="For progress and the profile. [default: runs/...]")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Continue the run in the output folder.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")]
AmpOption = Annotated[bool, typer.Option("--amp", help="Mixed precision, in bfloat16.")]
GraphOption = Annotated[bool, typer.Option("--graph", help="CUDA: capture the step as a graph.")]
DtypeOption = Annotated[Dtype, typer.Option(help="Of inputs and weights.")]
PassesOption = Annotated[Passes, typer.Option("--pass", help="train is forward plus the gradients.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"{', '.join(PRESETS)}, torchvision:NAME, timm:NAME or FILE.py:FACTORY.")
]
WeightsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="The original model's state dict.")]
ClaimOption = Annotated[float | None, typer.Option(metavar="X", help="What your own filter should gain.")]
EnergyOption = Annotated[bool, typer.Option("--energy", help="CUDA: measure energy per call (4 s more a row).")]
SecondsOption = Annotated[float, typer.Option(metavar="S", help="The most sampling for a forward row; train gets 3x.")]
RayOption = Annotated[str | None, typer.Option(metavar="local|ADDRESS", help="Spread the work over a Ray cluster.")]
KernelsOption = Annotated[bool, typer.Option("--kernels", help="List the profiled kernels.")]


def model_source(text: str) -> str:
    hub, colon, name = text.partition(":")
    if colon and hub.lower() in ("torchvision", "timm"):
        return f"{hub.lower()}:{name}"
    if is_file_reference(text):
        if not colon:
            raise BadInput(f"Add the function or class that builds the model, as in {text}:build.")
        return text
    if text.lower() not in PRESETS:
        raise BadInput(
            f"Unknown model {text!r}. Choose from {', '.join(PRESETS)}, or give torchvision:NAME, timm:NAME "
            "or FILE.py:FACTORY."
        )
    return text.lower()


def each(choice: StrEnum) -> list[Any]:
    """The values that a choice stands for, where "both" is all the others."""
    return [member.value for member in type(choice) if member != "both" and choice in ("both", member)]


def shape(text: str, option: str, example: str) -> tuple[int, ...]:
    sizes = re.split(r"[xX,]", text.replace(" ", ""))
    if len(sizes) != example.count("x") + 1 or not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", size) for size in sizes):
        raise BadInput(f"{option} must be {example.count('x') + 1} positive numbers such as {example}, not {text!r}.")
    return tuple(map(int, sizes))


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= 3600:
        raise BadInput(f"--seconds must be above 0 and at most 3600, not {seconds}.")


def names(values: Sequence[str], option: str, choices: Collection[str] | None = None) -> list[str]:
    """A repeatable option whose values may also be separated by commas."""
    found = [name.strip() for value in values for name in value.split(",") if name.strip()]
    found = [name if is_file_reference(name) else name.lower() for name in found]
    if not found:
        raise BadInput(f"{option} needs at least one name.")
    for name in found:
        if choices is not None and name not in choices:
            raise BadInput(f"Unknown {option} {name!r}. Choose from {', '.join(choices)}.")
    return list(dict.fromkeys(found))


def parsed(name: str, text: str) -> Any:
    try:
        return FIELDS[name].parse(text.strip())
    except ValueError as error:
        raise BadInput(f"--{name} must be {error}, not {text!r}.") from None


def check_claim(claimed: float | None) -> None:
    if claimed is not None and not 0 < claimed < math.inf:
        raise BadInput("--claimed-speedup must be a positive number.")


def check_run_flags(resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise BadInput("--resume continues a run and --overwrite deletes it. Give one of them.")
