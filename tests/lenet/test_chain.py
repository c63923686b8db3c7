import copy

import pytest
import torch
from torch import nn

from cnnbench_layers import Subsampling2d, UnsupportedCall, chain_ops, wiring
from cnnbench_layers.chain import TableChain
from cnnbench_layers.sparse import TableConv2d
from lenet import literal
from lenet.agreement import assert_near, assert_same_function, perturbed


def single_neuron(impl: str = "numba") -> TableChain:
    return TableChain({"neuron": nn.Linear(1, 1), "tanh": nn.Tanh()}, impl=impl)


@pytest.mark.parametrize("table", [[(0, 1), (0, 1)], [(1, 0), (1, 0)], [(0,), (1,)], [(1,), (0,)], [(1,)]])
def test_stock_form_follows_the_table(table: list[tuple[int, ...]]) -> None:
    layer, x = perturbed(TableConv2d(2, table, (2, 3), (2, 1))), torch.randn(2, 2, 6, 5)
    expected = literal.convolve(x.unbind(1), table, layer.weight, layer.bias, (2, 1))
    assert_near(layer(x), torch.stack(expected, 1))


@pytest.mark.parametrize("table", [[], [()], [(0, 0)], [(2,)], [(-1,)]])
def test_bad_tables_are_refused(table: list[tuple[int, ...]]) -> None:
    with pytest.raises(ValueError, match="distinct maps from 0 to 1"):
        TableConv2d(2, table, 3)


def test_kernel_on_unread_maps_skipped_pixels_and_odd_sizes() -> None:
    layers = {
        "first": nn.Tanh(),
        "gaps": TableConv2d(3, [(2, 0), (2,)], (2, 1), (3, 2)),
        "pool": Subsampling2d(2),
        "wide": TableConv2d(2, [(0, 1)] * 3, (1, 17)),
    }
    chain, x = perturbed(TableChain(layers, impl="numba")), torch.randn(5, 3, 16, 78, requires_grad=True)
    twin = copy.deepcopy(chain).double()
    twin.impl = "torch"
    assert_same_function(chain(x), [x, *chain.parameters()], twin(x.double()), [x, *twin.parameters()])


def test_tanh_is_accurate_from_tiny_to_infinite() -> None:
    chain = single_neuron()
    chain.load_state_dict({"neuron.weight": torch.ones(1, 1), "neuron.bias": torch.zeros(1)})
    sizes = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 12, 5000), torch.tensor([torch.inf])])
    x = torch.cat([sizes, -sizes])[:, None]
    torch.testing.assert_close(chain(x).double(), x.double().tanh(), rtol=5e-7, atol=0)


def test_hooks_are_never_skipped() -> None:
    chain, seen = single_neuron("auto"), []
    chain.get_submodule("tanh").register_forward_hook(lambda layer, inputs, output: seen.append(output))
    assert chain(torch.ones(2, 1)) is seen[0]
    chain.impl = "numba"
    with pytest.raises(UnsupportedCall, match="hooks"):
        chain(torch.ones(2, 1))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ReLU(), (2, 4)),
        (nn.Linear(4, 2, bias=False), (2, 4)),
        (nn.Linear(4, 2), (2, 1, 3, 4)),
        (nn.Linear(999, 2), (2, 999)),
    ],
)
def test_auto_leaves_other_chains_to_torch(layer: nn.Module, shape: tuple[int, ...]) -> None:
    chain, x = TableChain({"only": layer}), torch.randn(shape)
    assert chain.implementation(x) == "torch"
    assert torch.equal(chain(x), layer(x))


def test_a_misshapen_parameter_never_reaches_the_kernel() -> None:
    chain = single_neuron()
    chain.get_submodule("neuron").bias = nn.Parameter(torch.zeros(0))
    with pytest.raises(ValueError, match="needs shapes"):
        chain(torch.ones(2, 1))


def test_operators_agree_with_their_schemas_and_shapes() -> None:
    x, parameters = torch.randn(32, 1), [torch.randn(1, 1), torch.randn(1)]
    chain = wiring.encode((wiring.Dense(1, 1), "tanh"), (1,))
    y, kept = chain_ops.table_chain(x, parameters, chain, True)
    calls = {
        chain_ops.table_chain: (x, parameters, chain, True),
        chain_ops.table_chain_backward: (y, kept, parameters, chain, True, True),
        chain_ops.table_chain_loss: (x, torch.zeros(32, dtype=torch.int64), parameters, chain, 0.1),
    }
    for operator, arguments in calls.items():
        results = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}
