"""What `train` and `reproduce` both do once they have a job."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from cnnbench import folder, models, usercode
from cnnbench.cli import output
from cnnbench.cli.progress import TrainingProgress
from cnnbench.data import Dataset
from cnnbench.errors import BadInput, Failure, library_notes
from cnnbench.measure.environment import configured, describe_machine, profile_of, resolve_settings
from cnnbench.measure.memory import is_out_of_memory
from cnnbench.pools import LocalPool, Pool
from cnnbench.records import Network, Recipe, Settings, Training
from cnnbench.report.training import document
from cnnbench.train import spread
from cnnbench.train.job import Feed, Job
from cnnbench.train.runner import run_job

RACE_S = 3.0


def settings_for(pool: Pool, recipe: Recipe, device: str, threads: int | None, tf32: bool | None) -> Settings:
    settings = pool.call(functools.partial(resolve_settings, device, "float32", threads, tf32, seconds=RACE_S))
    if recipe.graph and settings.device == "cpu":
        raise BadInput("--graph captures CUDA work, and the device is the CPU. Leave it out.")
    return settings


def carry_out(
    pool: Pool,
    job: Job,
    dataset: Dataset,
    out: Path,
    format_name: str,
    exports: Sequence[Path] | None,
    experiment: str | None = None,
    epoch_seconds: Mapping[Network, float] | None = None,
) -> None:
    """Train in a claimed folder, and report."""
    if isinstance(pool, LocalPool):
        with output.resumable(out, "epochs"):
            trainings = _train_here(job, dataset, out, epoch_seconds)
    else:
        with output.resumable(out, "runs"), output.status_line(log=True) as show:
            trainings = spread.run_job(job, dataset, out, pool, show)
    kind = "train" if experiment is None else "reproduce"
    machine = trainings[0].machine or describe_machine(torch.device(job.settings.device))
    profile = profile_of(kind, machine, trainings=trainings, experiment=experiment)
    output.emit(document(profile), profile, format_name, [out / folder.PROFILE, *(exports or ())])
    if failures := [run.failure for training in trainings for run in training.runs if run.failure]:
        raise Failure(f"{len(failures)} of the runs stopped early: {failures[0]}.")


def _train_here(job: Job, dataset: Dataset, out: Path, epoch_seconds: Mapping[Network, float] | None) -> list[Training]:
    weights = epoch_seconds or {n: models.count_macs(n, job.data.shape, job.data.classes) for n in job.networks}
    source = job.networks[0].model
    try:
        with (
            configured(job.settings, job.recipe.graph) as device,
            library_notes(),
            usercode.explained(f"Training {source}") if ":" in source else nullcontext(),
            TrainingProgress(job, weights) as progress,
        ):
            return run_job(job, Feed(dataset, source, device, job.data), out, progress)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(f"{job.settings.device} ran out of memory. Lower --batch or the network's width.") from error
