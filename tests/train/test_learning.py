import copy
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from cnnbench.data import Split
from cnnbench.models.lenet import LeNet
from cnnbench.presets import CIFAR_RECIPE, LENET_RECIPE
from cnnbench.train.batches import Images, Scaling, scaling_for
from cnnbench.train.learner import Learner, learning_rate
from cnnbench_layers import chain_ops

CPU = torch.device("cpu")


def noise(count, channels=3, side=32):
    pixels = np.random.default_rng(0).integers(1, 256, (count, channels, side, side), dtype=np.uint8)
    return Split(pixels, np.arange(count))


def test_the_schedule_scales_with_the_epochs():
    rates = [learning_rate(CIFAR_RECIPE, 10 * epoch, 80) for epoch in range(8)]
    assert rates == pytest.approx([0.1] * 4 + [0.01] * 2 + [0.001] * 2)
    cosine = dataclasses.replace(CIFAR_RECIPE, schedule="cosine", warmup=0.1)
    assert [learning_rate(cosine, step, 100) for step in (0, 50)] == pytest.approx([0.01, 0.05])


def test_lenets_input_follows_the_paper():
    split = Split(np.full((2, 1, 28, 28), 255, np.uint8), np.zeros(2, np.int64))
    images, _ = next(Images(split, scaling_for("lenet", split), CPU).in_order())
    assert images.shape == (2, 1, 32, 32)
    assert images[0, 0, :3, 2].tolist() == pytest.approx([-0.1, -0.1, 1.175])


def test_channels_are_standardised():
    split = noise(20)
    split.images[:, 1] //= 4
    images, _ = next(Images(split, scaling_for("stack", split), CPU).in_order())
    torch.testing.assert_close(torch.std_mean(images, (0, 2, 3)), (torch.ones(3), torch.zeros(3)), atol=1e-3, rtol=0)


def test_augmentation_is_a_padded_crop_and_a_flip():
    split, seen = noise(60), set()
    images, labels = next(Images(split, Scaling((1.0,) * 3, (0.0,) * 3), CPU).shuffled(CIFAR_RECIPE, 0, 0))
    assert sorted(labels.tolist()) == list(range(60)) != labels.tolist()
    for image, label in zip(images.numpy(), labels, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(split.images[label], ((0,), (4,), (4,))), (3, 32, 32)
        )[0]
        (found,) = [
            (*at, flip) for flip in (1, -1) for at in np.argwhere((windows == image[..., ::flip]).all((2, 3, 4)))
        ]
        seen.add(found)
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [9, 9, 2]


@pytest.mark.parametrize(("count", "sizes"), [(8, [4, 4]), (9, [4, 4]), (10, [4, 4, 2]), (3, [3])])
def test_no_step_has_a_single_image(count, sizes):
    images, recipe = (
        Images(noise(count), Scaling((1.0,) * 3, (0.0,) * 3), CPU),
        dataclasses.replace(CIFAR_RECIPE, batch=4),
    )
    assert [len(labels) for _, labels in images.shuffled(recipe, 0, 0)] == sizes


def textbook_steps(model, recipe, batches, rates):
    settings = {name: getattr(recipe, name) for name in ("momentum", "nesterov", "weight_decay")}
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    for (images, labels), rate in zip(batches, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=recipe.label_smoothing)
        loss.backward()
        optimizer.step()
        yield loss.detach()


@pytest.mark.parametrize("recipe", [LENET_RECIPE, CIFAR_RECIPE, dataclasses.replace(CIFAR_RECIPE, momentum=0.0)])
@pytest.mark.parametrize("frozen", [False, True])
def test_steps_are_those_of_torchs_optimiser_on_stock_layers(recipe, frozen):
    torch.manual_seed(0)
    model, rates = LeNet("cs"), (0.1, 0.05, 0.02)
    model.unused = torch.nn.Parameter(torch.ones(3))
    model.layers.N2.requires_grad_(not frozen)
    twin, learner = copy.deepcopy(model), Learner(model, recipe)
    twin.layers.impl = "torch"
    batches = [(torch.randn(size, 1, 32, 32), torch.randint(10, (size,))) for size in (20, 20, 7)]
    with mock.patch.object(chain_ops, "table_chain_loss", wraps=chain_ops.table_chain_loss) as one_launch:
        losses = list(map(learner.step, batches, rates))
    assert one_launch.call_count == (0 if frozen else 3)
    torch.testing.assert_close(losses, list(textbook_steps(twin, recipe, batches, rates)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_graph_capture_trains_like_eager_steps(fake_graphs):
    batches = [(torch.randn(size, 5), torch.randint(3, (size,))) for size in (4, 4, 2, 4)]
    states = []
    for graph in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3))
        learner = Learner(model, dataclasses.replace(CIFAR_RECIPE, graph=graph))
        fake_graphs.on_replay = lambda learner=learner: learner._captured[0]._call()
        learner.warm_up(batches[0])
        for step, batch in enumerate(batches):
            learner.step(batch, 0.1 / (1 + step))
        states.append(learner.state())
    assert fake_graphs.replays == 4
    torch.testing.assert_close(*states)
