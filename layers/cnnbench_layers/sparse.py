"""Convolution with a connection table, as in LeNet (Mamalet and Garcia, ICANN 2012, Section 3.1)."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.geometry import IntOrPair, resolve_axes
from cnnbench_layers.wiring import Wiring, depthwise_table


class TableConv2d(nn.Module):
    """An unpadded convolution whose output map `j` reads only the input maps `table[j]`.

    `weight` holds one kernel per connection, in the table's order. Called alone, the layer is a stock dense
    convolution with zeros for the missing connections; inside a `TableChain` it can skip them.
    """

    slots: Tensor  # where each connection's kernel goes in the dense weight

    def __init__(
        self,
        in_channels: int,
        table: Iterable[Iterable[int]],
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        rows, cols = resolve_axes(kernel_size, stride, 0, 1)
        sources = tuple(map(tuple, table))
        maps = range(in_channels)
        if not sources or any(not row or len(set(row).intersection(maps)) != len(row) for row in sources):
            raise ValueError(f"each row of the table must name distinct maps from 0 to {in_channels - 1}")
        self.wiring = Wiring(in_channels, sources, (rows.kernel, cols.kernel), (rows.stride, cols.stride))
        self.groups = in_channels if sources == depthwise_table(in_channels) else 1
        self.masked = self.groups == 1 and any(row != tuple(maps) for row in sources)
        self.weight = nn.Parameter(torch.empty(self.wiring.weight_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(len(sources)))
        self.register_buffer("slots", self.weight.new_empty(0, dtype=torch.int64), persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Weights of variance 1 / fan-in, counting only the connections that exist; biases of zero."""
        inputs, table, (height, width), _ = self.wiring
        connections = self.wiring.connections
        bounds = [(3 / (len(table[target]) * height * width)) ** 0.5 for target, _ in connections]
        self.weight.uniform_(-1, 1).mul_(self.weight.new_tensor(bounds).view(-1, 1, 1))
        self.bias.zero_()
        slots = [target * inputs + source for target, source in connections]
        self.slots = torch.tensor(slots, device=self.weight.device)

    def dense_weight(self) -> Tensor:
        """The weight of the `nn.Conv2d`, with `self.groups` groups, that computes the same."""
        inputs, table, kernel, _ = self.wiring
        weight: Tensor = self.weight
        if self.masked:
            weight = weight.new_zeros(len(table) * inputs, *kernel).index_copy(0, self.slots, weight)
        return weight.view(len(table), -1, *kernel)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.dense_weight()
        if x.shape[-3:] == weight.shape[1:]:  # a layer of neurons, which is faster as a matrix product
            return F.linear(x.flatten(-3), weight.flatten(1), self.bias)[..., None, None]
        return F.conv2d(x, weight, self.bias, self.wiring.stride, groups=self.groups)

    def extra_repr(self) -> str:
        inputs, table, kernel, stride = self.wiring
        return f"{inputs}, {len(table)}, connections={len(self.weight)}, kernel_size={kernel}, stride={stride}"
