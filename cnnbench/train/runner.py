"""Runs a job: for each network, its seeds and then its speed."""

import functools
from pathlib import Path
from typing import Any, Protocol

import torch

from cnnbench import models
from cnnbench.records import Network, Run, Training
from cnnbench.train import checkpoints, loop, speed
from cnnbench.train.job import Feed, Job
from cnnbench.train.learner import new_model


class Progress(Protocol):
    def training(self, network: Network, seed: int, epochs_done: float, text: str) -> None: ...

    def measuring(self, network: Network) -> None: ...


def run_job(job: Job, feed: Feed, folder: Path, progress: Progress) -> list[Training]:
    """Call it with the settings applied and the folder claimed."""
    return [_run_network(network, job, feed, folder, progress) for network in job.networks]


def _run_network(network: Network, job: Job, feed: Feed, folder: Path, progress: Progress) -> Training:
    runs = []
    for seed in job.seeds:
        report = functools.partial(progress.training, network, seed)
        runs.append(loop.train(network, job.recipe, seed, feed, job.checkpoint(folder, network, seed), report))
        report(job.recipe.epochs, runs[-1].failure or "done")
    progress.measuring(network)
    return measure_network(network, job, feed, runs, job.checkpoint(folder, network, job.seeds[0]))


def is_fused(network: Network, runs: list[Run]) -> bool:
    """Whether its first run's weights are also measured in their fused form."""
    return network == Network("lenet") and runs[0].failure is None


def measure_network(network: Network, job: Job, feed: Feed, runs: list[Run], first_checkpoint: Path) -> Training:
    recipe, data, fusion = job.recipe, job.data, None
    if is_fused(network, runs):
        fusion = speed.measure_fusion(checkpoints.load(first_checkpoint).model(), feed, job.settings)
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
