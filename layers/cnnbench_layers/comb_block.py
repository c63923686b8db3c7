"""Comb convolution with ReLU and BatchNorm (Li, Zhou, Huo and Kung, Section 4.2 and Fig. 3)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers import comb, halves, reference
from cnnbench_layers.geometry import ConvSpec, IntOrPair, check_choice
from cnnbench_layers.layout import result_format


class CombBlock(nn.Module):
    """Convolution and ReLU on the convolved positions; the uniform mapping passes both by.

    `norm="pre"` normalises the convolved positions only, with statistics over those positions.
    `norm="post"` applies an ordinary BatchNorm to the merged result. Other arguments are `CombConv2d`'s.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        *args: Any,
        norm: str = "pre",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        check_choice("norm", norm, ("pre", "post"))
        self.norm = norm
        self.conv = comb.CombConv2d(in_channels, out_channels, kernel_size, *args, **kwargs)
        self.bn = nn.BatchNorm2d(out_channels, device=self.conv.weight.device, dtype=self.conv.weight.dtype)

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses for the convolution."""
        return self.conv.implementation(x)

    def forward(self, x: Tensor) -> Tensor:
        operands, spec = self.conv.operands(x), self.conv.spec
        impl = comb.choose(self.conv.impl, *operands, spec=spec)
        if impl == "numba" and halves.fits(operands[0], operands[1], spec):
            y = self._on_halves(*operands, spec=spec)
        else:
            y = self._on_merged(comb.run(impl, *operands, spec=spec), spec)
        if self.norm == "post":
            y = self.bn(y)
        return y if x.dim() == 4 else y.squeeze(0)

    def _on_halves(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, spec: ConvSpec) -> Tensor:
        cells, uniform = halves.convolve(x, weight, bias, spec.flatten())
        cells = F.relu_(cells)
        if self.norm == "pre":
            cells = self._normalise(cells, halves.cell_order(weight.shape[0], spec), self._count_batch())
        planar = result_format(x, weight) == torch.contiguous_format
        return halves.merge(cells, uniform, spec.flatten(), halves.sizes_of(x, weight), planar)

    def _on_merged(self, y: Tensor, spec: ConvSpec) -> Tensor:
        batch, channels, height, width = y.shape
        mask = reference.comb_mask(channels, height, width, spec.interleave, spec.phase, y.device)
        if self.norm == "post":
            return torch.where(mask, y.relu(), y).contiguous(memory_format=result_format(y, y))
        if height * width % 2:
            return self._on_odd_map(y, spec)
        # Of each two consecutive pixels, every channel has one that is convolved.
        pairs = y.permute(0, 2, 3, 1).reshape(batch, height * width // 2, 2, channels)
        index = mask.flatten(1)[:, 1::2].t().long().unsqueeze(1).expand(batch, -1, -1, -1)
        half = self.bn(pairs.gather(2, index).relu_().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        merged = pairs.scatter(2, index, half.to(y.dtype)).reshape(batch, height, width, channels)
        return merged.permute(0, 3, 1, 2).contiguous(memory_format=result_format(y, y))

    def _on_odd_map(self, y: Tensor, spec: ConvSpec) -> Tensor:
        _, channels, height, width = y.shape
        momentum, step = self._count_batch(), 2 if spec.interleave else 1
        result = y.clone()
        # Channels of one parity share their convolved pixels. With an odd pixel count the two differ in number.
        for parity in range(min(step, channels)):
            pixels = _pixels_of_parity((parity + spec.phase) % 2, height, width, y.device)
            if pixels.numel():
                half = F.relu(y.flatten(2)[:, parity::step].index_select(2, pixels))
                half = self._normalise(half, torch.arange(parity, channels, step, device=y.device), momentum)
                result[:, parity::step, pixels // width, pixels % width] = half.to(y.dtype)
        return result

    def _count_batch(self) -> float:
        """Do BatchNorm's bookkeeping for one batch, and return the momentum to use for it."""
        bn = self.bn
        if isinstance(bn, nn.SyncBatchNorm):
            raise RuntimeError(
                "a pre-BN CombBlock cannot synchronise statistics on this device or size; use norm='post'"
            )
        if not bn.training or bn.num_batches_tracked is None:
            return 0.0
        bn.num_batches_tracked.add_(1)
        return 1 / float(bn.num_batches_tracked) if bn.momentum is None else bn.momentum

    def _normalise(self, values: Tensor, channels: Tensor, momentum: float) -> Tensor:
        """`self.bn` on values whose second axis holds these channels."""
        bn = self.bn
        running = (bn.running_mean, bn.running_var)
        mean, variance, weight, bias = (None if t is None else t[channels] for t in (*running, bn.weight, bn.bias))
        result = F.batch_norm(values, mean, variance, weight, bias, bn.training or mean is None, momentum, bn.eps)
        for buffer, updated in zip(running, (mean, variance), strict=True):
            if bn.training and buffer is not None and updated is not None:
                buffer.data.index_copy_(0, channels, updated)  # unseen by autograd, as BatchNorm's own update is
        return result

    def extra_repr(self) -> str:
        return f"norm={self.norm!r}"


def _pixels_of_parity(parity: int, height: int, width: int, device: torch.device) -> Tensor:
    """Flat indices of the pixels with (row + column) % 2 == parity, found without waiting for the device."""
    pairs = 2 * torch.arange((height * width + 1 - parity) // 2, device=device)
    return pairs + (pairs // width + pairs % width + parity) % 2
