"""On a real Ray instance on loopback."""

import importlib.util
import platform
import subprocess
import sys

import pytest
import torch

from cnnbench import storage

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the ray extra")

DIES_ONCE = """
import os, pathlib, signal, torch

def build(cin, cout, k, padding):
    marker = pathlib.Path(__file__).with_name("killed")
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.Conv2d(cin, cout, k, padding=padding)

def dies(cin, cout, k):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run(folder, command, status=0):
    done = subprocess.run([sys.executable, "-m", "cnnbench", *command.split()], cwd=folder, timeout=240)
    assert done.returncode == status


def test_a_lost_workers_case_runs_again(tmp_path):
    (tmp_path / "flaky.py").write_text(DIES_ONCE)
    options = "--c 4 --size 8 --pass forward --seconds 0.01 --rounds 2 --out run"
    run(tmp_path, f"sweep --ray local --type flaky.py:build,flaky.py:dies,cs {options}", status=1)
    results = storage.load(tmp_path / "run/profile.json").layers
    assert (tmp_path / "killed").exists()
    assert [(result.status, result.machine.host) for result in results] == [
        (status, platform.node()) for status in ("ok", "failed", "ok")
    ]
    assert len(results[2].measurement.race.rounds) == 2


def test_a_task_waits_for_its_host_unless_that_is_gone(monkeypatch):
    from cnnbench import cluster

    nodes = [{"Alive": True, "NodeID": name, "NodeManagerHostname": name, "Resources": {"CPU": 1}} for name in "ab"]
    fakes = {
        "nodes": lambda: nodes,
        "cluster_resources": dict,
        "wait": lambda refs, timeout: (refs[:1], []),
        "get": list,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(cluster.ray, name, fake)
    monkeypatch.setattr(cluster.RayPool, "_submit", lambda self, task, slot: (task, slot.host))
    ran = dict(result for _, result in cluster.RayPool("cpu").each(range(5), ["b", "b", "b", "gone", None]))
    assert ran == {0: "b", 1: "b", 2: "b", 3: "a", 4: "a"}


@pytest.mark.usefixtures("quick")
def test_training_gives_the_weights_of_a_local_run(cli, tmp_path):
    command = "train lenet --data sample --epochs 2 --threads 1 --device cpu --out "
    run(tmp_path, command + "far --ray local")
    assert cli(command + "near").status == 0
    far, near = (torch.load(f"{out}/lenet-standard-seed0.pt", weights_only=True)["model"] for out in ("far", "near"))
    torch.testing.assert_close(far, near, rtol=0, atol=0)
    (training,) = storage.load(tmp_path / "far/profile.json").trainings
    assert (training.runs[0].host, training.machine.host) == (platform.node(),) * 2
    assert training.fusion.same_predictions == 1000
