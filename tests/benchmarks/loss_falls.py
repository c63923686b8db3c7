"""Whether each VGG and Xception starts to learn under the default recipe, scaled to a few steps.

python tests/benchmarks/loss_falls.py CIFAR100_FOLDER [STEPS [MODEL...]]
"""

import itertools
import math
import statistics
import sys

from cnnbench.data import load
from cnnbench.measure.environment import configured, resolve_settings
from cnnbench.presets import CIFAR_RECIPE
from cnnbench.printed import VGG, XCEPTION
from cnnbench.train.job import Feed
from cnnbench.train.learner import Learner, learning_rate, new_model

if __name__ == "__main__":
    steps = int(sys.argv[2]) if sys.argv[2:] else 100
    with configured(resolve_settings("auto", "float32", None, None, seconds=1)) as device:
        feed = Feed(load("cifar100", sys.argv[1], default="cifar100"), "vgg11", device)
        print(f"{feed.data.name}, {steps} steps; guessing gives {math.log(100):.2f}")
        for network in (network for network in (*VGG, *XCEPTION) if network.model in (sys.argv[3:] or [network.model])):
            learner = Learner(new_model(network, feed.data, 0, device), CIFAR_RECIPE)
            epochs = (feed.train.shuffled(CIFAR_RECIPE, 0, epoch) for epoch in itertools.count())
            batches = enumerate(itertools.islice(itertools.chain.from_iterable(epochs), steps))
            losses = [learner.step(batch, learning_rate(CIFAR_RECIPE, step, steps)).item() for step, batch in batches]
            summary = f"first {losses[0]:.2f}, highest {max(losses):.2f}, last ten {statistics.fmean(losses[-10:]):.2f}"
            print(f"{network.label:22}", summary, flush=True)
