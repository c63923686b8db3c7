"""`cnnbench report`."""

from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput


def command(
    path: Annotated[Path, typer.Argument(metavar="PROFILE", help="A .json file from --export.")],
    kernels: options.KernelsOption = False,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Show or export a saved profile."""
    output.check_exports(export)

    from cnnbench import records
    from cnnbench.report.kinds import DOCUMENTS

    profile = records.load(path)
    if profile.kind not in DOCUMENTS:
        raise BadInput(f"{path} is a profile of {profile.kind!r}, which this cnnbench cannot show. Upgrade cnnbench.")
    output.emit(DOCUMENTS[profile.kind](profile, kernels), profile, format_name, export)
