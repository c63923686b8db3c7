"""Seeded damage to what the tool reads back. CNNBENCH_FUZZ sets the number of mutations per file."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

from cnnbench.measure import peaks
from cnnbench.pools import LocalPool
from cnnbench.records import Peaks

ROOT = Path(__file__).parents[2]
MUTATIONS = int(os.environ.get("CNNBENCH_FUZZ", 40))
NEVER_VALID = [float("nan"), float("inf"), -1, -0.5, 1e308, 10**400]  # in place of a number
ODD = [
    *NEVER_VALID,
    0,
    0.0,
    1e-320,
    7,
    10**9,
    10**30,
    None,
    True,
    "",
    "NaN",
    "x",
    "\ud800",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
]


def places(value):
    """Every container with each of its keys. Long lists count by their first items, or samples would be all."""
    for key in value if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutations(content):
    """Damaged texts, and whether each one must be refused."""
    chance, text = random.Random(0), json.dumps(content)
    for _ in range(MUTATIONS):
        copy, new, kind = json.loads(text), chance.choice(ODD), chance.random()
        container, key = chance.choice(list(places(copy)))
        old, container[key] = container[key], new
        if kind < 0.05:
            yield text[: chance.randrange(1, len(text))], True
        elif kind < 0.15:
            del container[key]
            yield json.dumps(copy), False
        else:
            yield json.dumps(copy), type(old) in (int, float) and any(new is bad for bad in NEVER_VALID)


def assert_handled(done, must_refuse):
    """A traceback is an exception here. Damage that leaves a possible value cannot be noticed."""
    assert done.status in ((2,) if must_refuse else (0, 1, 2))
    assert done.status == 0 or done.err.count("Error: ") >= 1


@pytest.mark.parametrize(
    "path",
    [*sorted(ROOT.glob("tests/stored/[lmt]*-1.json")), *ROOT.glob("profiles/*-sweep.json")],
    ids=lambda p: p.stem,
)
def test_profiles(cli, path):
    content = json.loads(path.read_bytes())
    del content["table"], content["layers"][4:]
    Path("good.json").write_text(json.dumps(content))
    for text, must_refuse in mutations(content):
        Path("bad.json").write_text(text)
        for command in (
            "report --kernels",
            "report --samples --format csv",
            "compare --fail-on-regression 5 good.json",
        ):
            assert_handled(cli(command, "bad.json"), must_refuse)


def test_an_unknown_layout_is_shown_as_it_is(cli):
    Path("a.json").write_text((ROOT / "tests/stored/layer-1.json").read_text().replace('"channels-', '"blocked-'))
    assert "| layout | blocked-" in cli("report a.json --format md").out


@pytest.mark.usefixtures("quick")
def test_a_sweeps_journal(cli, monkeypatch):
    monkeypatch.setattr(LocalPool, "each", lambda self, tasks, hosts: enumerate(task() for task in tasks))
    command = "sweep --device cpu --type cs --c 2 --size 4 --pass forward --seconds 0.01 --rounds 2 --out run --resume"
    assert cli(command).status == 0
    journal = Path("run/cases.jsonl")
    first, second = journal.read_text().splitlines()
    other_cases = [(first.replace(*change, 1), True) for change in (("[0,", "[1,"), ('"cin": 2', '"cin": 3'))]
    for text, must_refuse in [*other_cases, ("[" * 10**5, True), *mutations(json.loads(first))]:
        journal.write_text(f"{text}\n{second}\n")
        assert_handled(cli(command), must_refuse)


def test_a_damaged_cache_of_peaks_is_measured_again(monkeypatch, tmp_path):
    measured = Peaks(1e11, 1e10, 1e-5)
    monkeypatch.setattr(peaks, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(peaks, "measure_peaks", lambda device, dtype: measured)
    monkeypatch.setattr(peaks, "is_busy", lambda load: False)
    request = "cpu", "float32", 1, False
    peaks._cached_peaks.__wrapped__(*request)
    (path,) = tmp_path.glob("peaks/*.json")
    zeros = [json.dumps(vars(measured) | {name: 0}) for name in vars(measured)]
    for text in [*zeros, "[" * 10**5, "[]", *(text for text, refused in mutations(vars(measured)) if refused)]:
        path.write_text(text)
        assert peaks._cached_peaks.__wrapped__(*request) == measured
    monkeypatch.delattr(peaks, "measure_peaks")
    monkeypatch.setitem(sys.modules, "pydantic", None)  # a bare checkout may lack it
    assert peaks._cached_peaks.__wrapped__(*request) == measured
