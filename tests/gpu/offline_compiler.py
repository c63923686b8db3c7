"""Compiles what the launchers would launch, for a card that is not there, and prints a JSON report.

Run as `python offline_compiler.py CAPABILITY CASE...`. It replaces Triton's driver, so it needs its own process.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from cnnbench_layers import CombConv2d, FusedSeparableConv2d, SpatialSeparableConv2d
from cnnbench_layers.kernels.triton import comb, separable, views
from cnnbench_layers.kernels.triton.launch import Launch
from cnnbench_layers.kernels.triton.tiles import Tile, Tiles

LAST = torch.channels_last


class AbsentCard:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def train_comb(layer: CombConv2d, dtype: torch.dtype, layout: torch.memory_format = LAST) -> None:
    layer = layer.to(dtype=dtype, memory_format=layout)
    x = torch.empty(2, layer.in_channels, 32, 32, dtype=dtype, memory_format=layout)
    y = comb.forward(x, layer.weight, layer.bias, layer.spec)
    comb.backward(y, x, layer.weight, layer.spec, (True, True, layer.bias is not None))


def run_separable(layer: SpatialSeparableConv2d, dtype: torch.dtype) -> None:
    layer = layer.to(dtype=dtype, memory_format=LAST)
    x = torch.empty(2, layer.in_channels, 32, 32, dtype=dtype, memory_format=LAST)
    separable.forward(layer.operands(x), *layer.axes, layer.order)


def wide_layers(dtype: torch.dtype) -> None:
    """Wide enough that no tile is narrowed."""
    train_comb(CombConv2d(256, 256, 3, padding=1), dtype)
    run_separable(SpatialSeparableConv2d(256, 256, 3, padding=1), dtype)


def narrow_layers(dtype: torch.dtype) -> None:
    """Narrowed tiles, and results in torch's default layout."""
    train_comb(CombConv2d(64, 64, 3, padding=1), dtype, torch.contiguous_format)
    run_separable(FusedSeparableConv2d(64, 64, 5, padding=2), dtype)


def depthwise_layers(dtype: torch.dtype) -> None:
    for layout in (LAST, torch.contiguous_format):
        train_comb(CombConv2d(64, 64, 3, padding=1, groups=64), dtype, layout)


def awkward_layers(dtype: torch.dtype) -> None:
    """The branches that a plain layer leaves out, with 64-bit offsets."""
    reach, views.INT32_REACH = views.INT32_REACH, 0
    layer = CombConv2d(6, 10, (2, 3), (1, 2), 1, groups=2, bias=False, interleave=False, phase=1)
    train_comb(layer, dtype, torch.contiguous_format)
    run_separable(FusedSeparableConv2d(3, 6, 5, order="vh", bias=False), dtype)
    views.INT32_REACH = reach


LAYERS = {"wide": wide_layers, "narrow": narrow_layers, "depthwise": depthwise_layers, "awkward": awkward_layers}


def compile_launch(launch: Launch, tile: Tile) -> Any:
    arguments = (*launch.tensors, *launch.counts, *launch.constants, tile)
    return launch.kernel.warmup(*arguments, grid=(1,), num_warps=tile.warps, num_stages=tile.stages)


def describe(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", usage)}
    ptx = compiled.asm["ptx"]
    return {
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"],
        "shared_bytes": compiled.metadata.shared,
        "products": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S*", ptx))),
        "async_copies": len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", ptx)),
        "narrow_async_copies": ptx.count("cp.async.ca."),
        "stores": sorted(set(re.findall(r"\bst\.global\S*", ptx))),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def main(capability: str, *cases: str) -> None:
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    launches: list[tuple[Launch, Tiles]] = []
    Launch.run = lambda launch, tiles: launches.append((launch, tiles))
    report = []
    for case in cases:
        layers, arithmetic = case.split("-")
        torch.backends.cudnn.allow_tf32 = arithmetic == "tf32"
        launches.clear()
        LAYERS[layers](torch.float32 if arithmetic == "tf32" else getattr(torch, arithmetic))
        for launch, tiles in launches:
            for rank, tile in enumerate(tiles):
                identity = {"case": case, "kernel": launch.kernel.__name__, "rank": rank, "tile": tile}
                report.append(identity | describe(compile_launch(launch, tile)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
