import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cnnbench import bench, files, storage
from cnnbench.bench import run_case
from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure import timing
from cnnbench.operands import LAYOUTS
from cnnbench.records import Conv, Settings, Workload
from cnnbench_layers import comb_stock, ops

pytestmark = pytest.mark.usefixtures("quick")

SMALL = "layer --device cpu --seconds 0.01 --batch 1 --size 8 --cin 4 --cout 8 "
COLUMNS = (
    "filter impl pass k cin cout batch device dtype macs baseline_macs paper_speedup counted_speedup roofline_speedup "
    "time_ms baseline_time_ms speedup speedup_low speedup_high kernel_ms peak_bytes status"
)


def test_every_comb_implementation(cli):
    rows = cli(SMALL + "--impl all --pass forward --format csv").rows
    assert [(r["impl"], r["macs"], r["flops"], r["executed_macs"], r["fvcore_macs"]) for r in rows] == [
        ("reference", "9472", "18944", "18432", "18432"),
        ("torch", "9472", "18944", "9216", "9216"),
        ("numba", "9472", "18944", "9216", "9216"),
    ]
    for row in rows:
        assert all(row[column] for column in COLUMNS.split())
        assert float(row["speedup_low"]) <= float(row["speedup"]) <= float(row["speedup_high"])
        assert int(row["peak_bytes"]) >= 8 * 8 * 8 * 4
        assert row["energy_j"] == row["power_w"] == ""


def test_the_baselines_pooling_is_listed(cli):
    done = cli("layer --seconds 0.01 --type cs --k 5 --cin 1 --cout 6 --batch 1 --padding valid --pass forward")
    assert all(text in done.out for text in ("42,336", "117,600", "avg_pool2d", "none applies"))


def test_all_filters_fit_80_columns_and_every_export_agrees(cli):
    exports = "--export a.json --export a.csv --export a.md --export a.html --trace t.json"
    done = cli(SMALL + f"--type all --kernels {exports}")
    assert done.status == 0
    assert max(map(len, done.out.splitlines())) <= 80
    assert "cnnbench::comb_conv2d_backward" in done.out
    profile = storage.load(Path("a.json"))
    assert [result.filter for result in profile.layers[::2]] == list(FILTERS)
    assert profile.machine.versions["torch"] == torch.__version__
    assert len(profile.layers[0].measurement.race.baseline) >= 10
    assert cli("report a.json --format csv").out == Path("a.csv").read_text()
    pictures = re.compile(r"!\[.*\n\n")
    assert cli("report a.json --kernels --format md").out == pictures.sub("", Path("a.md").read_text())
    assert cli("report a.json --format json").out == Path("a.json").read_text()
    assert "comb (auto, train)" in {
        event.get("name") for event in json.loads(Path("t.json").read_text())["traceEvents"]
    }


def test_a_filter_that_does_not_fit_is_a_skipped_row(cli):
    done = cli(SMALL + "--type sep,CS --stride 2 --pass forward --format csv")
    assert [(r["filter"], r["status"], r["padding"]) for r in done.rows] == [
        ("sep-hv", "ok", "1"),
        ("cs", "skipped", "1"),
    ]
    assert done.rows[1]["time_ms"] == ""
    assert "stride 1" in done.err


def test_a_wrong_implementation_is_never_timed(cli, monkeypatch):
    monkeypatch.setattr(comb_stock, "quartered", lambda x, w, b, spec: comb_stock.masked(x, 1.001 * w, b, spec))
    done = cli(SMALL + "--impl torch,numba --pass train --format csv")
    assert done.status == 1
    assert [(row["status"], bool(row["time_ms"])) for row in done.rows] == [("failed", False), ("ok", True)]
    assert "differs from the reference" in done.rows[0]["note"]


def test_a_crash_costs_only_its_own_row(cli, monkeypatch):
    monkeypatch.setattr(ops, "comb_conv2d", None)
    done = cli(SMALL + "--impl numba,torch --pass forward --export a.json --format csv")
    assert (done.status, [row["status"] for row in done.rows], Path("a.json").exists()) == (1, ["failed", "ok"], True)
    assert "TypeError" in done.err


def test_running_out_of_memory(cli, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ops, "comb_conv2d", exhaust)
    several = cli(SMALL + "--impl numba,torch --pass forward --format csv")
    assert (several.status, [row["status"] for row in several.rows]) == (0, ["skipped", "ok"])
    alone = cli(SMALL + "--impl numba")
    assert alone.status == 1
    assert "ran out of memory" in alone.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--size 4 --dilation 2 --padding valid", "effective size 5"),
        ("--groups 3", "divisible by groups"),
        ("--type combo", "Unknown filter 'combo'"),
        ("--type ,", "at least one name"),
        ("--impl fast", "Unknown --impl"),
        ("--type strided --impl numba", "no numba implementation"),
        ("--impl numba --dtype float64 --device cpu", "float32"),
        ("--type cs --size 3 --padding valid", "at least 2x2"),
        ("--device tpu", "Unknown device"),
        ("--device cuda:99", "not available"),
        ("--device cpu --tf32", "--tf32 applies"),
        ("--device cpu --launch graph", "the device is the CPU"),
        ("--batch 1000000 --size 1000", "GiB"),
        ("--k 0", "--k must be"),
        ("--k 101", "limit of 63"),
        ("--size 3x", "--size must be"),
        ("--padding -1", "--padding must be"),
        ("--k 2 --stride 2", "Give --padding a number"),
        ("--c 0", "--c"),
        ("--seconds nan", "--seconds"),
        ("--threads 100000", "cores"),
        ("--export a.txt", ".csv"),
        ("--export missing/a.csv", "does not exist"),
        ("--trace .", "not a regular file"),
        ("--trace a.json --export a.json", "both name"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, monkeypatch, options, cause):
    monkeypatch.delattr(bench, "run_case")
    done = cli(f"layer {options}")
    assert (done.status, done.out, list(Path().iterdir())) == (2, "", [])
    assert cause in done.err


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": "cnnbench-pro', "damaged"),
        ("[]", "not a cnnbench profile"),
        ('{"format": "cnnbench-profile", "version": 99}', "version 99"),
        ('{"format": "cnnbench-profile", "version": 1, "kind": "layer"}', "damaged at created"),
    ],
)
def test_a_bad_profile_is_named(cli, content, cause):
    Path("a.json").write_text(content)
    done = cli("report a.json")
    assert done.status == 2
    assert cause in done.err


def test_list_describes_every_filter(cli):
    assert [row["filter"] for row in cli("list --format csv").rows] == list(FILTERS)


def test_help_and_reports_import_no_torch():
    script = "import sys, cnnbench.cli, cnnbench.report.kinds; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.gpu
def test_every_cuda_mode(cli):
    done = cli("layer --type comb --seconds 0.1 --launch both --l2 both --format csv")
    assert len({(row["launch"], row["l2"], row["pass"]) for row in done.rows}) == 8
    assert all(row["device"] == "cuda:0" and float(row["kernel_ms"]) > 0 and row["tf32"] == "True" for row in done.rows)


@pytest.mark.parametrize(("pass_name", "layouts"), [("train", ["channels-first"]), ("forward", list(LAYOUTS))])
def test_both_sides_avoid_a_layout_only_in_the_pass_where_the_stock_operator_breaks(monkeypatch, pass_name, layouts):
    work, tried = Workload(Conv(3, 40, (1, 1), (2, 2), (0, 0)), 2, (30, 30), 1), []
    monkeypatch.setattr(timing, "fastest", lambda calls, clock: tried.append(list(calls)) or "channels-first")
    case = Case(FILTERS["comb"], "auto", pass_name, work, Settings("cpu", "float32", 1, False, 0.05))
    assert run_case(case).measurement and tried == [layouts, layouts]
