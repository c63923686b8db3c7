"""Files that earlier releases wrote must keep opening. Never regenerate the ones beside this test."""

from pathlib import Path

import pytest
import torch

from cnnbench import storage
from cnnbench.data import load
from cnnbench.report import formats
from cnnbench.report.kinds import DOCUMENTS
from cnnbench.train import checkpoints
from cnnbench.train.batches import Images
from cnnbench_layers.plans import read_plan

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def test_version_1_checkpoint_predicts_as_it_did():
    checkpoint, test = checkpoints.load(HERE / "checkpoint-1.pt"), load(None, "sample", default="mnist").test
    images, labels = next(Images(test, checkpoint.scaling, torch.device("cpu")).in_order(1000))
    error = (checkpoint.model()(images).argmax(1) != labels).sum().item() / 10
    assert error == pytest.approx(checkpoint.run.history[-1].test_error, abs=0.11)


@pytest.mark.parametrize(
    ("kind", "column", "value"),
    [("layer", "macs", 9472), ("train", "params", 13829), ("model", "baseline_macs", 205850)],
)
def test_version_1_profiles(kind, column, value):
    profile = storage.load(HERE / f"{kind}-1.json")
    assert DOCUMENTS[profile.kind](profile, True).data[0][column] == value


def test_version_1_plan():
    assert read_plan(HERE / "plan-1.json")["features.2"] == "comb"


@pytest.mark.parametrize("path", sorted(ROOT.glob("profiles/*.json")), ids=lambda path: path.stem)
def test_each_report_is_what_its_profile_renders(path):
    profile = storage.load(path)
    text = formats.to_markdown(
        DOCUMENTS[profile.kind](profile, False), lambda picture: f"{path.stem}-{picture.name}.png"
    )
    assert text == (ROOT / "reports" / f"{path.stem}.md").read_text(encoding="utf-8")
