"""What is particular to the CPU kernels: blocking, threads, scratch, the cache and other processors."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import comb_checks
from cnnbench.measure.memory import peak_bytes
from cnnbench_layers import CombConv2d, FusedConvPool2d, SpatialSeparableConv2d, eager
from cnnbench_layers.kernels.numba import compiling, convolution, target, threads
from cnnbench_layers.kernels.numba.layer import FORWARD
from cnnbench_layers.kernels.numba.wide import plans
from comb_checks import FORMATS, assert_matches_reference


@pytest.fixture(autouse=True)
def _no_prepared_calls():
    """They would outlast a test's patches."""
    eager.prepared.cache_clear()
    yield
    eager.prepared.cache_clear()


@pytest.fixture
def tiny_blocks(monkeypatch):
    def forget():
        plans.convolution_plan.cache_clear()
        plans.correlation_plan.cache_clear()

    sizes = {"WEIGHT_BLOCK": 2000, "GRADIENT_BLOCK": 500, "CHUNK_PIXELS": 40, "PIECE": 200, "CACHED": 0, "UNCACHED": 0}
    for name, value in sizes.items():
        monkeypatch.setattr(plans, name, value)
    forget()
    yield
    forget()


@pytest.fixture(params=convolution.FAMILIES, ids=lambda family: family.__name__.rpartition(".")[2])
def family(request, monkeypatch):
    monkeypatch.setattr(convolution, "family_for", lambda *_: request.param)
    return request.param


def layer_for(family, cin, cout, groups=1, **options):
    channels = (cin, cin, 3, 1, 1, 1, cin) if family is convolution.depthwise else (cin, cout, 3, 1, 1, 1, groups)
    return CombConv2d(*channels, impl="numba", **options)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("team", [1, 3, 7])
@pytest.mark.parametrize(
    ("cin", "cout", "interleave"), [(74, 150, True), (74, 150, False), (4, 128, True), (4, 34, True), (300, 6, True)]
)
def test_any_blocking_and_thread_count(monkeypatch, family, team, cin, cout, interleave):
    monkeypatch.setattr(torch, "get_num_threads", lambda: team)
    module = layer_for(family, cin, cout, 2, interleave=interleave)
    assert_matches_reference(module, torch.randn(3, cin, 19, 31).contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("team", [1, 3, 7])
@pytest.mark.parametrize("order", ["hv", "vh"])
def test_separable_strips_on_any_thread_count(monkeypatch, team, order):
    monkeypatch.setattr(torch, "get_num_threads", lambda: team)
    module = SpatialSeparableConv2d(40, 150, 3, padding=1, order=order).to(memory_format=torch.channels_last)
    x, ran, launch = torch.randn(5, 40, 39, 41), [], threads.Launch.__call__
    assert_matches_reference(module, x)
    monkeypatch.setattr(threads.Launch, "__call__", lambda *both: ran.append(both[0].kernel.body) or launch(*both))
    with torch.no_grad():
        module(x.contiguous(memory_format=torch.channels_last))
    assert [body.__name__ for body in ran] == ["separable"]


@pytest.mark.parametrize(
    ("cin", "cout", "groups", "expected"),
    [
        (128, 128, 1, convolution.wide),
        (128, 128, 128, convolution.depthwise),
        (3, 3, 1, convolution.thin),
        (256, 2, 1, convolution.thin),
    ],
)
def test_clear_cases_go_to_their_family(cin, cout, groups, expected):
    layer = convolution.Layer(CombConv2d(cin, cout, 3, groups=groups).spec, cin, cout, 56, 56)
    assert convolution.family_for(layer, 8, FORWARD, torch.channels_last, 2) is expected


def test_new_sizes_compile_nothing_and_every_cache_has_a_limit():
    convolution.load_kernels()
    compiled = len(compiling._compiled)
    layers = (
        CombConv2d(3, 40, 3),
        CombConv2d(40, 40, 5, groups=40),
        SpatialSeparableConv2d(40, 40, 3),
        FusedConvPool2d(40, 2, 3),
    )
    for size in range(14, 30):
        torch.nn.Sequential(*layers)(torch.randn(size % 5 + 1, 3, size, 2 * size)).sum().backward()
    assert len(compiling._compiled) == compiled
    modules = [module for name, module in sys.modules.items() if name.startswith("cnnbench_layers.kernels.numba")]
    modules.append(eager)
    caches = [value for module in modules for value in vars(module).values() if hasattr(value, "cache_info")]
    assert len(caches) > 8
    assert all(cache.cache_info().maxsize or cache.cache_info().currsize <= 1 for cache in caches)


def test_without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "_run_team", None)
    assert_matches_reference(CombConv2d(32, 32, 3, impl="numba"), torch.randn(4, 32, 12, 12))


def test_gradients_repeat_bit_for_bit(family):
    module, x, grad = (
        layer_for(family, 16, 16, interleave=False),
        torch.randn(8, 16, 32, 32),
        torch.randn(8, 16, 32, 32),
    )
    first = comb_checks.outputs_and_gradients(module, x, grad)
    for _ in range(5):
        assert all(map(torch.equal, first, comb_checks.outputs_and_gradients(module, x, grad)))


def test_a_nan_reaches_only_the_outputs_that_read_it(family):
    module, x = layer_for(family, 5, 7), torch.randn(2, 5, 8, 8)
    x[0, 1, 3, 3] = torch.nan
    ours, module.impl = module(x), "reference"
    assert torch.equal(ours.isnan(), module(x).isnan())


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize(("cin", "cout", "size"), [(64, 64, 32), (3, 64, 32), (64, 8, 32), (256, 256, 8)])
def test_scratch_stays_within_input_output_and_weights(memory_format, cin, cout, size):
    module = CombConv2d(cin, cout, 5, padding=2, impl="numba").to(memory_format=memory_format)
    x = torch.randn(8, cin, size, size).contiguous(memory_format=memory_format).requires_grad_()
    y, cpu = module(x), torch.device("cpu")
    grad = torch.ones_like(y)
    allowed = x.nbytes + y.nbytes + torch.get_num_threads() * (module.weight.nbytes + 2**20)
    assert peak_bytes(lambda: module(x), cpu) - y.nbytes <= allowed
    backward = peak_bytes(lambda: torch.autograd.grad(y, (x, module.weight), grad), cpu)
    assert backward - x.nbytes - module.weight.nbytes <= allowed


def test_a_damaged_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_code_folder", lambda: tmp_path)

    def compile_afresh():
        monkeypatch.setattr(compiling, "_compiled", {})
        return compiling.compiled(threads._work, threads.Ints)

    compile_afresh()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes() + b"unnoticed by pickle")
    assert compile_afresh().cache_hits == 0
    assert compile_afresh().cache_hits == 1


@pytest.mark.parametrize(
    ("features", "unit"),
    [("+avx,+avx512f", "avx512"), ("+avx,-avx512f", "avx2"), ("+neon", "neon"), ("+sse2", "basic")],
)
def test_vector_unit_follows_the_features(features, unit):
    assert target.unit_for(features).name == unit


# With no features named, x86 runs NEON's width and tiles on SSE.
OTHER_UNITS = {"avx2": ("haswell", "+avx,+avx2,+fma"), "neon": ("generic", "")}


@pytest.mark.skipif(platform.system() != "Linux", reason="protects pages")
@pytest.mark.parametrize("unit", ["native", *OTHER_UNITS])
def test_every_family_matches_the_reference_and_stays_within_its_tensors(unit):
    environment, arguments = {"OMP_NUM_THREADS": "1"}, [target.UNIT.name, "120"]
    if unit != "native":
        if target.UNIT.name not in ("avx2", "avx512"):
            pytest.skip("needs an x86 processor with AVX2")
        name, features = OTHER_UNITS[unit]
        environment, arguments = environment | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}, [unit, "40"]
    script = Path(comb_checks.__file__).with_name("cpu_kernel_checks.py")
    subprocess.run([sys.executable, script, *arguments], env=os.environ | environment, check=True)


TILE_ASSEMBLY = """
import functools, sys
from llvmlite import binding, ir
from cnnbench_layers.kernels.numba import variants
from cnnbench_layers.kernels.numba.target import UNIT
from cnnbench_layers.kernels.numba.wide import tiles
from cnnbench_layers.kernels.numba.vector import F32, I64
f, i = (ir.Constant(kind.as_pointer(), None) for kind in (F32, I64))
module, n = ir.Module(), I64(0)
for loops in (tiles._over_taps, tiles._over_pixels):
    emit = functools.partial(tiles._tile, loops)
    shape = UNIT.tile_rows[-1], len(UNIT.tile_rows), 1
    variants.define(module, emit, shape, (f, f, n, f, i, f, i, n, n)).linkage = ""
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(cpu=sys.argv[2], opt=3)
parsed = binding.parse_assembly(str(module))
passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions())
passes.getModulePassManager().run(parsed, passes)
print(machine.emit_assembly(parsed))
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="reads ELF assembly")
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "fma", "count", "spill"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s", 20, r"str\s+q\d+, \[sp"),
        ("x86_64-linux-gnu", "haswell", "+avx", r"vfmadd\d+ps.*ymm", 12, r"ymm\d+, .*\(%rsp\)"),
        ("x86_64-linux-gnu", "skylake-avx512", "+avx512f", r"vfmadd\d+ps.*zmm", 24, r"zmm\d+, .*\(%rsp\)"),
    ],
)
def test_tiles_compile_to_fused_multiply_adds_in_registers(triple, cpu, features, fma, count, spill):
    command, environment = [sys.executable, "-c", TILE_ASSEMBLY, triple, cpu], {"NUMBA_CPU_FEATURES": features}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if "No available targets" in done.stderr:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    assert len(re.findall(fma, done.stdout)) >= 2 * count, done.stderr
    assert not re.search(spill, done.stdout)
