"""Summaries, several profiles, and comparisons, on made-up measurements."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cnnbench import storage
from cnnbench.records import (
    Conv,
    LayerResult,
    Machine,
    Measurement,
    Mode,
    Peaks,
    Profile,
    Race,
    Round,
    Settings,
    Side,
    Workload,
)
from cnnbench.report.trends import break_even, like_for_like

MACHINE = Machine("Some CPU", 2, 1, "Linux", "AVX2", "system default", {"torch": "2.14"})
SIDE = Side("conv", "torch", "channels-last", 10, 10**6, 10**4, 10**6, None, [], 0.1, None, 5)


def result(c, baseline_ms, ms, name=None, threads=2):
    race = Race([[baseline_ms / 1e3]] * 10, [[ms / 1e3]] * 10, (1, 1), True, rounds=[Round(10, 1.5)])
    measurement = Measurement(SIDE, dataclasses.replace(SIDE, name="comb"), race, Peaks(1e11, 1e10, 1e-5), 0.0)
    subject = Workload(Conv(c, c, (3, 3)), 1, (8, 8), 3), Settings("cpu", "float32", threads, False, 1), Mode()
    return LayerResult("comb", "auto", "forward", *subject, "ok", None, None, measurement, name)


def save(name, *results, machine=MACHINE):
    Path(name).write_text(storage.dumps(Profile("sweep", "2027", machine, list(results), axes=["c"]), []))


@pytest.mark.parametrize(
    ("speedups", "text"),
    [
        ({16: 0.5, 64: 2.0, 256: 2.0}, "slower at 16; faster at 64, 256; even at about 32"),
        ({1: 2.0, 2: 1.0, 4: 0.5}, "faster at 1; no clear difference at 2; slower at 4"),
        ({16: 1.5, 64: 2.0}, "faster at every value measured"),
        ({16: 1.0, 64: 2.0}, "no clear difference at 16; faster at 64"),
        ({"float32": 2.0, "float16": 0.5}, "faster at float32; slower at float16"),
    ],
)
def test_break_even(speedups, text):
    rows = [{"cin": c, "speedup": s, "speedup_low": s / 1.05, "speedup_high": s * 1.05} for c, s in speedups.items()]
    assert break_even(rows, "c") == text


def test_a_skipped_case_takes_its_counterparts_out_of_the_trend():
    rows = [{"name": None, "cin": c, "batch": batch} for c, batch in ((16, 1), (1024, 1), (16, 4096))]
    assert like_for_like(rows, "batch", ["c", "batch"]) == [rows[0], rows[2]]


def test_the_mean_is_geometric_and_machines_stay_apart(cli):
    save("a.json", result(8, 1, 2), result(16, 8, 1))
    save("b.json", result(8, 1, 1), machine=dataclasses.replace(MACHINE, processor="Other CPU"))
    text = cli("report a.json b.json --format md").out
    assert "| comb, forward | 2 | - | 1.00 | 2.00 | 0.50 | 8.00 |" in text
    assert all(part in text for part in ("Some CPU", "Other CPU", "torch 2.14"))
    rows = cli("report a.json b.json --format csv").rows
    assert [(row["profile"], row["machine"]) for row in rows[1:]] == [("a.json", "Some CPU"), ("b.json", "Other CPU")]
    samples = cli("report a.json --samples --format csv").rows
    assert [(row["cin"], row["time_ms"], row["baseline_time_ms"]) for row in samples[9:11]] == [
        ("8", "2.0", "1.0"),
        ("16", "1.0", "8.0"),
    ]
    assert cli("report a.json b.json --export a.json").status == 2


def test_a_long_filter_name_stands_under_a_table_that_it_would_fold(cli):
    name = "my_experimental_filters.py:depthwise_separable_block"
    save("a.json", dataclasses.replace(result(8, 1, 2), filter=name))
    assert re.search(rf"^\[1\] +forward .* 0.50-0.50\n\[1\] {name}$", cli("report a.json").out, re.MULTILINE)


def test_contradictory_fields_are_damage(cli):
    save("a.json", result(8, 1, 2))
    Path("a.json").write_text(json.dumps(json.loads(Path("a.json").read_text()) | {"kind": "model"}))
    done = cli("report a.json")
    assert (done.status, "a.json is damaged" in done.err) == (2, True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_sorts_and_keeps_names_as_text(cli):
    name = "<img src=x onerror=document.body.remove()>$x^$"
    save("a.json", result(8, 1, 900, name), result(16, 1, 1200, "b"), result(32, 1, 95, "c"))
    assert cli("report a.json --export a.html").status == 0
    click = "<script>[...document.querySelectorAll('th')].find(th => th.textContent == 'ms').click()</script>"
    Path("a.html").write_text(Path("a.html").read_text() + click)
    quiet = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = [*quiet.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [
        "chromium",
        "--headless",
        *flags,
        "--user-data-dir=browser",
        "--dump-dom",
        Path("a.html").resolve().as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    names = re.findall(r'<tr><td class="label">(.*?)</td>', page)[:3]
    assert names == ["c", name.replace("<", "&lt;").replace(">", "&gt;"), "b"]


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (result(8, 20, 11), "no clear difference", 0),
        (result(8, 30, 15), "no clear difference", 0),  # the whole machine was slower
        (result(8, 15, 10), "no clear difference", 0),  # only the baseline changed
        (result(8, 20, 13.5), "slower", 0),
        (result(8, 20, 15), "slower", 1),
        (result(8, 20, 7), "faster", 0),
        (result(8, 40, 20, threads=1), "slower", 1),
        (dataclasses.replace(result(8, 20, 10), status="failed", measurement=None), "no longer runs", 1),
    ],
)
def test_compare_as_a_gate(cli, new, verdict, status):
    save("old.json", result(8, 20, 10))
    save("new.json", new)
    done = cli("compare old.json new.json --fail-on-regression 40 --format csv")
    assert (done.rows[0]["verdict"], done.status) == (verdict, status)
    assert cli("compare old.json new.json").status == 0


def test_compare_lists_what_differs_and_what_does_not_match(cli):
    save("old.json", result(8, 2, 1), result(16, 2, 1))
    save(
        "new.json", result(8, 2, 1), result(32, 2, 1), machine=dataclasses.replace(MACHINE, versions={"torch": "2.15"})
    )
    text = cli("compare old.json new.json --format md").out
    assert "| torch | 2.14 | 2.15 |" in text
    assert re.search(r"Only in old.json\n\n- .* 16 to 16 .*\n\n## Only in new.json\n\n- .* 32 to 32 ", text)
    save("other.json", result(64, 2, 1))
    assert cli("compare old.json other.json --fail-on-regression 5").status == 2


def test_an_option_that_a_sweep_varies_tells_cases_apart(cli):
    save("old.json", result(8, 4, 2, threads=1), result(8, 2, 1))
    save("new.json", result(8, 2, 1), result(8, 4, 2, threads=1))
    assert [row["change"] for row in cli("compare old.json new.json --format csv").rows] == ["1.0", "1.0"]


def test_a_narrow_terminal_folds_no_number(cli, monkeypatch):
    profile = Path(__file__).parents[1] / "stored" / "layer-1.json"
    numbers = set(re.findall(r"[0-9][0-9.,-]*[0-9]", cli("report", profile).out))
    monkeypatch.setenv("COLUMNS", "40")
    narrow = cli("report", profile).out
    assert max(map(len, narrow.splitlines())) <= 40
    assert [number for number in numbers if number not in narrow] == []
