from pathlib import Path

import pytest

from cnnbench import selftest, storage
from cnnbench.records import Settings
from cnnbench_layers import comb_stock


@pytest.mark.usefixtures("quick")
def test_it_carries_on_past_a_failure_and_exits_1(cli, monkeypatch):
    def broken(*_):
        raise IndexError("broken on purpose")

    monkeypatch.setattr(comb_stock, "quartered", broken)
    monkeypatch.setattr(selftest, "TIMED", selftest.CHECKED[:1])
    monkeypatch.setattr(selftest, "TIMED_S", 0.01)
    done = cli("selftest --device cpu")
    (path,) = Path().glob("selftest-*.json")
    profile = storage.load(path)
    statuses = {check.name: check.status for check in profile.checks}
    assert done.status == 1
    assert "broken on purpose" in done.out
    # The two that read real clocks depend on the machine's load.
    failed = {name for name, status in statuses.items() if status == "failed"} - {
        "timing eager warm",
        "synchronisation",
    }
    assert failed == {f"comb torch {dtype}" for dtype in ("float32", "float16", "bfloat16", "float64")}
    assert (statuses["comb numba float32"], statuses["comb numba float16"], statuses["memory"]) == (
        "ok",
        "skipped",
        "ok",
    )
    assert profile.layers[-1].status == "ok"


@pytest.mark.gpu
def test_every_check_passes_on_the_gpu():
    checks, _ = selftest.run(Settings("cuda:0", "float32", 1, True, 0.5), False, lambda text: None)
    assert [check for check in checks if check.status == "failed"] == []
