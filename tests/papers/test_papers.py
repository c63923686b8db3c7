import json
from pathlib import Path

import pytest

from cnnbench import claims
from cnnbench.papers import mamalet_garcia, probes
from cnnbench.papers.comparison import Cause, Comparison
from cnnbench_layers.reference import comb_mask


@pytest.mark.parametrize(
    ("row", "status"),
    [
        (Comparison("", 2.2, 2.16, 1), "exact"),
        (Comparison("", 2.2, 2.14, 1), "not reproduced"),
        (Comparison("", 100, 101, reason="words alone explain nothing"), "not reproduced"),
        (Comparison("", 100, 102, cause=Cause(100.05)), "close"),
        (Comparison("", 100, 102, cause=Cause(100.5)), "not reproduced"),
        (Comparison("", 100, 110, cause=Cause(100)), "not reproduced"),
        (Comparison("", 100, 80, cause=Cause(100.05, mistake=True)), "erratum"),
        (Comparison("", 100, 80, cause=Cause(90, mistake=True)), "not reproduced"),
        (Comparison("", 5, 3.3, 1, from_the_paper=True), "erratum"),
        (Comparison("", 5, 5, 1, from_the_paper=True), "exact"),
    ],
)
def test_status_follows_from_the_numbers(row, status):
    assert row.status == status


def test_a_wrong_formula_is_not_reproduced(monkeypatch):
    monkeypatch.setattr(claims, "table1_cost", lambda row, sizes: 1000)
    assert {row.status for row in mamalet_garcia.sections()[0].rows} == {"not reproduced"}


def test_figures_and_statuses(run):
    status, out, _ = run("papers", "--export", "all.json", "--export", "all.md")
    rows = json.loads(Path("all.json").read_text())
    assert status == 0
    assert max(map(len, out.splitlines())) <= 80
    assert "vgg11-comb (1) 93.50 95.73 93.57 close" in " ".join(out.split())
    assert [row["status"] for row in rows if "Table 1:" in row["source"]] == ["exact"] * 24
    assert all(row["reason"] for row in rows if row["status"] != "exact")
    by_name = {row["figure"]: (row["printed"], round(row["ours"], 6), row["status"]) for row in rows}
    expected = {
        "standard": (14_408, 14_408, "exact"),
        "cs-sep-vh": (13_829, 13_829, "exact"),
        "abstract, against Table 2": (5, 3.3, "erratum"),
        "cs-sep-hv, 40x50, K=7, K'=5": (6.3, round(110_500 / 18_940, 6), "erratum"),
        "K=3, C=64, 32x32": (49.83, round(100 * (1 - 18_939_904 / 37_748_736), 6), "exact"),
        "non-zeros, 3x3 on 4x4 (standard: 36)": (20, 20, "exact"),
        "convolved, interleaved": (289, 289, "exact"),
        "uniform, not interleaved": (289, 141, "not reproduced"),
        "vgg11-standard": (169.80, 172.048384, "close"),
        "vgg16-comb": (173.71, 176.067584, "close"),
        "vgg19-standard": (500.11, 417.415168, "erratum"),
        "vgg19-comb": (258.65, 218.561536, "erratum"),
        "added by the SE blocks": (1.06, 1.059968, "exact"),
        "vgg16: points of accuracy lost": (0, 4.67, "erratum"),
    }
    assert {name: by_name[name] for name in expected} == expected
    assert by_name["saved by comb"] == (2.14, pytest.approx(3.16, abs=0.005), "not reproduced")
    committed = Path(__file__).parents[2] / "reports" / "papers.md"
    assert Path("all.md").read_text() == committed.read_text(), "run: cnnbench papers --export reports/papers.md"


@pytest.mark.parametrize("interleave", [True, False])
@pytest.mark.parametrize("phase", [0, 1])
def test_the_probed_mask_is_the_equation(interleave, phase):
    assert probes.convolved(3, (5, 4), interleave, phase).equal(comb_mask(3, 5, 4, interleave, phase))


def test_the_matrix_of_section_3_2():
    matrix = probes.matrix((4, 4), 3, phase=0)
    assert matrix[0].tolist() == [2, 3, 4, 0, 5, 6, 7, 0, 8, 9, 10, 0, 0, 0, 0, 0]
    assert (matrix == 1).nonzero().tolist() == [[1, 6], [2, 9]]
    assert matrix[3].equal(probes.matrix((4, 4), 3, phase=None)[3])
