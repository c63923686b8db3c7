"""`cnnbench list`."""

from cnnbench.cli import options, output


def command(format_name: options.FormatOption = options.Format.table, export: options.ExportOption = None) -> None:
    """Describe the filters."""
    output.check_exports(export)

    from cnnbench.filters import ALIASES, FILTERS
    from cnnbench.report.document import Document, Notes, Table

    data = [
        {"filter": f.name, "baseline": f.baseline.name, "impls": " ".join(f.impls), "description": f.description}
        for f in FILTERS.values()
    ]
    notes = [
        "K is always the size of the standard kernel that is replaced. pool is a 2x2 mean.",
        "Short names: " + ", ".join(f"{alias} for {name}" for alias, name in ALIASES.items()) + ".",
        "reference is the paper's equation, torch is stock operators, numba is a CPU kernel and triton a GPU kernel.",
        "comb is from Li, Zhou, Huo and Kung (2019); cs and the separable filters are from Mamalet and Garcia (2012).",
    ]
    table = Table("Filters", list(data[0]), [list(row.values()) for row in data], labels=4)
    output.emit(Document("cnnbench list", [table, Notes("Notes", notes)], data), None, format_name, export)
