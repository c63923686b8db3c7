"""`cnnbench model`, and users' own networks and filters."""

import sys
from pathlib import Path

import pytest
import torch

from cnnbench import storage, usercode
from cnnbench.models import sources
from cnnbench.records import Settings
from cnnbench.study import survey
from cnnbench_layers import CombConv2d, NeedsTraining, convert
from cnnbench_layers.plans import plan_text, read_plan

pytestmark = pytest.mark.usefixtures("quick", "project")

NETWORK = """
import torch
from torch import nn
from layers import block

print("importing")

class Net(nn.Module):
    def __init__(self, num_classes=5):
        super().__init__()
        self.stem, self.a, self.b = block(3, 4), block(4, 4), block(4, 4)
        self.squeeze = nn.Conv2d(4, 2, 1)
        self.drop, self.out = nn.Dropout(), nn.Linear(128, num_classes)

    def forward(self, x):
        x = self.squeeze(self.b(self.a(self.a(self.stem(x)))))
        return {"logits": self.out(self.drop(x.view(len(x), -1)))}

def broken():
    return 1 / 0

def number():
    return 3

def masked(cin, cout, k, padding):
    class Masked(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y * (torch.arange(y.shape[-1]) % 2)
    return Masked(cin, cout, k, padding=padding)

def pooled(cin, cout, k, **options):
    return nn.Sequential(nn.Conv2d(cin, cout, k, **options), nn.BatchNorm2d(cout), nn.MaxPool2d(2))

def unpadded(cin, cout, k):
    return nn.Conv2d(cin, cout, k)
"""
NEIGHBOUR = """
from torch import nn

def block(cin, cout):
    return nn.Sequential(nn.Conv2d(cin, cout, 3, padding=1), nn.BatchNorm2d(cout), nn.ReLU())
"""
MODEL = "model mine/net.py:Net --input 2x3x8x8 --device cpu --seconds 0.01 "


@pytest.fixture
def project(cli, monkeypatch):
    Path("mine").mkdir()
    for name, text in {"net.py": NETWORK, "layers.py": NEIGHBOUR, "typo.py": "def build(:\n"}.items():
        Path("mine", name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("layers", "net", "typo"):
        sys.modules.pop(name, None)


def test_layers_totals_and_what_is_left_alone(cli):
    done = cli(MODEL + "--filters comb,cs --format csv --export a.json")
    assert done.status == 0
    rows = {row["layer"]: row for row in done.rows if (row["filter"], row["pass"]) == ("comb", "forward")}
    assert list(rows) == ["stem.0", "a.0", "b.0", "squeeze", "total"]
    assert (rows["a.0"]["baseline_macs"], rows["a.0"]["calls"], rows["b.0"]["macs"]) == ("36864", "2", "9728")
    assert (rows["squeeze"]["status"], rows["squeeze"]["note"], rows["squeeze"]["time_ms"]) == (
        "left alone",
        "it is 1x1",
        "",
    )
    linear = 2 * 128 * 5
    for column in ("macs", "baseline_macs"):
        assert int(rows["total"][column]) == sum(int(row[column]) for row in list(rows.values())[:-1]) + linear
    assert rows["total"]["baseline_fvcore_macs"] == rows["total"]["baseline_macs"]
    study = storage.load(Path("a.json")).study
    assert len(study.results) == 4  # two shapes, two passes
    assert [(total.filter, total.pass_name) for total in study.totals][:2] == [("comb", "forward"), ("comb", "train")]
    text = cli("report a.json").out
    assert max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in ("native_batch_norm", "cs can replace no layer", "a.0 +1", "limit"))


class Partly(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.trained = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.LazyConv2d(4, 3, padding=1)
        self.attention = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        with torch.no_grad():
            x = self.fixed(x)
        return self.attention(self.trained(x).flatten(2).transpose(1, 2))


def test_attention_is_counted_and_a_layer_without_a_gradient_is_charged_none():
    model, settings = sources.materialised(Partly(), (4, 8, 8)), Settings("cpu", "float32", 1, False, 0.01)
    measure = survey.Survey("net", model, torch.randn(1, 4, 8, 8), settings, lambda text: None)
    study = measure.run(["comb"], ["forward", "train"], None)
    assert study.baselines["forward"].macs == 2 * 9216 + 64 * (4 * 16 + 2 * 32) + 2 * 64 * 64 * 4
    assert [layer.baseline_macs for layer in study.layers if layer.pass_name == "train"] == [9216, 2 * 9216]
    assert [total.whole.macs - total.whole.executed_macs for total in study.totals[:2]] == [2 * 256] * 2


def test_the_users_model_is_not_changed():
    model = sources.build("mine/net.py:Net", None)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    settings = Settings("cpu", "float32", 1, False, 0.01)
    survey.Survey("net", model, torch.randn(2, 3, 8, 8), settings, lambda text: None).run(["sep-hv"], ["train"], None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_plan_goes_to_convert(cli, monkeypatch):
    monkeypatch.setattr(survey, "pays", lambda layer, found: layer.name != "stem.0")
    monkeypatch.setattr(survey, "gains", lambda total: False)
    assert "Replace nothing" in cli(MODEL + "--pass forward --plan plan.json").out
    assert read_plan("plan.json") == {}
    monkeypatch.setattr(survey, "gains", lambda total: True)
    done = cli(MODEL + "--pass forward --plan plan.json --format csv")
    assert read_plan("plan.json") == {"a.0": "comb", "b.0": "comb"}
    assert [row["layer"] for row in done.rows[-2:]] == ["total", "planned total"]
    with pytest.warns(NeedsTraining):
        model = convert(usercode.build_module("mine/net.py:Net"), "plan.json")
    assert [isinstance(block[0], CombConv2d) for block in (model.stem, model.a, model.b)] == [False, True, True]


def test_train_takes_a_source_weights_and_a_plan(cli):
    Path("plan.json").write_text(plan_text({"b.0": "comb"}))
    state = usercode.build_module("mine/net.py:Net").state_dict()
    torch.save({"state_dict": {f"module.{name}": value for name, value in state.items()}}, "start.pt")
    command = "train mine/net.py:Net --plan plan.json --weights start.pt --data sample --input 3x8x8 --epochs 2 "
    done = cli(command + "--lr 0.02 --crop 0 --device cpu --out run --format csv")
    assert [(row["filter"], int(row["macs"])) for row in done.rows] == [("standard", 36_352), ("plan", 32_000)]
    assert all(float(row["test_error"]) < 60 for row in done.rows)
    refused = cli("visualize gradcam run --data sample")
    assert (refused.status, "Build that model yourself" in refused.err) == (2, True)


def test_resnet18_from_torchvision_and_timm(cli):
    for hub in sources.HUBS:
        pytest.importorskip(hub)
        done = cli(f"model {hub}:resnet18 --layers layer4.1.conv2 --pass forward --seconds 0.01 --format csv")
        assert done.rows[-1]["baseline_macs"] == done.rows[-1]["baseline_fvcore_macs"] == "1814073344"
        assert "Did you mean resnet18" in cli(f"model {hub}:resnt18").err


def test_built_in_models(cli):
    totals = [
        [row for row in cli(f"model {name} --pass forward --seconds 0.01 --format csv").rows if row["layer"] == "total"]
        for name in ("lenet --filters cs", "stack --filters comb")
    ]
    assert [(row["baseline_macs"], row["macs"]) for (row,) in totals] == [
        ("205850", "82586"),
        ("110297728", "55340672"),
    ]


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        ("model gone.py:Net", ["no file gone.py"]),
        ("model mine/net.py", ["mine/net.py:build"]),
        ("model mine/net.py:Nett", ["'Nett'", "Net, broken"]),
        ("model mine/net.py:broken", ["net.py:20", "return 1 / 0", "ZeroDivisionError"]),
        ("model mine/net.py:number", ["returned int"]),
        ("model mine/typo.py:build", ["typo.py:1", "SyntaxError"]),
        ("model mine/net.py:Net --input 1x3x9x9", ["1x3x9x9", "net.py:17", "--input"]),
        ("model mine/net.py:Net --input 3x8x8", ["4 positive numbers"]),
        (MODEL + "--weights mine/net.py", ["Reading mine/net.py"]),
        ("model mine/net.py:number --classes 3", ["no num_classes"]),
        (MODEL + "--layers nothing", ["matches no convolution"]),
        ("model vgg11 --filters standard", ["replaces nothing"]),
        ("train mine/net.py:Net --data sample", ["1x32x32", "net.py:16"]),
        ("train vgg11 --plan mine/net.py", ["not JSON"]),
        ("layer --type mine/net.py:unpadded --c 4 --batch 1", ["(1, 4, 30, 30)", "--padding"]),
        ("layer --type mine/net.py:masked --c 4 --stride 2", ["no stride argument"]),
        ("layer --type mine/net.py:broken", ["TypeError"]),
        ("layer --claimed-speedup 2", ["goes with"]),
    ],
)
def test_bad_input_says_which_and_where(cli, arguments, causes):
    done = cli(arguments)
    assert (done.status, done.out) == (2, "")
    assert all(cause in done.err for cause in causes), done.err


def test_an_own_filter_that_executes_more_than_it_claims(cli):
    command = "layer --type mine/net.py:masked,mine/net.py:pooled,dw-pw --c 4 --size 8 --batch 2 --seconds 0.01"
    rows = cli(command + " --claimed-speedup 2 --format csv").rows
    assert [(row["filter"], row["baseline"], row["paper_speedup"], row["macs"]) for row in rows[::2]] == [
        ("dw-pw", "conv", "", "6656"),
        ("net.py:masked", "conv", "2.0", "18432"),
        ("net.py:pooled", "conv+pool", "2.0", "18432"),
    ]
    assert "executes more than it claims: 18,432 MACs, where a speed-up of 2 allows 9,216" in rows[2]["note"]
    assert rows[3]["macs"] == rows[3]["baseline_macs"]
