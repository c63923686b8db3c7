"""`cnnbench report`."""

from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PROFILE...", help="JSON files from --export.")],
    kernels: options.KernelsOption = False,
    samples: Annotated[bool, typer.Option("--samples", help="Make the CSV the raw samples.")] = False,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Show or export saved profiles."""
    output.check_exports(export, sources=paths)
    if samples and format_name != "csv" and not any(path.suffix.lower() == ".csv" for path in export or ()):
        raise BadInput("--samples is for CSV. Add --format csv or --export FILE.csv.")

    from cnnbench import storage
    from cnnbench.report.kinds import combined

    profiles = {str(path): storage.load(path) for path in paths}
    only = next(iter(profiles.values())) if len(profiles) == 1 and not samples else None
    with storage.trusting(" or ".join(profiles)):  # plots are drawn only now
        output.emit(combined(profiles, kernels, samples), only, format_name, export)
