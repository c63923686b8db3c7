"""How `auto` chooses on CUDA: the Triton kernel must match the reference, and then win a race."""

import contextlib
import contextvars
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cnnbench_layers.kernels.triton import stopwatch, uses_tf32
from cnnbench_layers.kernels.triton.views import VECTOR_BYTES, extent

KERNEL = "triton"
REMEMBERED = 4096
SIZES_PER_LAYER = 16  # kernels compile for each image size, which inputs of ever new sizes never repay
REFERENCE_ELEMENTS = 2**24  # of input or output at a time, since float64 takes up to four times the memory
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TF32_TOLERANCE = 4e-3

Runner = Callable[..., Tensor]
Operands = Sequence[Tensor | None]


class KernelFallbackWarning(UserWarning):
    """`auto` uses stock operators for a reason other than their speed."""


class Form(NamedTuple):
    """All that an implementation's code and speed can depend on in one operand."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    needs_gradient: bool


class Setting(NamedTuple):
    layer: Hashable
    weight_shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    tf32: bool
    deterministic: bool
    for_graph: bool


class Configuration(NamedTuple):
    setting: Setting
    image_size: tuple[int, ...]
    forms: tuple[Form | None, ...]


_choices: dict[Configuration, str] = {}
_announced: set[Hashable] = set()
_lock = threading.RLock()
_for_graph = contextvars.ContextVar("for_graph", default=False)


@contextlib.contextmanager
def choosing_for_graphs(enabled: bool = True) -> Iterator[None]:
    """Around a CUDA graph's warm-up and capture: `auto` then leaves launch overhead out of its race."""
    token = _for_graph.set(enabled)
    try:
        yield
    finally:
        _for_graph.reset(token)


def fastest(layer: Hashable, run: Runner, operands: Operands, stock_impls: Sequence[str]) -> str:
    """The implementation for `run(impl, x, weight, ...)`. Where no trial can be held, `stock_impls[0]`."""
    if torch.compiler.is_compiling():  # its tensors hold no data
        return stock_impls[0]
    x, weight = operands[:2]
    assert x is not None and weight is not None
    deterministic = torch.are_deterministic_algorithms_enabled()
    setting = Setting(layer, weight.shape, x.device, x.dtype, uses_tf32(x.dtype), deterministic, _for_graph.get())
    configuration = Configuration(setting, x.shape[2:], tuple(map(_form, operands)))
    if choice := _choices.get(configuration):
        return choice
    if x.numel() == 0 or stopwatch.capturing(x.device):
        return stock_impls[0]
    with _lock:
        if choice := _choices.get(configuration):
            return choice
        sizes = {known.image_size for known in _choices if known.setting == setting}
        if len(sizes) >= SIZES_PER_LAYER and configuration.image_size not in sizes:
            _announce(setting, f"was compiled for {len(sizes)} image sizes, and this is another")
            return stock_impls[0]
        with _isolated(x.device):
            choice, complaint = _hold_trial(setting, run, operands, configuration.forms, stock_impls)
        if len(_choices) >= REMEMBERED:
            del _choices[next(iter(_choices))]
        # A failure is remembered too: checkpointing must meet the same choice when it recomputes.
        _choices[configuration] = choice
        if complaint:
            _announce(setting, complaint)
        return choice


def _form(tensor: Tensor | None) -> Form | None:
    if tensor is None:
        return None
    misalignment = tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
    return Form(tensor.shape, tensor.stride(), misalignment, tensor.requires_grad and torch.is_grad_enabled())


def _announce(setting: Setting, complaint: str) -> None:
    if setting in _announced:
        return
    if len(_announced) >= REMEMBERED:
        _announced.clear()
    _announced.add(setting)
    warnings.warn(
        f"Using stock PyTorch operators for the {setting.dtype} layer with weight {tuple(setting.weight_shape)}: "
        f"its Triton kernel {complaint}. Pass impl='torch' to skip the trial.",
        KernelFallbackWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Keep the caller's modes out of the trial, and the trial out of the caller's counters and checkpoints."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        # Autograd's own thread for the device may be waiting for the lock.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _hold_trial(
    setting: Setting,
    run: Runner,
    operands: Operands,
    forms: Sequence[Form | None],
    stock_impls: Sequence[str],
) -> tuple[str, str | None]:
    """The choice, and why the kernel could not compete."""
    try:
        sample = Sample(run, operands, forms, stock_impls[0])
        complaint = sample.complaint(TF32_TOLERANCE if setting.tf32 else TOLERANCE[setting.dtype])
        if setting.deterministic:  # a seeded run must not depend on a clock
            return stock_impls[0] if complaint else KERNEL, complaint
        calls = {impl: functools.partial(sample.results, impl) for impl in stock_impls if sample.fits(impl)}
        if not complaint:
            calls[KERNEL] = functools.partial(sample.results, KERNEL)
        if not calls:
            return stock_impls[0], complaint
        return stopwatch.quickest(calls, setting.device, hide_launch=setting.for_graph), complaint
    except torch.OutOfMemoryError:
        return stock_impls[0], "could not be tried in the device memory that was free"
    except RuntimeError as error:  # cuDNN reports a lack of workspace this way
        return stock_impls[0], f"could not be tried, because of {_summary(error)}"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"  # a compiler's message ends with the cause


class Sample:
    """Random operands in the caller's layouts. The caller's own values may be zeros, which prove nothing."""

    def __init__(self, run: Runner, operands: Operands, forms: Sequence[Form | None], stock_impl: str) -> None:
        assert operands[0] is not None
        self.run = run
        self.generator = torch.Generator(operands[0].device).manual_seed(0)
        self.operands = [
            None if like is None or form is None else self._random(like, form, is_input=index == 0)
            for index, (like, form) in enumerate(zip(operands, forms, strict=True))
        ]
        with torch.no_grad():
            self.grad = run(stock_impl, *self.operands).normal_(generator=self.generator)

    def _random(self, like: Tensor, form: Form, is_input: bool) -> Tensor:
        spread = 1.0 if is_input else (len(like) / like.numel()) ** 0.5  # keeps outputs near 1
        storage = like.new_empty(extent(like) + form.misalignment).normal_(0, spread, generator=self.generator)
        return storage.as_strided(form.shape, form.strides, form.misalignment).requires_grad_(form.needs_gradient)

    def results(self, impl: str) -> list[Tensor]:
        return _output_and_gradients(self.run(impl, *self.operands), self.operands, self.grad)

    def fits(self, impl: str) -> bool:
        """Warms the implementation up."""
        try:
            self.results(impl)
        except RuntimeError:
            return False
        return True

    def complaint(self, tolerance: float) -> str | None:
        try:
            results = self.results(KERNEL)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers share no narrower type
            return f"raised {_summary(error)}"
        for actual, expected in self._beside_reference(results):
            if actual.shape != expected.shape:
                return f"gave shape {tuple(actual.shape)} where the reference has {tuple(expected.shape)}"
            difference = actual - expected
            # The norm catches a small error everywhere, the maximum a large one somewhere. NaN fails both.
            close = difference.norm() <= tolerance * expected.norm()
            if not (close and difference.abs().max() <= 2 * tolerance * expected.abs().max()):
                return f"differs from the reference by {(difference.norm() / expected.norm()).item():.2g} of its norm"
        return None

    def _beside_reference(self, results: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each result with its float64 reference, which is computed a few images at a time."""
        x, *parameters = self.operands
        assert x is not None
        parameters = [None if parameter is None else _precise(parameter) for parameter in parameters]
        batched = 1 + x.requires_grad  # the output and the input's gradient; the rest are sums over the batch
        totals = [torch.zeros_like(result, dtype=torch.float64) for result in results[batched:]]
        images = max(1, REFERENCE_ELEMENTS * len(x) // max(x.numel(), self.grad.numel()))
        for start in range(0, len(x), images):
            part = slice(start, start + images)
            operands = [_precise(x[part]), *parameters]
            expected = _output_and_gradients(self.run("reference", *operands), operands, self.grad[part].double())
            yield from ((result[part], truth) for result, truth in zip(results, expected[:batched], strict=False))
            totals = [total + term for total, term in zip(totals, expected[batched:], strict=True)]
        yield from zip(results[batched:], totals, strict=True)


def _precise(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def _output_and_gradients(y: Tensor, operands: Operands, grad: Tensor) -> list[Tensor]:
    wanted = [operand for operand in operands if operand is not None and operand.requires_grad]
    return [y.detach(), *(torch.autograd.grad(y, wanted, grad) if wanted else ())]
