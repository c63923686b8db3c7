import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cnnbench.measure.counting import executed_macs
from cnnbench_layers import CombConv2d, NeedsTraining, SpatialSeparableConv2d, convert, expand_separable
from cnnbench_layers.plans import plan_text
from cnnbench_layers.starting_points import STARTING_POINTS

pytestmark = pytest.mark.filterwarnings("ignore::cnnbench_layers.NeedsTraining", "ignore:no convolution was replaced")


def small_vgg():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, (3, 2), groups=2, bias=False), nn.AvgPool2d(2))


def changes_of(model, *arguments, **options):
    changes = []
    return convert(model, *arguments, report=changes.append, **options), {change.layer: change for change in changes}


@pytest.mark.parametrize("name", STARTING_POINTS)
def test_keeps_shapes_dtype_mode_and_frozen_weights(name):
    model, x = small_vgg().double().eval(), torch.randn(2, 3, 15, 18, dtype=torch.float64)
    model[0].requires_grad_(False)
    expected, random_state = model(x), torch.get_rng_state()
    with pytest.warns(NeedsTraining, match="2 of 3"):
        converted, changes = changes_of(model, name)
    assert [change.replacement for change in changes.values()] == [name, None, name]
    assert changes["4"].reason == "it is 1x1"
    assert (converted(x).shape, converted(x).dtype) == (expected.shape, torch.float64)
    assert not any(module.training for module in converted.modules())
    assert [{p.requires_grad for p in converted[index].parameters()} for index in (0, 5)] == [{False}, {True}]
    assert torch.equal(model(x), expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in converted.parameters()}
    assert all(parameter.is_meta for parameter in convert(model.to("meta"), name).parameters())


def test_comb_takes_the_weights_with_alternating_phases():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3)))
    converted = convert(model, "comb")
    assert [layer.phase for layer in converted] == [0, 1, 0]
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [layer.phase for layer in convert(convert(model, "comb", layers="0"), "comb")] == [0, 1, 0]
    assert isinstance(convert(model[0], "comb"), CombConv2d)


@pytest.mark.parametrize("order", ["hv", "vh"])
def test_separable_starts_from_the_best_fit(order):
    exact = expand_separable(SpatialSeparableConv2d(4, 6, (3, 5), padding=1, stride=2, groups=2, order=order))
    x = torch.randn(2, 4, 9, 12)
    torch.testing.assert_close(convert(exact, f"sep-{order}")(x), exact(x))
    pair = nn.Sequential(expand_separable(SpatialSeparableConv2d(4, 6, 3, order=order)), nn.AvgPool2d(2))
    for name in ("cs", f"cs-sep-{order}"):
        torch.testing.assert_close(convert(pair, name)(x), pair(x))

    conv = nn.Conv2d(4, 6, 3)
    residual = expand_separable(convert(conv, f"sep-{order}")).weight - conv.weight
    discarded = torch.linalg.svdvals(conv.weight.movedim(2 if order == "hv" else 3, 1).flatten(2))[:, 1:]
    torch.testing.assert_close(residual.square().sum(), discarded.square().sum())


def test_depthwise_pointwise_recovers_such_a_pair():
    conv, x = nn.Conv2d(4, 6, 3, groups=2), torch.randn(1, 4, 6, 6)
    conv.weight.data = (torch.randn(2, 3, 2, 1, 1) * torch.randn(2, 1, 2, 3, 3)).flatten(0, 1)
    torch.testing.assert_close(convert(conv, "dw-pw")(x), conv(x))


def test_a_shared_module_stays_shared():
    conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
    model = nn.Sequential(conv, nn.ReLU(), conv)
    assert executed_macs(lambda: model(torch.randn(1, 4, 8, 8)))[0] == 18_432
    converted = convert(model, "comb", layers="2")
    assert converted[0] is converted[2]
    assert isinstance(converted[0], CombConv2d)
    assert sum(parameter.numel() for parameter in converted.parameters()) == 144


def test_layers_held_in_a_list_or_a_closure_are_replaced_there_too():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)
            self.steps = [self.a, lambda x: self.b(x)]

        def forward(self, x):
            return self.steps[1](self.steps[0](x))

    converted, x = convert(Indirect(), "comb"), torch.randn(1, 4, 8, 8)
    assert isinstance(converted.a, CombConv2d)
    assert torch.equal(converted(x), converted.b(converted.a(x)))


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, dilation=2))
    model[1].weight = model[0].weight
    comb, separable = convert(model, "comb", layers="0"), convert(model, "sep")
    assert comb[0].weight is comb[1].weight
    assert separable[0].first_weight is separable[1].first_weight
    assert "tied" in changes_of(model, "sep", layers="0")[1]["0"].reason


def test_a_functional_pooling_is_taken_out():
    class Tutorial(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(1, 4, 5)

        def forward(self, x):
            return F.max_pool2d(F.relu(self.conv(x)), (2, 2)).flatten(1)

    with pytest.warns(UserWarning, match="GraphModule"):
        converted, changes = changes_of(Tutorial(), "cs")
    assert (changes["conv"].replacement, converted(torch.randn(2, 1, 12, 12)).shape) == ("cs", (2, 64))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_cannot_be_kept_is_left_with_its_reason():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding_mode="circular"), nn.utils.weight_norm(nn.Conv2d(4, 4, 3)))
    with pytest.warns(UserWarning, match="no convolution was replaced"):
        _, changes = changes_of(model, "comb")
    assert [change.reason for change in changes.values()] == ["it pads by circular, not with zeros", "it has hooks"]
    assert "2x2 pooling" in changes_of(nn.Sequential(nn.Conv2d(4, 4, 3)), "cs")[1]["0"].reason


def test_plans_and_selections(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(plan_text({"0": "cs", "4": "comb"}))
    for plan in (path, str(path), {"0": "cs", "4": "comb"}):
        assert [change.replacement for change in changes_of(small_vgg(), plan)[1].values()] == ["cs", "comb", None]
    _, changes = changes_of(small_vgg(), "comb", layers=lambda name, conv: conv.groups > 1)
    assert [change.replacement for change in changes.values()] == [None, None, "comb"]
    refused = {
        "must be one of": {"filter": "combo"},
        "not a convolution": {"filter": {"1": "comb"}},
        "matches no": {"filter": "comb", "layers": ["x*"]},
    }
    for message, arguments in refused.items():
        with pytest.raises(ValueError, match=message):
            convert(small_vgg(), **arguments)
