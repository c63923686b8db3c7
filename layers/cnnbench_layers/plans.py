"""The plan file: which layer of a model takes which filter. `cnnbench model` writes it."""

import json
import os
from collections.abc import Mapping

FORMAT = "cnnbench-plan"
VERSION = 1
LARGEST_FILE = 2**24


def plan_text(layers: Mapping[str, str], **about: str) -> str:
    """`about` says what it was measured for. Reading ignores that."""
    return json.dumps({"format": FORMAT, "version": VERSION, **about, "layers": dict(layers)}, indent=1) + "\n"


def read_plan(path: str | os.PathLike[str]) -> dict[str, str]:
    with open(path, "rb") as file:
        text = file.read(LARGEST_FILE + 1)
    if len(text) > LARGEST_FILE:
        raise ValueError(f"{path} is too large to be a plan; `cnnbench model --plan FILE` writes one")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a plan; `cnnbench model --plan FILE` writes one")
    if content.get("version") != VERSION:
        raise ValueError(f"{path} has format version {content.get('version')!r}; upgrade cnnbench")
    layers = content.get("layers")
    if not isinstance(layers, dict) or not all(isinstance(name, str) for name in layers.values()):
        raise ValueError(f"{path} is damaged: 'layers' must map layer names to filter names")
    return layers
