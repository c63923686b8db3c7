"""Every family of CPU kernels against the reference, with each tensor beside a page that must not be touched.

A stray access ends the process, so tests run this file on its own, once for each instruction set.
"""

import ctypes
import itertools
import mmap
import sys
from contextlib import ExitStack
from unittest import mock

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cnnbench_layers import CombConv2d, FusedConvPool2d, SpatialSeparableConv2d, eager
from cnnbench_layers.kernels.numba import convolution, separable, target
from cnnbench_layers.kernels.numba.wide.strips import strips_plan
from comb_checks import assert_matches_reference, comb_calls

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_at_end = itertools.cycle([True, True, False, True, False])


def fenced(tensor):
    """A copy that starts or ends at a page which cannot be read or written."""
    if tensor.dtype != torch.float32 or not tensor.numel():
        return tensor
    page = mmap.PAGESIZE
    size = -(-tensor.nbytes // page) * page
    memory = mmap.mmap(-1, size + 2 * page)
    offset = page + (size - tensor.nbytes) * next(_at_end)
    flat = torch.frombuffer(memory, dtype=torch.float32, count=tensor.numel(), offset=offset)
    assert not any(_mprotect(flat.data_ptr() - offset + start, page, 0) for start in (0, page + size))
    return torch.tensor([]).set_(flat.untyped_storage(), 0, tensor.shape, tensor.stride()).copy_(tensor.detach())


def check(module, shape, layouts):
    module.to(memory_format=layouts[1])
    for parameter in module.parameters():
        parameter.data = fenced(parameter)
    x = fenced(torch.randn(shape).contiguous(memory_format=layouts[0]))
    with ExitStack() as stack:
        for name in ("empty", "empty_like", "empty_strided", "randn"):
            stack.enter_context(mock.patch.object(torch, name, _fencing(getattr(torch, name))))
        eager.prepared.cache_clear()  # it may hold another family's launches
        for _ in ("recorded", "replayed"):
            assert_matches_reference(module, x, layouts[2])


def _fencing(make):
    return lambda *arguments, **options: fenced(make(*arguments, **options))


@settings(max_examples=int(sys.argv[2]), derandomize=True, deadline=None, database=None)
@given(call=comb_calls(), kind=st.sampled_from(["comb", "comb", "fused", "hv", "vh"]))
def check_family(family, call, kind):
    options, shape, layouts = call
    if family is convolution.depthwise:
        channels = options["in_channels"]
        options |= {"out_channels": channels, "groups": channels}
    plain = {name: value for name, value in options.items() if name not in ("interleave", "phase", "uniform")}
    if kind == "comb":
        module = CombConv2d(**options, impl="numba")
    elif kind == "fused":
        module = FusedConvPool2d(**{k: v for k, v in plain.items() if k not in ("stride", "dilation")}, impl="numba")
        assume(all(axis.output(size) > 0 for axis, size in zip(module.axes, shape[2:], strict=True)))
    else:
        module = SpatialSeparableConv2d(**plain, order=kind, impl="numba")

    def in_one_kernel(first, second, along, batch, planar, keep, threads):
        fuses = {convolution.wide: strips_plan(first, second, along, batch, True, threads), convolution.thin: not keep}
        return family if fuses.get(family) else None

    with (
        mock.patch.object(convolution, "family_for", lambda *_: family),
        mock.patch.object(separable, "family_for", in_one_kernel),
    ):
        check(module, shape, layouts)


if __name__ == "__main__":
    assert target.UNIT.name == sys.argv[1], target.UNIT
    for each in convolution.FAMILIES:
        check_family(each)
