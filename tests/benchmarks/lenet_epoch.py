"""Times a training epoch of each LeNet variant, with the kernels and in plain PyTorch, side by side.

python tests/benchmarks/lenet_epoch.py [--inference] [--batch N] [--threads 2] [--rounds 7] [--share 0.06]

Both sides go through the loop of `cnnbench train`, with LeNet's recipe. In a turn the kernels run a whole epoch.
Plain PyTorch runs a share of one, which leaves out its shuffle; `--share 1` gives it whole epochs too.
"""

import argparse
import dataclasses
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from cnnbench.data import Split
from cnnbench.measure.allocator import keep_freed_memory
from cnnbench.models.lenet import VARIANTS, LeNet
from cnnbench.presets import LENET_RECIPE
from cnnbench.train.batches import Batch, Images, scaling_for
from cnnbench.train.learner import Learner
from cnnbench.train.loop import timed_steps

IMAGES, INFERENCE_BATCH = 60_000, 1_000
PAPER_SPEEDUPS = dict(zip(VARIANTS, (1.0, 2.6, 1.6, 1.6, 3.3, 2.9), strict=True))
FORMS = ("numba", "planar", "channels-last")
# Runs a share of an epoch, and returns the seconds that a whole one would take.
Turn = Callable[[float], float]


def build(name: str, form: str) -> nn.Module:
    # The bare layers follow the input's layout, where LeNet would choose one.
    return LeNet(name, "numba") if form == "numba" else LeNet(name, "torch").layers


def in_form(images: Tensor, form: str) -> Tensor:
    """With one channel the layouts differ only in that channel's stride, so nothing is copied."""
    if form == "numba":
        return images
    size, _, *rest = images.stride()
    return images.as_strided(images.shape, (size, size if form == "planar" else 1, *rest))


def training(name: str, form: str, images: Images, batch: int) -> Turn:
    recipe = dataclasses.replace(LENET_RECIPE, batch=batch)
    learner, steps = Learner(build(name, form), recipe), images.steps_per_epoch(batch)

    def epoch() -> Iterator[Batch]:
        return ((in_form(x, form), labels) for x, labels in images.shuffled(recipe, 0, random.randrange(1000)))

    def turn(share: float) -> float:
        batches, rate = epoch(), recipe.lr / 1000  # the same work, and no risk of diverging
        learner.step(next(batches), rate)  # refills the caches that the previous contender emptied
        count = math.ceil(share * steps)
        batches = epoch() if count == steps else itertools.islice(batches, count)
        return timed_steps(learner, batches, [rate] * count, 0, lambda *_: None)[1] * steps / count

    return turn


def inference(name: str, form: str, batches: list[Tensor]) -> Turn:
    model, batches = build(name, form), [in_form(x, form) for x in batches]

    @torch.no_grad()
    def turn(share: float) -> float:
        model(random.choice(batches))
        chosen, start = random.sample(batches, math.ceil(share * len(batches))), time.perf_counter()
        for x in chosen:
            model(x)
        return (time.perf_counter() - start) * len(batches) / len(chosen)

    return turn


def ratio(slow: list[float], fast: list[float]) -> str:
    """The median and quartiles of the rounds' ratios."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(slow, fast, strict=True)])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inference", action="store_true", help="time predictions instead of training")
    parser.add_argument("--batch", type=int, help=f"{LENET_RECIPE.batch}, or {INFERENCE_BATCH} for predictions")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--share", type=float, default=0.06, help="of an epoch, in each turn of plain PyTorch")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    noise = np.random.default_rng(0)
    split = Split(noise.integers(256, size=(IMAGES, 1, 28, 28), dtype=np.uint8), noise.integers(10, size=IMAGES))
    images, keys = (
        Images(split, scaling_for("lenet", split), torch.device("cpu")),
        list(itertools.product(VARIANTS, FORMS)),
    )
    if options.inference:
        batches = [x for x, _ in images.in_order(options.batch or INFERENCE_BATCH)]
        turns = {key: inference(*key, batches) for key in keys}
    else:
        turns = {key: training(*key, images, options.batch or LENET_RECIPE.batch) for key in keys}
    for turn in turns.values():
        turn(0.005)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in keys}
    for _ in range(options.rounds):
        for name, form in random.sample(keys, len(keys)):
            times[name, form].append(turns[name, form](1 if form == "numba" else options.share))

    plain = {n: min(times[n, "planar"], times[n, "channels-last"], key=statistics.median) for n in VARIANTS}
    ratios = ["numba over plain", "over standard, numba", "over standard, plain", "paper, training"]
    table = Table("variant", *(f"{form} s" for form in FORMS), *ratios, title=f"{IMAGES:,} images")
    for name in VARIANTS:
        table.add_row(
            name,
            *(f"{statistics.median(times[name, form]):.3f}" for form in FORMS),
            ratio(plain[name], times[name, "numba"]),
            ratio(times["standard", "numba"], times[name, "numba"]),
            ratio(plain["standard"], plain[name]),
            str(PAPER_SPEEDUPS[name]),
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
