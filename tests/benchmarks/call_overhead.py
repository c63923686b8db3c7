"""What a call costs beyond nn.Conv2d's, on a layer so small that its arithmetic takes no time."""

import timeit

import torch

from cnnbench.filters import FILTERS
from cnnbench.operands import LAYOUTS, random_call
from cnnbench.records import Conv, Workload

WORK = Workload(Conv(4, 4, (3, 3)), 1, (2, 2), 3)


def microseconds(name, pass_name, layout):
    entry = FILTERS[name]
    size, module = (1, 1) if entry.pools else WORK.size, entry.build(WORK.conv, "auto")
    call = random_call(module, WORK, size, pass_name, torch.device("cpu"), "float32").copy(layout)
    return 1e6 * min(timeit.repeat(call, number=500, repeat=9)) / 500


for name in ("standard", "comb", "cs", "sep-hv", "cs-sep-hv"):
    times = {each: max(microseconds(name, each, layout) for layout in LAYOUTS) for each in ("forward", "train")}
    print(f"{name:10}", *(f"{each} {time:6.1f} µs" for each, time in times.items()))
