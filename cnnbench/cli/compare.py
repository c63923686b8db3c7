"""`cnnbench compare`."""

from pathlib import Path
from typing import Annotated

import typer

from cnnbench.cli import options, output
from cnnbench.errors import BadInput, Failure, note


def command(
    old: Annotated[Path, typer.Argument(help="A profile.")],
    new: Annotated[Path, typer.Argument(help="A later profile of the same cases.")],
    fail_on_regression: Annotated[
        float | None,
        typer.Option(min=0, metavar="PERCENT", help="Exit 1 if a case is clearly slower by more than this."),
    ] = None,
    format_name: options.FormatOption = options.Format.table,
    export: options.ExportOption = None,
) -> None:
    """Say which cases became faster or slower between two profiles."""
    output.check_exports(export, sources=[old, new])
    if fail_on_regression is not None and not fail_on_regression < float("inf"):
        raise BadInput("--fail-on-regression must be a finite number.")

    from cnnbench import storage
    from cnnbench.changes import compare
    from cnnbench.report.compare import document

    profiles = storage.load(old), storage.load(new)
    with storage.trusting(f"{old} or {new}"):
        found = compare(*profiles)
        if not found.changes:
            raise BadInput(f"{old} and {new} have no case in common.")
        output.emit(document((str(old), str(new)), profiles, found), None, format_name, export)
    if fail_on_regression is not None:
        if blind := [change.margin for change in found.changes if change.margin > fail_on_regression]:
            note(
                f"{len(blind)} of {len(found.changes)} cases have a margin over {fail_on_regression:g}%, up to "
                f"{max(blind):.0f}%, and a regression within it passes. A sweep with more --rounds has smaller margins."
            )
        if not any(change.old.seconds for change in found.changes):
            raise Failure(f"{old} has no measurement of these cases, so nothing was checked.")
        if worse := [change for change in found.changes if change.regressed(fail_on_regression)]:
            share = f"{len(worse)} of {len(found.changes)} cases"
            raise Failure(f"{share} regressed by over {fail_on_regression:g}%, such as {worse[0].label}.")
