import copy

import pytest
import torch
from torch import nn

from cnnbench_layers import CombBlock, reference
from comb_checks import FORMATS, Operators, assert_matches_reference


def literal(block, x):
    """The block's output, and each channel's mean and variance over what BatchNorm sees."""
    conv, bn = block.conv, block.bn
    y = conv(x)
    mask = reference.comb_mask(*y.shape[1:], conv.interleave, conv.phase)
    y = torch.where(mask, y.relu(), y)
    covered = mask if block.norm == "pre" else torch.ones_like(mask)
    values = [y[:, j, covered[j]] for j in range(y.shape[1])]
    mean, variance = torch.stack([v.mean() for v in values]), torch.stack([v.var(correction=0) for v in values])
    if not block.training:
        mean, variance = bn.running_mean, bn.running_var
    normalised = (y.movedim(1, -1) - mean) / (variance + bn.eps).sqrt() * bn.weight + bn.bias
    return torch.where(covered, normalised.movedim(-1, 1), y), mean, torch.stack([v.var() for v in values])


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("interleave", [True, False])
@pytest.mark.parametrize("impl", ["numba", "torch"])
@pytest.mark.parametrize(
    ("channels", "groups", "size"), [(8, 1, (4, 6)), (12, 2, (4, 5)), (7, 1, (5, 3)), (6, 2, (4, 4))]
)
def test_follows_the_definition(norm, interleave, impl, channels, groups, size):
    block = CombBlock(4, channels, 3, padding=1, groups=groups, norm=norm, interleave=interleave, phase=1, impl=impl)
    nn.init.normal_(block.bn.weight)
    nn.init.normal_(block.bn.bias)
    x = torch.randn(5, 4, *size)
    expected, mean, variance = literal(block, x)
    torch.testing.assert_close(block(x), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(block.bn.running_mean, 0.1 * mean)
    torch.testing.assert_close(block.bn.running_var, 0.9 + 0.1 * variance)
    assert block.bn.num_batches_tracked == 1
    for memory_format in FORMATS:
        assert_matches_reference(block, x.contiguous(memory_format=memory_format))
        assert block(x.contiguous(memory_format=memory_format)).is_contiguous(memory_format=memory_format)
    before = copy.deepcopy(block.eval().state_dict())
    torch.testing.assert_close(block(x), literal(block, x)[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(block(x[0]), block(x)[0])
    torch.testing.assert_close(block.state_dict(), before)


@pytest.mark.parametrize("impl", ["numba", "torch"])
def test_pre_norm_sees_half_the_data(monkeypatch, impl):
    seen, batch_norm = [], nn.functional.batch_norm
    monkeypatch.setattr(nn.functional, "batch_norm", lambda x, *rest: seen.append(x.numel()) or batch_norm(x, *rest))
    with Operators() as ran:
        y = CombBlock(4, 8, 3, padding=1, impl=impl)(torch.randn(2, 4, 6, 6))
    assert sum(seen) == y.numel() // 2
    assert ("cnnbench::comb_halves" in ran.names) == (impl == "numba")


def test_second_derivatives_and_compilation():
    block, x = CombBlock(4, 6, 3, padding=1), torch.randn(3, 4, 4, 5, requires_grad=True)
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    results = []
    for block.conv.impl in ("numba", "reference"):
        (gradient,) = torch.autograd.grad(block(x).tanh().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), (x, block.conv.weight)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
