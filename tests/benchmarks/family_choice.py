"""How much slower the family of CPU kernels that is chosen by estimate is than the fastest one, pass by pass.

python tests/benchmarks/family_choice.py [SEED] [COUNT] [SET]
"""

import functools
import itertools
import random
import statistics
import sys

import torch
from layer_shapes import draw_layers
from layer_speed import typical_times

from cnnbench import costs
from cnnbench.measure.clocks import clock_for
from cnnbench.operands import LAYOUTS
from cnnbench_layers.geometry import ConvSpec
from cnnbench_layers.kernels.numba import convolution


def passes(family, layer, x, weight, grad, layout):
    yield functools.partial(family.forward, layer, x, weight, None, layout)
    for needs in ((True, False, False), (False, True, True)):
        yield functools.partial(family.backward, layer, grad, x, weight, needs, layout)


def main(seed=0, count=100, layers="any"):
    draw, clock, losses = random.Random(seed), clock_for(torch.device("cpu")), []
    for work in itertools.islice(draw_layers(layers, seed), count):
        conv, (name, layout) = work.conv, draw.choice(list(LAYOUTS.items()))
        spec = ConvSpec(*costs.axes_of(conv), conv.groups, *draw.choice([(), (True, 0, 1)]))
        layer = convolution.Layer(spec, conv.cin, conv.cout, *work.size)
        shapes = [(work.batch, conv.cin, *work.size), (conv.cout, layer.in_per_group, *conv.kernel)]
        shapes.append((work.batch, conv.cout, *layer.out_size))
        tensors = [torch.randn(shape).clone(memory_format=layout) for shape in shapes]
        for kind, calls in enumerate(
            zip(*(passes(f, layer, *tensors, layout) for f in convolution.FAMILIES), strict=True)
        ):
            setting = layer, work.batch, kind, layout == torch.contiguous_format, torch.get_num_threads()
            cycles = {family: family.cycles(*setting) for family in convolution.FAMILIES}
            close = {f: call for f, call in zip(cycles, calls, strict=True) if cycles[f] < 3 * min(cycles.values())}
            times = typical_times(close, clock) if len(close) > 1 else dict.fromkeys(close, 1)
            chosen = min(close, key=cycles.get)
            losses.append(times[chosen] / min(times.values()))
            if losses[-1] > 1.15:
                print(
                    f"{losses[-1]:.2f} {chosen.__name__.rpartition('.')[2]:9} pass {kind}, {name}, comb {spec.is_comb}",
                    *shapes,
                )
    print(f"mean {statistics.fmean(losses):.3f}, within 5%: {sum(loss <= 1.05 for loss in losses)} of {len(losses)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
