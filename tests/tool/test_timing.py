"""The race on simulated clocks. No test here depends on how fast this machine is."""

import math
import random
from types import SimpleNamespace

import psutil
import pytest
import torch

from cnnbench.analysis import median_time, paired_speedup, race_warnings
from cnnbench.measure import clocks, load, timing
from cnnbench.records import Mode


class Simulation:
    def __init__(self):
        self.time = 0.0
        self.clock = clocks.HostClock(lambda: self.time)

    def call(self, duration):
        def run():
            self.time += duration()

        return run

    def race(self, baseline, candidate, seconds=1.0, **options):
        return timing.race(lambda: (self.call(baseline), self.call(candidate)), self.clock, seconds, **options)


def speedup(race):
    return paired_speedup(race.baseline, race.candidate)


def test_a_known_ratio_and_short_calls():
    race = Simulation().race(lambda: 60e-6, lambda: 20e-6)
    assert speedup(race) == pytest.approx((3, 3, 3))
    assert median_time(race.candidate) == pytest.approx(20e-6)
    assert race.calls_per_sample[0] > 10


def test_a_slow_start_is_not_reported():
    world = Simulation()
    race = world.race(*[lambda: 0.011 if world.time < 0.15 else 0.009] * 2)
    assert median_time(race.baseline) == median_time(race.candidate) == pytest.approx(0.009)


def test_drift_is_flagged_and_does_not_move_the_ratio():
    world = Simulation()
    race = world.race(lambda: 0.004 * (1 + world.time), lambda: 0.002 * (1 + world.time), seed=0)
    assert not race.settled
    assert "not settled" in race_warnings(race)[0]
    assert speedup(race).value == pytest.approx(2, rel=0.005)


def test_intervals_cover_on_a_drifting_clock_with_bursts():
    covered = 0
    for seed in range(100):
        world, noise = Simulation(), random.Random(seed)

        def duration(world=world, noise=noise, seed=seed):
            drift = 1 + 0.2 * math.sin(3 * world.time + seed)
            return 0.005 * drift * noise.lognormvariate(0, 0.04) * (3 if noise.random() < 0.03 else 1)

        found = speedup(world.race(duration, duration, seed=seed))
        covered += found.low <= 1 <= found.high
    assert 90 <= covered <= 99


def test_sampling_stops_at_the_limit_or_when_tight():
    noisy, quiet, noise = Simulation(), Simulation(), random.Random(0)
    noisy.race(*[lambda: 0.005 * noise.lognormvariate(0, 0.5)] * 2, seconds=10)
    quiet.race(*[lambda: 0.005] * 2, seconds=10)
    assert 10 < noisy.time < 11
    assert quiet.time < 3


def test_page_faults_from_a_growing_heap_do_not_flatter_the_other_side():
    world, state = Simulation(), {"calls": 0, "faults": 0}

    def baseline():
        state["calls"] += 1
        faulting = state["calls"] % 7 < 5
        state["faults"] += 25_000 * faulting
        return 0.135 if faulting else 0.0035

    world.clock = clocks.HostClock(lambda: world.time, lambda: state["faults"])
    assert speedup(world.race(baseline, lambda: 0.007)).value == pytest.approx(0.5)


def test_the_faster_layout_is_chosen():
    world = Simulation()
    assert timing.fastest({"a": world.call(lambda: 0.0052), "b": world.call(lambda: 0.005)}, world.clock) == "b"


def test_throttled_samples_are_dropped_and_counted():
    world = Simulation()

    def hot():
        return 0.3 < world.time < 0.5

    race = world.race(*[lambda: 0.008 if hot() else 0.002] * 2, throttled=hot)
    assert 10 <= race.throttled_pairs <= 14
    assert sum(time > 0.003 for block in race.baseline + race.candidate for time in block) <= 2  # at the edge
    assert f"{race.throttled_pairs} pairs" in race_warnings(race)[0]


def test_a_card_that_always_throttles_is_still_measured():
    race = Simulation().race(lambda: 0.004, lambda: 0.002, throttled=lambda: True)
    assert race.throttled_kept
    assert speedup(race).value == pytest.approx(2)


@pytest.mark.parametrize(("system_s", "share"), [(1.0, 0.0), (2.0, 0.5)])
def test_other_processes_load(monkeypatch, system_s, share):
    elapsed = [0.0]
    monkeypatch.setattr(load, "usable_cores", lambda: [0, 1])
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: elapsed[0], process_time=lambda: elapsed[0]))
    rates = (system_s / 2, system_s / 2, 1.0)  # the third core is not ours
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=elapsed[0] * r) for r in rates])
    meter = load.LoadMeter()
    elapsed[0] = 1.0
    assert meter.others() == share


class FakeCuda:
    """Launches return at once; the work finishes later."""

    def __init__(self, monkeypatch):
        self.host = self.device = 0.0
        cuda = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.time = cuda.device = max(cuda.device, cuda.host)

            def elapsed_time(self, end):
                assert cuda.host >= end.time, "read before the work was finished"
                return 1000 * (end.time - self.time)

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(clocks, "_flush_buffer", lambda: SimpleNamespace(zero_=self.flush))
        self.flushes = 0

    def launch(self, seconds):
        self.device = max(self.device, self.host) + seconds
        self.host += 1e-6

    def flush(self):
        self.flushes += 1
        self.launch(0.02)

    def synchronize(self):
        self.host = max(self.host, self.device)


@pytest.mark.parametrize(("l2", "flushes"), [("warm", 0), ("flushed", 4)])
def test_cuda_clock_waits_for_the_work_and_leaves_out_the_flush(monkeypatch, l2, flushes):
    cuda = FakeCuda(monkeypatch)
    clock = clocks.CudaClock(Mode("eager", l2), lambda: cuda.host)
    cuda.launch(1.0)  # earlier work must not be charged to the call
    assert clock.seconds(lambda: cuda.launch(0.005), 4) == pytest.approx(0.005)
    assert cuda.flushes == flushes


def test_graph_mode_times_replays_of_one_capture(fake_graphs):
    calls = []
    replay = clocks.CudaClock(Mode("graph")).prepare(lambda: calls.append(fake_graphs.capturing))
    replay()
    replay()
    assert calls == [False, False, False, True]
    assert fake_graphs.replays == 2
