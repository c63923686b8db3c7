"""The speed-ups that `cnnbench layer` prints, beside a plain timing loop that imports nothing from the tool.

python tests/benchmarks/plain_loop.py [BATCH,CHANNELS,SIZE,K ...]
"""

import csv
import io
import json
import os
import statistics
import subprocess
import sys
import time

import torch
from torch import nn

from cnnbench_layers import CombConv2d, FusedConvPool2d, SpatialSeparableConv2d

SHAPES = ("32,64,32,3", "8,128,14,3", "16,32,28,5")
LAYERS = {"comb": CombConv2d, "cs": FusedConvPool2d, "sep-hv": SpatialSeparableConv2d}
ALLOCATORS = {"keeping memory": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}, "default": {}}


def step(layer, x, layout, train):
    layer = layer.to(memory_format=layout).requires_grad_(train)
    x = x.clone(memory_format=layout).requires_grad_(train)
    grad = torch.randn(layer(x).shape).contiguous(memory_format=layout)
    return (lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)) if train else lambda: layer(x)


def mean_time(call):
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.04:
        call()
        calls += 1
    return elapsed / calls


def speedup(name, train, batch, channels, size, k):
    def stock():
        conv = nn.Conv2d(channels, channels, k, padding=k // 2)
        return nn.Sequential(conv, nn.AvgPool2d(2)) if name == "cs" else conv

    builders = stock, lambda: LAYERS[name](channels, channels, k, padding=k // 2)
    x, layouts = torch.randn(batch, channels, size, size), (torch.contiguous_format, torch.channels_last)
    calls = [step(build(), x, layout, train) for build in builders for layout in layouts]
    passes = [list(map(mean_time, calls)) for _ in range(5)]
    times = [statistics.median(each) for each in zip(*passes, strict=True)]
    return min(times[:2]) / min(times[2:])


def python(*arguments, **environment):
    return subprocess.check_output([sys.executable, *arguments], text=True, env=os.environ | environment)


if __name__ == "__main__" and sys.argv[1:2] == ["--loop"]:
    sizes = list(map(int, sys.argv[2].split(",")))
    print(json.dumps([speedup(name, train, *sizes) for name in LAYERS for train in (False, True)]))
elif __name__ == "__main__":
    print("shape, filter, pass, printed, and its excess over the loop's (target: within 5%):", " | ".join(ALLOCATORS))
    for shape in sys.argv[1:] or SHAPES:
        options = "--batch {} --c {} --size {} --k {} --format csv".format(*shape.split(",")).split()
        printed = python("-m", "cnnbench", "layer", "--device", "cpu", "--type", ",".join(LAYERS), *options)
        loops = [json.loads(python(__file__, "--loop", shape, **allocator)) for allocator in ALLOCATORS.values()]
        for row, *plain in zip(csv.DictReader(io.StringIO(printed)), *loops, strict=True):
            ours = float(row["speedup"])
            print(shape, row["filter"], row["pass"], f"{ours:.2f}", " | ".join(f"{ours / p - 1:+.1%}" for p in plain))
