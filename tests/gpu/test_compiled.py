"""What the compiler makes of every kernel and tile, for an A100 and an H100."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from cnnbench_layers.kernels.triton import tiles

CASES = (
    "wide-bfloat16",
    "wide-tf32",
    "wide-float32",
    "narrow-float16",
    "depthwise-bfloat16",
    "awkward-float16",
)
SHARED_LIMIT = {80: 163 * 1024, 90: 227 * 1024}
SMALLEST_SHARED_LIMIT = 99 * 1024  # sm_86 and sm_89
PRODUCTS = {"comb_forward", "comb_input_gradient", "comb_weight_gradient", "separable_forward"}
OPERAND_TYPES = {"bfloat16": ".bf16.bf16", "float16": ".f16.f16", "tf32": ".tf32.tf32"}

Builds = list[dict[str, Any]]


@pytest.fixture(scope="module")
def reports(run_script: Callable[..., Any]) -> dict[int, Builds]:
    with ThreadPoolExecutor() as pool:
        jobs = {card: pool.submit(run_script, "offline_compiler.py", str(card), *CASES) for card in SHARED_LIMIT}
    return {card: job.result() for card, job in jobs.items()}


@pytest.fixture(params=SHARED_LIMIT, ids="sm_{}".format)
def card(request: pytest.FixtureRequest) -> int:
    return request.param


@pytest.fixture
def builds(reports: dict[int, Builds], card: int) -> Builds:
    return reports[card]


def products(builds: Builds, *cases: str) -> Builds:
    found = [build for build in builds if build["kernel"] in PRODUCTS and build["case"] in cases]
    assert {build["kernel"] for build in found} == PRODUCTS
    return found


def test_every_kernel_and_every_tile_is_compiled(builds: Builds) -> None:
    depthwise = {f"comb_depthwise_{name}" for name in ("forward", "input_gradient", "weight_gradient")}
    assert {build["kernel"] for build in builds} == PRODUCTS | depthwise | {"comb_split_gradient", "sum_parts"}
    for kernel in PRODUCTS:
        lists = tiles.STRIP if kernel == "separable_forward" else tiles.PRODUCT
        shapes = {tuple(build["tile"][:2]) for build in builds if build["kernel"] == kernel}
        assert shapes >= {tile[:2] for tile in (*lists.tuned, lists.modest)}


def test_nothing_spills(builds: Builds) -> None:
    assert [build for build in builds if build["spilled_bytes"]] == []


def test_shared_memory_is_within_the_limit(builds: Builds, card: int) -> None:
    for build in builds:
        assert build["shared_bytes"] <= (SHARED_LIMIT[card] if build["rank"] else SMALLEST_SHARED_LIMIT), build


def test_no_atomics_make_results_vary(builds: Builds) -> None:
    assert [build for build in builds if build["atomics"]] == []


def test_products_use_tensor_cores(builds: Builds, card: int) -> None:
    instruction = "wgmma" if card == 90 else "mma.sync"
    for build in products(builds, *(case for case in CASES if not case.endswith("float32"))):
        operands = OPERAND_TYPES[build["case"].split("-")[1]]
        assert build["products"], build
        assert all(name.startswith(instruction) and operands in name for name in build["products"]), build


def test_strict_float32_uses_no_tensor_cores(builds: Builds) -> None:
    assert [build for build in products(builds, "wide-float32") if build["products"]] == []


def test_products_pipeline_their_loads_in_vectors(builds: Builds) -> None:
    for build in products(builds, "wide-bfloat16", "wide-tf32"):
        assert build["async_copies"] > 0 and build["narrow_async_copies"] == 0, build


def test_channels_last_results_are_stored_in_vectors(builds: Builds) -> None:
    for build in products(builds, "wide-bfloat16", "wide-tf32"):
        assert build["stores"] == ["st.global.v4.b32"], build
