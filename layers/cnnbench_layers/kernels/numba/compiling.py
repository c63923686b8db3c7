"""Compiles a kernel once, and keeps its code on disk."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from cnnbench_layers.cache import cache_folder
from cnnbench_layers.kernels.numba.target import UNIT

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}
# For what kernels call. Python cannot call these.
routine = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)
inlined = numba.njit(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


@functools.cache
def _code_folder() -> Path:
    """Named by all the sources, because Numba notices changes only in a function's own file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return cache_folder() / "numba" / f"{UNIT.name}-{hashlib.sha256(sources).hexdigest()[:16]}"


def _seal(path: Path) -> Path:
    """An empty file named by the content as it was written. Numba would run damaged machine code, and crash."""
    return _code_folder() / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.seal"


_compiled: dict[Callable[..., None], Any] = {}  # machine code lives as long as its entry here


def compiled(function: Callable[..., None], *arguments: Any) -> Any:
    build = functools.partial(numba.cfunc, types.void(*arguments), error_model="numpy", _nrt=False)
    with global_compiler_lock:
        if function in _compiled:
            return _compiled[function]
        cached = f"*/{Path(function.__code__.co_filename).stem}.{function.__name__}-*"
        users_folder, config.CACHE_DIR = config.CACHE_DIR, str(_code_folder())
        try:
            _code_folder().mkdir(parents=True, exist_ok=True)
            (_code_folder() / "writable").touch()  # if it is not, Numba would cache beside the sources
            for path in _code_folder().glob(cached):
                if not _seal(path).exists():
                    path.unlink(missing_ok=True)
            if not any(_code_folder().glob(cached)):
                logging.getLogger("cnnbench_layers").info("Compiling the CPU kernels; they are cached for next time.")
            _compiled[function] = build(cache=True)(function)
            for path in _code_folder().glob(cached):
                _seal(path).touch()
        except OSError:
            logging.getLogger("cnnbench_layers").info(f"Compiling the CPU kernels; {cache_folder()} cannot keep them.")
            _compiled[function] = build(cache=False)(function)
        finally:
            config.CACHE_DIR = users_folder
        return _compiled[function]
