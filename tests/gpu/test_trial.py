"""`auto`'s trial, on the CPU with a pretend kernel and a pretend clock."""

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cnnbench_layers import trial
from cnnbench_layers.kernels.triton import stopwatch
from gpu.kernel_checks import tf32_allowed


class Layer:
    """A convolution whose "triton" implementation is the right answer passed through `fault`."""

    def __init__(self) -> None:
        self.weight = torch.randn(4, 3, 3, 3, requires_grad=True)
        self.fault: Callable[[Tensor], Tensor] = lambda y: y
        self.costs = {"reference": 3.0, "torch": 2.0, "triton": 1.0}
        self.too_large: set[str] = set()
        self.calls: Counter[str] = Counter()
        self.latest = ""

    def run(self, impl: str, x: Tensor, weight: Tensor, bias: None) -> Tensor:
        self.calls[impl] += 1
        self.latest = impl
        if impl in self.too_large:
            raise torch.OutOfMemoryError("CUDA out of memory")
        y = F.conv2d(x, weight, bias)
        return self.fault(y) if impl == "triton" else y

    def choose(self, x: Tensor) -> str:
        return trial.fastest("layer", self.run, (x, self.weight, None), ("reference", "torch"))

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(self.choose(x), x, self.weight, None)


@pytest.fixture
def layer(monkeypatch: pytest.MonkeyPatch) -> Iterator[Layer]:
    layer = Layer()

    def milliseconds(call: Callable[[], object], device: torch.device, hide_launch: bool) -> float:
        call()
        return layer.costs[layer.latest]

    monkeypatch.setattr(stopwatch, "milliseconds", milliseconds)
    monkeypatch.setattr(trial, "_choices", {})
    monkeypatch.setattr(trial, "_announced", set())
    with warnings.catch_warnings(action="error", category=trial.KernelFallbackWarning):
        yield layer


@pytest.fixture
def x() -> Tensor:
    return torch.randn(3, 3, 6, 7, requires_grad=True)


def wrong_gradient(y: Tensor) -> Tensor:
    return 2 * y - y.detach()


def one_element(value: float) -> Callable[[Tensor], Tensor]:
    def spoil(y: Tensor) -> Tensor:
        y[-1, -1, -1, -1] = value
        return y

    return spoil


def crash(y: Tensor) -> Tensor:
    raise ValueError("no C compiler")


@pytest.mark.parametrize("winner", ["reference", "torch", "triton"])
def test_the_fastest_wins_without_a_warning(layer: Layer, x: Tensor, winner: str) -> None:
    layer.costs[winner] = 0.5
    assert layer.choose(x) == winner


def test_a_configuration_is_tried_once(layer: Layer, x: Tensor) -> None:
    layer.choose(x)
    layer.calls.clear()
    assert layer.choose(torch.zeros_like(x, requires_grad=True)) == "triton"
    assert not layer.calls


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:2],
        lambda x: x.detach(),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:1].expand_as(x),
        lambda x: F.pad(x.flatten(), (1, 0))[1:].view_as(x),
    ],
    ids=["batch", "gradients", "layout", "expanded", "alignment"],
)
def test_another_configuration_is_tried_in_its_own_layout(
    layer: Layer, x: Tensor, change: Callable[[Tensor], Tensor]
) -> None:
    layer.choose(x)
    other, run, seen = change(x), layer.run, set()

    def watch(impl: str, x: Tensor, *parameters: Tensor | None) -> Tensor:
        if impl == "triton":
            seen.add(trial._form(x))
        return run(impl, x, *parameters)

    layer.run = watch
    assert layer.choose(other) == "triton"
    assert seen == {trial._form(other)}


def test_the_tf32_setting_is_part_of_the_configuration(layer: Layer, x: Tensor) -> None:
    layer.fault = lambda y: y * 1.001
    with tf32_allowed(True):
        assert layer.choose(x) == "triton"
    with tf32_allowed(False), pytest.warns(trial.KernelFallbackWarning):
        assert layer.choose(x) == "torch"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: y * 1.02, "differs from the reference by 0.02"),
        (one_element(9.0), "differs"),
        (one_element(torch.nan), "differs"),
        (wrong_gradient, "differs"),
        (crash, "ValueError: no C compiler"),
    ],
)
def test_a_faulty_kernel_yields_to_the_faster_stock_form_and_warns_once(
    layer: Layer, x: Tensor, fault: Callable[[Tensor], Tensor], message: str
) -> None:
    layer.fault = fault
    with pytest.warns(trial.KernelFallbackWarning, match=message):
        assert layer.choose(torch.zeros_like(x)) == "torch"
    assert layer.choose(x) == "torch"


def test_a_result_of_the_wrong_shape_is_not_broadcast(layer: Layer, x: Tensor) -> None:
    layer.fault = lambda y: y[:, :1]
    with torch.no_grad(), pytest.warns(trial.KernelFallbackWarning, match="gave shape"):
        assert layer.choose(x) == "torch"


def test_gradients_are_checked_when_they_are_first_needed(layer: Layer, x: Tensor) -> None:
    layer.fault = wrong_gradient
    with torch.no_grad():
        assert layer.choose(x) == "triton"
    with pytest.warns(trial.KernelFallbackWarning):
        assert layer.choose(x) == "torch"


def test_a_large_batch_is_checked_in_pieces_to_its_end(
    layer: Layer, x: Tensor, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(trial, "REFERENCE_ELEMENTS", 1)
    assert layer.choose(x) == "triton"
    layer.fault = one_element(9.0)
    with torch.no_grad(), pytest.warns(trial.KernelFallbackWarning):
        assert layer.choose(x) == "torch"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_reach_the_trial(layer: Layer, mode: Callable) -> None:
    dtypes = set()
    layer.fault = lambda y: dtypes.add(y.dtype) or y
    with mode():
        assert layer.choose(torch.randn(2, 3, 5, 5)) == "triton"
    assert dtypes == {torch.float32}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_use_inside_a_checkpoint(layer: Layer, x: Tensor, reentrant: bool) -> None:
    checkpoint(lambda x: layer(x.sin()).cos(), x, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(F.conv2d(x.sin(), layer.weight).cos().sum(), (x, layer.weight))
    torch.testing.assert_close((x.grad, layer.weight.grad), expected)
    assert layer.latest == "triton"


def test_the_trial_leaves_no_trace(layer: Layer, x: Tensor) -> None:
    hooked: list[Tensor] = []
    for tensor in (x, layer.weight):
        tensor.register_hook(hooked.append)
    state, weight = torch.get_rng_state(), layer.weight.detach().clone()
    with FlopCounterMode(display=False) as counter:
        assert layer.choose(x) == "triton"
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(layer.weight, weight)
    assert (x.grad, layer.weight.grad, hooked, counter.get_total_flops()) == (None, None, [], 0)


@pytest.mark.parametrize("impl", ["triton", "reference"])
def test_running_out_of_memory_in_the_check_is_no_crash(layer: Layer, x: Tensor, impl: str) -> None:
    layer.too_large = {impl}
    with pytest.warns(trial.KernelFallbackWarning, match="memory"):
        assert layer.choose(x) == "reference"
    layer.too_large = set()
    assert layer.choose(x) == "reference"


def test_a_reference_that_cannot_run_proves_nothing(layer: Layer, x: Tensor) -> None:
    def run(impl: str, x: Tensor, *parameters: Tensor | None) -> Tensor:
        if x.dtype == torch.float64:
            raise RuntimeError("no engine")
        return F.conv2d(x, *parameters)

    layer.run = run
    with pytest.warns(trial.KernelFallbackWarning, match="no engine"):
        assert layer.choose(x) == "reference"


def test_a_rival_that_runs_out_of_memory_loses(layer: Layer, x: Tensor) -> None:
    layer.too_large, layer.costs["torch"] = {"torch"}, 0.1
    assert layer.choose(x) == "triton"


def test_graph_capture_uses_an_earlier_choice_or_the_stock_form(
    layer: Layer, x: Tensor, monkeypatch: pytest.MonkeyPatch
) -> None:
    layer.choose(x)
    layer.calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(stopwatch, "capturing", lambda device: True)
        assert (layer.choose(x), layer.choose(x[:1])) == ("triton", "reference")
    assert not layer.calls
    assert layer.choose(x[:1]) == "triton"


def test_an_empty_batch_needs_no_trial(layer: Layer, x: Tensor) -> None:
    assert layer.choose(x[:0]) == "reference"
    assert not layer.calls


def test_no_clock_decides_in_deterministic_mode(layer: Layer, x: Tensor, monkeypatch: pytest.MonkeyPatch) -> None:
    layer.costs["triton"] = 9.0
    assert layer.choose(x) == "torch"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert layer.choose(x) == "triton"


def test_a_whole_graph_compiles_with_the_stock_form(layer: Layer, x: Tensor) -> None:
    def call(x: Tensor) -> Tensor:
        return x + 1 if layer.choose(x) == "reference" else x

    assert torch.equal(torch.compile(call, fullgraph=True, backend="eager")(x), x + 1)


def test_threads_share_one_trial(layer: Layer, x: Tensor) -> None:
    threads, barrier = set(), threading.Barrier(4)

    def slow(y: Tensor) -> Tensor:
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return y

    def choose(_: int) -> str:
        barrier.wait()
        return layer.choose(x)

    layer.fault = slow
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(choose, range(4))) == ["triton"] * 4
    assert len(threads) == 1


def test_the_oldest_choice_is_forgotten(layer: Layer, x: Tensor, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(trial, "REMEMBERED", 2)
    for batch in (1, 2, 3):
        layer.choose(x[:batch])
    assert [known.forms[0].shape[0] for known in trial._choices] == [2, 3]


def test_ever_new_image_sizes_stop_compiling(layer: Layer, x: Tensor, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(trial, "SIZES_PER_LAYER", 2)
    assert [layer.choose(x[..., :width]) for width in (3, 4)] == ["triton"] * 2
    with pytest.warns(trial.KernelFallbackWarning, match="2 image sizes"):
        assert layer.choose(x[..., :5]) == "reference"
    assert (layer.choose(x[..., :6]), layer.choose(x[:1, ..., :4])) == ("reference", "triton")
