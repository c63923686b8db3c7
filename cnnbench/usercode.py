"""Loads FILE.py:NAME, and turns errors in users' code into a message with their own line."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from torch import nn

from cnnbench.errors import BadInput, Failure
from cnnbench.measure.memory import is_out_of_memory

_folders: list[Path] = []  # where users' files were loaded from


class UserCodeFailed(BadInput):
    pass


@contextmanager
def explained(doing: str, advice: str = "") -> Iterator[None]:
    """Run users' code. What it prints goes to standard error, so that results stay machine-readable."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise Failure(f"{doing} ran out of memory. Use a smaller input or batch.") from error
        cause = " ".join(str(error.msg if isinstance(error, SyntaxError) else error).split())[:400].rstrip(".")
        raise UserCodeFailed(
            f"{doing} failed{_users_line(error)}: {type(error).__name__}: {cause}. {advice}".strip()
        ) from error


def _users_line(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {error.filename}:{error.lineno}, `{(error.text or '').strip()}`"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        # An environment, or cnnbench's checkout, may lie inside the user's folder.
        installed = {"site-packages", "cnnbench", "cnnbench_layers"}
        if any(path.is_relative_to(f) and not installed & set(path.relative_to(f).parts) for f in _folders):
            return f" at {path.name}:{frame.lineno}, `{frame.line}`"
    return ""


@functools.cache
def _import(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    _folders.append(path.parent)
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(_folders)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with explained(f"Importing {path.name}"):
        spec.loader.exec_module(module)
    return module


def load_factory(reference: str) -> Callable[..., Any]:
    file, colon, name = reference.rpartition(":")
    if not colon or not file.lower().endswith(".py"):
        raise BadInput(f"Add the function or class that builds the module, as in {reference}:build.")
    if not Path(file).is_file():
        raise BadInput(f"There is no file {file}.")
    module = _import(Path(file).resolve())
    factory = getattr(module, name, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        own = [key for key, value in vars(module).items() if inspect.getmodule(value) is module and callable(value)]
        choices = ", ".join(key for key in own if not isinstance(getattr(module, key), nn.Module)) or "none"
        raise BadInput(f"{file} has no function or class {name!r}. It defines: {choices}.")
    return factory


def accepted(factory: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered keyword arguments that the factory takes."""
    parameters = inspect.signature(factory).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def build_module(reference: str, *arguments: Any, **keywords: Any) -> nn.Module:
    factory = load_factory(reference)
    with explained(f"Calling {reference}"):
        module = factory(*arguments, **keywords)
    if not isinstance(module, nn.Module):
        raise BadInput(f"{reference} returned {type(module).__name__}, not a torch.nn.Module.")
    return module
