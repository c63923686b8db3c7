"""How far apart torch's threads are. A hypervisor moves them between core complexes, which changes real ratios."""

import time

import torch

PER_THREAD = 2**17  # floats: enough to outweigh starting the threads, and few enough to stay in a core's cache
REPEATS = 12


def handover_cost() -> float:
    """The time of work on data that another thread last wrote, over that of work on a thread's own data."""
    threads = torch.get_num_threads()
    if threads == 1:
        return 1.0
    data = torch.zeros((threads + 1) * PER_THREAD, dtype=torch.float32, device="cpu")
    own, shifted = data[:-PER_THREAD], data[PER_THREAD:]

    def seconds(other: torch.Tensor) -> float:
        start = time.perf_counter()
        own.neg_()
        other.neg_()
        return time.perf_counter() - start

    moving, staying = (min(seconds(other) for _ in range(REPEATS)) for other in (shifted, own))
    return round(moving / staying, 2)
