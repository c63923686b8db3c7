"""How `auto` chooses on CUDA."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor


def fastest(
    layer: Hashable, run: Callable[..., Tensor], operands: Sequence[Tensor | None], stock_impls: Sequence[str]
) -> str:
    return stock_impls[0]
