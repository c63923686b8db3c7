"""Time and peak memory of a training pass at ten times the batch, and at ten times the map's area."""

import timeit

import torch
from layer_shapes import layer

from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure.environment import configured, resolve_settings
from cnnbench.measure.memory import peak_bytes
from cnnbench.operands import random_call

LAYERS = {"64 to 64": (64, 64, 1), "3 to 8": (3, 8, 1), "depthwise": (64, 64, 64)}


def cost(name, batch, size, cin, cout, groups):
    work = layer(batch, cin, cout, 3, size, groups=groups)
    output_size = Case(FILTERS[name], "auto", "train", work, settings).output_size
    module = FILTERS[name].build(work.conv, "auto")
    call = random_call(module, work, output_size, "train", device, "float32").copy("channels-last")
    return torch.tensor([min(timeit.repeat(call, number=1, repeat=7)), peak_bytes(call, device)])


settings = resolve_settings("cpu", "float32", None, None, seconds=1)
print(f"{'':22}10x batch: time, memory   10x area: time, memory")
with configured(settings) as device:
    for title, channels in LAYERS.items():
        for name in ("standard", "comb", "cs", "sep-hv", "cs-sep-hv"):
            usual, *larger = (cost(name, *sizes, *channels) for sizes in ((32, 32), (320, 32), (32, 101)))
            print(f"{name:10} {title:10}", *(f"{ratio:11.1f}" for each in larger for ratio in each / usual))
