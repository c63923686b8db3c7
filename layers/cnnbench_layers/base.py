"""What every filter with several implementations does on a call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from cnnbench_layers import eager, stock
from cnnbench_layers.geometry import Axis


class FilterLayer(nn.Module, ABC):
    in_channels: int
    axes: tuple[Axis, Axis]
    impl: str

    @abstractmethod
    def _weights(self) -> tuple[Any, ...]:
        """The operands that follow the input."""

    @abstractmethod
    def _settings(self) -> Hashable:
        """Every attribute that the next three methods read."""

    @abstractmethod
    def _choose(self, *operands: Any) -> str:
        """The implementation to use."""

    @abstractmethod
    def _run(self, impl: str, *operands: Any) -> Tensor: ...

    @abstractmethod
    def _prepare_numba(self, operands: tuple[Any, ...]) -> eager.Call:
        """`_run` on the CPU kernels, for operands of this form. Layers with the same settings share it."""

    def operands(self, x: Tensor) -> tuple[Any, ...]:
        return self._checked(x, *self._weights())

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return self._choose(*self.operands(x))

    def forward(self, x: Tensor) -> Tensor:
        given: tuple[Any, ...] = x, *self._weights()  # once, because a parametrisation computes them on each access
        kind = type(self)._prepare_numba  # not the class: a parametrised layer has its own, which keeps it alive
        if call := eager.shortcut(given, (kind, self.in_channels, self.impl, self._settings()), self._prepare):
            return call(*given)
        operands = self._checked(*given)
        y = self._run(self._choose(*operands), *operands)
        return y if x.dim() == 4 else y.squeeze(0)

    def _checked(self, x: Tensor, *weights: Tensor | None) -> tuple[Any, ...]:
        return stock.operands(x, self.in_channels, self.axes, *weights)

    def _prepare(self, given: tuple[Any, ...]) -> eager.Call | None:
        on_kernels = self._choose(*self._checked(*given)) == "numba" and given[0].dim() == 4
        return self._prepare_numba(given) if on_kernels else None
