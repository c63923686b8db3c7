"""Filters against the fastest stock layer through the Python API, on layers drawn afresh for each seed.

python tests/benchmarks/layer_speed.py SET FILTERS [--seed N] [--count N] [--threads N]

SET is wide (64 to 512 channels), any, depthwise, networks or tiny. Each side runs in its faster layout, except in
the `planar` column, where both are channels-first. `goal` is the share reached of the counted ratio, or of the
roofline where that is lower. `auto` is the best implementation's time over that of `auto`.
"""

import argparse
import itertools
import random
import statistics
import time

import torch
from layer_shapes import SETS, draw_layers

from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure.clocks import clock_for, no_collection
from cnnbench.measure.environment import configured, resolve_settings
from cnnbench.measure.peaks import device_peaks
from cnnbench.operands import random_call

COLUMNS = ("speed-up", "planar", "goal", "auto", "over masked")
SECONDS, FEWEST_ROUNDS = 0.1, 5


def typical_times(calls, clock):
    """Medians over rounds in random order."""
    repeats = {
        key: min(20, 1 + int(1e-3 / min(clock.seconds(call, 1) for _ in range(2)))) for key, call in calls.items()
    }
    times, start = {key: [] for key in calls}, time.perf_counter()
    with no_collection():
        for done in itertools.count():
            if done >= FEWEST_ROUNDS and time.perf_counter() - start > SECONDS:
                return {key: statistics.median(seen) for key, seen in times.items()}
            for key in random.sample(list(calls), len(calls)):
                times[key].append(clock.seconds(calls[key], repeats[key]))


def measure(case, device, peaks):
    entry, work = case.filter, case.workload
    rivals = ("torch", "reference") if entry.name == "comb" else ("torch",)
    modules = {"stock": entry.baseline.build(work.conv)} | {i: entry.build(work.conv, i) for i in ("auto", *rivals)}
    calls = {}
    for name, module in modules.items():
        call = random_call(module, work, case.output_size, case.pass_name, device, "float32")
        calls |= {(name, layout): call.copy(layout, calls.get(("stock", layout))) for layout in case.stock_layouts}
    times = typical_times(calls, clock_for(device))
    best = {name: min(seconds for key, seconds in times.items() if key[0] == name) for name in modules}
    macs, limits = [], []
    for cost, module in ((entry.baseline.cost(work), modules["stock"]), (entry.cost(work), modules["auto"])):
        traffic = 4 * cost.traffic(work, case.pass_name, sum(p.numel() for p in module.parameters()))
        macs.append(cost.macs(work, case.pass_name))
        limits.append(max(2 * macs[-1] / peaks.flops_per_s, traffic / peaks.bytes_per_s))
    speedup, chosen = best["stock"] / best["auto"], calls["auto", "channels-first"].implementation()
    return best["stock"], (
        speedup,
        times["stock", "channels-first"] / times["auto", "channels-first"],
        speedup / min(macs[0] / macs[1], limits[0] / limits[1]),
        min(1, *(best[impl] / best["auto"] if impl != chosen else 1 for impl in rivals)),
        best.get("reference", float("nan")) / best["auto"],
    )


def summarise(title, rows):
    columns = list(zip(*(ratios for _, _, ratios in rows), strict=True))
    print(f"{title}, {len(rows)} layers")
    for name, summary in (("geometric mean", statistics.geometric_mean), ("median", statistics.median), ("worst", min)):
        print(f"  {name:44}", *(f"{summary(column):7.2f}" for column in columns))
    large = [ratios[0] for work, seconds, ratios in rows if seconds >= 2e-4 and work.conv.kernel[0] >= 3]
    print(
        f"  slower than stock: {sum(ratio < 1 for ratio in large)} of {len(large)} with K >= 3 and 0.2 ms or more",
        f"(worst {min(large, default=float('nan')):.2f}); 90% of the goal: {sum(g >= 0.9 for g in columns[2])};",
        f"auto within 5%: {sum(share >= 0.95 for share in columns[3])}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("filters")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    settings = resolve_settings("cpu", "float32", options.threads, None, seconds=SECONDS)
    print(f"{'batch  cin cout k size stride dil. groups':38} stock µs", *COLUMNS)
    with configured(settings) as device:
        peaks = device_peaks(settings)
        typical_times({"warm-up": lambda: torch.ones(2**22).sum()}, clock_for(device))
        for name, pass_name in itertools.product(options.filters.split(","), ("forward", "train")):
            drawn = draw_layers(options.set, options.seed)
            cases, rows = (Case(FILTERS[name], "auto", pass_name, work, settings) for work in drawn), []
            for case in itertools.islice((case for case in cases if not case.obstacle()), options.count):
                work, conv, (seconds, ratios) = case.workload, case.workload.conv, measure(case, device, peaks)
                rows.append((work, seconds, ratios))
                sizes = f"{work.batch:5} {conv.cin:4} {conv.cout:4} {conv.kernel[0]} {work.size[0]:4}"
                shape = f"{sizes} {conv.stride[0]:6} {conv.dilation[0]:4} {conv.groups:4}"
                print(f"{shape:38} {1e6 * seconds:7.0f}", *(f"{ratio:7.2f}" for ratio in ratios), flush=True)
            summarise(f"{name}, {pass_name}", rows)


if __name__ == "__main__":
    main()
