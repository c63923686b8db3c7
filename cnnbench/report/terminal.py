"""A document as text for a terminal or a pipe."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from cnnbench.report.document import Document, Heading, Notes, Table

MOST_FITTED_ROWS = 500  # fitting columns to the terminal costs about a millisecond a row
NARROW = 80  # the tables are laid out for this many columns
_LONG_FILTER = re.compile(r"(?=[\w.:-]{20})[\w.-]+\.py:\w+")


def show(document: Document, console: Console) -> None:
    console.print(Text(document.title, "bold"))
    for index, block in enumerate(document.blocks):
        if isinstance(block, Heading):
            console.print(Text(f"\n{block.title}", "bold underline"))
        elif isinstance(block, Table | Notes):
            if index:
                console.print()
            if isinstance(block, Notes):
                _notes(block, console)
            else:
                for part in _parts(block, console.width):
                    _table(part, console)


def _parts(table: Table, width: int) -> Iterator[Table]:
    """In a narrow terminal, columns go below each other, with their labels again. A folded number is misread."""
    lines = [table.header, *table.rows]
    sizes = [2 + max(len(part) for cell in cells for part in cell.split("\n")) for cells in zip(*lines, strict=True)]
    labels = list(range(table.labels))
    room = max(width // 3, width + 2 - sum(sizes[: table.labels])) if width < NARROW else sum(sizes)
    groups: list[list[int]] = [[]]
    for column in range(table.labels, len(sizes)):
        if groups[-1] and sum(sizes[each] for each in [*groups[-1], column]) > room:
            groups.append([])
        groups[-1].append(column)
    for number, group in enumerate(groups):
        header, *rows = ([line[column] for column in labels + group] for line in lines)
        yield Table("" if number else table.title, header, rows, table.labels)


def _notes(notes: Notes, console: Console) -> None:
    style = "yellow" if notes.warning else ""
    if notes.title:
        console.print(Text(notes.title, f"bold {style}"))
    lead = "- " if notes.title else ""
    for line in notes.lines:
        for index, part in enumerate(Text(line, style).wrap(console, max(10, console.width - 2))):
            part.rstrip()
            console.print(Text("  " if index else lead) + part)


def _table(table: Table, console: Console) -> None:
    console.print(Text(table.title, "bold"))
    if len(table.rows) > MOST_FITTED_ROWS:
        lines = [[" ".join(label.split()) for label in table.header], *table.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        template = "  ".join(f"{{:{'<' if i < table.labels else '>'}{width}}}" for i, width in enumerate(widths))
        console.out("\n".join(template.format(*line) for line in lines))
        return
    ascii_only = not console.encoding.startswith("utf")
    grid = RichTable(box=None if ascii_only else box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    lines, numbers = [table.header, *table.rows], dict[str, str]()
    needed = sum(
        2 + max(len(part) for cell in cells for part in cell.split("\n")) for cells in zip(*lines, strict=True)
    )
    if needed - 2 > console.width:  # a user's FILE.py:FACTORY would fold over several lines in each row

        def number(name: re.Match[str]) -> str:
            return numbers.setdefault(name[0], f"[{len(numbers) + 1}]")

        lines = [[_LONG_FILTER.sub(number, cell) for cell in line] for line in lines]
    for index, label in enumerate(lines[0]):
        # Folded, never cut: a number that lost digits would be a wrong number.
        grid.add_column(Text(label), justify="left" if index < table.labels else "right", overflow="fold")
    for row in lines[1:]:
        grid.add_row(*map(Text, row))
    console.print(grid)
    for name, mark in numbers.items():
        console.print(Text(f"{mark} {name}"))
