"""How fast a network trains: whole steps, raced against the standard network's."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from cnnbench.measure import memory, timing
from cnnbench.measure.clocks import Call, clock_for
from cnnbench.measure.environment import card_of
from cnnbench.models.lenet import LeNet
from cnnbench.operands import LAYOUTS
from cnnbench.records import Fusion, Network, Race, Recipe, Settings
from cnnbench.train.batches import EVALUATION_BATCH, Batch
from cnnbench.train.job import Feed
from cnnbench.train.learner import Learner, new_model


def _endless(feed: Feed, recipe: Recipe) -> Iterator[Batch]:
    """Full batches only, so that every step does the same work."""
    full = max(1, len(feed.train) // recipe.batch)
    for epoch in itertools.count():
        yield from itertools.islice(feed.train.shuffled(recipe, 0, epoch), full)


def stepper(network: Network, recipe: Recipe, feed: Feed, layout: str | None = None) -> Call:
    """One whole step on a throwaway model: fetch, augment, forward, backward and update."""
    model, batches = new_model(network, feed.data, 0, feed.train.pixels.device), _endless(feed, recipe)
    if layout is not None:
        model.to(memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
        batches = ((images.contiguous(memory_format=LAYOUTS[layout]), labels) for images, labels in batches)
    learner = Learner(model, recipe)

    def step() -> object:
        return learner.step(next(batches), recipe.lr / 1000)  # the same work, and no risk of diverging

    step()
    return step


def race_steps(network: Network, recipe: Recipe, feed: Feed, settings: Settings) -> Race:
    """The network as it trains, against the standard one in its faster layout."""
    device = torch.device(settings.device)
    # As it trains, and in the other layout. Only LeNet trains channels-first.
    clock, layouts = clock_for(device), (None, "channels-last" if network.model == "lenet" else "channels-first")
    rivals = {layout: stepper(network.baseline, recipe, feed, layout) for layout in layouts}
    baseline = rivals[timing.fastest(rivals, clock)]
    rivals.clear()
    pair = baseline, stepper(network, recipe, feed)
    return timing.race(lambda: pair, clock, settings.seconds, throttled=card_of(device).throttled)


def step_peak_bytes(network: Network, recipe: Recipe, feed: Feed) -> int | None:
    # Eagerly: a captured graph holds its memory between steps, so a replay would show none.
    eager = dataclasses.replace(recipe, graph=False)
    return memory.peak_bytes(stepper(network, eager, feed), feed.train.pixels.device)


@torch.no_grad()
def measure_fusion(model: nn.Module, feed: Feed, settings: Settings) -> Fusion:
    assert isinstance(model, LeNet)
    device = torch.device(settings.device)
    pair = model.to(device), model.fused()
    logits = [torch.cat([each(images) for images, _ in feed.test.in_order()]) for each in pair]
    images, _ = next(feed.test.in_order())
    race = timing.race(lambda: (lambda: pair[0](images), lambda: pair[1](images)), clock_for(device), settings.seconds)
    same = int((logits[0].argmax(1) == logits[1].argmax(1)).sum())
    difference = (logits[0] - logits[1]).abs().max().item()
    return Fusion(min(EVALUATION_BATCH, len(feed.test)), len(feed.test), same, difference, race)
