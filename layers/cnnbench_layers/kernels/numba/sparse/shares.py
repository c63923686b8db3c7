"""Gives a thread the same share of the batch in every launch, so that its maps stay in its own cache."""

import array
import ctypes
from typing import Any

import torch
from llvmlite import ir

from cnnbench_layers.kernels.numba.threads import inlined
from cnnbench_layers.kernels.numba.vector import I32, I64, Int, Ints, at, instruction

_thread_number = getattr(ctypes.CDLL(torch._C.__file__), "omp_get_thread_num", None)
_THREAD_NUMBER_ADDRESS = 0 if _thread_number is None else ctypes.cast(_thread_number, ctypes.c_void_p).value


def unclaimed(shares: int) -> "array.array[int]":
    """What `claim` works on: the address of OpenMP's thread number function, then a flag per share."""
    return array.array("q", [_THREAD_NUMBER_ADDRESS or 0] + [0] * shares)


@instruction(Int(Int))
def _call(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.sext(builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), []), I64)


@instruction(Int(Ints))
def _test_and_set(builder: ir.IRBuilder, flag: Any) -> Any:
    return builder.atomic_rmw("xchg", flag, I64(1), "monotonic")


@inlined
def claim(claims: Any, shares: int) -> int:
    """This thread's own share, or else the next free one. To be called once for each share."""
    index = _call(claims[0]) % shares if claims[0] else 0
    while _test_and_set(at(claims, 1 + index)):
        index = (index + 1) % shares
    return index
