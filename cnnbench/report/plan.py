"""An experiment's plan, with its estimated time."""

from collections.abc import Sequence
from dataclasses import dataclass

from cnnbench.analysis import is_busy
from cnnbench.phrases import duration
from cnnbench.records import Data, Network, Recipe, Settings
from cnnbench.report.document import Block, Document, Notes, Table, exact, significant
from cnnbench.report.training import describe_recipe


@dataclass(frozen=True)
class Estimate:
    network: Network
    macs: int
    runs: int  # left to do, as are the epochs
    epochs: int
    epoch_s: float  # with its evaluation
    total_s: float
    other_load: float | None


def document(name: str, data: Data, recipe: Recipe, settings: Settings, estimates: Sequence[Estimate]) -> Document:
    setting = [f"Data: {data.name}, {data.train:,} training images", f"Recipe: {describe_recipe(recipe)}"]
    rows = [
        [e.network.label, exact(e.macs), str(e.runs), exact(e.epochs), significant(e.epoch_s), duration(e.total_s)]
        for e in estimates
    ]
    time = duration(sum(estimate.total_s for estimate in estimates))
    total = f"About {time} on one device ({settings.device}), from a few timed steps of each."
    blocks: list[Block] = [
        Notes(None, setting + ([data.note] if data.note else [])),
        Table("Left to run", ["network", "MACs an image", "runs", "epochs", "epoch, s", "time"], rows),
        Notes(None, [total, "Cut it down with --epochs, --seeds or --only."]),
    ]
    if any(is_busy(estimate.other_load) for estimate in estimates):
        blocks.append(Notes("Warnings", ["The machine was busy with other work, so the estimate is long."], True))
    return Document(f"Plan: {name}", blocks, [vars(e) | {"network": e.network.label} for e in estimates])
