"""What only a real GPU can show."""

import warnings
from collections.abc import Iterator

import pytest
import torch

from cnnbench_layers import CombConv2d, SpatialSeparableConv2d, trial
from gpu.kernel_checks import (
    CHECKS,
    Case,
    Comb,
    FusedSeparable,
    Separable,
    as_reference,
    assert_matches,
    check_case,
    tf32_allowed,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton_installed")]

KINDS = [CombConv2d, SpatialSeparableConv2d]
LARGE = {
    "comb": Comb(256, 256, 3, padding=1),
    "depthwise": Comb(128, 128, 3, padding=1, groups=128),
    "separable": Separable(128, 128, 3, padding=1),
    "fused-separable": FusedSeparable(64, 64, 5, padding=2),
}


@pytest.fixture(autouse=True)
def no_fallback() -> Iterator[None]:
    with warnings.catch_warnings(action="error", category=trial.KernelFallbackWarning):
        yield


@pytest.mark.parametrize("name", CHECKS)
def test_the_interpreters_checks(name: str) -> None:
    with tf32_allowed(False):
        CHECKS[name]("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", LARGE)
def test_tuned_tiles_on_tensor_cores(name: str, dtype: torch.dtype) -> None:
    with tf32_allowed(True):
        check_case(Case(LARGE[name], (8, 17, 16), "last", dtype), "cuda")


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_only_when_torch_allows_it(allowed: bool) -> None:
    layer = CombConv2d(64, 64, 1, bias=False, impl="triton", device="cuda")
    layer.weight.data = torch.eye(64, device="cuda").view(64, 64, 1, 1)
    with tf32_allowed(allowed):
        y = layer(torch.full((1, 64, 16, 16), 1 + 2**-12, device="cuda"))
    assert y[0, 0, 0, 0].item() == (1 if allowed else 1 + 2**-12)


@pytest.mark.parametrize("impl", ["auto", "triton"])
@pytest.mark.parametrize("kind", KINDS)
def test_graph_replay_after_warm_up(kind: type, impl: str) -> None:
    layer = kind(64, 64, 3, padding=1, impl=impl, device="cuda")
    x = torch.randn(4, 64, 16, 16, device="cuda", requires_grad=True)

    def step() -> tuple[torch.Tensor, ...]:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        replayed = step()
    x.data.normal_()
    graph.replay()
    for actual, expected in zip(replayed, step(), strict=True):
        assert_matches(actual, expected.double())


@pytest.mark.parametrize("kind", KINDS)
def test_auto_under_autocast_and_in_a_whole_graph(kind: type) -> None:
    layer = kind(64, 64, 3, padding=1, device="cuda")
    x = torch.randn(4, 64, 16, 16, device="cuda")
    expected = as_reference(layer)(x.double())
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_matches(y, expected)
    assert_matches(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)


def test_gradients_repeat_to_the_bit() -> None:
    layer = CombConv2d(64, 64, 3, padding=1, impl="triton", device="cuda")
    x = torch.randn(32, 64, 16, 16, device="cuda", requires_grad=True)
    first, second = (torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_offsets_beyond_32_bits() -> None:
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free device memory")
    layer = CombConv2d(16, 16, 3, padding=1, impl="triton", device="cuda", dtype=torch.float16)
    x = torch.empty(2050, 256, 256, 16, device="cuda", dtype=torch.float16).normal_().permute(0, 3, 1, 2)
    with torch.no_grad():
        assert_matches(layer(x)[-1:], as_reference(layer)(x[-1:].double()))


def test_a_card_that_is_not_the_current_one() -> None:
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    check_case(Case(LARGE["comb"], layout="last"), "cuda:1")
    assert torch.cuda.current_device() == 0
