import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cnnbench_layers import FusedConvPool2d, SpatialSeparableConv2d, Subsampling2d, fuse

pytestmark = pytest.mark.filterwarnings("ignore:a pooling could only be removed")


class Net(nn.Module):
    """Its attributes are in another order than its data flow."""

    def __init__(self, flow):
        super().__init__()
        self.pool, self.bn = nn.AvgPool2d(2), nn.BatchNorm2d(4)
        self.b, self.a = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, bias=False)
        self.flow = flow

    def forward(self, x):
        return self.flow(self, x)


def fused_exactly(model, training=False):
    """The fused model, and the layers that were fused."""
    model.double().train(training)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.5, 1.5)
    before, changes = copy.deepcopy(model.state_dict()), []
    fused = fuse(model, report=changes.append)
    torch.testing.assert_close(model.state_dict(), before)
    for size in ((20, 20), (19, 22)):
        x = torch.randn(2, 4, *size, dtype=torch.float64)
        torch.testing.assert_close(fused(x), model(x))
    assert all(change.reason for change in changes)
    return fused, sorted(change.layer for change in changes if change.replacement)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(4, 6, 5),
        nn.Conv2d(4, 6, (2, 3), padding="same", groups=2, bias=False),
        nn.Conv2d(4, 6, 1),
        nn.Conv2d(4, 6, 3, stride=(2, 1), padding=1, dilation=(1, 2)),
        nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
        SpatialSeparableConv2d(4, 6, 3, padding=1, order="vh"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("pool", [nn.AvgPool2d((2, 2)), Subsampling2d(6)], ids=repr)
def test_any_convolution_with_its_batch_norm_and_mean(conv, pool):
    fused, layers = fused_exactly(nn.Sequential(nn.Sequential(conv, nn.BatchNorm2d(6)), pool, nn.Tanh()))
    assert layers == ["0.0"]
    assert [type(module) for module in (fused[0][1], fused[1])] == [nn.Identity] * 2


@pytest.mark.parametrize(
    ("flow", "expected", "keeps_class"),
    [
        (lambda m, x: m.pool(m.b(m.pool(m.bn(m.a(x))).tanh())), ["a", "b"], True),
        (lambda m, x: m.pool(m.b(m.pool(m.a(x))).relu()), ["a"], False),  # the pooling also serves elsewhere
        (lambda m, x: F.avg_pool2d(m.a(x), 2), ["a"], False),
        (lambda m, x: F.avg_pool2d(m.a(x), 2) * torch.ones(1), [], True),
        (lambda m, x: m.pool(m.b(m.pool(m.b(x)))), ["b"], True),
        (lambda m, x: m.b(m.pool(m.b(x))), [], True),
        (lambda m, x: m.pool(y := m.a(x)).sum() + y.sum(), [], True),
        (lambda m, x: m.pool(m.a(x)) * m.a.weight.sum(), [], True),
        (lambda m, x: F.max_pool2d(m.a(x), 2), [], True),
        (lambda m, x: F.avg_pool2d(m.a(x), 2, ceil_mode=True), [], True),
        (lambda m, x: F.avg_pool2d(m.a(x), 2, 1), [], True),
        (lambda m, x: F.avg_pool2d(m.a(x), 2, padding=1), [], True),
        (lambda m, x: F.avg_pool2d(m.a(x), 2, divisor_override=1), [], True),
        (lambda m, x: m.pool(m.a(x)) if x.sum() > -1e9 else m.a(x), [], True),
        (lambda m, x: m.a(x) if m.training else m.pool(m.a(x)), [], True),
        (lambda m, x: F.dropout(F.avg_pool2d(m.a(x), 2), training=m.training), [], True),
    ],
)
def test_follows_the_data_flow(flow, expected, keeps_class):
    fused, layers = fused_exactly(Net(flow))
    assert (layers, isinstance(fused, Net), fused.training) == (expected, keeps_class, False)


def in_place(m, x):
    y = z = F.avg_pool2d(m.a(x), 2)
    y += 1
    return y * z


def by_type(m, x):
    y = m.a(x)
    return m.pool(y.relu() if isinstance(y, torch.Tensor) else y)


def without_gradient(m, x):
    with torch.no_grad():
        y = F.avg_pool2d(m.a(x), 2)
    return m.b(y)


def kept(m, x):
    m.features = [m.a(x)]
    return m.pool(m.features[0])


@pytest.mark.parametrize(
    ("flow", "expected"),
    [
        (in_place, ["a"]),
        (by_type, []),
        (lambda m, x: m.pool(y.relu() if torch.is_tensor(y := m.a(x)) else y), []),
        (without_gradient, []),
        (kept, []),
    ],
)
def test_what_a_trace_would_misread(flow, expected):
    model = Net(flow)
    fused, layers = fused_exactly(model)
    assert layers == expected
    assert {"b.weight", "bn.running_mean"} <= set(fused.state_dict())


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.sliced = (nn.Sequential(nn.Conv2d(4, 4, 3), nn.AvgPool2d(2)) for _ in range(2))

    def forward(self, x, scale=1.0):
        assert x.shape[1] == 4
        return self.sliced[:1](self.whole(x)) * scale


class Inspecting(Net):
    def forward(self, x):
        return self.pool(self.a(x)) * self.pool.kernel_size


def test_an_untraceable_model_is_fused_where_a_part_is_only_called_whole():
    assert fused_exactly(Checked())[1] == ["whole.0"]
    assert fused_exactly(Inspecting(None))[1] == []


def test_batch_statistics_hooks_and_subclasses_are_left_alone():
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = nn.Conv2d(4, 4, 3)
    hooked.register_forward_hook(lambda module, inputs, output: output.relu())
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
    for conv in (Doubled(4, 4, 3), hooked, normed, nn.Conv2d(4, 4, 3, dilation=4)):
        assert fused_exactly(nn.Sequential(conv, nn.AvgPool2d(2)))[1] == []
    assert fused_exactly(Net(lambda m, x: m.pool(m.bn(m.a(x)))), training=True)[1] == []


def test_keeps_dtype_and_frozen_weights():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.AvgPool2d(2)).bfloat16().requires_grad_(False)
    layer = fuse(model)[0]
    assert (type(layer), layer.weight.dtype, layer.weight.requires_grad) == (FusedConvPool2d, torch.bfloat16, False)
