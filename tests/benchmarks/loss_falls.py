"""Whether each VGG and Xception starts to learn, with the recipe's schedule scaled to a few steps."""

import argparse
import dataclasses
import fnmatch
import itertools
import math
import statistics

from cnnbench.data import Split, load
from cnnbench.measure.environment import configured, resolve_settings
from cnnbench.presets import CIFAR_RECIPE
from cnnbench.printed import VGG, XCEPTION
from cnnbench.train.job import Feed
from cnnbench.train.learner import Learner, learning_rate, new_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with CIFAR-100")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=CIFAR_RECIPE.lr)
    parser.add_argument("--only", default="*", help="a pattern such as 'vgg*-comb'")
    parser.add_argument("--batch", type=int, default=CIFAR_RECIPE.batch)
    parser.add_argument("--images", type=int, help="train on only this many, which shows learning sooner")
    options = parser.parse_args()
    steps, recipe = options.steps, dataclasses.replace(CIFAR_RECIPE, lr=options.lr, batch=options.batch)
    with configured(resolve_settings("auto", "float32", None, None, seconds=1)) as device:
        data = load("cifar100", options.data, default="cifar100")
        train = Split(data.train.images[: options.images], data.train.labels[: options.images])
        feed = Feed(dataclasses.replace(data, train=train), "vgg11", device)
        print(f"{feed.data.name}, {feed.data.train:,} images, {steps} steps; guessing gives {math.log(100):.2f}")
        for network in (network for network in (*VGG, *XCEPTION) if fnmatch.fnmatch(network.label, options.only)):
            learner = Learner(new_model(network, feed.data, 0, device), recipe)
            epochs = (feed.train.shuffled(recipe, 0, epoch) for epoch in itertools.count())
            batches = enumerate(itertools.islice(itertools.chain.from_iterable(epochs), steps))
            losses = [learner.step(batch, learning_rate(recipe, step, steps)).item() for step, batch in batches]
            summary = f"first {losses[0]:.2f}, highest {max(losses):.2f}, last ten {statistics.fmean(losses[-10:]):.2f}"
            print(f"{network.label:22}", summary, flush=True)
