import io
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image

from cnnbench import data, models
from cnnbench.pictures import gradcam, subjects, trained
from cnnbench.records import Data, Epoch, Network, Recipe, Run
from cnnbench.train import checkpoints
from cnnbench.train.batches import Images, Scaling

DIGITS = tuple("0123456789")
SCALING = Scaling((1.275 / 255,), (-0.1,))
STACK = Network("stack", "comb", 3, 4)


def save(path, network, classes=DIGITS, data_name="mnist-sample", change=lambda state: None):
    torch.manual_seed(0)
    described = Data(data_name, 4000, 1000, len(classes), (1, 32, 32), False, None, "")
    state = models.build(network, described.shape, len(classes)).state_dict()
    change(state)
    run = Run(0, [Epoch(0.1, 1.0, 12.5, 1.0)], None)
    content = network, Recipe(1, 8, 0.1, "step"), described, classes, SCALING, run, {"model": state, "momentum": {}}
    checkpoints.save(checkpoints.Checkpoint(*content), Path(path))
    return Path(path)


def texts(path):
    """Matplotlib writes each text into an SVG as a comment beside its outlines."""
    ElementTree.parse(path)
    return re.findall(r"<!-- (.*?) -->", Path(path).read_text(encoding="utf-8"))


def test_mask_is_drawn_and_printed_in_an_ascii_locale(run, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert run("visualize", "mask", "--size", "2x5", "--channels", 2, "--phase", 1)[0] == 0
    assert stdout.buffer.getvalue().decode().splitlines()[3:5] == ["..##..##..   ##..##..##", "##..##..##   ..##..##.."]
    with Image.open("mask.png") as picture:
        assert picture.format == "PNG"
    assert [path.name for path in Path().iterdir()] == ["mask.png"]


def test_matrix(run):
    assert run("visualize", "matrix", "--out", "m.SVG")[1] == "standard: 36 non-zeros\ncomb, phase 0: 20 non-zeros\n"
    assert texts("m.SVG").count("$w_{21}$") == 4 + 2


def test_receptive_field(run):
    out = " ".join(run("visualize", "receptive-field", "--out", "r.svg")[1].split())
    assert "standard 289 - comb, interleaved 289 225 comb, alternating only 177 141 comb, one fixed mask 289 1" in out
    assert "uniform unit: 141 pixels" in texts("r.svg")


def test_features_of_a_folder_takes_each_networks_first_seed(run):
    save("lenet-cs-sep-hv-seed2.pt", Network("lenet", "cs-sep-hv"))
    save("lenet-standard-seed2.pt", Network("lenet"))
    Path("lenet-standard-seed10.pt").write_text("never read")
    status, out, _ = run("visualize", "features", ".", "--out", "f.svg")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()] == ["lenet-standard", "lenet-cs-sep-hv"]
    assert {"Feature maps for test image 8, class 8", "C1", "28x28", "S2", "CSh1", "32x14"} <= set(texts("f.svg"))


def test_gradcam_predicts_as_the_checkpoint_does(run):
    model = checkpoints.load(save("comb.pt", STACK)).model()
    status, out, _ = run("visualize", "gradcam", "comb.pt", "--index", "7,3", "--out", "g.svg")
    x = next(Images(data.load(None, "sample", default="mnist").test, SCALING, torch.device("cpu")).in_order(8))[0]
    shares, classes = model(x[[7, 3]]).softmax(1).max(1)
    expected = ", ".join(f"{int(number)} ({share:.0%})" for number, share in zip(classes, shares, strict=True))
    assert (status, out) == (0, f"d3w4-comb predicts {expected}\n")
    assert {"Grad-CAM for the true class", "class 7", "8x8 map", "test error 12.5%"} <= set(texts("g.svg"))


@pytest.mark.parametrize("name", ["standard", "comb"])
def test_gradcam_before_a_linear_head_is_the_class_activation_map(tmp_path, name):
    model = trained.load([save(tmp_path / "s.pt", Network("stack", name, 3, 4))])[0].model
    x, classes = torch.randn(2, 1, 32, 32), torch.tensor([4, subjects.UNKNOWN])
    result = gradcam.explain(model, gradcam.target_layer(model, "stack"), x, classes)
    weights = model.head[-1].weight[[4, int(model(x)[1].argmax())]]
    expected = torch.einsum("nc,nchw->nhw", weights, model.features(x)).relu() / 64
    assert expected.max() > 0
    torch.testing.assert_close(result.maps, expected)


@pytest.mark.parametrize("name", ["standard", "comb"])
@pytest.mark.parametrize(("model_name", "side", "later_convolutions"), [("vgg11", 2, 0), ("se-xception", 4, 1)])
def test_gradcam_looks_at_the_papers_layer(monkeypatch, name, model_name, side, later_convolutions):
    monkeypatch.setattr(models.plain, "VGG_HIDDEN", 8)
    model = models.build(Network(model_name, name, multiplier=0.02), (3, 32, 32), 5).eval()
    layer, modules = gradcam.target_layer(model, model_name), list(model.modules())
    later = modules[modules.index(layer) + len(list(layer.modules())) :]
    assert sum(hasattr(module, "kernel_size") and hasattr(module, "weight") for module in later) == later_convolutions
    assert gradcam.explain(model, layer, torch.randn(1, 3, 32, 32), torch.tensor([0])).maps.shape == (1, side, side)


def test_names_stay_text(run):
    save("s.pt", STACK, classes=(r"$\nope{$", "<猫>\x01"), data_name="images:$^$")
    Image.new("RGB", (50, 40), "red").save("$_$.png")
    arguments = "--image", "$_$.png", "--class", r"$\nope{$", "--out", "g.svg"
    assert run("visualize", "gradcam", "s.pt", *arguments)[::2] == (0, "Wrote g.svg\n")
    assert {r"Grad-CAM for the class $\nope{$", "$_$.png", "images:$^$"} <= set(texts("g.svg"))


def test_an_own_picture_reaches_the_network_as_a_test_image_does(tmp_path):
    network = trained.load([save(tmp_path / "s.pt", STACK)])[0]
    digit = subjects.from_dataset(subjects.load_dataset(network.checkpoint, None), [5]).split
    Image.fromarray(255 - digit.images[0, 0]).save(tmp_path / "ink.png")
    own = subjects.from_files(network.checkpoint, [tmp_path / "ink.png"], invert=True).split
    assert network.inputs(own).equal(network.inputs(digit))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save(folder / "stack.pt", STACK)
    save(folder / "lenet.pt", Network("lenet"))
    save(folder / "pets.pt", STACK, ("cat", "dog"), "images:pets")
    save(folder / "partial.pt", STACK, change=lambda state: state.popitem())
    save(folder / "diverged.pt", STACK, change=lambda state: state["head.2.bias"].fill_(torch.nan))
    (folder / "text.png").write_text("not a picture")
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mask --out mask.jpg", ".png or .svg"),
        ("gradcam missing.pt --out no/g.png", "folder no does not exist"),
        ("mask --size 65", "at most 64"),
        ("mask --size 0", "whole number"),
        ("matrix --size 2", "does not fit"),
        ("receptive-field --k 4", "odd number"),
        ("features missing.pt", "no such file"),
        ("features .", "holds no checkpoints"),
        ("features @stack.pt", "visualize gradcam"),
        ("gradcam @lenet.pt", "visualize features"),
        ("gradcam @partial.pt", "do not fit"),
        ("gradcam @diverged.pt --index 0", "not finite"),
        ("gradcam @stack.pt @pets.pt", "differ in their classes"),
        ("gradcam @pets.pt", "trained on images:pets"),
        ("gradcam @pets.pt --data sample", "other classes"),
        ("gradcam @stack.pt --index 1000", "--index 0 to 999"),
        ("gradcam @stack.pt --index -1", "whole numbers"),
        ("gradcam @stack.pt --index " + ",".join("1" * 17), "holds 16 images"),
        ("gradcam @stack.pt --class cat", "no class 'cat'"),
        ("gradcam @stack.pt --invert", "Add --image"),
        ("gradcam @stack.pt --image missing.png", "no such file"),
        ("gradcam @stack.pt --image @text.png", "not a picture"),
        ("gradcam @stack.pt --image @text.png --data sample", "Leave out --data"),
        ("gradcam @stack.pt --image @text.png --out @text.png", "would replace"),
    ],
)
def test_bad_input_gets_one_message_and_no_file(run, inputs, arguments, message):
    status, out, error = run("visualize", *(word.replace("@", f"{inputs}/") for word in arguments.split()))
    assert (status, out, len(error.splitlines())) == (2, "", 1)
    assert message in error
    assert not list(Path().iterdir())
