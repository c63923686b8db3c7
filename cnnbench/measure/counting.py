"""The multiply-adds that a call really executes, and fvcore's count as a second opinion."""

import importlib.util
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from cnnbench.measure.clocks import Call
from cnnbench.measure.trace import does_work
from cnnbench_layers.surgery import copy_of

aten = torch.ops.aten
# What fvcore counts besides convolutions and matrix products.
_NOT_PRODUCTS = ("batch_norm", "group_norm", "layer_norm", "instance_norm", "upsample", "adaptive_avg", "grid_sampler")
# Torch has formulas only for the CUDA forms: (that operator, how many leading arguments it needs).
_CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (aten._scaled_dot_product_flash_attention, 3),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (aten._scaled_dot_product_flash_attention_backward, 4),
}


@contextmanager
def _transformers_unfused() -> Iterator[None]:
    """In inference a Transformer layer runs as one operator, which hides its matrix products."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


class _Counter(TorchDispatchMode):
    """`FlopCounterMode`'s formulas, with the grouped gradient put right and the other operators listed."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        self.uncounted: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard imports the compiler stack

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator is aten.convolution_backward:  # torch counts the weight's `groups` times over
            (grad, x, weight), transposed, wanted = args[:3], args[7], args[10]
            self.macs += (x if transposed else grad).numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])
        elif operator in _CPU_ATTENTION:
            like, tensors = _CPU_ATTENTION[operator]
            self.macs += flop_registry[like](*args[:tensors], out_val=result) // 2
        elif operator in flop_registry:
            self.macs += flop_registry[operator](*args, **(kwargs or {}), out_val=result) // 2
        elif does_work(func._schema.name):
            self.uncounted.add(operator.__name__)
        return result


def executed_macs(call: Call) -> tuple[int, list[str]]:
    """MACs in convolutions and matrix products, and the names of the operators that no formula covers."""
    with _transformers_unfused(), _Counter() as counter:
        call()
    return counter.macs, sorted(counter.uncounted)


def on_stock_operators(module: nn.Module) -> nn.Module:
    """A copy whose library layers skip work with stock operators, which counters can see into."""
    module = copy_of(module)
    for layer in module.modules():
        if type(layer).__module__.startswith("cnnbench_layers.") and hasattr(layer, "impl"):
            layer.impl = "torch"  # type: ignore[assignment]
    return module


def fvcore_macs(module: nn.Module, x: Tensor, masked: bool = False) -> int | None:
    """Convolutions and matrix products in one forward pass, or None if fvcore is absent or cannot trace it.

    A formula given to fvcore for a kernel would prove nothing, so it counts the stock form unless `masked`.
    """
    if importlib.util.find_spec("fvcore") is None:
        return None
    module = module if masked else on_stock_operators(module)
    with warnings.catch_warnings(), torch.no_grad(), _transformers_unfused():
        warnings.simplefilter("ignore")  # it relies on deprecated tracing
        from fvcore.nn import FlopCountAnalysis
        from fvcore.nn.jit_handles import conv_flop_count, get_shape

        def word_padded(inputs: list[Any], outputs: list[Any]) -> int:
            return conv_flop_count(get_shape(inputs[0]), get_shape(inputs[1]), get_shape(outputs[0]))

        def contraction(inputs: list[Any], outputs: list[Any]) -> int:
            """fvcore's own rule rounds to four digits."""
            operands = inputs[0].toIValue().split("->")[0].split(",")
            shapes = map(get_shape, inputs[1].node().inputs())
            sizes = {
                i: n for names, shape in zip(operands, shapes, strict=True) for i, n in zip(names, shape, strict=True)
            }
            return math.prod(sizes.values())

        analysis = FlopCountAnalysis(module, x).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        analysis.set_op_handle("aten::_convolution_mode", word_padded, "aten::einsum", contraction)
        try:
            counts = analysis.by_operator()
        except Exception:  # tracing refuses many things that a user's model may do
            return None
        return int(sum(count for name, count in counts.items() if not name.startswith(_NOT_PRODUCTS)))
