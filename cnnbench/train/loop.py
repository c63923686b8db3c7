"""One run: a network and a seed, epoch by epoch, saved after each."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from cnnbench.errors import BadInput
from cnnbench.measure.clocks import synchronize
from cnnbench.measure.environment import host
from cnnbench.measure.load import LoadMeter
from cnnbench.records import Epoch, Network, Recipe, Run
from cnnbench.train import checkpoints
from cnnbench.train.batches import Batch
from cnnbench.train.job import Feed
from cnnbench.train.learner import Learner, learning_rate, new_model

CHECK_EVERY_S = 0.25  # reading the loss waits for the device, so it is not done at every step

# Takes the epochs done so far, with fractions, and a few words on the state of the run.
Report = Callable[[float, str], None]


class Diverged(Exception):
    pass


def train(network: Network, recipe: Recipe, seed: int, feed: Feed, path: Path, report: Report) -> Run:
    """Continues from the checkpoint at `path`, if there is one."""
    saved = checkpoints.load(path) if path.exists() else None
    if saved and (saved.network, saved.recipe, saved.run.seed) != (network, recipe, seed):
        raise BadInput(f"{path} belongs to another run. Delete it, and --resume trains this one again.")
    run = saved.run if saved else Run(seed, [], None)
    if len(run.history) >= recipe.epochs:
        return run
    learner = Learner(new_model(network, feed.data, seed, feed.train.pixels.device), recipe)
    if saved:
        learner.load(saved.state)
    images, labels = next(feed.train.shuffled(recipe, seed, 0))
    last = len(feed.train) % recipe.batch  # an epoch's last batch may have a size of its own
    for size in (len(labels), last) if last > 1 else (len(labels),):
        learner.warm_up((images[:size], labels[:size]))
    for index in range(len(run.history), recipe.epochs):
        try:
            epoch = _epoch(learner, feed, seed, index, report)
        except Diverged as error:
            return dataclasses.replace(run, failure=str(error), host=host())
        train_error = learner.error(feed.train.in_order()) if index == recipe.epochs - 1 else None
        run = Run(seed, [*run.history, epoch], train_error, host=host())
        description = network, recipe, feed.data, feed.class_names, feed.scaling
        checkpoints.save(checkpoints.Checkpoint(*description, run, learner.state()), path)
        report(index + 1, f"loss {epoch.loss:.3f}, test error {epoch.test_error:.2f}%")
    return run


def _epoch(learner: Learner, feed: Feed, seed: int, index: int, report: Report) -> Epoch:
    recipe, steps = learner.recipe, feed.train.steps_per_epoch(learner.recipe.batch)
    rates = [learning_rate(recipe, index * steps + step, recipe.epochs * steps) for step in range(steps)]
    torch.manual_seed(seed * 1_000_003 + index)  # so that dropout, too, repeats after a resume
    synchronize(learner.device)
    load = LoadMeter()
    loss, seconds = timed_steps(learner, feed.train.shuffled(recipe, seed, index), rates, index, report)
    other_load = load.others()
    return Epoch(rates[0], loss, learner.error(feed.test.in_order()), seconds, other_load)


def timed_steps(
    learner: Learner, batches: Iterable[Batch], rates: Sequence[float], index: int, report: Report
) -> tuple[float, float]:
    """Take the steps of epoch `index`. Returns their mean loss, and their seconds without those of reporting."""
    total, steps, reporting = torch.zeros((), device=learner.device), len(rates), 0.0

    def mean_loss(done: int) -> float:
        loss = total.item() / done
        if not math.isfinite(loss):
            raise Diverged(f"the loss became NaN or infinite in epoch {index + 1}; try a lower --lr or a --warmup")
        return loss

    start = checked = time.perf_counter()
    for done, (batch, rate) in enumerate(zip(batches, rates, strict=True), start=1):
        total += learner.step(batch, rate)
        if done < steps and time.perf_counter() - checked > CHECK_EVERY_S:
            loss, paused = mean_loss(done), time.perf_counter()
            report(index + done / steps, f"loss {loss:.3f}")
            checked = time.perf_counter()
            reporting += checked - paused
    return mean_loss(steps), time.perf_counter() - start - reporting
