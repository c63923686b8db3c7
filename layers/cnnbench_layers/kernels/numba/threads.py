"""Compiles kernels once, caches them on disk, and runs them on torch's own threads.

Numba's thread pools would compete with torch's, reset its thread count, or abort after a fork. So a kernel
is a plain function of one item, and the threads of torch's OpenMP team claim items until none is left.
"""

import array
import ctypes
import functools
import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from cnnbench_layers.cache import cache_folder
from cnnbench_layers.kernels.numba.target import UNIT
from cnnbench_layers.kernels.numba.vector import I64, Int, Ints, at, instruction

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}
# For what kernels call. Python cannot call these.
routine = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)
inlined = numba.njit(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)

_HEADER = ("next_item", "next_thread", "items", "body", "scratch", "scratch_size")
_LINE = 16  # floats in a cache line
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Body = Callable[[Any, int, int], None]
# Looked up through torch's library, which finds the runtime that torch itself uses.
_run_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _run_team is not None:
    _run_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _run_team.restype = None


@instruction(Int(Ints))
def _count_off(builder: ir.IRBuilder, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@instruction(types.void(Int, Ints, Int, Int))
def _call(builder: ir.IRBuilder, address: Any, *values: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), values)


def _work(job: Any) -> None:
    """What each thread runs. `job` starts with `_HEADER`."""
    scratch = job[4] + 4 * job[5] * _count_off(at(job, 1))
    item = _count_off(job)
    while item < job[2]:
        _call(job[3], job, item, scratch)
        item = _count_off(job)


def whole_lines(count: int) -> int:
    """Round a number of floats up, so that what follows them stays aligned."""
    return -(-count // _LINE) * _LINE


@functools.cache
def _code_folder() -> Path:
    """Named by all the sources, because Numba notices changes only in a function's own file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return cache_folder() / "numba" / f"{UNIT.name}-{hashlib.sha256(sources).hexdigest()[:16]}"


_compiled: dict[Callable[..., None], Any] = {}  # machine code lives as long as its entry here


def _compile(function: Callable[..., None], *arguments: Any) -> Any:
    build = functools.partial(numba.cfunc, types.void(*arguments), error_model="numpy", _nrt=False)
    with global_compiler_lock:
        if function in _compiled:
            return _compiled[function]
        cached = f"*/{Path(function.__code__.co_filename).stem}.{function.__name__}-*"
        if not any(_code_folder().glob(cached)):
            logging.getLogger("cnnbench_layers").info("Compiling the CPU kernels; they are cached for next time.")
        users_folder, config.CACHE_DIR = config.CACHE_DIR, str(_code_folder())
        try:
            _compiled[function] = build(cache=True)(function)
        except Exception:  # a damaged cache raises almost anything; a fault in the code raises again below
            for damaged in _code_folder().glob(cached):
                damaged.unlink(missing_ok=True)
            _compiled[function] = build(cache=False)(function)
        finally:
            config.CACHE_DIR = users_folder
        return _compiled[function]


class Kernel:
    """A function of (job, item, address of this thread's scratch). `job` is a record of sizes and addresses."""

    def __init__(self, body: Body, fields: str) -> None:
        self.body, self.fields = body, fields.split()

    @functools.cached_property
    def _entries(self) -> tuple[Any, int]:
        record = numba.from_dtype(np.dtype([(name, np.int64) for name in (*_HEADER, *self.fields)]))
        return _compile(_work, Ints).address, _compile(self.body, record, Int, Int).address

    def load(self) -> None:
        self._entries  # noqa: B018

    def __call__(self, threads: int, items: int, scratch_size: int = 0, **fields: int) -> None:
        """Run the items, with `scratch_size` floats per thread. The caller keeps what the fields point to."""
        threads, scratch_size = min(threads, items), whole_lines(scratch_size)
        if threads == 0:
            return
        work, body = self._entries
        # From torch, so that memory measurements see it.
        scratch = torch.empty(threads * scratch_size, dtype=torch.float32, device="cpu")
        header = (0, 0, items, body, scratch.data_ptr(), scratch_size)
        job = array.array("q", [*header, *map(fields.__getitem__, self.fields)])
        address = job.buffer_info()[0]
        if threads == 1:
            _Worker(work)(address)
        elif _run_team is not None:
            _run_team(work, address, threads, 0)
        else:  # torch built without the GNU OpenMP interface
            with ThreadPoolExecutor(threads) as pool:
                pool.map(_Worker(work), [address] * threads)


def kernel(fields: str) -> Callable[[Body], Kernel]:
    return lambda body: Kernel(body, fields)


def threads_for(operations: int) -> int:
    """Torch's thread count, or fewer where waking a thread costs more than its share of the work."""
    return max(1, min(torch.get_num_threads(), operations // 200_000))
