"""The vector width is fixed at import, so narrower ones are tested in processes of their own."""

import os
import subprocess
import sys

import pytest
from numba.core.codegen import get_host_cpu_features

SCRIPT = """
import torch
from cnnbench.models.lenet import LeNet
from cnnbench_layers.kernels.numba.target import LANES
from lenet.agreement import assert_near, assert_same_function, perturbed

torch.manual_seed(0)
model, twin = perturbed(LeNet("standard", "numba")), LeNet("standard", "torch").double()
twin.load_state_dict(model.state_dict())
x = torch.randn(11, 1, 32, 32, requires_grad=True)
assert_same_function(model(x), [x, *model.parameters()], twin(x.double()), [x, *twin.parameters()])
labels = torch.randint(10, (11,))
exact = torch.nn.functional.cross_entropy(twin(x.double()), labels)
exact.backward()
assert_near(model.backpropagate(x.detach(), labels), exact)
assert_near(model.layers.C1.weight.grad, twin.layers.C1.weight.grad)
print(LANES)
"""


@pytest.mark.parametrize(("features", "lanes"), [("+sse2,+avx,+avx2,+fma", 8), ("+sse2", 4)])
def test_narrower_vectors(features: str, lanes: int) -> None:
    if not set(features.split(",")) <= set(get_host_cpu_features().split(",")):
        pytest.skip(f"this processor lacks {features}")
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True)
    assert result.stdout.split() == [str(lanes)], result.stderr
