"""`cnnbench papers`."""

from cnnbench.cli import options, output


def command(format_name: options.FormatOption = options.Format.table, export: options.ExportOption = None) -> None:
    """Recompute the papers' printed counts. Needs no data."""
    output.check_exports(export)

    from cnnbench.papers import comb, mamalet_garcia
    from cnnbench.papers.document import document

    output.emit(document([*mamalet_garcia.sections(), *comb.sections()]), None, format_name, export)
