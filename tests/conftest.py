import csv
import io
import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

# Parallel workers share the cores, so a waiting thread must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

from cnnbench.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["CNNBENCH_OFFLINE"] = "1"
    # Not the user's cache, but one that lasts, so that kernels compile once.
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "home")
    os.environ["PYTHONPATH"] = os.pathsep.join(str(config.rootpath / folder) for folder in (".", "layers", "tests"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder and an 80-column terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(command, *more):
        with pytest.raises(SystemExit) as stop:
            main([*command.split(), *map(str, more)])
        return Finished(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def quick(monkeypatch):
    """For tests of what is reported, not of how precisely."""
    from cnnbench.cli import training
    from cnnbench.measure import peaks, timing

    monkeypatch.setattr(timing, "WARM_UP_S", 0.002)
    monkeypatch.setattr(timing, "LONGEST_WARM_UP_S", 0.004)
    monkeypatch.setattr(timing, "SAMPLE_S", 0.0001)
    monkeypatch.setattr(peaks, "PROBE_S", 0.005)
    monkeypatch.setattr(training, "RACE_S", 0.01)


@pytest.fixture
def fake_graphs(monkeypatch):
    """Stands in for CUDA's streams and graphs. A replay runs `on_replay`."""
    state = SimpleNamespace(capturing=False, replays=0, on_replay=lambda: None)
    stream = SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, stream):
        state.capturing = True
        yield
        state.capturing = False

    def replay():
        state.replays += 1
        state.on_replay()

    fakes = {"Stream": lambda: stream, "current_stream": lambda: stream, "stream": nullcontext, "graph": capture}
    for name, fake in (fakes | {"CUDAGraph": lambda: SimpleNamespace(replay=replay)}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return state
