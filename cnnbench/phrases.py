"""Sizes, durations and layers in words, for progress lines, labels and reports alike."""

from collections.abc import Sequence
from typing import Any

from cnnbench.records import Workload


def dimensions(pair: Sequence[int]) -> str:
    return "x".join(map(str, pair))


def duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def describe_workload(work: Workload) -> str:
    conv = work.conv
    parts = [dimensions(conv.kernel), f"{conv.cin} to {conv.cout} channels", f"input {dimensions(work.size)}"]
    parts += [
        f"batch {work.batch}",
        f"padding {conv.padding if conv.padding == 'same' else square_or_pair(conv.padding)}",
    ]
    unusual = {
        f"stride {square_or_pair(conv.stride)}": conv.stride != (1, 1),
        f"dilation {square_or_pair(conv.dilation)}": conv.dilation != (1, 1),
        f"{conv.groups} groups": conv.groups != 1,
        "no bias": not conv.bias,
        "not interleaved": not conv.interleave,
        "phase 1": conv.phase == 1,
        "uniform mean": conv.uniform == "mean",
        "no input gradient": not work.input_grad,
    }
    return ", ".join(parts + [text for text, applies in unusual.items() if applies])


def square_or_pair(pair: Any) -> int | str:
    return pair[0] if pair[0] == pair[1] else dimensions(pair)
