"""Models from elsewhere: torchvision:NAME, timm:NAME and FILE.py:FACTORY, with their weights and conversions."""

import difflib
import importlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cnnbench import usercode
from cnnbench.errors import BadInput
from cnnbench_layers import Change, convert

HUBS = ("torchvision", "timm")
USUAL_INPUT = (3, 224, 224)


def _library(name: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise BadInput(
            f"{needed_for} needs a package that is missing. Run: pip install {name.split('.')[0]}"
        ) from error


def build(source: str, classes: int | None) -> nn.Module:
    """With random weights; nothing is downloaded."""
    hub, _, name = source.partition(":")
    options: dict[str, Any] = {} if classes is None else {"num_classes": classes}
    if hub not in HUBS:
        factory = usercode.load_factory(source)
        return usercode.build_module(source, **usercode.accepted(factory, options))
    library = _library("torchvision.models" if hub == "torchvision" else "timm", source)
    known = library.list_models()
    if name.lower().partition(".")[0] not in known:
        near = difflib.get_close_matches(name.lower(), known)
        raise BadInput(f"{hub} has no model {name!r}." + (f" Did you mean {', '.join(near)}?" if near else ""))
    with usercode.explained(f"Building {source}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        if hub == "timm":
            return library.create_model(name.lower(), **options)
        # Segmentation and detection models would otherwise download their backbone's weights.
        builder = library.get_model_builder(name)
        options |= (
            {"weights_backbone": None} if builder.__module__.split(".")[2] in ("segmentation", "detection") else {}
        )
        return builder(**options)


def materialised(model: nn.Module, shape: Sequence[int]) -> nn.Module:
    """On the CPU, and with any lazy layers given their weights by one image of this shape."""
    if any(map(nn.parameter.is_lazy, model.cpu().parameters())):
        with usercode.explained("Running the model", "If the shape is wrong, set --input."), torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    return model


def usual_input(model: nn.Module) -> tuple[int, ...]:
    return tuple(getattr(model, "pretrained_cfg", {}).get("input_size", USUAL_INPUT))


def load_weights(model: nn.Module, path: Path, new_head: bool = False) -> None:
    """A state dict, bare or inside a checkpoint. With `new_head`, a last layer of another size is left as it is."""
    if not path.is_file():
        raise BadInput(f"There is no file {path}.")
    with usercode.explained(f"Reading {path}", "Save the model's state_dict() with torch.save."):
        if path.suffix == ".safetensors":
            state = _library("safetensors.torch", str(path)).load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = dict(next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state))
    own = model.state_dict()
    if not state.keys() & own.keys():
        for wrapper in ("module.", "_orig_mod."):  # from DistributedDataParallel and torch.compile
            state = {str(name).removeprefix(wrapper): value for name, value in state.items()}
    if new_head:
        head = next(reversed(own), "").rpartition(".")[0] + "."
        state |= {n: v for n, v in own.items() if n.startswith(head) and n in state and state[n].shape != v.shape}
    with usercode.explained(f"Loading {path} into the model"):
        model.load_state_dict(state)


def converted(model: nn.Module, plan: str | Mapping[str, str], layers: Any = None) -> tuple[nn.Module, list[Change]]:
    changes: list[Change] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tool says in its own words that the result needs training
        try:
            return convert(model, plan, layers=layers, report=changes.append), changes
        except ValueError as error:
            raise BadInput(f"Cannot convert the model: {error}.") from error


def tensors_in(output: Any) -> Iterator[Tensor]:
    """The floating-point tensors in whatever a model returns, in order."""
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(part)
