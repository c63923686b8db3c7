"""Scores training recipes for every LeNet variant on MNIST's last 10,000 training images.

    python tests/benchmarks/lenet_recipe.py DATA 0.1,5e-4,0.1 0.2,1e-4,0.1 [--seeds 0 1]

A recipe is learning rate, weight decay and label smoothing. The test images are not used.
"""

import argparse
import math
import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cnnbench.data import load
from cnnbench.models.lenet import INPUT_SHAPE, VARIANTS, LeNet

EPOCHS, WARMUP_EPOCHS, BATCH, TRAINING_IMAGES = 25, 1, 128, 50_000


class Recipe(NamedTuple):
    rate: float
    decay: float
    smoothing: float


def validation_error(name: str, recipe: Recipe, seed: int, images: Tensor, labels: Tensor) -> float:
    """In percent after the last epoch, or NaN if the run diverged."""
    torch.manual_seed(seed)
    model = LeNet(name)
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=recipe.decay, fused=True)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(TRAINING_IMAGES).split(BATCH)]
    warmup = len(batches) * WARMUP_EPOCHS // EPOCHS
    for step, chosen in enumerate(batches):
        cosine = (1 + math.cos(math.pi * step / len(batches))) / 2
        optimiser.param_groups[0]["lr"] = recipe.rate * min(1, (step + 1) / warmup) * cosine
        logits = model(images.index_select(0, chosen))
        loss = F.cross_entropy(logits, labels[chosen], label_smoothing=recipe.smoothing)
        if not math.isfinite(loss.item()):
            return math.nan
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        wrong = model(images[TRAINING_IMAGES:]).argmax(1) != labels[TRAINING_IMAGES:]
    return 100 * wrong.double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds MNIST")
    parser.add_argument("recipes", nargs="+", type=lambda text: Recipe(*map(float, text.split(","))))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    split = load("mnist", options.data, default="mnist").train
    pixels = torch.tensor(split.images).view(-1, 1, 28, 28)
    images = F.pad(pixels, [(INPUT_SHAPE[-1] - 28) // 2] * 4) * (1.275 / 255) - 0.1
    labels = torch.tensor(split.labels, dtype=torch.int64)
    print("", *Recipe._fields, "seed", *VARIANTS, "mean", "", sep=" | ")
    for recipe in options.recipes:
        for seed in options.seeds:
            errors = [validation_error(name, recipe, seed, images, labels) for name in VARIANTS]
            cells = (f"{error:.2f}" for error in (*errors, statistics.fmean(errors)))
            print("", *recipe, seed, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
