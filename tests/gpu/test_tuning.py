"""The choice of a tile, with a pretend kernel on a pretend card."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from cnnbench_layers.kernels.triton import stopwatch
from cnnbench_layers.kernels.triton.tiles import Tile

launch = pytest.importorskip("cnnbench_layers.kernels.triton.launch", reason="Triton is not installed")

SLOW, QUICK, TOO_LARGE = TILES = (Tile(16, 16), Tile(32, 16), Tile(64, 16))


class Kernel:
    __name__ = cache_key = "pretend"

    def __init__(self) -> None:
        self.launched: list[Tile] = []

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def run(*arguments: Any, **options: int) -> None:
            if arguments[-1] == TOO_LARGE:
                raise launch.OutOfResources(2, 1, "shared memory")
            self.launched.append(arguments[-1])

        return run

    def launches(self, batch: int = 8) -> list[Tile]:
        self.launched = []
        launch.Launch(self, lambda tile: 1, (torch.empty(1),), (batch,), ()).run(TILES)
        return self.launched


@pytest.fixture
def kernel(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Kernel:
    kernel = Kernel()

    def milliseconds(call: Callable[[], object], device: torch.device, hide_launch: bool) -> float:
        call()
        return 1.0 if kernel.launched[-1] == QUICK else 2.0

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(stopwatch, "milliseconds", milliseconds)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(launch, "_chosen", {})
    return kernel


def test_the_quickest_tile_that_fits_is_kept_for_similar_batches(kernel: Kernel) -> None:
    assert kernel.launches(8)[-1] == QUICK
    assert kernel.launches(9) == [QUICK]
    assert SLOW in kernel.launches(64)


def test_the_next_process_reads_the_choice_unless_its_card_differs(
    kernel: Kernel, monkeypatch: pytest.MonkeyPatch
) -> None:
    kernel.launches()
    launch._chosen.clear()
    assert kernel.launches() == [QUICK]
    launch._chosen.clear()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another card")
    assert SLOW in kernel.launches()


def test_a_damaged_record_is_tuned_again(kernel: Kernel, tmp_path: Path) -> None:
    kernel.launches()
    (record,) = (tmp_path / "cnnbench" / "tiles").iterdir()
    record.write_bytes(b"\xff\x00")
    launch._chosen.clear()
    assert kernel.launches()[-1] == QUICK
    assert record.read_text() == repr(QUICK)


def test_a_cache_that_cannot_be_written_is_no_error(kernel: Kernel, tmp_path: Path) -> None:
    (tmp_path / "cnnbench").write_text("not a folder")
    assert kernel.launches()[-1] == QUICK


def test_graph_capture_times_nothing(kernel: Kernel, monkeypatch: pytest.MonkeyPatch) -> None:
    kernel.launches(8)
    monkeypatch.setattr(stopwatch, "capturing", lambda device: True)
    assert (kernel.launches(8), kernel.launches(64)) == ([QUICK], [SLOW])


def test_deterministic_mode_ignores_tuning(kernel: Kernel, monkeypatch: pytest.MonkeyPatch) -> None:
    kernel.launches()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert kernel.launches() == [SLOW]
