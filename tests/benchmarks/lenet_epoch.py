"""Times a training epoch of each LeNet variant, with the kernels and in plain PyTorch, side by side.

python tests/benchmarks/lenet_epoch.py [--inference] [--threads 2] [--rounds 7] [--steps 20]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor

from cnnbench.measure.allocator import keep_freed_memory
from cnnbench.models.lenet import INPUT_SHAPE, VARIANTS, LeNet

IMAGES, TRAINING_BATCH, INFERENCE_BATCH = 60_000, 128, 1_000
PAPER_SPEEDUPS = dict(zip(VARIANTS, (1.0, 2.6, 1.6, 1.6, 3.3, 2.9), strict=True))
FORMS = {
    "numba": ("numba", torch.contiguous_format),
    "planar": ("torch", torch.contiguous_format),
    "channels-last": ("torch", torch.channels_last),
}
Step = Callable[[], None]


def make_step(name: str, form: str, images: Tensor, labels: Tensor, inference: bool) -> Step:
    impl, layout = FORMS[form]
    model = LeNet(name, impl)
    if impl == "torch":
        model = model.layers  # these follow the input's layout, where LeNet would choose one
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def train() -> None:
        chosen = torch.randint(IMAGES, (TRAINING_BATCH,))
        batch = images.index_select(0, chosen).to(memory_format=layout)
        loss = F.cross_entropy(model(batch), labels.index_select(0, chosen))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    @torch.no_grad()
    def predict() -> None:
        first = random.randrange(0, IMAGES, INFERENCE_BATCH)
        model(images[first : first + INFERENCE_BATCH].to(memory_format=layout))

    return predict if inference else train


def seconds_per_step(step: Step, count: int) -> float:
    step()  # refills the caches that the previous contender emptied
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def ratio(slow: list[float], fast: list[float]) -> str:
    """The median and quartiles of the rounds' ratios."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(slow, fast, strict=True)])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inference", action="store_true", help="time predictions instead of training")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=20, help="in each turn of a round")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    images, labels = torch.rand(IMAGES, *INPUT_SHAPE), torch.randint(10, (IMAGES,))
    steps = {(n, f): make_step(n, f, images, labels, options.inference) for n in VARIANTS for f in FORMS}
    for step in steps.values():
        seconds_per_step(step, 2)
    per_epoch = IMAGES / (INFERENCE_BATCH if options.inference else TRAINING_BATCH)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in steps}
    for _ in range(options.rounds):
        for key in random.sample(list(steps), len(steps)):
            times[key].append(per_epoch * seconds_per_step(steps[key], options.steps))

    plain = {n: min(times[n, "planar"], times[n, "channels-last"], key=statistics.median) for n in VARIANTS}
    ratios = ["numba over plain", "over standard, numba", "over standard, plain", "paper, training"]
    table = Table("variant", *(f"{form} s" for form in FORMS), *ratios, title=f"{IMAGES:,} images")
    for name in VARIANTS:
        table.add_row(
            name,
            *(f"{statistics.median(times[name, form]):.3f}" for form in FORMS),
            ratio(plain[name], times[name, "numba"]),
            ratio(times["standard", "numba"], times[name, "numba"]),
            ratio(plain["standard"], plain[name]),
            str(PAPER_SPEEDUPS[name]),
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
