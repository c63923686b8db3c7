"""The checkpoint format: tensors and plain values only, so that it loads with `weights_only=True`."""

import dataclasses
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cnnbench import models
from cnnbench.errors import BadInput, Failure
from cnnbench.files import replacing
from cnnbench.records import Data, Epoch, Network, Recipe, Run
from cnnbench.train.batches import Scaling

FORMAT = "cnnbench-checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    """A run after a whole number of epochs."""

    network: Network
    recipe: Recipe
    data: Data
    class_names: tuple[str, ...]
    scaling: Scaling
    run: Run
    state: dict[str, dict[str, Tensor]]  # "model" and "momentum"

    def model(self) -> nn.Module:
        """On the CPU, in evaluation mode."""
        if self.network.is_converted:  # building it would run whatever file the checkpoint names
            raise BadInput(
                f"This checkpoint is of {self.network.model}, converted. Build that model yourself, and load the "
                "checkpoint's 'model' entry into it."
            )
        weights = self.state["model"]
        with _at_most(2 * sum(tensor.numel() for tensor in weights.values())):  # room for a layer's drafts
            model = models.build(self.network, self.data.shape, self.data.classes)
        model.load_state_dict(weights)
        return model.eval()


def _at_most(numbers: int) -> RemovableHandle:
    """Stops the building of a network that is larger than its weights, before any memory is filled."""

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal numbers
        numbers -= parameter.numel()
        if numbers < 0:
            raise ValueError("the checkpoint's weights do not fit its network")

    return nn.modules.module.register_module_parameter_registration_hook(count)


def save(checkpoint: Checkpoint, path: Path) -> None:
    description = dataclasses.asdict(dataclasses.replace(checkpoint, state={}))
    del description["state"]
    tensors = {part: {name: value.cpu() for name, value in state.items()} for part, state in checkpoint.state.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, **description, **tensors}, file)
        except RuntimeError as error:  # how torch's archive writer reports a failed write
            raise Failure(f"Could not write {path}. Is the disk full? Earlier epochs are kept.") from error


def _unpacked(path: Path) -> Any:
    """torch checks neither the sizes that its archive claims nor its checksums, and would load altered weights."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size or archive.testzip():
            raise zipfile.BadZipFile
    with warnings.catch_warnings(action="ignore"):  # of odd pickles, which load or are refused anyway
        return torch.load(path, map_location="cpu", weights_only=True)


def load(path: Path) -> Checkpoint:
    if not path.is_file():
        raise BadInput(f"Cannot read {path}: there is no such file.")
    try:
        content = _unpacked(path)
    except PermissionError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # torch raises half a dozen kinds, depending on where the damage is
        raise BadInput(
            f"{path} is damaged or is not a checkpoint ({type(error).__name__}). "
            "If it is one, delete it and train again with --resume."
        ) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BadInput(f"{path} is not a cnnbench checkpoint. `cnnbench train` writes them.")
    if not isinstance(content.get("version"), int) or content["version"] != VERSION:
        raise BadInput(
            f"{path} has format version {content.get('version')!r}, and this cnnbench reads version {VERSION}. "
            "Upgrade cnnbench."
        )
    try:
        return Checkpoint(
            Network(**content["network"]),
            Recipe(**content["recipe"]),
            Data(**content["data"]),
            content["class_names"],
            Scaling(**content["scaling"]),
            Run(**content["run"] | {"history": [Epoch(**epoch) for epoch in content["run"]["history"]]}),
            {part: content[part] for part in ("model", "momentum")},
        )
    except (LookupError, TypeError) as error:
        raise BadInput(f"{path} is damaged: {error!r}.") from error
