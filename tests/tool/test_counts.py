import pytest
import torch

from cnnbench import claims, costs
from cnnbench.cases import Case
from cnnbench.filters import FILTERS
from cnnbench.measure import counting
from cnnbench.operands import random_call
from cnnbench.records import Conv, Settings, Workload

CPU = Settings("cpu", "float32", 1, False, 0.01)


def work(cin, cout, k, size, padding=0, input_grad=True, batch=1, next_k=None, **more):
    padding = padding if padding == "same" else (padding, padding)
    size = size if isinstance(size, tuple) else (size, size)
    return Workload(Conv(cin, cout, (k, k), padding=padding, **more), batch, size, next_k or k, input_grad)


def call_of(name, impl, workload, pass_name):
    case = Case(FILTERS[name], impl, pass_name, workload, CPU)
    module = case.filter.build(workload.conv, impl)
    return random_call(module, workload, case.output_size, pass_name, torch.device("cpu"), "float32")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("workload", "pass_name", "flops"),
    [
        (work(3, 8, 3, 8), "forward", 15_552),
        (work(3, 8, 3, 8), "train", 46_656),
        (work(3, 8, 3, 8, input_grad=False), "train", 31_104),
        (work(3, 8, 3, 8, "same"), "forward", 2 * 13_824),
        (work(3, 8, 2, 8, "same"), "forward", 2 * 6_144),
        (work(8, 8, 3, 8, 1, groups=8), "train", 27_648),
    ],
)
def test_standard_counts(workload, pass_name, flops):
    call = call_of("standard", "torch", workload, pass_name)
    assert 2 * costs.standard(workload).macs(workload, pass_name) == flops
    assert 2 * counting.executed_macs(call)[0] == flops
    if pass_name == "forward":
        assert 2 * counting.fvcore_macs(call.module, call.x) == flops


AWKWARD = [
    work(6, 9, 3, (9, 7), 1, batch=2, groups=3),
    work(4, 4, 4, (10, 9), "same", input_grad=False, groups=4, phase=1),
    work(2, 5, 5, 11, interleave=False, bias=False),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("workload", AWKWARD)
@pytest.mark.parametrize("pass_name", ["forward", "train"])
def test_formulas_equal_what_runs(name, workload, pass_name):
    cost = FILTERS[name].cost(workload)
    expected = costs.Cost(cost.input_macs, cost.outputs, cost.inner_macs).macs(workload, pass_name)
    for impl in {"torch", "numba"} & set(FILTERS[name].impls):
        call = call_of(name, impl, workload, pass_name)
        assert counting.executed_macs(call)[0] == expected
        assert call()[0][0].numel() == cost.outputs


def test_the_papers_comb_example():
    workload = work(64, 64, 3, 32, "same")
    assert costs.comb(workload).macs(workload, "forward") == 18_939_904
    assert costs.standard(workload).macs(workload, "forward") == 37_748_736
    assert claims.comb_reduction(9, 64) == pytest.approx(0.4983, abs=5e-5)
    assert claims.comb(workload, "forward").formula.endswith("= 1 / (1/2 + 1/(3^2*64)) = 1.993")


def test_a_depthwise_comb_has_no_sum_and_its_formula_is_per_group():
    workload = work(8, 8, 3, 8, 1, groups=8)
    assert costs.comb(workload).macs(workload, "forward") == 4_608 // 2
    assert claims.comb(workload, "forward").speedup == pytest.approx(1 / (1 / 2 + 1 / 9))


@pytest.mark.parametrize(
    ("row", "first", "second"),
    [
        ("C", (98_000, None), (19_600, None)),
        ("S", (12_500, None), (4_900, None)),
        ("cs", (36_500, 3.027), (8_820, 2.778)),
        ("sep-hv", (45_360, 2.160), (12_880, 1.522)),
        ("sep-vh", (46_200, 2.121), (12_880, 1.522)),
        ("cs-sep-hv", (17_440, 6.336), (5_208, 4.704)),
        ("cs-sep-vh", (17_800, 6.208), (5_208, 4.704)),
    ],
)
def test_table_1(row, first, second):
    for sizes, (cost, speedup) in ((claims.Sizes(40, 50, 7, 5), first), (claims.Sizes(28, 28, 5, 5), second)):
        assert claims.table1_cost(row, sizes) == cost
        if speedup:
            claim = FILTERS[row].claim(work(1, 1, sizes.K, (sizes.H_in, sizes.W_in), next_k=5), "train")
            assert claim.speedup == pytest.approx(speedup, abs=5e-4)
            # The text that users see must give the same number.
            assert eval(claim.formula.split("=")[1].replace("^", "**")) == pytest.approx(claim.speedup)


def test_only_separable_filters_have_a_forward_formula():
    assert FILTERS["sep-hv"].claim(work(1, 1, 5, 32), "forward").speedup == 2.5
    assert FILTERS["cs"].claim(work(1, 1, 5, 32), "forward") is None
    assert FILTERS["sep-hv"].claim(work(1, 1, 5, 32, stride=(2, 2)), "train") is None
