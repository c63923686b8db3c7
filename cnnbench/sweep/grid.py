"""Lists and ranges of option values, and their combinations."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cnnbench.errors import BadInput
from cnnbench.fields import FIELDS

MOST_CASES = 10_000

Values = dict[str, Any]  # by field name; also a shape's "name", and its "place" in a file


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_count(cases: int) -> None:
    if cases > MOST_CASES:
        raise BadInput(f"This sweep has {cases:,} cases or more, and the limit is {MOST_CASES:,}. Split it up.")


def parse_list(name: str, text: str) -> list[Any]:
    """Values separated by commas. A..B counts up, A..B+S goes in steps of S, and A..BxF multiplies by F."""
    values = []
    for item in filter(None, map(str.strip, text.split(","))):
        for word in _expanded(name, item):
            try:
                values.append(FIELDS[name].parse(word))
            except ValueError as error:
                raise BadInput(
                    f"{option(name)} must be {error}, not {word!r}. Lists look like 3,5 and ranges like 1..4, "
                    "8..64+8 or 16..256x2."
                ) from None
    if not values:
        raise BadInput(f"{option(name)} needs at least one value.")
    return list(dict.fromkeys(values))


def _expanded(name: str, item: str) -> list[str]:
    match = re.fullmatch(r"([0-9]{1,9})\.\.([0-9]{1,9})(?:([+xX])([0-9]{1,9}))?", item)
    if match is None:
        return [item]
    first, last, step, geometric = int(match[1]), int(match[2]), int(match[4] or 1), match[3] in ("x", "X")
    if last < first or step < 1 + geometric or (geometric and first == 0):
        raise BadInput(f"{option(name)} {item} does not rise from its first value to its last.")
    if geometric:
        return [str(n) for n in itertools.takewhile(lambda n: n <= last, (first * step**i for i in itertools.count()))]
    check_count(len(range(first, last + 1, step)))
    return [str(n) for n in range(first, last + 1, step)]


def combinations(rows: Sequence[Values], lists: Mapping[str, list[Any]]) -> Iterator[Values]:
    """Each row with each combination of the options that it leaves open. The count is checked first."""

    def choices(row: Values) -> dict[str, list[Any]]:
        given = {name: [row[name]] if name in row else lists.get(name, [f.default]) for name, f in FIELDS.items()}
        return {
            name: list(dict.fromkeys(v for value in values for v in (value == "both" and FIELDS[name].both) or [value]))
            for name, values in given.items()
        }

    grids = [choices(row) for row in rows]
    check_count(sum(math.prod(map(len, grid.values())) for grid in grids))
    for row, grid in zip(rows, grids, strict=True):
        for values in itertools.product(*grid.values()):
            yield dict(zip(grid, values, strict=True)) | {"name": row.get("name"), "place": row.get("place")}
