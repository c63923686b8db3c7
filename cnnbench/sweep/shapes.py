"""Reads a CSV of layer shapes, as a person or a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from cnnbench.errors import BadInput
from cnnbench.fields import FIELDS
from cnnbench.sweep.grid import Values, check_count, option

LARGEST_FILE = 2**22
MOST_TITLE_ROWS = 100
COLUMNS = ("name", *FIELDS)
# A default in place of one of these would be another layer, so an empty cell is a mistake.
SHAPE = ("c", "cin", "cout", "k", "size", "batch")


def _column(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lstrip("-").lower())
    return "type" if name == "filter" else name


def _table(path: Path) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and the rows after it with their numbers. The separator is the one that reveals a header."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    if len(text) > LARGEST_FILE:
        raise BadInput(f"{path} is past the limit of {LARGEST_FILE // 2**20} MiB.")
    candidates = []
    for separator in ",;\t|":
        rows = list(enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1))
        for number, cells in rows[:MOST_TITLE_ROWS]:
            header = [_column(cell) for cell in cells]
            if (known := len(set(header) & set(COLUMNS))) >= 2 and set(header) & set(SHAPE):
                candidates.append((known, header, number, rows))
    if candidates:
        _, header, number, rows = max(candidates, key=lambda candidate: candidate[0])
        return header, iter(rows[number:])
    raise BadInput(f"{path} has no header row. Start it with: name, cin, cout, k, size, batch.")


def read(path: Path, given: Collection[str]) -> list[Values]:
    """`given` are the options on the command line, which stand in for empty cells."""
    try:
        header, numbered = _table(path)
        for name in filter(None, header):
            if name not in COLUMNS:
                raise BadInput(f"{path} has an unknown column {name!r}. The columns are {', '.join(COLUMNS)}.")
            if header.count(name) > 1:
                raise BadInput(f"{path} has the column {name!r} twice.")
        rows = []
        for number, cells in numbered:
            if any(map(str.strip, cells)):
                rows.append(_row(f"{path}, row {number}", header, [cell.strip() for cell in cells], given))
                check_count(len(rows))
    except csv.Error as error:
        raise BadInput(f"{path} is not valid CSV: {error}.") from error
    if not rows:
        raise BadInput(f"{path} has a header and no shapes.")
    return rows


def _row(place: str, header: list[str], cells: list[str], given: Collection[str]) -> Values:
    values: Values = {"place": place}
    for index, cell in enumerate(cells):
        name = header[index] if index < len(header) else ""
        if cell and not name:
            raise BadInput(f"{place}, column {index + 1}: {cell!r} is under no heading. Is there a separator too many?")
        if cell:
            if name != "name":  # decimal zeros from a spreadsheet. Three of them could also mean thousands.
                cell = re.sub(r"^([0-9]+)[.,]00?$", r"\1", cell)
            try:
                values[name] = cell if name == "name" else FIELDS[name].parse(cell)
            except ValueError as error:
                raise BadInput(f"{place}, column {name}: must be {error}, not {cell!r}.") from None
    known = {*values, *given}
    known |= {"cin", "cout"} if "c" in known else {"c"} if {"cin", "cout"} <= known else set()
    for name in SHAPE:
        if name in header and name not in known:
            raise BadInput(f"{place}, column {name}: the cell is empty. Fill it, or give {option(name)}.")
    return values
