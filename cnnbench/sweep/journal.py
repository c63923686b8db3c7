"""A sweep's finished rounds, one JSON line each, on disk as soon as they finish."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from cnnbench.errors import BadInput, Failure
from cnnbench.records import LayerResult
from cnnbench.storage import to_json, validated

NAME = "cases.jsonl"


def append(path: Path, index: int, result: LayerResult) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(to_json([index, result]) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Failure(f"Could not write {path}: {error.strerror}. Earlier cases are kept for --resume.") from error


def recover(path: Path, belongs: Callable[[int, LayerResult], bool]) -> list[tuple[int, LayerResult]]:
    """Each round with its case's index. Drops a last line that a killed process left unfinished."""
    try:
        whole, newline, _ = path.read_bytes().rpartition(b"\n")
        os.truncate(path, len(whole + newline))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise BadInput(f"Cannot continue from {path}: {error.strerror}.") from error
    rounds = []
    for number, line in enumerate(whole.splitlines(), start=1):
        try:
            index, result = validated(tuple[int, LayerResult], json.loads(line))
            if not belongs(index, result):
                raise ValueError("not a case of this sweep")
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is damaged at line {number}. Delete that line to measure it again.") from error
        rounds.append((index, result))
    return rounds
