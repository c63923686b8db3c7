"""Symbolic traces of a model that can be trusted, or the reason why there is none."""

import ast
import inspect
import operator
import sys
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from cnnbench_layers.surgery import copy_of, has_hooks


class Trace(NamedTuple):
    """Of one module, with targets named from the model's root."""

    graphs: tuple[fx.Graph, ...]  # in training and in evaluation mode
    stored: frozenset[fx.Node]  # values that the forward keeps on a module
    replayable: bool  # whether the graph can stand in for the forward


class Untraceable(Exception):
    pass


class _Proxy(fx.Proxy):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks here. A forward that tests a value's type would take another branch on a real tensor."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "is_tensor" or caller.f_globals["__name__"].partition(".")[0] not in _OURS:
            raise Untraceable("it tests the type of a value")
        return _Proxy


_OURS = ("torch", "cnnbench_layers", "abc", "typing", "inspect", "dataclasses")


def _in_place(function: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))  # fx would record `a += b` as `a + b`


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.contexts: set[tuple[bool, ...]] = set()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        ours = type(module).__module__.startswith("cnnbench_layers.")
        return ours or isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        # A graph does not record `with torch.no_grad()` or autocast.
        self.contexts.add((torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))))
        return _Proxy(node, self)


def trace(module: nn.Module, prefix: str) -> Trace:
    parameters = inspect.signature(module.forward).parameters.values()
    if any(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise Untraceable("it has optional arguments")
    probe, tracer = copy_of(module), _Tracer()  # tracing runs the user's code, which may change the module
    graphs, stored = [], set()
    for mode in (True, False):
        try:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.simplefilter("ignore")
                graphs.append(tracer.trace(probe.train(mode)))
        except Exception as error:  # the user's code can raise anything on a symbolic input
            raise Untraceable(" ".join(str(error).split())[:120]) from error
        stored |= {proxy.node for part in probe.modules() for proxy in _proxies(vars(part))}
    # Tensors that the forward makes get new names in each trace, so they too make the graphs differ.
    replayable = str(graphs[0]) == str(graphs[1]) and len(tracer.contexts) == 1 and not (stored or prefix)
    for node in (node for graph in graphs for node in graph.nodes if node.op in ("call_module", "get_attr")):
        node.target = prefix + node.target
    return Trace(tuple(graphs), frozenset(stored), replayable and not any(map(has_hooks, module.modules())))


def _proxies(value: Any, depth: int = 3) -> Iterator[fx.Proxy]:
    if isinstance(value, fx.Proxy):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _proxies(part, depth - 1)


def traceable_parts(module: nn.Module, prefix: str = "", opened: frozenset[str] = frozenset()) -> Iterator[Trace]:
    """Traces of the children that are only ever called whole, or of theirs. For a module that cannot be traced."""
    if type(module) is not nn.Sequential:
        try:
            opened |= _attributes_not_just_called(type(module))
        except (OSError, TypeError, SyntaxError):  # there is no source to read
            return
    for name, child in module.named_children():
        if name not in opened and next(child.children(), None) is not None:
            try:
                yield trace(child, f"{prefix}{name}.")
            except Untraceable:
                yield from traceable_parts(child, f"{prefix}{name}.", opened)


def _attributes_not_just_called(kind: type) -> set[str]:
    """Names that a class's methods, apart from the constructor, use in another way than `x.name(...)`."""
    names = set()
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
        methods = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name != "__init__"]
        nodes = [node for method in methods for node in ast.walk(method)]
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in called}
    return names
