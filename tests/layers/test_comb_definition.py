"""The reference against the definition, element by element."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from cnnbench_layers import CombConv2d, reference
from comb_checks import comb_calls


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40)
@given(comb_calls(wide=False))
def test_reference_follows_the_definition(call):
    options, shape, _ = call
    comb = CombConv2d(**options, impl="reference", dtype=torch.float64)
    dense = nn.Conv2d(**{name: options[name] for name in list(options)[:8]}, dtype=torch.float64)
    comb.load_state_dict(dense.state_dict())
    x = torch.randn(1, *shape[1:], dtype=torch.float64)
    expected = dense(x).detach()
    inputs, outputs = comb.in_channels // comb.groups, comb.out_channels // comb.groups
    divisor = outputs if options["uniform"] == "paper" else inputs
    spans = [d * (k - 1) for d, k in zip(dense.dilation, dense.kernel_size, strict=True)]
    padding = {"valid": (0, 0), "same": [span // 2 for span in spans]}.get(dense.padding, dense.padding)
    for j, p, q in itertools.product(*map(range, expected.shape[1:])):
        if (p + q + options["phase"] + (j if options["interleave"] else 0)) % 2:
            row, col = (
                at * dense.stride[i] - padding[i] + dense.dilation[i] * ((dense.kernel_size[i] - 1) // 2)
                for i, at in enumerate((p, q))
            )
            first, inside = j // outputs * inputs, 0 <= row < shape[2] and 0 <= col < shape[3]
            expected[0, j, p, q] = x[0, first : first + inputs, row, col].sum() / divisor if inside else 0
    torch.testing.assert_close(comb(x), expected)


def test_depthwise_uniform_mapping_is_the_identity():
    x, mask = torch.randn(2, 4, 5, 5), reference.comb_mask(4, 5, 5, True, 0)
    assert torch.equal(CombConv2d(4, 4, 3, padding=1, groups=4)(x)[:, ~mask], x[:, ~mask])


@pytest.mark.parametrize(
    ("size", "interleave", "phase"), [*itertools.product([(5, 5), (4, 3), (1, 1)], [0, 1], [0, 1])]
)
def test_convolved_positions_are_counted_exactly(size, interleave, phase):
    spec = CombConv2d(1, 3, 1, interleave=interleave, phase=phase).spec
    assert spec.convolved_positions(3, *size) == reference.comb_mask(3, *size, interleave, phase).sum()


def test_half_of_an_odd_count():
    assert CombConv2d(1, 3, 1).spec.convolved_positions(3, 5, 5) == 38
