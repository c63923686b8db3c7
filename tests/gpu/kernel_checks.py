"""Checks of the kernels against the float64 reference, for the interpreter and for a real card alike.

Run as `TRITON_INTERPRET=1 python kernel_checks.py` it prints each check's traceback, or null, as JSON.
"""

import contextlib
import copy
import functools
import json
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnnbench_layers import (
    CombConv2d,
    FusedSeparableConv2d,
    SpatialSeparableConv2d,
    UnsupportedCall,
    separable_ops,
    trial,
)
from cnnbench_layers.comb import run as run_comb
from cnnbench_layers.kernels.triton import tiles, uses_tf32, views
from cnnbench_layers.layout import result_format

GUARD = 4096
Comb = functools.partial(functools.partial, CombConv2d, impl="triton")
Separable = functools.partial(functools.partial, SpatialSeparableConv2d, impl="triton")
FusedSeparable = functools.partial(functools.partial, FusedSeparableConv2d, impl="triton")


class Case(NamedTuple):
    build: Callable[[], Any]
    size: tuple[int, int, int] = (2, 5, 7)  # batch, height, width
    layout: str = "contiguous"
    dtype: torch.dtype = torch.float32
    rank: int = 0  # of the tile in its list; only the interpreter, which cannot tune, is told


CASES = {
    "plain": Case(Comb(5, 7, 3, padding=1)),
    "even-width": Case(Comb(4, 6, 3, padding=1, phase=1), (3, 5, 6), "last"),
    "several-tiles": Case(Comb(70, 134, (1, 2)), (3, 9, 8), "last"),
    "merged-in-pieces": Case(Comb(8, 264, 1), (1, 3, 3), "last"),
    "several-shares": Case(Comb(2, 3, 2), (3, 15, 14), "sliced"),
    **{
        f"half-tile-{rank}": Case(Comb(8, 16, 3, padding=1), (3, 7, 9), "last", torch.float16, rank)
        for rank in range(len(tiles.PRODUCT.tuned))
    },
    "strided": Case(Comb(3, 4, 3, (2, 3), 2, uniform="mean"), (1, 8, 10), "sliced"),
    "stride-beyond-kernel": Case(Comb(2, 2, (1, 2), 3, bias=False), (1, 7, 5)),
    "dilated-same": Case(Comb(3, 5, (4, 2), padding="same", dilation=(1, 3)), layout="expanded"),
    "odd-groups": Case(Comb(6, 9, 3, padding=1, groups=3, phase=1), layout="last"),
    "one-output-a-group": Case(Comb(4, 2, 2, groups=2)),
    "one-pixel": Case(Comb(3, 3, 3, padding=1, phase=1), (2, 1, 1)),
    "padding-beyond-kernel": Case(Comb(2, 3, 1, padding=(2, 1)), (1, 2, 1)),
    **{
        f"plain-mask-dilation-{down}{across}": Case(
            Comb(4, 6, (3, 4), 1, 3, (down, across), 2, interleave=False, phase=down % 2), (1, 6, 5)
        )
        for down in (1, 2)
        for across in (1, 2)
    },
    "plain-mask-strided": Case(Comb(3, 5, 5, 2, 2, interleave=False), (1, 7, 8), "last"),
    "depthwise": Case(Comb(5, 5, 3, padding=1, groups=5)),
    "depthwise-last": Case(Comb(67, 67, 3, padding=1, groups=67, phase=1), (2, 5, 6), "last", torch.float16),
    "depthwise-multiplier": Case(Comb(2, 6, (2, 3), (2, 3), 1, (3, 2), 2), (2, 9, 8), "sliced"),
    "depthwise-plain-mask": Case(Comb(3, 3, 4, 2, 2, groups=3, bias=False, interleave=False), layout="last"),
    "one-input-channel": Case(Comb(1, 6, 2, padding="same"), (2, 23, 25), "expanded"),
    "empty": Case(Comb(3, 4, 3), (0, 5, 5)),
    "separable-hv": Case(Separable(3, 5, 3, padding=1), (3, 9, 7)),
    "separable-vh": Case(Separable(6, 9, (2, 4), padding="same", groups=3, order="vh"), (2, 9, 8), "last"),
    "separable-strided": Case(Separable(2, 35, 3, stride=(3, 2), dilation=2, bias=False), (3, 14, 13), "sliced"),
    "separable-one-tap": Case(Separable(2, 2, 1, stride=2, order="vh"), (2, 13, 15)),
    "separable-empty": Case(Separable(3, 4, 3), (0, 5, 5)),
    "fused-separable-hv": Case(FusedSeparable(1, 6, 5), (2, 17, 15), "expanded"),
    **{
        f"fused-separable-tile-{rank}": Case(
            FusedSeparable(8, 72, 3, padding=1, order="vh"), (3, 9, 11), "last", torch.float16, rank
        )
        for rank in range(len(tiles.STRIP.tuned))
    },
}


def tf32_allowed(allowed: bool) -> contextlib.AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed)


def guarded(values: Tensor, layout: str) -> Tensor:
    """A copy with NaN around it, and between its elements if it is sliced."""
    if values.dim() == 4 and layout == "expanded":
        return guarded(values[..., :1], "contiguous").expand(values.shape)
    last = values.dim() == 4 and layout == "last"
    strides = torch.empty_like(values, memory_format=torch.channels_last if last else torch.contiguous_format).stride()
    step = 2 if layout == "sliced" else 1
    storage = values.new_full((step * values.numel() + 2 * GUARD,), torch.nan)
    return storage.as_strided(values.shape, [step * stride for stride in strides], GUARD).copy_(values)


@contextlib.contextmanager
def guarded_launches(rank: int) -> Iterator[list[str]]:
    """Move every tensor of every launch, scratch included, between NaNs that must survive."""
    from cnnbench_layers.kernels.triton.launch import Launch

    run, launched = Launch.run, []

    def run_guarded(launch: Launch, choices: tiles.Tiles) -> None:
        present = {index: tensor for index, tensor in enumerate(launch.tensors) if tensor is not None}
        spans = {index: t.detach().as_strided((views.extent(t),), (1,)) for index, t in present.items()}
        copies = {index: guarded(span, "contiguous") for index, span in spans.items()}
        moved = launch._replace(tensors=[copies.get(index) for index in range(len(launch.tensors))])
        run(moved, choices if launch.tensors[0].is_cuda else choices[min(rank, len(choices) - 1) :])
        for index, span in spans.items():
            storage = copies[index].as_strided((len(span) + 2 * GUARD,), (1,), 0)
            assert storage[:GUARD].isnan().all() and storage[-GUARD:].isnan().all(), "a write out of bounds"
            span.data.copy_(copies[index])
        launched.append(launch.kernel.__name__)

    def poisoned(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: allocate(*args, **kwargs).fill_(torch.nan)

    with (
        mock.patch.object(Launch, "run", run_guarded),
        mock.patch.object(torch, "empty", poisoned(torch.empty)),
        mock.patch.object(torch, "empty_like", poisoned(torch.empty_like)),
        mock.patch.object(Tensor, "new_empty", poisoned(Tensor.new_empty)),
    ):
        yield launched


def assert_matches(actual: Tensor, expected: Tensor) -> None:
    rounds = actual.is_cuda and uses_tf32(actual.dtype)  # the interpreter does not emulate TF32
    largest = expected.abs().max().item() if expected.numel() else 0
    tolerance = largest * (trial.TF32_TOLERANCE if rounds else trial.TOLERANCE[actual.dtype])
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def as_reference(layer: Any) -> nn.Module:
    twin = copy.deepcopy(layer).double()
    twin.impl = "reference"
    return twin


def check_case(case: Case, device: str) -> None:
    torch.manual_seed(0)
    layer = case.build().to(device, case.dtype)
    twin = as_reference(layer)
    for parameter in layer.parameters():
        parameter.data = guarded(parameter.data, "contiguous" if case.layout == "expanded" else case.layout)
    batch, height, width = case.size
    values = torch.randn(batch, layer.in_channels, height, width, device=device, dtype=case.dtype)
    x = guarded(values, case.layout).requires_grad_()
    precise = x.detach().double().requires_grad_()
    expected = twin(precise)
    grad = guarded(torch.randn_like(expected, dtype=case.dtype), case.layout)

    assert layer.implementation(x) == "triton"
    with guarded_launches(case.rank) as launched:
        y = layer(x)
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    assert bool(launched) == (batch > 0)
    assert_matches(y, expected)
    assert y.is_contiguous(memory_format=result_format(x, next(layer.parameters())))
    truths = torch.autograd.grad(expected, [precise, *twin.parameters()], grad.double())
    for gradient, truth in zip(gradients, truths, strict=True):
        assert_matches(gradient, truth)


def check_wide_offsets(device: str) -> None:
    with mock.patch.object(views, "INT32_REACH", 0):
        for name in ("odd-groups", "depthwise", "separable-vh"):
            check_case(CASES[name], device)


def check_strict_float32(device: str) -> None:
    with tf32_allowed(False):
        for name in ("plain", "several-shares", "merged-in-pieces", "separable-hv"):
            check_case(CASES[name], device)


def check_each_gradient_alone(device: str) -> None:
    for build in (Comb(2, 3, 2), Comb(2, 2, 2, groups=2), Separable(2, 3, 2)):
        layer = build().to(device)
        x = torch.randn(1, 2, 3, 3, device=device, requires_grad=True)
        operands = [x, *layer.parameters()]
        together = torch.autograd.grad(layer(x).sum(), operands)
        for operand, expected in zip(operands, together, strict=True):
            for other in operands:
                other.requires_grad_(other is operand)
            torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), operand)[0], expected)


def check_operators_agree_with_their_fakes(device: str) -> None:
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    for layer in (Comb(2, 4, 2)().to(device), Comb(2, 2, 2, groups=2)().to(device)):
        x = guarded(torch.randn(1, 2, 3, 4, device=device), "last")
        spec = (layer.spec.flatten(), "triton")
        torch.library.opcheck(torch.ops.cnnbench.comb_conv2d, (*layer.operands(x), *spec), test_utils=tests)
        arguments = (layer(x).detach(), x, layer.weight.detach(), *spec, [True] * 3)
        torch.library.opcheck(torch.ops.cnnbench.comb_conv2d_backward, arguments, test_utils=tests[:2])
    separable = Separable(2, 3, 2)().to(device)
    arguments = (*separable.operands(x), [*separable.axes[0], *separable.axes[1]], "hv")
    torch.library.opcheck(separable_ops.separable_conv2d, arguments, test_utils=tests)


def check_whole_graph_compilation(device: str) -> None:
    model = nn.Sequential(Comb(2, 3, 2)(), Separable(3, 2, 2, padding="same")()).to(device)
    x = torch.randn(1, 2, 4, 4, device=device, requires_grad=True)
    outputs = [call(x) for call in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)]
    compiled, eager = ((y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])) for y in outputs)
    torch.testing.assert_close(compiled, eager)


def check_second_derivatives(device: str) -> None:
    for build in (Comb(2, 3, 2), Separable(2, 3, 2)):
        layer, results = build().to(device), []
        x = torch.randn(1, 2, 3, 3, device=device, requires_grad=True)
        for module, source in ((layer, x), (as_reference(layer), x.double())):
            (slope,) = torch.autograd.grad(module(source).square().sum(), source, create_graph=True)
            results.append(torch.autograd.grad(slope.square().sum(), list(module.parameters())))
        for actual, expected in zip(*results, strict=True):
            assert_matches(actual, expected)


def check_separable_flops_include_halos(device: str) -> None:
    with FlopCounterMode(display=False) as counter:
        Separable(4, 8, 3, padding=1)().to(device)(torch.randn(1, 4, 16, 16, device=device))
    between, recomputed = 18 * 16, 2 * 2  # three strips, so two overlaps of two pixels
    assert counter.get_total_flops() == 2 * ((between + recomputed) * 8 * 4 * 3 + 16 * 16 * 8 * 3)


def check_kernels_pass_their_trial(device: str) -> None:
    x = torch.randn(2, 4, 5, 5, device=device, dtype=torch.float16, requires_grad=True)
    comb, separable = (build().to(device, x.dtype) for build in (Comb(4, 6, 3), Separable(4, 6, 3)))
    runners = (functools.partial(run_comb, spec=comb.spec), separable._run)
    with (
        warnings.catch_warnings(action="error", category=trial.KernelFallbackWarning),
        mock.patch.object(trial.stopwatch, "quickest", lambda calls, *_, **__: list(calls)[-1]),
        mock.patch.dict(trial._choices),
    ):
        for layer, run in zip((comb, separable), runners, strict=True):
            assert trial.fastest(type(layer), run, layer.operands(x), ("torch",)) == "triton"


CHECKS: dict[str, Callable[[str], None]] = {
    **{name: functools.partial(check_case, case) for name, case in CASES.items()},
    "wide-offsets": check_wide_offsets,
    "strict-float32": check_strict_float32,
    "each-gradient-alone": check_each_gradient_alone,
    "fakes": check_operators_agree_with_their_fakes,
    "compilation": check_whole_graph_compilation,
    "second-derivatives": check_second_derivatives,
    "separable-flops": check_separable_flops_include_halos,
    "trial": check_kernels_pass_their_trial,
}


def check_bfloat16_is_refused_by_the_interpreter(device: str) -> None:
    for build in (Comb(2, 2, 1), Separable(2, 2, 1)):
        with pytest.raises(UnsupportedCall, match="no bfloat16"):
            build().bfloat16()(torch.ones(1, 2, 2, 2, dtype=torch.bfloat16))


INTERPRETER_CHECKS = CHECKS | {"bfloat16-refused": check_bfloat16_is_refused_by_the_interpreter}


def failure(check: Callable[[str], None]) -> str | None:
    try:
        check("cpu")
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({name: failure(check) for name, check in INTERPRETER_CHECKS.items()}))
