"""Runs kernels on torch's own threads.

Numba's thread pools would compete with torch's, reset its thread count, or abort after a fork. So a kernel
is a plain function of one item, and the threads of torch's OpenMP team claim items until none is left.
"""

import array
import ctypes
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from cnnbench_layers.kernels.numba.compiling import compiled
from cnnbench_layers.kernels.numba.layer import ceil_div
from cnnbench_layers.kernels.numba.vector import I32, I64, Int, Ints, at, instruction
from cnnbench_layers.replay import CPU, note_launch

_HEADER = ("next_thread", "threads", "items", "body", "scratch", "scratch_size", "claims", "thread_number")
_BODY, _SCRATCH, _NUMBERING = map(_HEADER.index, ("body", "scratch", "thread_number"))
_CLAIM = 16  # integers between two threads' counters, so that they share no cache line
LAUNCH_CYCLES = 20_000  # what a launch costs in Python
LINE = 16  # floats in a cache line
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Body = Callable[[Any, int, int], None]
# Looked up through torch's library, which finds the runtime that torch itself uses.
_runtime = ctypes.CDLL(torch._C.__file__)
_run_team = getattr(_runtime, "GOMP_parallel", None)
if _run_team is not None:
    _THREAD_NUMBER = ctypes.cast(_runtime.omp_get_thread_num, ctypes.c_void_p).value or 0
    _run_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _run_team.restype = None


@instruction(Int(Ints))
def _count_off(builder: ir.IRBuilder, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@instruction(types.void(Int, Ints, Int, Int))
def _call(builder: ir.IRBuilder, address: Any, *values: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), values)


@instruction(Int(Int))
def _thread_number(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.sext(builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), []), I64)


def _work(job: Any) -> None:
    """What each thread runs. `job` starts with `_HEADER`.

    A thread starts on its own range of items, as in torch's operators, so that it finds the data in its own cache.
    Then it helps the others.
    """
    items, threads, claims = job[2], job[1], at(job, job[6])
    thread = _thread_number(job[7]) if job[7] else _count_off(job)
    for turn in range(threads if thread < threads else 0):
        owner = (thread + turn) % threads
        claimed, first, end = at(claims, owner * _CLAIM), items * owner // threads, items * (owner + 1) // threads
        item = first + _count_off(claimed)
        while item < end:
            _call(job[3], job, item, job[4] + 4 * job[5] * thread)
            item = first + _count_off(claimed)


def whole_lines(count: int) -> int:
    """Round a number of floats up, so that what follows them stays aligned."""
    return ceil_div(count, LINE) * LINE


def scratch_areas(**sizes: int) -> dict[str, int]:
    """Lay areas end to end: `NAME_at` for each after the first, and `scratch_size`."""
    ends = list(itertools.accumulate(map(whole_lines, sizes.values())))
    return {f"{name}_at": end for name, end in zip(list(sizes)[1:], ends, strict=False)} | {"scratch_size": ends[-1]}


class Kernel:
    """A function of (job, item, address of this thread's scratch). `job` is a record of sizes and addresses."""

    def __init__(self, body: Body, fields: str) -> None:
        self.body, self.fields = body, fields.split()

    @functools.cached_property
    def entries(self) -> tuple[Any, int]:
        record = numba.from_dtype(np.dtype([(name, np.int64) for name in (*_HEADER, *self.fields)]))
        return _Worker(compiled(_work, Ints).address), compiled(self.body, record, Int, Int).address

    def load(self) -> None:
        self.entries  # noqa: B018

    def prepare(self, threads: int, items: int, scratch_size: int = 0, owners: Any = None, **fields: int) -> "Launch":
        """Fix the trailing fields, and `scratch_size` floats per thread. `owners` hold what those fields point to."""
        threads, scratch_size, leading = min(threads, items), whole_lines(scratch_size), len(self.fields) - len(fields)
        header = [0, threads, items, 0, 0, scratch_size, len(_HEADER) + len(self.fields) + _CLAIM, 0]
        values = [0] * leading + [fields[name] for name in self.fields[leading:]]
        job = array.array("q", header + values + [0] * (_CLAIM * (threads + 1)))
        return Launch(self, threads, threads * scratch_size, job, owners)

    def __call__(self, threads: int, items: int, scratch_size: int = 0, **fields: int) -> None:
        self.prepare(threads, items, scratch_size, **fields)()


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    threads: int
    all_scratch: int
    job: array.array  # with the counters of claimed items at its end
    owners: Any

    def __call__(self, *tensors: Tensor | None) -> None:
        """Run the items. The tensors' addresses are the leading fields."""
        threads, job = self.threads, self.job[:]
        if threads == 0:
            return
        note_launch(self, tensors)
        (work, job[_BODY]), address = self.kernel.entries, job.buffer_info()[0]
        if self.all_scratch:  # from torch, so that memory measurements see it
            scratch = torch.empty_strided((self.all_scratch,), (1,), dtype=torch.float32, device=CPU)
            job[_SCRATCH] = scratch.data_ptr()
        for field, tensor in enumerate(tensors, len(_HEADER)):
            if tensor is not None:
                job[field] = tensor.data_ptr()
        if threads == 1:
            work(address)
        elif _run_team is not None:
            job[_NUMBERING] = _THREAD_NUMBER
            # The whole team even if some idle, because GNU OpenMP ends and restarts threads when the size changes.
            _run_team(work, address, torch.get_num_threads(), 0)
        else:  # torch built without the GNU OpenMP interface
            with ThreadPoolExecutor(threads) as pool:
                pool.map(work, [address] * threads)


def kernel(fields: str) -> Callable[[Body], Kernel]:
    return lambda body: Kernel(body, fields)


def balancing_factor(items: int, threads: int) -> int:
    """What to multiply a number of equal items by, so that no thread is left waiting for long."""
    return 1 if items >= 8 * threads else threads // math.gcd(items, threads)


def threads_for(operations: int, available: int | None = None) -> int:
    """Torch's thread count, or fewer where waking a thread costs more than its share of the work."""
    return max(1, min(available or torch.get_num_threads(), operations // 200_000))
