"""Comb against the fastest stock dense layer and the masked form, over many layers of 64 to 512 channels.

python tests/benchmarks/comb_speed.py            the usual CIFAR-sized layers
python tests/benchmarks/comb_speed.py SEED       16 layers drawn at random
"""

import random
import statistics
import sys

from cnnbench.analysis import compared, race_warnings
from cnnbench.bench import run_case
from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure.environment import resolve_settings
from cnnbench.records import Conv, Workload

ROWS = (("auto", "forward"), ("auto", "train"), ("reference", "forward"))


def usual_layers():
    for k in (3, 5):
        for channels, size in ((64, 32), (128, 16), (256, 8), (512, 4)):
            yield Workload(Conv(channels, channels, (k, k)), 32, (size, size), k)


def random_layers(seed):
    draw, found = random.Random(seed), 0
    while found < 16:
        k, batch, size = (3, 5)[found % 2], draw.choice((1, 2, 4, 8, 16, 32, 64)), draw.randint(7, 64)
        cin, cout = (draw.choice((64, 80, 96, 128, 160, 192, 256, 320, 384, 512)) for _ in range(2))
        if 2e8 < batch * size**2 * k**2 * cin * cout < 3e9:
            found += 1
            yield Workload(Conv(cin, cout, (k, k)), batch, (size, size), k)


def main():
    settings, ratios = resolve_settings("auto", "float32", None, None, seconds=0.5), []
    print(f"{'k  cin cout size batch':22} forward   train  masked  dense, % of peak")
    for work in random_layers(int(sys.argv[1])) if sys.argv[1:] else usual_layers():
        results = [run_case(Case(FILTERS["comb"], *row, work, settings)) for row in ROWS]
        found = [compared(result) for result in results]
        ratios.append([comparison.measured.value for comparison in found])
        layer = f"{work.next_k} {work.conv.cin:4} {work.conv.cout:4} {work.size[0]:4} {work.batch:5}"
        warnings = {warning for result in results for warning in race_warnings(result.measurement.race)}
        print(layer, *(f"{ratio:7.2f}" for ratio in ratios[-1]), f"{found[0].baseline.share_of_peak:6.0%}", *warnings)
    for name, average in (("geometric mean", statistics.geometric_mean), ("median", statistics.median)):
        print(f"{name:22}", *(f"{average(column):7.2f}" for column in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
