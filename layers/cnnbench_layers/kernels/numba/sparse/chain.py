"""Runs a chain over a batch: one launch in each direction, a block of images at a time."""

import array
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import types
from torch import Tensor

from cnnbench_layers import wiring
from cnnbench_layers.kernels.numba.copying import clear, copy_box, share
from cnnbench_layers.kernels.numba.sparse.program import Program
from cnnbench_layers.kernels.numba.sparse.shares import claim, unclaimed
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import Body, Kernel, inlined, threads_for, whole_lines
from cnnbench_layers.kernels.numba.vector import Floats, Int, Ints, at, floats, instruction, ints

_run_block: Any = None  # each chain's copy of a kernel finds its own code under this name


@inlined
def _to_block(block: Any, rows: Any, first: int, batch: int, width: int) -> None:
    count = min(LANES, batch - first)
    if count < LANES:  # idle lanes must add nothing to the gradients
        clear(block, width * LANES)
    copy_box(block, at(rows, first * width), (1, 0, 0), (width, LANES, 1), (count, 1, width))


@inlined
def _from_block(rows: Any, block: Any, first: int, batch: int, width: int) -> None:
    count = min(LANES, batch - first)
    copy_box(at(rows, first * width), block, (1, 0, 0), (count, width, 1), (width, 1, LANES))


def _forward(job: Any, item: int, scratch: int) -> None:
    start, stop = share(job.blocks, claim(ints(job.claims), job.items), job.items)
    for block in range(start, stop):
        kept = at(floats(job.kept), block * job.kept_size) if job.kept else at(floats(scratch), job.own_kept)
        _to_block(kept, floats(job.x), block * LANES, job.batch, job.inputs)
        _run_block(kept, floats(scratch), ints(job.parameters))
        _from_block(floats(job.y), at(kept, job.last), block * LANES, job.batch, job.outputs)


def _backward(job: Any, item: int, scratch: int) -> None:
    """An item is a fixed share of the blocks with sums of its own, so timing cannot change the rounding."""
    item = claim(ints(job.claims), job.items)
    gradients = at(floats(job.gradients), item * job.gradients_size)
    clear(gradients, job.gradients_size)
    start, stop = share(job.blocks, item, job.items)
    for block in range(stop - 1, start - 1, -1):  # the latest blocks are the likeliest to be cached
        first, kept = block * LANES, at(floats(job.kept), block * job.kept_size)
        _to_block(at(floats(scratch), job.last), floats(job.y), first, job.batch, job.outputs)
        _run_block(kept, floats(scratch), ints(job.parameters), gradients, job.x)
        if job.x:
            _from_block(floats(job.x), floats(scratch), first, job.batch, job.inputs)


def _specialise(body: Body, chain: str, code: Any, fields: str) -> Kernel:
    """Numba's disk cache tells functions apart by name, and needs them free of closures."""
    meaning = chain.encode() + Path(wiring.__file__).read_bytes()  # the cache's folder does not cover that file
    name = f"{body.__name__}_{hashlib.sha256(meaning).hexdigest()[:16]}"
    copy = FunctionType(body.__code__, {**body.__globals__, "_run_block": code}, name)
    copy.__qualname__ = name
    return Kernel(copy, f"x y claims batch blocks inputs outputs parameters kept kept_size last {fields}")


class Launcher:
    """Takes contiguous float32 tensors whose shapes fit the chain."""

    def __init__(self, chain: str) -> None:
        program = self.program = Program(chain)
        forward = instruction(types.void(Floats, Floats, Ints))(lambda *values: program.forward(*values))
        backward = instruction(types.void(Floats, Floats, Ints, Floats, Int))(lambda *values: program.backward(*values))
        self._forward = _specialise(_forward, chain, forward, "own_kept")
        self._backward = _specialise(_backward, chain, backward, "gradients gradients_size")

    def kept_shape(self, batch: int) -> tuple[int, int]:
        return (batch + LANES - 1) // LANES, self.program.kept_size

    def forward(self, y: Tensor, kept: Tensor, x: Tensor, parameters: Sequence[Tensor]) -> None:
        """Fill `y`, and `kept` unless it is empty; then the memory used does not grow with the batch."""
        program, batch, keeps = self.program, x.shape[0], kept.numel() > 0
        addresses = _addresses(parameters)
        threads = self._threads(batch)
        claims = unclaimed(threads)
        self._forward(
            threads,
            threads,
            program.scratch_size + (0 if keeps else program.kept_size),
            x=x.data_ptr(),
            y=y.data_ptr(),
            kept=kept.data_ptr() if keeps else 0,
            own_kept=program.scratch_size,
            last=program.kept_at[len(program.passes)],
            **self._shared_fields(batch, addresses, claims),
        )

    def backward(
        self, grad_x: Tensor | None, grad: Tensor, kept: Tensor, parameters: Sequence[Tensor], trains: bool
    ) -> Tensor:
        """Fill `grad_x`. Returns the parameters' gradients end to end, or nothing unless `trains`."""
        program, batch = self.program, grad.shape[0]
        addresses, count = _addresses(parameters), program.parameter_count if trains else 0
        threads = self._threads(batch)
        claims = unclaimed(threads)
        shares = grad.new_empty(threads, whole_lines(count))
        self._backward(
            threads,
            threads,
            program.scratch_size,
            x=0 if grad_x is None else grad_x.data_ptr(),
            y=grad.data_ptr(),
            kept=kept.data_ptr(),
            last=program.slots[-1],
            gradients=shares.data_ptr() if count else 0,
            gradients_size=shares.shape[1],
            **self._shared_fields(batch, addresses, claims),
        )
        # Faster than `sum(0)` for the few rows that there are.
        return functools.reduce(Tensor.add_, shares.unbind())[:count] if threads else grad.new_zeros(count)

    def _threads(self, batch: int) -> int:
        return min(threads_for(batch * self.program.macs), self.kept_shape(batch)[0])

    def _shared_fields(self, batch: int, addresses: "array.array[int]", claims: "array.array[int]") -> dict[str, int]:
        return {
            "batch": batch,
            "claims": claims.buffer_info()[0],
            "blocks": self.kept_shape(batch)[0],
            "inputs": self.program.input_size,
            "outputs": self.program.output_size,
            "kept_size": self.program.kept_size,
            "parameters": addresses.buffer_info()[0],
        }


def _addresses(tensors: Sequence[Tensor]) -> "array.array[int]":
    return array.array("q", [tensor.data_ptr() for tensor in tensors])
