from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned() -> Iterator[None]:
    """Deterministic mode fills new tensors with NaN, which exposes any cell that a kernel fails to write."""
    before, threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True)  # the public setter also imports the compiler
    yield
    torch._C._set_deterministic_algorithms(before)
    torch.set_num_threads(threads)
