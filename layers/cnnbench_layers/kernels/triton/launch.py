"""Launching a kernel on the tile that is quickest for it. Choices are kept in memory and on disk."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cnnbench_layers.cache import cache_folder
from cnnbench_layers.kernels.triton import interpreting, stopwatch
from cnnbench_layers.kernels.triton.tiles import Tile, Tiles

_chosen: dict[Hashable, Tile] = {}


class Launch(NamedTuple):
    """A call of `kernel(*tensors, *counts, *constants, tile)`, which must be safe to repeat."""

    kernel: Any
    programs: Callable[[Tile], int]  # one axis, because CUDA's other two end at 65,535
    tensors: Sequence[Any]
    counts: tuple[int, ...]
    constants: tuple[Hashable, ...]

    def run(self, tiles: Tiles) -> None:
        first: Tensor = self.tensors[0]
        # Triton launches on the current device's current stream, wherever the tensors are.
        with torch.cuda.device_of(first):
            self.run_on(tiles[0] if len(tiles) == 1 or interpreting() else self._choose(tiles))

    def run_on(self, tile: Tile) -> None:
        self.kernel[(self.programs(tile),)](
            *self.tensors, *self.counts, *self.constants, tile, num_warps=tile.warps, num_stages=tile.stages
        )

    def _choose(self, tiles: Tiles) -> Tile:
        if torch.are_deterministic_algorithms_enabled():
            return tiles[0]  # the tile sets the order of summation, so no clock may pick it
        device, dtype = self.tensors[0].device, self.tensors[0].dtype
        problem = (dtype, tuple(count.bit_length() for count in self.counts), self.constants, tiles)
        key = (self.kernel.__name__, device, problem)
        if key not in _chosen:
            if stopwatch.capturing(device):
                return tiles[0]
            path = _record_path(self.kernel, device, problem)
            tile = _read(path, tiles)
            if tile is None:
                tile = self._race(tiles, device)
                _write(path, tile)
            _chosen[key] = tile
        return _chosen[key]

    def _race(self, tiles: Tiles, device: torch.device) -> Tile:
        self.run_on(tiles[0])
        runnable = [tiles[0]]
        for tile in tiles[1:]:
            with contextlib.suppress(OutOfResources):  # the card has too little shared memory for it
                self.run_on(tile)
                runnable.append(tile)
        calls = {tile: functools.partial(self.run_on, tile) for tile in runnable}
        return stopwatch.quickest(calls, device, hide_launch=True)


def _record_path(kernel: Any, device: torch.device, problem: Hashable) -> Path:
    identity = repr((triton.__version__, torch.cuda.get_device_name(device), kernel.cache_key, problem))
    return cache_folder() / "tiles" / hashlib.sha256(identity.encode()).hexdigest()


def _read(path: Path, tiles: Tiles) -> Tile | None:
    try:
        return {repr(tile).encode(): tile for tile in tiles}.get(path.read_bytes())
    except OSError:
        return None


def _write(path: Path, tile: Tile) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # without a writable cache, the next process tunes again
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(repr(tile))
        os.replace(draft, path)
