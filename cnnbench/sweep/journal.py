"""A sweep's finished cases, one JSON line each, on disk as soon as they finish."""

import json
import os
from pathlib import Path

from cnnbench.errors import BadInput, Failure
from cnnbench.records import LayerResult, to_json

NAME = "cases.jsonl"


def append(path: Path, index: int, result: LayerResult) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(to_json([index, result]) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Failure(f"Could not write {path}: {error.strerror}. Earlier cases are kept for --resume.") from error


def recover(path: Path) -> dict[int, LayerResult]:
    """Drops a last line that a killed process left unfinished."""
    if not path.exists():
        return {}
    import pydantic  # only reading needs it

    whole, newline, _ = path.read_bytes().rpartition(b"\n")
    os.truncate(path, len(whole + newline))
    entry, results = pydantic.TypeAdapter(tuple[int, LayerResult]), {}
    for number, line in enumerate(whole.splitlines(), start=1):
        try:
            index, result = entry.validate_python(json.loads(line))
            results[index] = result
        except ValueError as error:
            raise BadInput(
                f"{path} is damaged at line {number}. Delete that line to measure its case again."
            ) from error
    return results
