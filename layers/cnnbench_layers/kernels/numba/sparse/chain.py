"""Runs a chain over a batch, a block of images at a time: forward, backward, or both with a loss between."""

import array
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from numba import types
from torch import Tensor

from cnnbench_layers import wiring
from cnnbench_layers.kernels.numba.compiling import inlined
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.sparse.loss import cross_entropy
from cnnbench_layers.kernels.numba.sparse.program import Program
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import Kernel, threads_for, whole_lines
from cnnbench_layers.kernels.numba.vector import Floats, Int, Ints, at, floats, instruction, ints

# Each chain's copy of the kernel finds its own code under these names.
_forward_block: Any = None
_backward_block: Any = None
# Addresses. The kernel skips the work that belongs to those that are zero.
_ABSENT = dict.fromkeys(("x", "y", "kept", "labels", "smoothing", "grad_y", "grad_x"), 0)


@inlined
def _to_block(block: Any, rows: int, first: int, count: int, width: int) -> None:
    if count < LANES:  # idle lanes must add nothing to the gradients
        clear(block, width * LANES)
    copy_box(block, at(floats(rows), first * width), (1, 0, 0), (width, LANES, 1), (count, 1, width))


@inlined
def _from_block(rows: int, block: Any, first: int, count: int, width: int) -> None:
    copy_box(at(floats(rows), first * width), block, (1, 0, 0), (count, width, 1), (width, 1, LANES))


def _run(job: Any, item: int, address: int) -> None:
    """An item is a fixed share of the blocks with sums of its own, so timing cannot change the rounding."""
    scratch, parameters = floats(address), ints(job.parameters)
    sums, grad = at(floats(job.sums), item * job.sums_size), at(scratch, job.grad_at)
    clear(sums, job.sums_size)
    start, stop = share((job.batch + LANES - 1) // LANES, item, job.items)
    for index in range(stop - start):
        block = start + index if job.x else stop - 1 - index  # the latest that were kept may still be cached
        first, count = block * LANES, min(LANES, job.batch - block * LANES)
        kept = at(floats(job.kept), block * job.kept_size) if job.kept else at(scratch, job.own_kept)
        if job.x:
            _to_block(kept, job.x, first, count, job.inputs)
            _forward_block(kept, scratch, parameters)
        if job.y:
            _from_block(job.y, at(kept, job.y_at), first, count, job.outputs)
            continue
        if job.labels:
            labels, smoothing = at(ints(job.labels), first), floats(job.smoothing)[0]
            loss = cross_entropy(grad, at(kept, job.y_at), labels, count, job.outputs, smoothing, job.batch)
            sums[job.loss_at] += loss
        else:
            _to_block(grad, job.grad_y, first, count, job.outputs)
        _backward_block(kept, scratch, parameters, sums, job.grad_x)
        if job.grad_x:
            _from_block(job.grad_x, scratch, first, count, job.inputs)


def _specialise(chain: str, program: Program) -> Any:
    """Numba's disk cache tells functions apart by name, and needs them free of closures."""
    forward = instruction(types.void(Floats, Floats, Ints))(lambda *values: program.forward(*values))
    backward = instruction(types.void(Floats, Floats, Ints, Floats, Int))(lambda *values: program.backward(*values))
    meaning = chain.encode() + Path(wiring.__file__).read_bytes()  # the cache's folder does not cover that file
    name = f"{_run.__name__}_{hashlib.sha256(meaning).hexdigest()[:16]}"
    copy = FunctionType(_run.__code__, {**globals(), "_forward_block": forward, "_backward_block": backward}, name)
    copy.__qualname__ = name
    return copy


class Launcher:
    """Takes contiguous tensors whose shapes and dtypes fit the chain."""

    def __init__(self, chain: str) -> None:
        program = self.program = Program(chain)
        self._layout = {
            "inputs": program.input_size,
            "outputs": program.output_size,
            "kept_size": program.kept_size,
            "own_kept": program.scratch_size,
            "y_at": program.kept_at[len(program.passes)],
            "grad_at": program.slots[-1],
            "loss_at": program.parameter_count,
        }
        fields = "batch parameters sums sums_size", *self._layout, *_ABSENT
        self._kernel = Kernel(_specialise(chain, program), " ".join(fields))

    def kept_shape(self, batch: int) -> tuple[int, int]:
        return (batch + LANES - 1) // LANES, self.program.kept_size

    def forward(self, y: Tensor, kept: Tensor, x: Tensor, parameters: Sequence[Tensor]) -> None:
        """Fill `y`, and `kept` unless it is empty; then the memory used does not grow with the batch."""
        self._launch(x.shape[0], parameters, 0, x=x.data_ptr(), y=y.data_ptr(), kept=_address(kept))

    def backward(
        self, grad_x: Tensor, grad: Tensor, kept: Tensor, parameters: Sequence[Tensor], trains: bool
    ) -> Tensor:
        """Fill `grad_x` unless it is empty. Returns the parameters' gradients end to end, if `trains`."""
        count = self.program.parameter_count if trains else 0
        addresses = {"grad_y": grad.data_ptr(), "grad_x": _address(grad_x), "kept": kept.data_ptr()}
        return _total(self._launch(grad.shape[0], parameters, count, **addresses), count)

    def loss(self, x: Tensor, labels: Tensor, parameters: Sequence[Tensor], smoothing: float) -> Tensor:
        """The parameters' gradients end to end, then the loss. A block goes there and back while it is cached."""
        setting, count = array.array("f", [smoothing]), self.program.parameter_count + 1
        addresses = {"x": x.data_ptr(), "labels": labels.data_ptr(), "smoothing": setting.buffer_info()[0]}
        return _total(self._launch(x.shape[0], parameters, count, **addresses), count)

    def _launch(self, batch: int, parameters: Sequence[Tensor], count: int, **addresses: int) -> Tensor:
        """Returns a row for each share of the batch, which starts with its `count` sums."""
        program = self.program
        threads = min(threads_for(batch * program.macs), self.kept_shape(batch)[0])
        pointers = array.array("q", map(Tensor.data_ptr, parameters))
        sums = torch.empty(threads, whole_lines(count), dtype=torch.float32, device="cpu")
        self._kernel(
            threads,
            threads,
            program.scratch_size + (0 if addresses.get("kept") else program.kept_size),
            batch=batch,
            parameters=pointers.buffer_info()[0],
            sums=_address(sums),
            sums_size=whole_lines(count),
            **self._layout,
            **_ABSENT | addresses,
        )
        return sums


def _total(sums: Tensor, count: int) -> Tensor:
    """Faster than `sum(0)` for the few rows that there are."""
    rows = sums.unbind()
    return functools.reduce(Tensor.add_, rows)[:count] if rows else sums.new_zeros(count)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.numel() else 0
