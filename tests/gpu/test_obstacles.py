"""When the kernels refuse a call, and how they read torch's settings."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from cnnbench_layers import CombConv2d, SpatialSeparableConv2d, UnsupportedCall
from cnnbench_layers.kernels import triton as gpu_kernels
from cnnbench_layers.kernels.triton import views

X = torch.ones(1, 2, 40, 3)

TF32_SWITCHES = """
import torch
from cnnbench_layers.kernels.triton import uses_tf32
cudnn = torch.backends.cudnn
assert uses_tf32(torch.float32) and not uses_tf32(torch.float16)
for allowed in (False, True):
    cudnn.allow_tf32 = allowed
    assert uses_tf32(torch.float32) == allowed
for precision in ("ieee", "tf32"):
    cudnn.conv.fp32_precision = precision
    assert uses_tf32(torch.float32) == (precision == "tf32")
cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = True
assert not uses_tf32(torch.float32)
"""


@pytest.fixture(autouse=True)
def compiled_triton(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpu_kernels, "INSTALLED", True)


@pytest.mark.parametrize("kind", [CombConv2d, SpatialSeparableConv2d])
def test_a_named_kernel_says_why_it_cannot_run(kind: type, monkeypatch: pytest.MonkeyPatch) -> None:
    layer = kind(2, 2, 3, impl="triton")
    with pytest.raises(UnsupportedCall, match="TRITON_INTERPRET=1"):
        layer(X)
    with pytest.raises(UnsupportedCall, match=r"the input is torch\.float64"):
        layer.double()(X.double())
    monkeypatch.setattr(gpu_kernels, "INSTALLED", False)
    with pytest.raises(UnsupportedCall, match="not installed"):
        layer.float()(X)


@pytest.mark.parametrize(("major", "refused"), [(7, True), (8, False), (9, False)])
def test_cards_before_ampere_are_refused(major: int, refused: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    card = SimpleNamespace(name="card", major=major, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    x = SimpleNamespace(dtype=torch.float16, is_cpu=False, is_cuda=True, device="cuda:0")
    assert gpu_kernels.obstacle(x) == ("it needs compute capability 8.0, and the card has 7.5" if refused else None)


def test_the_separable_kernel_refuses_what_it_cannot_read(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UnsupportedCall, match="spans 33"):
        SpatialSeparableConv2d(2, 2, (33, 3), impl="triton")(X)
    layer = SpatialSeparableConv2d(2, 2, 3, impl="triton")
    layer.second_bias = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(UnsupportedCall, match="does not fit"):
        layer(X)


@pytest.mark.parametrize("kind", [CombConv2d, SpatialSeparableConv2d])
def test_auto_never_takes_the_interpreter(kind: type, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert kind(2, 2, 3).implementation(X) != "triton"


def test_offsets_are_wide_only_where_a_tensor_needs_them() -> None:
    large = torch.empty(128, 256, 256, 256, device="meta")
    assert views.view_of(large).wide and views.view_of(large[:, :1]).wide
    assert not views.view_of(large[:127]).wide


def test_tf32_follows_either_of_torchs_switches_for_convolutions() -> None:
    """In a process of its own, because mixing the two interfaces cannot be undone."""
    script = f"import sys; sys.path[:] = {sys.path!r}{TF32_SWITCHES}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
