import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from cnnbench import storage
from cnnbench.errors import BadInput
from cnnbench.train import checkpoints

pytestmark = pytest.mark.usefixtures("quick")

LENET = "train lenet --filters cs --data sample --device cpu --out run "
STACK = "train stack --depth 3 --width 16 --data pictures --batch 8 --device cpu "


@pytest.fixture
def pictures(cli):
    random = np.random.default_rng(0)
    for label, name in enumerate(("dark", "=light")):
        Path("pictures", name).mkdir(parents=True)
        for index in range(15):
            pixels = random.integers(128 * label, 128 * (label + 1), (32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"pictures/{name}/{index}.png")


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def test_with_no_network_lenet_learns_the_sample_and_says_so(cli):
    done = cli("train lenet --filters cs --epochs 8 --seeds 2 --export a.csv --export a.md --export a.html")
    assert done.status == 0
    assert max(map(len, done.out.splitlines())) <= 80
    for text in (
        done.out,
        *(Path(name).read_text() for name in ("a.csv", "a.md", "a.html", "runs/lenet-cs/profile.json")),
    ):
        assert "mnist-sample" in text
        assert "for the full set" in " ".join(text.split())
    rows = cli("report runs/lenet-cs/profile.json --format csv").rows
    assert [(r["model"], r["filter"], r["seed"], r["params"], r["macs"], r["epochs"]) for r in rows] == [
        ("lenet", "cs", seed, "14762", "82586", "8") for seed in "01"
    ]
    for row in rows:
        assert float(row["train_error"]) < 10 > float(row["test_error"])
        assert (row["paper_test_error"], row["paper_speedup"]) == ("", "2.6")
        assert float(row["speedup"]) > 0 < float(row["epoch_s"])
    assert "paper's" not in done.out
    assert Path("a-curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("pictures")
def test_resuming_keeps_the_schedule_and_gives_the_same_weights(cli, monkeypatch):
    command, save = STACK + "--filters comb --epochs 8 ", checkpoints.save

    def interrupt_after_five(checkpoint, path):
        save(checkpoint, path)
        if len(checkpoint.run.history) == 5:
            raise KeyboardInterrupt

    assert cli(command + "--out whole").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", interrupt_after_five)
        stopped = cli(command + "--out broken")
    assert (stopped.status, "--resume" in stopped.err) == (130, True)
    assert cli(command + "--out broken --resume").status == 0
    torch.testing.assert_close(*(weights(f"{out}/d3w16-comb-seed0.pt") for out in ("whole", "broken")), rtol=0, atol=0)
    (training,) = storage.load(Path("broken/profile.json")).trainings
    assert [epoch.lr for epoch in training.runs[0].history[5:]] == pytest.approx([0.01, 0.001, 0.001])
    assert training.impl == "numba"


def test_resuming_after_kill_9(cli):
    command, path = LENET + "--epochs 12 ", Path("run/lenet-cs-seed0.pt")
    process = subprocess.Popen([sys.executable, "-m", "cnnbench", *command.split()])
    while not path.exists() and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert cli(command + "--resume").status == 0
    resumed = weights(path)
    assert cli(command + "--overwrite").status == 0
    torch.testing.assert_close(resumed, weights(path), rtol=0, atol=0)


def test_a_run_is_protected(cli):
    assert cli(LENET + "--epochs 1").status == 0
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    again, other = cli(LENET + "--epochs 1"), cli(LENET + "--epochs 2 --lr 0.5 --resume")
    with FileLock("run/.lock"):
        concurrent = cli(LENET + "--epochs 1 --overwrite")
    assert [again.status, other.status, concurrent.status] == [2, 2, 2]
    assert "already holds a run" in again.err
    assert "epochs was 1 and is now 2; lr was" in other.err
    assert "Another cnnbench" in concurrent.err
    assert {path: path.read_bytes() for path in before} == before


def test_overwrite_leaves_other_programs_files_alone(cli):
    Path("run").mkdir()
    for name in ("mine-seed1.pt", "settings.json"):
        Path("run", name).write_text("{}")
    done = cli(LENET + "--epochs 1 --overwrite")
    assert (done.status, len(list(Path("run").glob("[!.]*")))) == (2, 2)
    assert "cnnbench did not write" in done.err


def test_a_damaged_or_newer_checkpoint_is_named(tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"format": checkpoints.FORMAT, "version": 99}, path)
    with pytest.raises(BadInput, match="version 99"):
        checkpoints.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(BadInput, match=r"a\.pt is damaged"):
        checkpoints.load(path)


@pytest.mark.usefixtures("pictures")
def test_a_nan_loss_stops_the_run(cli):
    done = cli(STACK + "--epochs 5 --lr 1e30 --format csv")
    assert (done.status, done.rows[0]["status"], done.rows[0]["test_error"]) == (1, "failed", "")
    assert "NaN" in done.err


@pytest.mark.usefixtures("pictures")
def test_several_filters_with_a_rival_and_mixed_precision(cli):
    done = cli(STACK + "--filters standard,comb --rival --norm post --epochs 1 --amp --format json")
    rows = json.loads(done.out)["table"]
    assert [(row["filter"], row["norm"], row["multiplier"] < 1) for row in rows] == [
        ("standard", "pre", False),
        ("comb", "post", False),
        ("standard", "pre", True),
    ]
    assert rows[0]["speedup"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("resnet", "Unknown model"),
        ("lenet --filters comb", "no place in lenet"),
        ("xception --filters cs", "no place in xception"),
        ("vgg11 --depth 8", "shape the stack"),
        ("lenet --width-multiplier 2", "fixes its width"),
        ("lenet --lr inf", "finite"),
        ("lenet --momentum 0 --nesterov", "--nesterov needs"),
        ("lenet --resume --overwrite", "one of them"),
        ("lenet --graph --device cpu", "CUDA"),
        ("lenet --data nowhere", "nowhere"),
        ("stack --data sample --width 60000", "GiB"),
    ],
)
def test_bad_input(cli, arguments, cause):
    done = cli(f"train {arguments}")
    assert (done.status, list(Path().iterdir())) == (2, [])
    assert cause in done.err


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["lenet --filters cs", "stack --filters comb --width 32"])
def test_on_cuda_with_a_graph_and_mixed_precision(cli, model):
    done = cli(f"train {model} --data sample --epochs 4 --graph --amp --out run --format csv")
    assert float(done.rows[0]["test_error"]) < 20
    assert all(value.is_cpu for value in weights(next(Path("run").glob("*.pt"))).values())
