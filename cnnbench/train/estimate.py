"""How long a job will take, from a few measured steps of each network."""

from pathlib import Path

import numpy as np

from cnnbench import models
from cnnbench.data import Dataset, Split
from cnnbench.measure import timing
from cnnbench.measure.clocks import clock_for
from cnnbench.measure.environment import configured
from cnnbench.measure.load import LoadMeter
from cnnbench.records import Data, Network
from cnnbench.report.plan import Estimate
from cnnbench.train import checkpoints
from cnnbench.train.batches import EVALUATION_BATCH
from cnnbench.train.job import Feed, Job
from cnnbench.train.learner import Learner, new_model
from cnnbench.train.speed import stepper


def noise(data: Data) -> Dataset:
    """Time does not depend on what the images show."""
    random, count = np.random.default_rng(0), 4 * EVALUATION_BATCH
    split = Split(
        random.integers(256, size=(count, *data.shape), dtype=np.uint8), random.integers(data.classes, size=count)
    )
    return Dataset("noise", split, split, tuple(map(str, range(data.classes))), False, None, "")


def epochs_done(job: Job, folder: Path) -> dict[Network, list[int]]:
    """For each network, how far each of its saved runs has come."""
    paths = {network: [job.checkpoint(folder, network, seed) for seed in job.seeds] for network in job.networks}
    return {n: [len(checkpoints.load(path).run.history) for path in own if path.exists()] for n, own in paths.items()}


def for_job(job: Job, done: dict[Network, list[int]]) -> list[Estimate]:
    estimates = []
    with configured(job.settings, job.recipe.graph) as device:
        feed = Feed(noise(job.data), job.networks[0].model, device)
        for network in job.networks:
            estimates.append(_estimate(network, job, feed, done.get(network, [])))
    return estimates


def _estimate(network: Network, job: Job, feed: Feed, done: list[int]) -> Estimate:
    recipe, data, device = job.recipe, job.data, feed.train.pixels.device
    learner, batch = Learner(new_model(network, data, 0, device), recipe), next(feed.test.in_order(recipe.batch))
    calls = [stepper(network, recipe, feed), lambda: learner.error([batch])]
    load = LoadMeter()
    step_s, evaluation_s = (seconds / recipe.batch for seconds in timing.warm_up(calls, clock_for(device)))
    other_load = load.others()
    epochs, runs = len(job.seeds) * recipe.epochs - sum(done), len(job.seeds) - done.count(recipe.epochs)
    epoch_s = step_s * data.train + evaluation_s * data.test
    macs = models.count_macs(network, data.shape, data.classes)
    return Estimate(
        network, macs, runs, epochs, epoch_s, epochs * epoch_s + runs * evaluation_s * data.train, other_load
    )
