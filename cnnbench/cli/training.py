"""What `train` and `reproduce` both do once they have a job."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import typer

from cnnbench import models, usercode
from cnnbench.cli import output
from cnnbench.cli.progress import TrainingProgress
from cnnbench.data import Dataset
from cnnbench.errors import BadInput, Failure
from cnnbench.measure.environment import configured, new_profile, resolve_settings
from cnnbench.measure.memory import is_out_of_memory
from cnnbench.records import Network, Recipe, Settings
from cnnbench.report.training import document
from cnnbench.train import folder
from cnnbench.train.job import Feed, Job
from cnnbench.train.runner import run_job

RACE_S = 3.0


def settings_for(recipe: Recipe, device: str, threads: int | None, tf32: bool | None) -> Settings:
    settings = resolve_settings(device, "float32", threads, tf32, seconds=RACE_S)
    if recipe.graph and settings.device == "cpu":
        raise BadInput("--graph captures CUDA work, and the device is the CPU. Leave it out.")
    return settings


def carry_out(
    job: Job,
    dataset: Dataset,
    out: Path,
    format_name: str,
    exports: Sequence[Path] | None,
    experiment: str | None = None,
    epoch_seconds: Mapping[Network, float] | None = None,
) -> None:
    """Train in a claimed folder, and report."""
    weights = epoch_seconds or {n: models.count_macs(n, job.data.shape, job.data.classes) for n in job.networks}
    source = job.networks[0].model
    guard = usercode.explained(f"Training {source}") if ":" in source else nullcontext()
    try:
        with (
            configured(job.settings, job.recipe.graph) as device,
            output.library_notes(),
            guard,
            TrainingProgress(job, weights) as progress,
        ):
            trainings = run_job(job, Feed(dataset, job.networks[0].model, device, job.data), out, progress)
    except KeyboardInterrupt:
        output.note(f"Interrupted. Finished epochs are saved in {out}; add --resume to continue.")
        raise typer.Exit(130) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(f"{job.settings.device} ran out of memory. Lower --batch or the network's width.") from error
    kind = "train" if experiment is None else "reproduce"
    profile = new_profile(kind, job.settings.device, trainings=trainings, experiment=experiment)
    output.emit(document(profile), profile, format_name, [out / folder.PROFILE, *(exports or ())])
    if failures := [run.failure for training in trainings for run in training.runs if run.failure]:
        raise Failure(f"{len(failures)} of the runs stopped early: {failures[0]}.")
