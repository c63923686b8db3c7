"""The options that describe a layer case: how each value is written, and what they make together."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cnnbench.records import Conv, Pair, Workload

DTYPES = ("float32", "float16", "bfloat16", "float64")
IMPLS = ("auto", "all", "reference", "torch", "numba", "triton")
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def whole(text: str, least: int = 1) -> int:
    """No leading zeros, so that 1,024 is never read as a list of 1 and 24."""
    if not re.fullmatch(r"0|[1-9][0-9]{0,8}", text.strip()) or int(text) < least:
        raise ValueError(f"a whole number from {least}, with no separators")
    return int(text)


def pair(text: str, least: int = 1) -> Pair:
    """N, or rows x columns."""
    try:
        sizes = [whole(part, least) for part in re.split("[xX\N{MULTIPLICATION SIGN}]", text, maxsplit=1)]
    except ValueError as error:
        raise ValueError(f"{error}, or two such as 3x5") from None
    return sizes[0], sizes[-1]


def _choice(choices: Mapping[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _word(*words: str) -> Callable[[str], Any]:
    return _choice({word: word for word in words})


def _word_or(words: Mapping[str, Any], parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def either(text: str) -> Any:
        try:
            return words[text.lower()] if text.lower() in words else parse(text)
        except ValueError as error:
            raise ValueError(f"{', '.join(words)}, or {error}") from None

    return either


def is_file_reference(name: str) -> bool:
    return ".py" in name.lower()


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text.lower()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return text.lower()


@dataclass(frozen=True)
class Field:
    parse: Callable[[str], Any]  # raises ValueError with what the value must be
    default: Any
    both: tuple[str, ...] = ()  # what the word "both" stands for


FIELDS = {
    "type": Field(lambda text: text if is_file_reference(text) else text.lower(), "comb"),
    "impl": Field(_word(*IMPLS), "auto"),
    "k": Field(pair, (3, 3)),
    "c": Field(whole, 64),
    "cin": Field(whole, None),
    "cout": Field(whole, None),
    "size": Field(pair, (32, 32)),
    "batch": Field(whole, 32),
    "padding": Field(_word_or({"same": "same", "valid": (0, 0)}, lambda text: pair(text, 0)), "same"),
    "stride": Field(pair, (1, 1)),
    "dilation": Field(pair, (1, 1)),
    "groups": Field(_word_or({"depthwise": "depthwise"}, whole), 1),
    "bias": Field(_choice(_TRUTHS), True),
    "next_k": Field(whole, None),
    "interleave": Field(_choice(_TRUTHS), True),
    "phase": Field(_choice({"0": 0, "1": 1}), 0),
    "uniform": Field(_word("paper", "mean"), "paper"),
    "input_grad": Field(_choice(_TRUTHS), True),
    "dtype": Field(_word(*DTYPES), "float32"),
    "device": Field(_device, "auto"),
    "threads": Field(whole, None),
    "tf32": Field(_choice(_TRUTHS), None),
    "launch": Field(_word("eager", "graph", "both"), "eager", ("eager", "graph")),
    "l2": Field(_word("warm", "flushed", "both"), "warm", ("warm", "flushed")),
    "seed": Field(lambda text: whole(text, 0), 0),
    "pass": Field(_word("forward", "train", "both"), "both", ("forward", "train")),
}


def workload_of(values: Mapping[str, Any]) -> Workload:
    """From parsed values by field name."""
    cin, cout = (values[name] or values["c"] for name in ("cin", "cout"))
    kernel, stride, padding, dilation = (values[name] for name in ("k", "stride", "padding", "dilation"))
    totals = [gap * (taps - 1) for taps, gap in zip(kernel, dilation, strict=True)]
    # torch has no strided "same"; the same padding as at stride 1 gives the size divided by the stride.
    if padding == "same" and stride != (1, 1) and not any(total % 2 for total in totals):
        padding = totals[0] // 2, totals[1] // 2
    groups = cin if values["groups"] == "depthwise" else values["groups"]
    own = {name: values[name] for name in ("bias", "interleave", "phase", "uniform")}
    conv = Conv(cin, cout, kernel, stride, padding, dilation, groups, **own)
    return Workload(conv, values["batch"], values["size"], values["next_k"] or kernel[0], values["input_grad"])
