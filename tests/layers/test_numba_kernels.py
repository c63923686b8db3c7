"""What is particular to the CPU kernels: blocking, threads, scratch, the cache and other processors."""

import os
import platform
import re
import subprocess
import sys

import pytest
import torch

import comb_checks
from cnnbench.measure.memory import peak_bytes
from cnnbench_layers import CombConv2d
from cnnbench_layers.kernels.numba import plans, target, threads
from comb_checks import FORMATS, assert_matches_reference


@pytest.fixture
def tiny_blocks(monkeypatch):
    def forget():
        plans.convolution_plan.cache_clear()
        plans.correlation_plan.cache_clear()

    for name, value in {"WEIGHT_BLOCK": 2000, "GRADIENT_BLOCK": 500, "CHUNK_PIXELS": 40}.items():
        monkeypatch.setattr(plans, name, value)
    forget()
    yield
    forget()


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("team", [1, 3, 7])
@pytest.mark.parametrize("interleave", [True, False])
def test_any_blocking_and_thread_count(monkeypatch, team, interleave):
    monkeypatch.setattr(torch, "get_num_threads", lambda: team)
    module = CombConv2d(74, 150, 3, padding=1, groups=2, interleave=interleave, impl="numba")
    assert_matches_reference(module, torch.randn(3, 74, 9, 11).contiguous(memory_format=torch.channels_last))


def test_without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "_run_team", None)
    assert_matches_reference(CombConv2d(32, 32, 3, impl="numba"), torch.randn(4, 32, 12, 12))


def test_gradients_repeat_bit_for_bit():
    module, x, grad = CombConv2d(16, 16, 3, interleave=False), torch.randn(8, 16, 34, 34), torch.randn(8, 16, 32, 32)
    first = comb_checks.outputs_and_gradients(module, x, grad)
    for _ in range(5):
        assert all(map(torch.equal, first, comb_checks.outputs_and_gradients(module, x, grad)))


def test_a_nan_reaches_only_the_outputs_that_read_it():
    module, x = CombConv2d(5, 7, 3, padding=1, impl="numba"), torch.randn(2, 5, 8, 8)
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
    allowed = x.nbytes + y.nbytes + torch.get_num_threads() * module.weight.nbytes
    assert peak_bytes(lambda: module(x), cpu) - y.nbytes <= allowed
    backward = peak_bytes(lambda: torch.autograd.grad(y, (x, module.weight), grad), cpu)
    assert backward - x.nbytes - module.weight.nbytes <= allowed


def test_a_damaged_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_code_folder", lambda: tmp_path)

    def compile_afresh():
        monkeypatch.setattr(threads, "_compiled", {})
        return threads._compile(threads._work, threads.Ints)

    compile_afresh()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"damaged")
    assert compile_afresh().address
    compile_afresh()
    assert compile_afresh().cache_hits == 1


@pytest.mark.parametrize(
    ("features", "unit"),
    [("+avx,+avx512f", "avx512"), ("+avx,-avx512f", "avx2"), ("+neon", "neon"), ("+sse2", "basic")],
)
def test_vector_unit_follows_the_features(features, unit):
    assert target.unit_for(features).name == unit


# With no features named, x86 runs NEON's width and tiles on SSE.
OTHER_UNITS = {"avx2": ("haswell", "+avx,+avx2,+fma"), "neon": ("generic", "")}


@pytest.mark.skipif(target.UNIT.name not in ("avx2", "avx512"), reason="needs an x86 processor with AVX2")
def test_other_vector_widths_match_the_reference():
    running = [
        subprocess.Popen(
            [sys.executable, comb_checks.__file__, unit],
            env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "OMP_NUM_THREADS": "1"},
        )
        for unit, (name, features) in OTHER_UNITS.items()
    ]
    assert [process.wait() for process in running] == [0, 0]


TILE_ASSEMBLY = """
import sys
from llvmlite import binding, ir
from cnnbench_layers.kernels.numba import tiles
from cnnbench_layers.kernels.numba.target import UNIT
from cnnbench_layers.kernels.numba.vector import F32, I64
f, i = (ir.Constant(kind.as_pointer(), None) for kind in (F32, I64))
module, n = ir.Module(), I64(0)
for loops, values in ((tiles._over_taps, (f, n, f, i, f, i, n, n)), (tiles._over_pixels, (f, n, f, i, f, i, n))):
    tiles._define(module, loops, UNIT.tile_rows[-1], len(UNIT.tile_rows), values).linkage = ""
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
