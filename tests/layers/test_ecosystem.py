"""The layers inside the rest of PyTorch."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import cnnbench_layers
from cnnbench_layers.kernels.numba import threads

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def every_layer():
    torch.manual_seed(0)
    return nn.Sequential(
        cnnbench_layers.CombConv2d(4, 32, 3, padding=1),
        cnnbench_layers.CombBlock(32, 8, 3, padding=1, phase=1),
        cnnbench_layers.CombBlock(8, 8, 3, padding=1, norm="post", groups=8),
        cnnbench_layers.SpatialSeparableConv2d(8, 8, 3, padding="same"),
        cnnbench_layers.FusedConvPool2d(8, 8, 3, padding=1),
        nn.Tanh(),
        cnnbench_layers.FusedSeparableConv2d(8, 8, 2, padding="same", order="vh"),
        cnnbench_layers.DepthwisePointwiseConv2d(8, 8, 3, padding=1),
        cnnbench_layers.StridedConv2d(8, 8, 3, padding=1),
        cnnbench_layers.Subsampling2d(8),
    )


@pytest.fixture
def model():
    return every_layer()


@pytest.fixture
def x():
    return torch.randn(3, 4, 32, 36)


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def test_compile_forward_and_backward(model, x):
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, x), gradients(model, x), rtol=1e-3, atol=1e-4)
    other = torch.randn(2, 4, 20, 24)  # a second size makes the shapes symbolic
    torch.testing.assert_close(compiled(other), model(other))


def test_inductor_keeps_the_kernels_layouts(model, x):
    head = model[:2].eval()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(head, fullgraph=True)(x), head(x))


KINDS = cnnbench_layers.CombConv2d, cnnbench_layers.FusedConvPool2d, cnnbench_layers.SpatialSeparableConv2d


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("cout", "image"),
    [
        (40, torch.randn(28, 28, 1).permute(2, 0, 1).unsqueeze(0)),  # as torchvision makes a grey image
        (40, torch.randn(2, 28, 28, 3).permute(0, 3, 2, 1)),
        (256, torch.randn(8, 256, 4, 4)),
        (256, torch.randn(8, 256, 3, 3)),
        (1, torch.randn(8, 512, 8, 8)),
    ],
)
def test_a_planar_result_has_planar_strides(kind, cout, image):
    y = kind(image.shape[1], cout, 3 if image.shape[2] > 3 or kind is not KINDS[1] else 2)(image)
    assert y.stride() == torch.empty(y.shape).stride()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cast_between_the_passes_is_refused(kind):
    module = kind(4, 8, 3)
    y = module(torch.randn(2, 4, 8, 8))
    module.half()
    with pytest.raises(RuntimeError, match="changed between"):
        y.sum().backward()


def test_a_graph_captured_without_gradients_can_be_differentiated():
    module, x = KINDS[2](4, 8, 3), torch.randn(2, 4, 8, 8, requires_grad=True)
    with torch.no_grad():
        graph = make_fx(module)(x)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (graph, module)))


def test_auto_leaves_very_large_kernels_to_stock_operators():
    x = torch.randn(1, 2, 64, 64)
    assert [kind(2, 2, 63).implementation(x) for kind in KINDS] == ["reference", "torch", "numba"]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_one_input_channel_gives_the_layout_that_conv2d_does(memory_format):
    kinds = cnnbench_layers.CombConv2d, cnnbench_layers.SpatialSeparableConv2d, nn.Conv2d
    layers, x = [kind(1, 8, 3).to(memory_format=memory_format) for kind in kinds], torch.randn(2, 3, 9, 9)

    def outputs(x):
        return [layer(x.mean(1, keepdim=True)) for layer in layers]

    with torch.no_grad():
        assert len({y.stride() for y in outputs(x)}) == 1
        torch.testing.assert_close(torch.compile(outputs, fullgraph=True)(x), outputs(x))


def test_export_holds_only_stock_operators(model, x):
    program = torch.export.export(model.eval(), (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert "ops.cnnbench" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x[:2]), model(x[:2]))


def test_onnx_runtime_gives_the_same_result(model, x, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model(x)  # so that BatchNorm's statistics are not the identity
    torch.onnx.export(model.eval(), (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=1e-4, atol=1e-5)


def test_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        assert {layer(torch.randn(2, 8, 8, 8)).dtype for layer in model[2:5]} == {torch.bfloat16}
        y = model(x)
    torch.testing.assert_close(y.float(), model(x), rtol=0.05, atol=0.02)
    y.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


def test_second_derivatives(model, x):
    results = []
    for each in (model, copy.deepcopy(model).double()):  # float64 takes stock operators
        inputs = x.to(each[0].weight.dtype).requires_grad_()
        (first,) = torch.autograd.grad(each(inputs).square().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), each[0].weight)[0].float())
    torch.testing.assert_close(*results, rtol=0, atol=1e-3 * results[1].abs().max().item())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(model, x):
    y, grads = model(x.requires_grad_()), torch.randn(2, *model(x).shape)

    def gradient(grad, **options):
        return torch.autograd.grad(y, x, grad, retain_graph=True, **options)[0]

    expected = torch.stack([gradient(grad) for grad in grads])
    torch.testing.assert_close(gradient(grads, is_grads_batched=True), expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(torch.vmap(gradient)(grads), expected, rtol=1e-3, atol=1e-5)


def test_copies_pickles_and_the_meta_device(model, x):
    expected = model.eval()(x)
    with torch.device("meta"):
        empty = every_layer().eval()
    assert empty(x.to("meta")).shape == expected.shape
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), empty):
        assert torch.equal(other(x), expected)


def test_calls_from_several_threads(model):
    inputs = list(torch.randn(12, 2, 4, 32, 32))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model.eval(), inputs)), list(map(model, inputs)))


def test_kernels_follow_torchs_thread_count(model, x, monkeypatch):
    teams, run_team, usual = [], threads._run_team, torch.get_num_threads()
    monkeypatch.setattr(threads, "_run_team", lambda *arguments: teams.append(arguments[2]) or run_team(*arguments))
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            teams.clear()
            model[0](x)
            assert (max(teams, default=1), torch.get_num_threads()) == (count, count)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_loader_workers_after_the_parent_used_threads(model, x):
    expected = model.eval()(x).detach()
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(
        list(x), collate_fn=lambda images: model(torch.stack(images)).detach(), **options
    )
    torch.testing.assert_close(torch.cat(list(loader)), expected)


def test_distributed_data_parallel(tmp_path):
    loopback = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", __file__, str(tmp_path)]
    subprocess.run(command, check=True, timeout=300)
    shards = [gradients(every_layer(), shard(rank)) for rank in (0, 1)]
    expected = [(a + b) / 2 for a, b in zip(*shards, strict=True)]
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-4)


def shard(rank):
    return torch.randn(2, 4, 32, 32, generator=torch.Generator().manual_seed(rank))


if __name__ == "__main__":
    import os

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo")
    rank, replica = torch.distributed.get_rank(), nn.parallel.DistributedDataParallel(every_layer())
    for _ in range(2):  # the second step fails if a parameter took no part in the first
        replica.zero_grad()
        replica(shard(rank)).square().sum().backward()
    torch.save([parameter.grad for parameter in replica.parameters()], Path(sys.argv[1], f"{rank}.pt"))
    torch.distributed.destroy_process_group()
