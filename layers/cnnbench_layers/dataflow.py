"""Finds the convolutions whose output goes to a 2x2 pooling and nowhere else, and takes that pooling out.

The model is traced symbolically, in training and in evaluation mode, so the answer holds for every input.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from cnnbench_layers.geometry import pair
from cnnbench_layers.subsampling import Subsampling2d
from cnnbench_layers.surgery import INSPECTED, has_hooks, is_inspected, swap
from cnnbench_layers.tracing import Untraceable, trace, traceable_parts

_POOL_ARGUMENTS = {
    "mean": ("input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
    "max": ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
}
_POOLS = {nn.AvgPool2d: "mean", F.avg_pool2d: "mean", nn.MaxPool2d: "max", F.max_pool2d: "max", torch.max_pool2d: "max"}


class Step(NamedTuple):
    """An operation on the way from a convolution to its pooling."""

    target: Any  # a module's name, a function, or a method's name
    module: nn.Module | None


class Chain(NamedTuple):
    conv: str
    between: tuple[Step, ...]
    pool: Step
    kind: str  # "mean" or "max"

    def steps(self, whole: bool) -> tuple[Step, ...]:
        """The pooling, and with `whole` also what comes before it."""
        return (*self.between, self.pool) if whole else (self.pool,)


class DataFlow:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, dict(model.named_modules(remove_duplicate=False))
        self.obstacle: str | None = None
        try:
            self.traces = [trace(model, "")]
        except Untraceable as error:
            self.obstacle = f"the model's forward cannot be traced ({error})"
            self.traces = list(traceable_parts(model))
        self.graphs = [graph for each in self.traces for graph in each.graphs]

    def _calls(self, name: str, graph: fx.Graph) -> list[fx.Node]:
        return [node for node in graph.nodes if node.op == "call_module" and node.target == name]

    def _step(self, node: fx.Node) -> Step:
        return Step(node.target, self.modules[str(node.target)] if node.op == "call_module" else None)

    def chain(self, name: str, may_cross: Callable[[Step], bool]) -> Chain | str:
        """The way from this convolution to its pooling, or why there is none."""
        found = {self._follow(name, call, may_cross) for graph in self.graphs for call in self._calls(name, graph)}
        if len(found) != 1:
            return "its uses lead to different places" if found else self.obstacle or "the model does not call it"
        chain = found.pop()
        return chain if isinstance(chain, str) else self._entanglement(chain) or chain

    def _follow(self, name: str, node: fx.Node, may_cross: Callable[[Step], bool]) -> Chain | str:
        between: list[Step] = []
        while len(node.users) == 1 and not any(node in each.stored for each in self.traces):
            (node,) = node.users
            step = self._step(node)
            if len(node.all_input_nodes) == 1 and (kind := _pooling_kind(node, step.module)):
                return Chain(name, tuple(between), step, kind)
            if len(node.all_input_nodes) != 1 or not may_cross(step):
                return "its output does not go straight to a plain 2x2 pooling"
            between.append(step)
        return "its output is used in several places"

    def _entanglement(self, chain: Chain) -> str | None:
        names = [chain.conv, *(step.target for step in chain.steps(whole=True) if step.module is not None)]
        read = {str(node.target) for graph in self.graphs for node in graph.nodes if node.op == "get_attr"}
        if any(f"{attribute}.".startswith(f"{name}.") for name in names for attribute in read) or any(
            is_inspected(self.model, name) for name in names
        ):
            return INSPECTED
        held = list(self.modules.values())
        if self.obstacle and any(held.count(self.modules[name]) > 1 for name in names):
            return self.obstacle  # it may also be called from where no trace reaches
        hooked = [f"{name}." for name, module in self.modules.items() if has_hooks(module)]
        if any(f"{name}.".startswith(prefix) for name in names for prefix in hooked):
            return "a hook would see a changed value"
        return None

    def _path(self, chain: Chain, graph: fx.Graph) -> list[list[fx.Node]]:
        """For each call of the convolution, the nodes after it, up to the pooling."""
        paths = [[call] for call in self._calls(chain.conv, graph)]
        for path in paths:
            for _ in range(len(chain.between) + 1):
                path.extend(path[-1].users)
        return [path[1:] for path in paths]

    def _doomed(self, chains: Iterable[Chain], graph: fx.Graph, whole: bool) -> set[fx.Node]:
        return {
            node for chain in chains for path in self._path(chain, graph) for node in (path if whole else path[-1:])
        }

    def _needing_rewrite(self, chains: list[Chain], whole: bool) -> list[Chain]:
        """Those with a step that is a function, or a module that also serves elsewhere."""
        doomed = {node for graph in self.graphs for node in self._doomed(chains, graph, whole)}

        def swappable(step: Step) -> bool:
            calls = (call for graph in self.graphs for call in self._calls(step.target, graph))
            return step.module is not None and doomed.issuperset(calls)

        return [chain for chain in chains if not all(map(swappable, chain.steps(whole)))]

    def removable(self, chains: list[Chain], whole: bool) -> list[Chain]:
        """Of these, the chains whose pooling (with `whole`, all of whose steps) `remove` can take out."""
        if all(each.replayable for each in self.traces):
            return chains
        while stuck := self._needing_rewrite(chains, whole):
            chains = [chain for chain in chains if chain not in stuck]
        return chains

    def remove(self, chains: list[Chain], whole: bool) -> nn.Module:
        """The model without those steps. It keeps its class unless its forward has to be rewritten."""
        if not self._needing_rewrite(chains, whole):
            steps = [step for chain in chains for step in chain.steps(whole)]
            return swap(
                self.model, {s.module: nn.Identity().train(s.module.training) for s in steps if s.module is not None}
            )
        warnings.warn(
            f"a pooling could only be removed by rewriting the forward: the result is a torch.fx.GraphModule, "
            f"without {type(self.model).__name__}'s other methods",
            stacklevel=3,
        )
        graph = self.graphs[1]
        for node in sorted(self._doomed(chains, graph, whole), reverse=True):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        rewritten = fx.GraphModule(self.model, graph, type(self.model).__name__)
        for name, child in self.model.named_children():  # also those that the forward does not use
            rewritten.add_module(name, child)
        for name, parameter in self.model.named_parameters(recurse=False):
            rewritten.register_parameter(name, parameter)
        for name, buffer in self.model.named_buffers(recurse=False):
            rewritten.register_buffer(name, buffer, name not in self.model._non_persistent_buffers_set)
        for name, module in rewritten.named_modules():
            module.training = self.model.get_submodule(name).training
        return rewritten


NOT_REMOVABLE = "removing its pooling needs a new forward, and a trace of this one would not be faithful"


def _pooling_kind(node: fx.Node, module: nn.Module | None) -> str | None:
    """Only windows of 2x2 in steps of 2, with no padding, that round odd sizes down."""
    if type(module) is Subsampling2d:
        return "mean"
    kind = _POOLS.get(node.target if module is None else type(module))  # type: ignore[arg-type]
    if kind is None:
        return None
    given = dict(zip(_POOL_ARGUMENTS[kind], node.args, strict=False)) | node.kwargs if module is None else vars(module)
    kernel = given["kernel_size"]
    sizes: Any = kernel, given.get("stride") or kernel, given.get("padding", 0), given.get("dilation", 1)
    if any(given.get(name) for name in ("ceil_mode", "return_indices", "divisor_override")):
        return None
    return kind if [pair(size, "pooling", 0) for size in sizes] == [(2, 2), (2, 2), (0, 0), (1, 1)] else None
