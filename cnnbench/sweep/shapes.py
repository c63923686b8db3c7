"""Reads a CSV of layer shapes, as a person or a spreadsheet saves it."""

import csv
import difflib
import io
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path

from cnnbench.errors import BadInput, note
from cnnbench.fields import FIELDS
from cnnbench.sweep.grid import Values, check_count, option

LARGEST_FILE = 2**22
MOST_TITLE_ROWS = 100
MOST_OTHER_COLUMNS = 100
COLUMNS = ("name", *FIELDS)
# A default in place of one of these would be another layer, so an empty cell is a mistake.
SHAPE = ("c", "cin", "cout", "k", "size", "batch")
# What other tools, and people, call the options.
OTHER_WORDS = """
kernel ksize ks kh kw filter window channel ch chan chans depth feature planes in out input output ic oc ci co nin nout
height width hw ih iw resolution res shape dim rows cols image img spatial bs mb pad step sh sw ph pw dh dw dil atrous
str group grp implementation precision direction grad gpu cores
"""
_OPTION_WORDS = {*FIELDS, *OTHER_WORDS.split()}
_LONG_WORDS = {word for word in _OPTION_WORDS if len(word) > 4}  # these turn up in no other word by chance


def _column(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lstrip("-").lower())
    return "type" if name == "filter" else name


def _resembles_option(name: str, header: list[str]) -> bool:
    """Errs towards yes: ignoring `strides` or `kernel_size` would measure another layer."""
    words = re.findall(r"[^\W\d_]+", name)
    absent = {*FIELDS, *_LONG_WORDS} - set(header)  # beside cout, `count` is no slip of the finger
    likeness = 0.75 if len(name) > 3 else 0.66  # one wrong letter of four, or of three
    return (
        (len(words) == 1 and len(words[0]) == 1)  # S, P, H, W
        or any(word in _OPTION_WORDS or difflib.get_close_matches(word, absent, cutoff=likeness) for word in words)
        or any(word in name for word in _LONG_WORDS)
    )


def _ignored_columns(path: Path, header: list[str]) -> list[str]:
    for name in COLUMNS:
        if header.count(name) > 1:
            raise BadInput(f"{path} has the column {name!r} twice.")
    unknown = [name for name in dict.fromkeys(header) if name and name not in COLUMNS]
    if len(unknown) > MOST_OTHER_COLUMNS:
        raise BadInput(f"{path} has {len(unknown):,} columns that are no options. The limit is {MOST_OTHER_COLUMNS}.")
    for name in unknown:
        if _resembles_option(name, header):
            raise BadInput(
                f"{path} has an unknown column {name!r}, which may mean an option. Rename it or remove it. "
                f"The options are {', '.join(FIELDS)}."
            )
    return unknown


def _plain(cell: str) -> str:
    """A whole number without a spreadsheet's formatting. Anything else is left for its field to judge."""
    if match := re.fullmatch(r"([0-9]+)[.,](0{1,2}|0{4,})", cell):  # three zeros could also mean thousands
        return match[1]
    if match := re.fullmatch(r"[0-9](?:[.,]([0-9]{1,20}))?[eE]\+?([0-9]{1,2})", cell):
        if match[1] and len(match[1]) < int(match[2]):  # 1,024 shows as 1.02E+03
            raise ValueError("written in full, since this may have been rounded")
        if (number := Decimal(cell.replace(",", "."))) == int(number):
            return str(int(number))
    return cell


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
        ignored, rows = _ignored_columns(path, header), []
        for number, cells in numbered:
            if ignored and len(cells) > len(header):  # an ignored column would swallow what a stray separator shifts
                raise BadInput(f"{path}, row {number} is longer than the header. Is there a separator too many?")
            if any(map(str.strip, cells)):
                rows.append(_row(f"{path}, row {number}", header, [cell.strip() for cell in cells], given))
                check_count(len(rows))
    except csv.Error as error:
        raise BadInput(f"{path} is not valid CSV: {error}.") from error
    if not rows:
        raise BadInput(f"{path} has a header and no shapes.")
    if ignored:
        note(f"{path}: ignoring what is no option: {', '.join(f'column {name!r}' for name in ignored)}.")
    return rows


def _row(place: str, header: list[str], cells: list[str], given: Collection[str]) -> Values:
    values: Values = {"place": place}
    for index, cell in enumerate(cells):
        name = header[index] if index < len(header) else ""
        if cell and not name:
            raise BadInput(f"{place}, column {index + 1}: {cell!r} is under no heading. Is there a separator too many?")
        if cell and name in COLUMNS:
            try:
                values[name] = cell if name == "name" else FIELDS[name].parse(_plain(cell))
            except ValueError as error:
                raise BadInput(f"{place}, column {name}: must be {error}, not {cell!r}.") from None
    known = {*values, *given}
    known |= {"cin", "cout"} if "c" in known else {"c"} if {"cin", "cout"} <= known else set()
    for name in SHAPE:
        if name in header and name not in known:
            raise BadInput(f"{place}, column {name}: the cell is empty. Fill it, or give {option(name)}.")
    return values
