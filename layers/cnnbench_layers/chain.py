"""A sequence of thin layers that runs as one kernel in each direction."""

from torch import Tensor, nn

from cnnbench_layers import wiring
from cnnbench_layers.geometry import check_choice
from cnnbench_layers.sparse import TableConv2d
from cnnbench_layers.subsampling import Subsampling2d


class TableChain(nn.Module):
    def __init__(self, layers: dict[str, nn.Module], *, impl: str = "auto") -> None:
        super().__init__()
        check_choice("impl", impl, ("auto", "torch"))
        self.impl = impl
        for name, layer in layers.items():
            self.add_module(name, layer)

    def macs(self, shape: wiring.Shape) -> int:
        steps = tuple(map(_step, self.children()))
        return sum(stage.macs for stage in wiring.stages(steps, shape))

    def implementation(self, x: Tensor) -> str:
        return "torch"

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


def _step(layer: nn.Module) -> wiring.Step:
    if isinstance(layer, TableConv2d):
        return layer.wiring
    if isinstance(layer, nn.Linear):
        return wiring.Dense(layer.in_features, layer.out_features)
    return (
        "subsample"
        if isinstance(layer, Subsampling2d)
        else "tanh"
        if isinstance(layer, nn.Tanh)
        else "flatten"
    )
