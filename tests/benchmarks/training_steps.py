"""Whole training steps of the comb stack and comb VGG-16 against their standard networks, at batch 100."""

from cnnbench.analysis import median_time, paired_speedup, race_warnings
from cnnbench.measure.environment import configured, resolve_settings
from cnnbench.presets import PRESETS, published_size
from cnnbench.records import Network
from cnnbench.train import estimate, speed
from cnnbench.train.job import Feed

if __name__ == "__main__":
    settings = resolve_settings("auto", "float32", None, None, seconds=5)
    with configured(settings) as device:
        for network in (Network("stack", "comb", 8, 64), Network("vgg16", "comb")):
            preset = PRESETS[network.model]
            feed = Feed(estimate.noise(published_size(preset.dataset)), network.model, device)
            race = speed.race_steps(network, preset.recipe, feed, settings)
            times = " against ".join(f"{median_time(side) * 1e3:.0f} ms" for side in (race.candidate, race.baseline))
            ratio = "{:.2f} ({:.2f}-{:.2f})".format(*paired_speedup(race.baseline, race.candidate))
            print(f"{network.label}: {times}, {ratio}", *race_warnings(race))
