"""A job on a cluster. Workers share no disk with this machine, so checkpoints travel with the tasks."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from cnnbench.data import Dataset
from cnnbench.errors import Failure
from cnnbench.files import replacing
from cnnbench.measure.environment import configured, describe_machine
from cnnbench.pools import Crash, Pool
from cnnbench.records import Network, Run, Training
from cnnbench.train import checkpoints, loop, runner
from cnnbench.train.job import Feed, Job


def _train(job: Job, dataset: Dataset, network: Network, seed: int, saved: bytes | None) -> tuple[Run, bytes | None]:
    with configured(job.settings, job.recipe.graph) as device, tempfile.TemporaryDirectory() as folder:
        path, feed = Path(folder, "run.pt"), Feed(dataset, network.model, device, job.data)
        if saved is not None:
            path.write_bytes(saved)
        run = loop.train(network, job.recipe, seed, feed, path, lambda epochs, text: None)
        return run, path.read_bytes() if path.exists() else None


def _measure(job: Job, dataset: Dataset, network: Network, runs: list[Run], first: bytes | None) -> Training:
    with configured(job.settings, job.recipe.graph) as device, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pt")
        path.write_bytes(first or b"")
        training = runner.measure_network(network, job, Feed(dataset, network.model, device, job.data), runs, path)
        return dataclasses.replace(training, machine=describe_machine(device))


def run_job(job: Job, dataset: Dataset, folder: Path, pool: Pool, show: Callable[[str], None]) -> list[Training]:
    paths = {(n, seed): job.checkpoint(folder, n, seed) for n, seed in itertools.product(job.networks, job.seeds)}
    saved = {key: checkpoints.load(path).run for key, path in paths.items() if path.exists()}
    runs = {key: run for key, run in saved.items() if len(run.history) >= job.recipe.epochs}
    left = [key for key in paths if key not in runs]
    tasks = [
        functools.partial(_train, job, dataset, *key, paths[key].read_bytes() if key in saved else None) for key in left
    ]
    show(f"Training {len(left)} of {len(paths)} runs")
    for index, result in pool.each(tasks):
        key = left[index]
        runs[key], content = (Run(key[1], [], None, result.reason), None) if isinstance(result, Crash) else result
        if content is not None:
            with replacing(paths[key]) as draft:
                draft.write_bytes(content)
        show(f"{len(runs)} of {len(paths)} runs done")

    def measuring(network: Network) -> Callable[[], Training]:
        own, first = [runs[network, seed] for seed in job.seeds], paths[network, job.seeds[0]]
        return functools.partial(
            _measure, job, dataset, network, own, first.read_bytes() if runner.is_fused(network, own) else None
        )

    show("Measuring speed and memory")
    trainings = []
    for index, measured in sorted(pool.each(list(map(measuring, job.networks))), key=lambda item: item[0]):
        if isinstance(measured, Crash):
            raise Failure(
                f"Measuring {job.networks[index].label} failed: {measured.reason}. Its runs are saved in {folder}."
            )
        trainings.append(measured)
    return trainings
