"""Options that several commands share, and the parsing of their values."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cnnbench.errors import BadInput

Format = StrEnum("Format", ["table", "csv", "md", "json"])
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
    Path | None, typer.Option(metavar="DIR", help="For checkpoints and the profile. [default: runs/...]")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Continue the run in the output folder.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")]
AmpOption = Annotated[bool, typer.Option("--amp", help="Mixed precision, in bfloat16.")]
GraphOption = Annotated[bool, typer.Option("--graph", help="CUDA: capture the step as a graph.")]
KernelsOption = Annotated[bool, typer.Option("--kernels", help="List the profiled kernels.")]


def names(values: Sequence[str], option: str, choices: Collection[str] | None = None) -> list[str]:
    """A repeatable option whose values may also be separated by commas."""
    found = [name.strip().lower() for value in values for name in value.split(",") if name.strip()]
    if not found:
        raise BadInput(f"{option} needs at least one name.")
    for name in found:
        if choices is not None and name not in choices:
            raise BadInput(f"Unknown {option} {name!r}. Choose from {', '.join(choices)}.")
    return list(dict.fromkeys(found))


def pair(text: str, option: str, minimum: int = 1, words: str = "") -> tuple[int, int]:
    """N, or rows x columns."""
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[xX]\s*([0-9]{1,9})\s*)?", text)
    if match is None or min(int(match[1]), int(match[2] or match[1])) < minimum:
        raise BadInput(f"{option} must be {words}a whole number from {minimum}, or two such as 3x5, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def check_run_flags(resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise BadInput("--resume continues a run and --overwrite deletes it. Give one of them.")
