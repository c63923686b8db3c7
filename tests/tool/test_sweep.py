import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cnnbench import storage
from cnnbench.measure.load import LoadMeter
from cnnbench.pools import LocalPool

pytestmark = pytest.mark.usefixtures("quick")

SMALL = "sweep --device cpu --seconds 0.01 --size 8 --batch 1 --pass forward --rounds 2 "
UNRULY = """
import os, signal, torch

seen = []

def aborts(cin, cout, k):
    os.kill(os.getpid(), signal.SIGKILL)

def remembers(cin, cout, k, padding):
    assert set(seen) <= {cin}, "an earlier case left its mark"
    seen.append(cin)
    return torch.nn.Conv2d(cin, cout, k, padding=padding)
"""


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(LocalPool, "each", lambda self, tasks, hosts: enumerate(task() for task in tasks))
    monkeypatch.setattr(LoadMeter, "others", lambda self, shortest_s=0: 0.0)


@pytest.mark.usefixtures("in_process")
def test_a_grid_with_its_summary_and_plots(cli):
    done = cli(
        SMALL + "--type comb,cs --k 3,5 --c 4..16x4 --export a.html --export a.md --export a.csv --export a.json"
    )
    assert done.status == 0
    assert max(map(len, done.out.splitlines())) <= 80
    assert all(text in done.out for text in ("Geometric mean", "cs, forward, along c:", "comb, forward, along k:"))
    rows = cli("report a.json --format csv").rows
    assert [(r["filter"], r["k"], r["cin"], r["cout"]) for r in rows] == [
        (name, k, c, c) for name in ("comb", "cs") for k in "35" for c in ("4", "16")
    ]
    assert sorted(path.name for path in Path().glob("a-*.png")) == [
        f"a-{name}.png" for name in ("along-c", "along-k", "kernels", "map", "roofline")
    ]
    assert Path("a.html").read_text().count("data:image/png") == 5


@pytest.mark.usefixtures("in_process")
def test_a_file_of_shapes_with_impossible_ones(cli):
    Path("s.csv").write_text("name;c;k;padding;groups\n=ok;4;3;;depthwise\nbig kernel;4;9;valid;\nhuge;999999;3;;\n")
    done = cli(SMALL + "s.csv --format csv")
    assert done.status == 0
    assert [(r["name"], r["groups"], r["status"]) for r in done.rows] == [
        ("'=ok", "4", "ok"),
        ("big kernel", "1", "skipped"),
        ("huge", "1", "skipped"),
    ]
    assert ("effective size 9" in done.rows[1]["note"], "GiB" in done.rows[2]["note"]) == (True, True)


@pytest.mark.usefixtures("in_process")
def test_a_models_distinct_layers(cli):
    rows = cli("sweep --model stack --batch 1 --pass forward --seconds 0.01 --rounds 1 --format csv").rows
    assert [(row["name"], row["cin"], row["size"]) for row in rows] == [
        ("features.0.0", "3", "32"),
        ("features.1.0", "64", "32"),
        ("features.3.0", "64", "16"),
        ("features.6.0", "64", "8"),
    ]


@pytest.mark.usefixtures("in_process")
def test_a_journal_from_before_rounds_gets_the_missing_ones(cli):
    command, journal = SMALL + "--type cs --c 2 --out run --resume", Path("run/cases.jsonl")
    assert cli(command + " --rounds 1").status == 0
    index, result = json.loads(journal.read_text())
    del result["measurement"]["race"]["rounds"]
    journal.write_text(json.dumps([index, result]) + "\n")
    assert "in 2 fresh processes" in " ".join(cli(command).out.split())
    rows = cli("report run/profile.json --samples --format csv").rows
    assert {(row["round"], row["placement"] != "") for row in rows} == {("0", False), ("1", True)}


def test_a_crash_is_a_row_and_no_case_sees_another(cli):
    Path("unruly.py").write_text(UNRULY)
    done = cli(SMALL + "--type unruly.py:aborts,unruly.py:remembers --c 2,4 --format csv")
    sys.modules.pop("unruly")
    assert (done.status, [row["status"] for row in done.rows]) == (1, ["failed", "failed", "ok", "ok"])
    assert "SIGKILL" in done.rows[0]["note"]
    crashed, *_, measured = storage.load(next(Path("runs").glob("*/profile.json"))).layers
    assert crashed.machine == measured.machine is not None


def test_resuming_after_kill_9_loses_no_case(cli):
    command, journal = SMALL + "--type cs --c 1..4 --out run ", Path("run/cases.jsonl")
    process = subprocess.Popen([sys.executable, "-m", "cnnbench", *command.split()])
    while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") >= 2):
        time.sleep(0.01)
    process.kill()
    process.wait()
    saved = [json.loads(line)[1]["measurement"]["race"]["baseline"] for line in journal.read_text().splitlines()[:2]]
    with journal.open("a") as file:
        file.write('[3, {"filter": "c')
    assert "already holds" in cli(command).err
    assert "k was not given and is now 5" in cli(command + "--resume --k 5").err
    assert cli(command + "--resume").status == 0
    results = storage.load(Path("run/profile.json")).layers
    assert [result.measurement.race.baseline[:3] for result in results[:2]] == saved
    assert [json.loads(line)[0] for line in journal.read_text().splitlines()] == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--c 1..999999999", "limit is 10,000"),
        ("--c 1..200 --k 1..60", "limit is 10,000"),
        ("--c 8..4", "does not rise"),
        ("--k three", "--k must be"),
        ("--type combo", "Unknown filter"),
        ("--device cpu --launch graph", "the device is the CPU"),
        ("--model stack --k 5", "no effect"),
        ("missing.csv", "Cannot read missing.csv"),
        ("--vary colour", "Unknown --vary"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, options, cause):
    done = cli(f"sweep {options}")
    assert (done.status, list(Path().iterdir())) == (2, [])
    assert cause in done.err


def test_without_ray_the_option_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = cli("sweep --ray local")
    assert (done.status, '".[ray]"' in done.err) == (2, True)
