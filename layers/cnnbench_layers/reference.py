"""The papers' equations, literally. This file shares nothing with the fast paths.

Inputs are N x C x H x W. `padding` is (top, bottom, left, right); other pairs are (rows, columns).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
Sides = tuple[int, int, int, int]


def comb_mask(
    channels: int, height: int, width: int, interleave: bool, phase: int, device: torch.device | None = None
) -> Tensor:
    """True where an output element is convolved (Eq. 4 and Algorithm 1), as C x H x W."""
    j = torch.arange(channels, device=device).view(-1, 1, 1)
    p = torch.arange(height, device=device).view(1, -1, 1)
    q = torch.arange(width, device=device).view(1, 1, -1)
    return (p + q + phase) % 2 == j * int(interleave) % 2


def comb_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
    interleave: bool,
    phase: int,
    divisor: int,
) -> Tensor:
    """Eq. 2: a dense convolution where the mask is set, the uniform mapping (Eq. 3) elsewhere."""
    top, bottom, left, right = padding
    # Padding inside the convolution, because this masked form is also a benchmark's rival.
    lopsided = x if (top, left) == (bottom, right) else F.pad(x, (0, right - left, 0, bottom - top))
    dense = F.conv2d(lopsided, weight, bias, stride, (top, left), dilation, groups)
    _, channels, height, width = dense.shape

    wide = torch.promote_types(x.dtype, torch.float32)  # a float16 sum can overflow before the division
    sums = x if groups == x.shape[1] else x.unflatten(1, (groups, -1)).sum(2, dtype=wide)
    sums = F.pad(sums, (left, right, top, bottom))
    first_row = dilation[0] * ((weight.shape[2] - 1) // 2)
    first_col = dilation[1] * ((weight.shape[3] - 1) // 2)
    uniform = sums[:, :, first_row :: stride[0], first_col :: stride[1]][:, :, :height, :width]
    uniform = (uniform / divisor).to(dense.dtype)
    if 1 < groups < channels:
        uniform = uniform.repeat_interleave(channels // groups, dim=1)

    mask = comb_mask(channels, height, width, interleave, phase, x.device)[None]
    if not dense.is_contiguous():  # `where` lays its result out like the mask
        mask = mask.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return torch.where(mask, dense, uniform)


def zero_pad(x: Tensor, padding: Sides) -> Tensor:
    top, bottom, left, right = padding
    return F.pad(x, (left, right, top, bottom))


def correlate(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, dilation: Pair, groups: int) -> Tensor:
    """y[j,p,q] = b[j] + sum over i,u,v of w[j,i,u,v] * x[i, p*stride + u*dilation, q*stride + v*dilation]"""
    height = (x.shape[2] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    width = (x.shape[3] - dilation[1] * (weight.shape[3] - 1) - 1) // stride[1] + 1
    x, weight = x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    terms = (
        torch.einsum(
            "gji,ngipq->ngjpq",
            weight[..., u, v],
            x[..., u * dilation[0] :: stride[0], v * dilation[1] :: stride[1]][..., :height, :width],
        )
        for u in range(weight.shape[3])
        for v in range(weight.shape[4])
    )
    y = sum(terms, start=next(terms)).flatten(1, 2)
    return y if bias is None else y + bias.to(y.dtype).view(-1, 1, 1)


def fused_conv_pool2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sides, groups: int) -> Tensor:
    """Mamalet and Garcia, Section 2.1: one (K+1) x (K+1) kernel moved in steps of two."""
    return correlate(zero_pad(x, padding), weight, bias, (2, 2), (1, 1), groups)


def separable_conv2d(
    x: Tensor,
    first: tuple[Tensor, Tensor | None],
    second: tuple[Tensor, Tensor | None],
    order: str,
    stride: Pair,
    padding: Sides,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """Sections 2.2 and 2.3: two 1-D passes, each a (weight, bias) that strides along its own axis."""
    horizontal, vertical = (1, stride[1]), (stride[0], 1)
    first_stride, second_stride = (horizontal, vertical) if order == "hv" else (vertical, horizontal)
    between = correlate(zero_pad(x, padding), *first, first_stride, dilation, groups)
    return correlate(between, *second, second_stride, dilation, between.shape[1])


def subsampling2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Section 2: the mean of each 2x2 block, times a coefficient, plus a bias."""
    height, width = x.shape[-2] // 2 * 2, x.shape[-1] // 2 * 2
    corners = [x[..., row:height:2, col:width:2] for row in (0, 1) for col in (0, 1)]
    return torch.stack(corners).mean(0) * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)
