"""Full disks, closed pipes and old locales. Standard streams are only real in a process of their own."""

import io
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from cnnbench.cli import output
from cnnbench.data import load
from cnnbench.errors import Failure
from cnnbench_layers.cache import cache_folder
from cnnbench_layers.plans import LARGEST_FILE, read_plan
from data.data_files import write

PROFILE = Path(__file__).parents[1] / "stored" / "layer-1.json"


def report(folder, *arguments, largest_file=None, variables=None, **streams):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    return subprocess.run(
        [sys.executable, "-m", "cnnbench", "report", PROFILE, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "", "PYTHONDONTWRITEBYTECODE": "1"} | (variables or {}),
        preexec_fn=limit if largest_file else None,
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("format_name", ["table", "csv"])
def test_standard_output_on_a_full_disk(tmp_path, format_name):
    with (tmp_path / "out").open("w") as out:
        done = report(tmp_path, "--format", format_name, largest_file=100, stdout=out)
    assert done.returncode == 1
    assert done.stderr.endswith("Error: Could not write to standard output: File too large.\n")


def test_an_export_on_a_full_disk_keeps_the_earlier_file_and_the_table(tmp_path):
    (tmp_path / "a.csv").write_text("earlier")
    done = report(tmp_path, "--export", "a.csv", largest_file=100)
    assert (done.returncode, done.stderr) == (1, "Error: Could not write a.csv: File too large.\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert "Speed-up" in done.stdout


def test_a_reader_that_has_seen_enough_is_no_failure(tmp_path, closed_pipe):
    done = report(tmp_path, stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (0, "")


def test_unread_notes_cost_no_export(tmp_path, closed_pipe):
    done = report(tmp_path, "--export", "a.csv", "--export", "b.json", stdout=closed_pipe, stderr=closed_pipe)
    assert (done.returncode, sorted(os.listdir(tmp_path))) == (0, ["a.csv", "b.json"])


def test_a_file_name_that_the_locale_cannot_decode(tmp_path):
    (tmp_path / "Über.json").write_bytes(PROFILE.read_bytes())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert report(tmp_path, "Über.json", "--export", "a.csv", "--export", "Ü.md", variables=ascii_only).returncode == 0
    assert "(%C3%9C-" in (tmp_path / "Ü.md").read_text(encoding="utf-8")
    assert "ber.json" in (tmp_path / "a.csv").read_text(encoding="utf-8")


def test_data_is_named_alike_in_every_locale(tmp_path):
    """In the C locale, Python hands over a name's bytes as surrogates, which no plot can draw."""
    name = "Über".encode().decode("ascii", "surrogateescape")
    buffer = io.BytesIO()
    Image.new("L", (2, 2)).save(buffer, "png")
    write(tmp_path / name, {f"{label}/{n}.png": buffer.getvalue() for label in ("a", name) for n in range(2)})
    dataset = load(None, str(tmp_path / name), default="mnist")
    assert (dataset.name, dataset.classes) == ("images:Über", ("a", "Über"))


def test_a_user_with_no_home_gets_no_cache_in_the_current_folder(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)
    assert cache_folder().is_absolute()


@pytest.mark.usefixtures("quick")
def test_a_failed_export_does_not_cost_the_trace(cli, monkeypatch):
    write_text = output.write_text

    def full_for_csv(path, text):
        if path.suffix == ".csv":
            raise Failure("No space.")
        write_text(path, text)

    monkeypatch.setattr(output, "write_text", full_for_csv)
    done = cli("layer --type cs --c 2 --size 4 --batch 1 --pass forward --seconds 0.01 --export a.csv --trace t.json")
    assert done.status == 1
    assert json.loads(Path("t.json").read_text())["traceEvents"]


def test_a_huge_file_given_as_a_plan_is_not_read(tmp_path):
    (tmp_path / "weights.pt").touch()
    os.truncate(tmp_path / "weights.pt", 100 * LARGEST_FILE)
    with pytest.raises(ValueError, match="too large"):
        read_plan(tmp_path / "weights.pt")
