"""The progress of a training job, with the time left."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from cnnbench.cli.output import occasional_notes
from cnnbench.phrases import duration
from cnnbench.records import Network

if TYPE_CHECKING:
    from cnnbench.train.job import Job


class TrainingProgress:
    """A bar on a terminal, and a line now and then in a log. Drawing happens only between steps."""

    def __init__(self, job: "Job", weights: Mapping[Network, float]) -> None:
        """`weights` are the networks' relative costs per epoch."""
        self._weights, self._epochs = weights, job.recipe.epochs
        self._total = sum(weights.values()) * len(job.seeds) * job.recipe.epochs
        self._done: dict[tuple[Network, int], float] = {}
        self._timed_work = self._timed_seconds = 0.0
        self._last, self._log = time.monotonic(), occasional_notes()
        console = Console(stderr=True)
        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        self._bar = Progress(
            BarColumn(12), text, console=console, auto_refresh=False, transient=True, expand=True,
            disable=not console.is_terminal, redirect_stdout=False,
        )  # fmt: skip
        self._task = self._bar.add_task("Preparing", total=self._total)

    def __enter__(self) -> "TrainingProgress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def training(self, network: Network, seed: int, epochs_done: float, text: str) -> None:
        now, before = time.monotonic(), self._done.get((network, seed))
        # A run's first report includes its start-up and any resumed epochs, and says nothing of the rate.
        if before is not None and epochs_done - before <= 1:
            self._timed_work += (epochs_done - before) * self._weights[network]
            self._timed_seconds += now - self._last
        self._done[network, seed], self._last = epochs_done, now
        done = sum(epochs * self._weights[each] for (each, _), epochs in self._done.items())
        left = (
            f"{duration((self._total - done) * self._timed_seconds / self._timed_work)} left: "
            if self._timed_work
            else ""
        )
        line = f"{left}{network.label}, seed {seed}, epoch {epochs_done:.1f}/{self._epochs}, {text}"
        self._bar.update(self._task, completed=done, description=line, refresh=True)
        if self._bar.disable:
            self._log(line)

    def measuring(self, network: Network) -> None:
        self._bar.update(self._task, description=f"Measuring {network.label}'s speed and memory", refresh=True)
