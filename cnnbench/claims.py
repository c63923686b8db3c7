"""The papers' formulas, evaluated and written out with a workload's numbers."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from cnnbench.costs import axes_of, output_size
from cnnbench.records import Claim, Pass, Workload

COMB_PAPER = "Li et al., Section 3.1"
MG_PAPER = "Mamalet and Garcia"


class Sizes(NamedTuple):
    """Table 1's variables: the convolution's output size, its kernel, and the next layer's kernel."""

    W: int
    H: int
    K: int
    next_K: int

    @property
    def W_in(self) -> int:
        return self.W + self.K - 1

    @property
    def H_in(self) -> int:
        return self.H + self.K - 1


def table1_cost(row: str, sizes: Sizes) -> float:
    """Back-propagation for one map with one input. `row` is C, S, or a filter's name."""
    W, H, K, N = sizes
    return {
        "C": W * H * K**2,
        "S": W * H * N**2 / 4,
        "cs": (4 * (K + 1) ** 2 + (N + 1) ** 2) * W * H / 16,
        "sep-hv": K * W * (2 * sizes.H_in + H),
        "sep-vh": K * H * (2 * sizes.W_in + W),
        "cs-sep-hv": (K + 1) * (3 * sizes.H_in + H) * W / 4,
        "cs-sep-vh": (K + 1) * (3 * sizes.W_in + W) * H / 4,
    }[row]


@dataclass(frozen=True)
class Table1Row:
    name: str
    replaces: tuple[str, ...]
    speedup_formula: str

    def speedup(self, sizes: Sizes) -> float:
        return sum(table1_cost(row, sizes) for row in self.replaces) / table1_cost(self.name, sizes)

    def claim(self, work: Workload, pass_name: Pass) -> Claim | None:
        conv = work.conv
        if conv.kernel[0] != conv.kernel[1] or conv.stride != (1, 1) or conv.dilation != (1, 1):
            return None  # outside what the paper analyses
        height, width = output_size(axes_of(conv), work.size)
        sizes = Sizes(width, height, conv.kernel[0], work.next_k)
        values = {"K'": sizes.next_K} | {name: getattr(sizes, name) for name in ("W_in", "H_in", "W", "H", "K")}
        if pass_name == "train":
            return _claim(self.speedup(sizes), self.speedup_formula, values, f"{MG_PAPER}, Table 1")
        if self.replaces == ("C",):
            return _claim(sizes.K / 2, "K^2 / (2*K)", values, f"{MG_PAPER}, Section 2.2")
        return None  # the paper has no forward formula for fused filters


TABLE1 = {
    row.name: row
    for row in (
        Table1Row("cs", ("C", "S"), "(16*K^2 + 4*K'^2) / (4*(K+1)^2 + (K'+1)^2)"),
        Table1Row("sep-hv", ("C",), "K*H / (2*H_in + H)"),
        Table1Row("sep-vh", ("C",), "K*W / (2*W_in + W)"),
        Table1Row("cs-sep-hv", ("C", "S"), "H*(4*K^2 + K'^2) / ((K+1)*(3*H_in + H))"),
        Table1Row("cs-sep-vh", ("C", "S"), "W*(4*K^2 + K'^2) / ((K+1)*(3*W_in + W))"),
    )
}


def none(work: Workload, pass_name: Pass) -> None:
    """For a filter that neither paper analyses."""


def comb_reduction(taps: int, out_channels: int) -> float:
    return 1 / 2 - 1 / (taps * out_channels)


def comb(work: Workload, pass_name: Pass) -> Claim:
    (rows, cols), channels = work.conv.kernel, work.conv.cout // work.conv.groups
    taps = "K^2" if rows == cols else "K_h*K_w"
    return _claim(
        1 / (1 - comb_reduction(rows * cols, channels)),
        f"1 / (1/2 + 1/({taps}*C_out))",
        {"K_h": rows, "K_w": cols, "K": rows, "C_out": channels},
        COMB_PAPER,
    )


def _claim(speedup: float, formula: str, values: dict[str, int], source: str) -> Claim:
    filled = re.sub(r"[A-Z]\w*'?", lambda symbol: str(values[symbol[0]]), formula)
    return Claim(speedup, f"{formula} = {filled} = {speedup:.3f}", source)
