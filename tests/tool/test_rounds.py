"""Joining a case's rounds, and comparing two runs by them, on made-up measurements."""

import dataclasses
import random

import pytest

from cnnbench.analysis import compared, race_warnings
from cnnbench.records import (
    Conv,
    LayerResult,
    Machine,
    Measurement,
    Mode,
    Peaks,
    Race,
    Round,
    Settings,
    Side,
    Workload,
)
from cnnbench.slowdown import FEW_ROUNDS, OTHER_PLACEMENT, between
from cnnbench.sweep.rounds import extended, is_finished, joined

NEAR, FAR = 1.5, 2.8
SIDE = Side("conv", "torch", "channels-last", 10, 10**6, 10**4, 10**6, None, [], 0.1, None, 5)
SUBJECT = Workload(Conv(8, 8, (3, 3)), 1, (8, 8), 3), Settings("cpu", "float32", 2, False, 1, precision=0.02), Mode()


def one_round(ms, placement=NEAR, load=0.0, host="a"):
    """Against a baseline of 1 ms. Within the round nothing varies."""
    race = Race([[1e-3]] * 3, [[ms / 1e3]] * 3, (1, 1), True, load, rounds=[Round(3, placement)])
    measurement = Measurement(SIDE, SIDE, race, Peaks(1e11, 1e10, 1e-5), 0.0)
    machine = Machine("CPU", 2, 1, "Linux", "AVX2", "", {}, host=host)
    return LayerResult("comb", "auto", "forward", *SUBJECT, "ok", measurement=measurement, machine=machine)


def test_the_interval_is_students_over_the_rounds():
    found = compared(joined([one_round(ms) for ms in (0.5, 1, 2)])).measured
    reach = 2 ** (4.303 / 3**0.5)
    assert found == pytest.approx((1, 1 / reach, reach), rel=1e-3)


def test_rounds_stop_early_only_when_enough_of_them_agree():
    assert [is_finished([one_round(1)] * count, 9) for count in (0, 4, 5)] == [False, False, True]
    varied = [one_round(1), one_round(1.2)] * 4
    assert [is_finished(varied, most) for most in (9, 8)] == [False, True]


def test_a_disturbed_round_is_left_out_or_else_warned_of():
    disturbed = one_round(0.1, load=0.5)
    assert compared(joined([disturbed, one_round(1), one_round(1)])).measured == (1, 1, 1)
    assert "busy" in race_warnings(joined([disturbed, one_round(1)]).measurement.race)[0]


def test_a_fault_ends_a_case_and_another_machine_starts_it_again():
    fault, elsewhere = dataclasses.replace(one_round(1), status="failed", measurement=None), one_round(2, host="b")
    ended = extended([one_round(1)], fault)
    assert (joined(ended), is_finished(ended, 6)) == (fault, True)
    assert extended(ended, one_round(3)) == [one_round(1), one_round(3)]
    assert extended(ended, elsewhere) == [elsewhere]


def run(noise, placements, factor=1.0):
    """A filter that is 40% slower when its threads are far apart, and varies by 2.5% from process to process."""
    times = [factor * (1.4 if placement == FAR else 1) * noise.lognormvariate(0, 0.025) for placement in placements]
    rounds = [one_round(ms, p and p * noise.uniform(0.92, 1.08)) for ms, p in zip(times, placements, strict=True)]
    return joined(rounds).measurement.race


def test_a_change_of_placement_is_no_regression_and_hides_none():
    noise, old, new = random.Random(0), [NEAR] * 4 + [FAR] * 2, [NEAR] + [FAR] * 5

    def slower(factor):
        return sum(between(run(noise, old), run(noise, new, factor), 50, True, True).ratio.low > 1 for _ in range(50))

    assert sum(slower(1) > 0 for _ in range(40)) <= 3  # sweeps with a false alarm; one is expected
    assert slower(1.22) >= 48


@pytest.mark.parametrize(
    ("old", "new", "allowance"),
    [
        ([NEAR] * 6, [FAR] * 6, OTHER_PLACEMENT),
        ([None], [FAR], OTHER_PLACEMENT),
        ([FAR], [FAR], FEW_ROUNDS),
        ([FAR] * 6, [FAR], 0),
    ],
)
def test_what_the_rounds_cannot_show_is_allowed_for(old, new, allowance):
    noise = random.Random(0)
    found = between(run(noise, old), run(noise, new), 1, True, True)
    assert (found.allowance, found.ratio.low < 1) == (allowance, True)


def test_a_late_skip_ends_a_case_and_keeps_its_rounds():
    rounds = [one_round(1), one_round(1), dataclasses.replace(one_round(1), status="skipped", measurement=None)]
    assert is_finished(rounds, 6) and joined(rounds) == joined(rounds[:2])


def test_a_faster_machine_cannot_hide_a_regression_from_the_range():
    old = joined([one_round(1)] * 6).measurement.race
    new = dataclasses.replace(old, baseline=[[0.8e-3]] * len(old.baseline))
    assert between(old, new, 1, True, True).ratio == pytest.approx((1, 1, 1.25))
