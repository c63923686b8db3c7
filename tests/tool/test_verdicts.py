import dataclasses

import pytest

from cnnbench.analysis import Comparison
from cnnbench.records import (
    Conv,
    KernelTime,
    LayerResult,
    Machine,
    Measurement,
    Mode,
    Peaks,
    Profile,
    Race,
    Settings,
    Side,
    Telemetry,
    Workload,
)
from cnnbench.report import formats, layer
from cnnbench.report.document import Document, Notes, Table

PEAKS = Peaks(flops_per_s=2e12, bytes_per_s=1e11, call_s=10e-6)


def measurement(milliseconds, kernel_share=1.0, **changes):
    """A baseline that takes 1 ms at the peak rate, against a filter with half its MACs."""
    base = Side("conv", "torch", "channels-last", 10, 10**9, 10**6, 10**9, None, [], 0.1, [KernelTime("k", 1, 1e-3)], 5)
    kernels = [KernelTime("k", 1, kernel_share * milliseconds / 1e3)]
    own = dataclasses.replace(base, name="comb", macs=5 * 10**8, executed_macs=5 * 10**8, kernels=kernels)
    race = Race([[1e-3]] * 10, [[milliseconds / 1e3]] * 10, (1, 1), True)
    return Measurement(base, dataclasses.replace(own, **changes), race, PEAKS, 0.0)


def compare(found, mode=Mode()):  # noqa: B008
    settings = Settings("cuda:0", "float32", 1, True, 1)
    return Comparison(LayerResult("comb", "auto", "forward", None, settings, mode, "ok"), found)


def test_hidden_launches_and_a_cold_cache_are_not_overhead():
    hidden = measurement(0.7, kernels=[KernelTime("k", 40, 0.7e-3)])
    assert "kernel efficiency" in compare(hidden).cause()
    assert "overhead" not in compare(measurement(1.2, kernel_share=0.45), Mode("graph", "flushed")).cause()


@pytest.mark.parametrize(
    ("found", "verdict", "cause"),
    [
        (measurement(0.5), "faster", "matches the counted ratio"),
        (measurement(0.4), "faster", "baseline is less efficient"),
        (measurement(0.7), "faster", "kernel efficiency"),
        (measurement(0.995), "no clear difference", "kernel efficiency"),
        (measurement(1.1, executed_macs=10**9), "slower", "Unskipped work"),
        (measurement(0.9, traffic_bytes=85 * 10**6), "faster", "memory traffic"),
        (measurement(1.2, kernel_share=0.45), "slower", "launch overhead"),
    ],
)
def test_verdict_and_cause(found, verdict, cause):
    comparison = compare(found)
    assert comparison.verdict == verdict
    assert cause in comparison.cause()


def test_the_roofline_takes_the_slower_limit():
    comparison = compare(measurement(1, traffic_bytes=8 * 10**7))
    assert (comparison.counted, comparison.roofline) == pytest.approx((2, 1.25))


def test_a_gpu_report_labels_modes_and_leaves_unknown_fields_empty():
    found = dataclasses.replace(measurement(0.6, kernels=None), telemetry=Telemetry(1980, None, None, 700, 50, 1))
    found = dataclasses.replace(found, race=dataclasses.replace(found.race, other_load=0.5, throttled_pairs=3))
    work, settings = Workload(Conv(8, 8, (3, 3)), 1, (8, 8), 3), Settings("cuda:0", "float32", 1, True, 1, energy=True)
    results = [
        LayerResult("comb", "auto", "forward", work, settings, mode, "ok", None, None, found)
        for mode in (Mode(), Mode("graph", "flushed"))
    ]
    document = layer.document(Profile("layer", "", Machine("x", 1, 1, "", "", "", {}, gpu="Card"), results))
    text = formats.to_markdown(document)
    for expected in ("eager launches, warm L2", "graph replay, flushed L2", "TF32", "unavailable", "was busy",
                     "3 pairs", "Other processes on the GPU: 1"):  # fmt: skip
        assert expected in text
    assert text.count("## Speed-up") == 2
    assert [document.data[0][name] for name in ("kernel_ms", "power_w", "energy_j", "sm_mhz")] == [None] * 3 + [1980]


def test_text_stays_text():
    text = "=<b>|*x*</b>"
    document = Document(text, [Table(text, [text], [[text]]), Notes(text, [text])], [{"name": text, "n": -1.5}])
    assert formats.to_csv(document.data) == f"name,n\n'{text},-1.5\n"
    assert "<b>" not in formats.to_html(document)
    assert formats.to_markdown(document).count(r"=\<b\>\|\*x\*\</b\>") == 6
