"""What a call costs beyond nn.Conv2d's, on a layer so small that its arithmetic takes no time."""

import itertools
import timeit

import torch

from cnnbench.filters import FILTERS
from cnnbench.operands import LAYOUTS, random_call
from cnnbench.records import Conv, Workload

WORK = Workload(Conv(4, 4, (3, 3)), 1, (2, 2), 3)


NAMES, PASSES = ("standard", "comb", "cs", "sep-hv", "cs-sep-hv"), ("forward", "train")


def call_for(name, pass_name, layout):
    entry = FILTERS[name]
    size, module = (1, 1) if entry.pools else WORK.size, entry.build(WORK.conv, "auto")
    return random_call(module, WORK, size, pass_name, torch.device("cpu"), "float32").copy(layout)


calls = {key: call_for(*key) for key in itertools.product(NAMES, PASSES, LAYOUTS)}
# In turns, so that a slow spell of the machine does not fall on one layer.
rounds = [{key: 1e6 * timeit.timeit(call, number=200) / 200 for key, call in calls.items()} for _ in range(30)]
for name in NAMES:
    times = {each: max(min(seen[name, each, layout] for seen in rounds) for layout in LAYOUTS) for each in PASSES}
    print(f"{name:10}", *(f"{each} {time:6.1f} µs" for each, time in times.items()))
