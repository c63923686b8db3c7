"""Writes records as JSON, and reads them back without trusting the file."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from cnnbench.errors import BadInput, summary
from cnnbench.records import FORMAT, VERSION, Profile, Race


def to_json(value: Any) -> str:
    return json.dumps(value, default=vars, allow_nan=False)


def dumps(profile: Profile, table: list[dict[str, Any]]) -> str:
    """`table` is the CSV's content, stored for other programs' convenience and ignored on reading."""
    lines = []
    for name, value in {"format": FORMAT, "version": VERSION, **vars(profile), "table": table}.items():
        one_per_line = isinstance(value, list) and value
        text = "[\n" + ",\n".join(map(to_json, value)) + "\n]" if one_per_line else to_json(value)
        lines.append(f'"{name}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _check_numbers(value: Any, place: str = "") -> None:
    """No figure in any record is negative, or beyond what a diverging float32 loss can reach."""
    if isinstance(value, int | float) and not 0 <= value < 1e40:
        raise ValueError(f"at {place[1:]}: the number is out of range")
    if is_dataclass(value):
        value = vars(value) | {"baseline": None, "candidate": None} if isinstance(value, Race) else vars(value)
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            _check_numbers(part, f"{place}.{key}")


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic  # only reading needs it

    return pydantic.TypeAdapter(kind)


def validated(kind: Any, content: Any) -> Any:
    """A record from what JSON gave. Raises a ValueError that starts with the place of the damage."""
    try:
        record = _adapter(kind).validate_python(content)
    except ValueError as error:
        first = error.errors()[0]  # type: ignore[attr-defined]
        raise ValueError(f"at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    _check_numbers(record)
    return record


def load(path: Path) -> Profile:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise BadInput(f"Cannot read {path}: it does not fit in memory.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged or is not JSON: {error}.") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BadInput(f"{path} is not a cnnbench profile. Make one with --export FILE.json.")
    if content.get("version") != VERSION:
        raise BadInput(
            f"{path} has format version {content.get('version')!r}, and this cnnbench reads version {VERSION}. "
            "Upgrade cnnbench."
        )
    try:
        return validated(Profile, content)
    except ValueError as error:
        raise BadInput(f"{path} is damaged {error}.") from error


@contextmanager
def trusting(name: str) -> Iterator[None]:
    """For work on a loaded profile, whose fields can each be valid and still contradict each other."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
        raise BadInput(f"{name} is damaged: its figures do not fit together ({summary(error)}).") from error
