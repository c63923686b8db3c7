"""The profiler, memory and NVML, with fakes where a GPU would be."""

from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.autograd import DeviceType

from cnnbench.errors import BadInput
from cnnbench.measure import environment, memory, trace
from cnnbench.measure.telemetry import Card
from cnnbench.records import KernelTime, Telemetry

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")


def event(name, microseconds, device=DeviceType.CUDA, annotation=False):
    return SimpleNamespace(
        name=name, self_device_time_total=microseconds, device_type=device, is_user_annotation=annotation
    )


def test_kernel_time_is_counted_once():
    events = [event("step", 30, annotation=True), event("aten::conv2d", 20, DeviceType.CPU), *[event("gemm", 10)] * 2]
    assert trace.summarise(events, "cuda", 1) == [KernelTime("gemm", 2, pytest.approx(20e-6))]


def test_an_empty_or_incomplete_device_trace_is_unavailable():
    assert trace.summarise([event("gemm", 10)] * 3, "cuda", 2) is None
    assert trace.summarise([event("aten::conv2d", 0, DeviceType.CPU)], "cuda", 1) is None


def test_cpu_launches_are_the_outermost_operators_that_work():
    x = torch.randn(1, 2, 8, 8)
    found = trace.kernel_times(lambda: torch.conv2d(x[:, :, 1:], x[..., :3, :3]).relu().relu(), CPU, 3)
    assert {kernel.name: kernel.launches for kernel in found} == {"aten::conv2d": 1, "aten::relu": 2}


def test_the_peak_ignores_earlier_allocations_and_sees_temporaries():
    def call():
        return torch.ones(2**18).add(1).sum()

    first = memory.peak_bytes(call, CPU)
    torch.empty(2**27)
    assert memory.peak_bytes(call, CPU) == first == pytest.approx(2**21, abs=64)


def test_the_cuda_peak_is_reset_and_leaves_out_what_was_there(monkeypatch):
    state = {"now": 256, "peak": 4096}  # a flush buffer is held, and autotuning once took more
    fakes = {
        "synchronize": lambda device: None,
        "reset_peak_memory_stats": lambda device: state.update(peak=state["now"]),
        "memory_allocated": lambda device: state["now"],
        "max_memory_allocated": lambda device: state["peak"],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    assert memory.peak_bytes(lambda: state.update(peak=max(state["peak"], 256 + 100)), CUDA) == 100


def raises(code):
    def query(*_):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def nvml(monkeypatch):
    """Two cards. Torch sees only the second, as with CUDA_VISIBLE_DEVICES=1."""

    def patch(**queries):
        for name, query in queries.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", query)

    patch(
        Init=lambda: None,
        SystemGetDriverVersion=lambda: "570.1",
        DeviceGetHandleByUUID={"GPU-aaaa": 0, "GPU-bbbb": 1}.__getitem__,
        DeviceGetClockInfo=lambda card, kind: 1000 * (card + 1) + kind,
        DeviceGetPowerUsage=lambda card: (70_000, 350_500)[card],
        DeviceGetEnforcedPowerLimit=lambda card: 700_000,
        DeviceGetTemperature=lambda card, sensor: 40 + card,
        DeviceGetComputeRunningProcesses=lambda card: [object()] * (1 + 2 * card),
        DeviceGetCurrentClocksEventReasons=lambda card: 0,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="bbbb"))
    return patch


def test_the_card_is_found_by_uuid(nvml):
    card = environment.card_of(CUDA)
    assert card.telemetry() == Telemetry(2001, 2002, 350.5, 700, 41, other_processes=2)
    assert card.driver() == "570.1"


def test_an_unsupported_query_leaves_an_empty_field(nvml):
    unsupported = raises(pynvml.NVML_ERROR_NOT_SUPPORTED)
    nvml(DeviceGetPowerUsage=unsupported, DeviceGetTotalEnergyConsumption=unsupported)
    nvml(DeviceGetCurrentClocksEventReasons=unsupported)
    card = Card("bbbb")
    assert (card.telemetry().power_w, card.telemetry().temperature_c, card.throttled()) == (None, 41, False)
    assert card.joules_per_call(lambda: None, lambda: None, 1) is None


def test_a_missing_driver_leaves_everything_empty(nvml):
    nvml(
        Init=raises(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND), DeviceGetHandleByUUID=raises(pynvml.NVML_ERROR_UNINITIALIZED)
    )
    assert (Card("bbbb").telemetry(), Card("bbbb").driver(), Card("bbbb").throttled()) == (None, None, False)


@pytest.mark.parametrize(
    ("reason", "throttled"),
    [("GpuIdle", False), ("ApplicationsClocksSetting", False), ("SwPowerCap", True), ("HwThermalSlowdown", True)],
)
def test_only_real_throttling_counts(nvml, reason, throttled):
    nvml(DeviceGetCurrentClocksEventReasons=lambda card: getattr(pynvml, f"nvmlClocksThrottleReason{reason}"))
    assert Card("bbbb").throttled() == throttled


@pytest.mark.parametrize(("watts", "joules"), [(100, pytest.approx(0.1, rel=0.01)), (0, None)])
def test_energy_from_a_counter_that_moves_in_steps(nvml, watts, joules):
    clock = {"ms": 37}
    nvml(DeviceGetTotalEnergyConsumption=lambda card: clock["ms"] // 100 * 100 * watts)
    found = Card("bbbb").joules_per_call(
        lambda: clock.update(ms=clock["ms"] + 1), lambda: None, 7, lambda: clock["ms"] / 1000
    )
    assert found == joules


def test_cuda_settings_are_resolved_applied_and_restored(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    usual = environment.resolve_settings("auto", "float32", 1, None, seconds=1)
    assert (usual.device, usual.tf32) == ("cuda:0", True)
    with environment.configured(environment.resolve_settings("cuda", "float32", 1, False, seconds=1)):
        assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32, torch.get_num_threads()) == (1, 0, 1)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32) == (False, True)
    with pytest.raises(BadInput, match="last visible GPU is cuda:0"):
        environment.resolve_settings("cuda:1", "float32", 1, None, seconds=1)
