"""What to measure, and whether it can be measured here."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cnnbench import costs
from cnnbench.errors import BadInput
from cnnbench.filters import Filter
from cnnbench.measure.memory import available_bytes
from cnnbench.operands import LAYOUTS
from cnnbench.records import LayerResult, Measurement, Mode, Pass, Settings, Status, Workload
from cnnbench.verify import images_per_slice
from cnnbench_layers import UnsupportedCall
from cnnbench_layers.geometry import check_channels, check_input
from cnnbench_layers.stock import breaks_channels_last

LARGEST_KERNEL = 63


@dataclass(frozen=True)
class Case:
    filter: Filter
    impl: str
    pass_name: Pass
    workload: Workload
    settings: Settings
    mode: Mode = Mode()  # noqa: RUF009

    @property
    def label(self) -> str:
        return f"{self.filter.name} ({self.impl}, {self.pass_name})"

    @property
    def output_size(self) -> tuple[int, int]:
        height, width = costs.output_size(costs.axes_of(self.workload.conv), self.workload.size)
        return (height // 2, width // 2) if self.filter.pools else (height, width)

    @property
    def stock_layouts(self) -> tuple[str, ...]:
        """Those in which the standard layer is safe to run. The filter gets no others, which would flatter it."""
        conv = self.workload.conv
        broken = breaks_channels_last(
            conv.cin // conv.groups, self.workload.size[1], *costs.axes_of(conv), self.pass_name == "train"
        )
        return ("channels-first",) if broken and self.settings.device == "cpu" else tuple(LAYOUTS)

    def result(self, status: Status, reason: str | None, measurement: Measurement | None = None) -> LayerResult:
        claim = None if measurement is None else self.filter.claim(self.workload, self.pass_name)
        subject = self.filter.name, self.impl, self.pass_name, self.workload, self.settings, self.mode
        return LayerResult(*subject, status, reason, claim, measurement)

    def obstacle(self) -> str | None:
        """Why this filter and implementation cannot take the workload."""
        entry, conv = self.filter, self.workload.conv
        if reason := entry.misfit(conv):
            return reason
        if 0 in self.output_size:
            return f"{entry.name} needs a convolution output of at least 2x2 to pool"
        if self.impl == "auto":
            return None
        if self.impl not in entry.impls:
            return f"{entry.name} has no {self.impl} implementation, only {', '.join(entry.impls)}"
        options = {"device": self.settings.device, "dtype": getattr(torch, self.settings.dtype)}
        module = entry.build(conv, self.impl).to(**options)
        if hasattr(module, "implementation"):
            try:
                module.implementation(torch.empty(0, conv.cin, *self.workload.size, **options))  # type: ignore[operator]
            except UnsupportedCall as error:
                return f"the {self.impl} implementation cannot run here: {error.reason}"
        return None


def check_workload(work: Workload, settings: Settings, training: bool) -> None:
    conv = work.conv
    if conv.padding == "same" and conv.stride != (1, 1):
        raise BadInput("--padding same is uneven for an even kernel, and needs stride 1. Give --padding a number.")
    try:
        check_channels(conv.cin, conv.cout, conv.groups)
        check_input((work.batch, conv.cin, *work.size), conv.cin, *costs.axes_of(conv))
    except (ValueError, RuntimeError) as error:
        fix = (
            "--groups or the channel counts"
            if isinstance(error, ValueError)
            else "--size, --padding, --k or --dilation"
        )
        raise BadInput(f"Impossible layer: {error}. Change {fix}.") from error
    if max(conv.kernel) > LARGEST_KERNEL:
        raise BadInput(f"--k {max(conv.kernel)} is past the limit of {LARGEST_KERNEL}.")
    needed, available = _needed_bytes(work, settings, training), available_bytes(torch.device(settings.device))
    if needed > available:
        raise BadInput(
            f"This layer needs about {needed / 2**30:,.1f} GiB of memory to verify and measure, and "
            f"{settings.device} has {available / 2**30:,.1f} GiB free. Lower --batch, --size or the channel counts."
        )


def _needed_bytes(work: Workload, settings: Settings, training: bool) -> int:
    """Copies for two sides and two layouts, results and scratch, and the reference's unfolded slice."""
    conv, (rows, cols) = work.conv, costs.axes_of(work.conv)
    inputs, outputs = conv.cin * rows.padded(work.size[0]) * cols.padded(work.size[1]), costs.standard(work).outputs
    taps = math.prod(conv.kernel)
    weights = conv.cout * conv.cin // conv.groups * taps
    tensors = (8 if training else 6) * (work.batch * (inputs + outputs) + weights)
    images = min(work.batch, images_per_slice(max(inputs, outputs)))
    reference = images * (taps * conv.cin * outputs // conv.cout + 4 * (inputs + outputs)) + 4 * weights
    return tensors * getattr(torch, settings.dtype).itemsize + 8 * reference


def plan(
    filters: Sequence[Filter],
    impls: Sequence[str],
    passes: Sequence[Pass],
    work: Workload,
    settings: Settings,
    modes: Sequence[Mode],
) -> list[Case]:
    """Every combination. If none can run, that is bad input; otherwise those that cannot become skipped rows."""
    cases = []
    for entry in filters:
        for impl, pass_name, mode in itertools.product(impls_for(entry, impls, settings), passes, modes):
            cases.append(Case(entry, impl, pass_name, work, settings, mode))
    if all(case.obstacle() for case in cases):
        raise BadInput(f"Nothing can be measured: {cases[0].obstacle()}.")
    return cases


def impls_for(entry: Filter, asked: Sequence[str], settings: Settings) -> list[str]:
    """With `all` spelled out. The other device's kernels are not worth a skipped row."""
    usable = [impl for impl in entry.impls if impl != ("triton" if settings.device == "cpu" else "numba")]
    return list(dict.fromkeys(name for impl in asked for name in (usable if impl == "all" else [impl])))


def check_modes(modes: Sequence[Mode], settings: Settings) -> None:
    if settings.device == "cpu" and list(modes) != [Mode()]:
        raise BadInput("--launch and --l2 choose how CUDA is timed, and the device is the CPU. Leave them out.")
