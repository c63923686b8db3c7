import zipfile
from pathlib import Path

import pytest
import torch

from cnnbench.errors import BadInput
from cnnbench.pictures import trained
from cnnbench.train import checkpoints

STORED = Path(__file__).parents[1] / "stored" / "checkpoint-1.pt"


def test_one_altered_bit_of_a_weight_is_noticed(tmp_path):
    content, weights = bytearray(STORED.read_bytes()), checkpoints.load(STORED).state["model"].values()
    content[content.index(max(weights, key=torch.numel).numpy().tobytes())] ^= 1
    (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(BadInput, match=r"a\.pt is damaged"):
        checkpoints.load(tmp_path / "a.pt")


def test_an_archive_that_claims_more_than_it_holds_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(STORED) as old, zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + bytes(2**20 * name.endswith(".pkl")))
    with pytest.raises(BadInput, match=r"a\.pt is damaged"):
        checkpoints.load(tmp_path / "a.pt")


@pytest.mark.parametrize(("depth", "width"), [(3, 10**4), (10**9, 8)])
def test_a_network_larger_than_its_weights_is_not_built(tmp_path, depth, width):
    content = torch.load(STORED, weights_only=True)
    content["network"] |= {"model": "stack", "filter": "standard", "depth": depth, "width": width}
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(BadInput, match="do not fit its network") as refusal:
        trained.load([tmp_path / "a.pt"])
    assert isinstance(refusal.value.__cause__, ValueError)  # loading them into a built one gives a RuntimeError
