"""Runs a job: for each network, its seeds and then its speed."""

import functools
from pathlib import Path
from typing import Any, Protocol

import torch

from cnnbench import models
from cnnbench.records import Network, Training
from cnnbench.train import checkpoints, loop, speed
from cnnbench.train.folder import checkpoint_path
from cnnbench.train.job import Feed, Job
from cnnbench.train.learner import new_model


class Progress(Protocol):
    def training(self, network: Network, seed: int, epochs_done: float, text: str) -> None: ...

    def measuring(self, network: Network) -> None: ...


def run_job(job: Job, feed: Feed, folder: Path, progress: Progress) -> list[Training]:
    """Call it with the settings applied and the folder claimed."""
    return [_run_network(network, job, feed, folder, progress) for network in job.networks]


def _run_network(network: Network, job: Job, feed: Feed, folder: Path, progress: Progress) -> Training:
    recipe, data, runs = job.recipe, job.data, []
    for seed in job.seeds:
        report = functools.partial(progress.training, network, seed)
        runs.append(loop.train(network, recipe, seed, feed, checkpoint_path(folder, network, seed), report))
        report(recipe.epochs, runs[-1].failure or "done")
    progress.measuring(network)
    fusion = None
    if network == Network("lenet") and runs[0].failure is None:
        trained = checkpoints.load(checkpoint_path(folder, network, runs[0].seed)).model()
        fusion = speed.measure_fusion(trained, feed, job.settings)
    impl, params = _inspect(network, job, feed)
    return Training(
        network,
        recipe,
        data,
        job.settings,
        impl,
        params,
        macs=models.count_macs(network, data.shape, data.classes),
        baseline_macs=models.count_macs(network.baseline, data.shape, data.classes),
        peak_bytes=speed.step_peak_bytes(network, recipe, feed),
        race=None if network == network.baseline else speed.race_steps(network, recipe, feed, job.settings),
        runs=runs,
        fusion=fusion,
    )


def _inspect(network: Network, job: Job, feed: Feed) -> tuple[str, int]:
    """The implementations that the network's filters use in a training step, and its parameter count."""
    device = torch.device(job.settings.device)
    model, used = new_model(network, job.data, 0, device), set()

    def note_choice(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        used.add(module.implementation(*inputs))

    for module in model.modules():
        if hasattr(module, "implementation"):
            module.register_forward_pre_hook(note_choice)
    with torch.autocast(device.type, torch.bfloat16, enabled=job.recipe.amp):
        model(next(feed.train.in_order(job.recipe.batch))[0])
    return "+".join(sorted(used)) or "torch", sum(parameter.numel() for parameter in model.parameters())
