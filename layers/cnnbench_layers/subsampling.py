"""LeNet's trainable subsampling layer (Mamalet and Garcia, ICANN 2012, Section 2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers import reference
from cnnbench_layers.geometry import check_channels, check_choice, check_input, fused_axes

WINDOW = fused_axes(1, 0)


class Subsampling2d(nn.Module):
    """The mean of each 2x2 block, times a coefficient, plus a bias; one of each per map."""

    def __init__(
        self,
        channels: int,
        *,
        impl: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(channels, channels, 1)
        check_choice("impl", impl, ("auto", "reference", "torch"))
        self.channels, self.impl = channels, impl
        self.weight = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start as a plain mean."""
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x.shape, self.channels, *WINDOW)
        if self.impl == "reference":
            return reference.subsampling2d(x, self.weight, self.bias)
        return F.avg_pool2d(x, 2) * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)

    def extra_repr(self) -> str:
        return f"{self.channels}, impl={self.impl!r}"
