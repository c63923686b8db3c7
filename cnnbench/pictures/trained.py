"""Checkpoints, loaded for looking at."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic
import torch
from torch import Tensor, nn

from cnnbench.data import Split
from cnnbench.errors import BadInput
from cnnbench.pictures.canvas import label
from cnnbench.train import checkpoints
from cnnbench.train.batches import Images

MOST_NETWORKS = 8
LARGEST_SIDE = 2048
_TYPED = pydantic.TypeAdapter(
    list[checkpoints.Checkpoint], config={"arbitrary_types_allowed": True, "revalidate_instances": "always"}
)


@dataclass(frozen=True)
class Trained:
    path: Path
    checkpoint: checkpoints.Checkpoint
    model: nn.Module

    @property
    def record(self) -> str:
        """How far it was trained, so that a picture of a weak network says so."""
        history = self.checkpoint.run.history
        if not history:
            return "untrained"
        return f"{label(self.checkpoint.data.name)}, epoch {len(history)}, test error {history[-1].test_error:.1f}%"

    def inputs(self, split: Split) -> Tensor:
        """Padded and normalised as in its training."""
        images = Images(split, self.checkpoint.scaling, torch.device("cpu"), self.checkpoint.data.shape)
        return next(images.in_order(len(split.labels)))[0]

    def prediction(self, logits: Tensor) -> str:
        if not logits.isfinite().all():
            raise BadInput(f"{self.path} gives outputs that are not finite. Train it again with a lower --lr.")
        return f"{label(self.checkpoint.class_names[int(logits.argmax())], 13)} ({logits.softmax(0).max():.0%})"


def load(paths: Sequence[Path]) -> list[Trained]:
    """A folder stands for the first seed of each network in it, standard ones first."""
    files = list(dict.fromkeys(file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])))
    if len(files) > MOST_NETWORKS:
        raise BadInput(f"One picture holds {MOST_NETWORKS} networks, and these are {len(files)}. Name fewer files.")
    networks = [_load(file) for file in files]
    kinds = [(tuple(each.checkpoint.class_names), each.checkpoint.data.shape) for each in networks]
    for file, kind in zip(files, kinds, strict=True):
        if kind != kinds[0]:
            raise BadInput(f"{files[0]} and {file} differ in their classes or image size. Draw them one at a time.")
    return networks


def _in_folder(folder: Path) -> list[Path]:
    first: dict[str, Path] = {}
    for file in sorted(folder.glob("*-seed*.pt"), key=lambda file: (len(file.name), file.name)):
        first.setdefault(file.name.rpartition("-seed")[0], file)
    if not first:
        raise BadInput(f"{folder} holds no checkpoints. Give the --out folder of `cnnbench train`, or its .pt files.")
    return [first[name] for name in sorted(first, key=lambda name: ("standard" not in name, name))]


def _checked(path: Path) -> checkpoints.Checkpoint:
    """Training compares a checkpoint's folder with its own settings. Here the file's word is all there is."""
    try:
        (checkpoint,) = _TYPED.validate_python([checkpoints.load(path)])
    except pydantic.ValidationError as error:
        raise BadInput(f"{path} is damaged at {'.'.join(map(str, error.errors()[0]['loc'][1:]))}.") from error
    (channels, *sides), scaling = checkpoint.data.shape, checkpoint.scaling
    scaled = len(scaling.scale) == len(scaling.shift) in (1, channels)
    if not scaled or len(checkpoint.class_names) != checkpoint.data.classes or min(sides) < 1:
        raise BadInput(f"{path} is damaged: its classes or its scaling do not fit its data. Train it again.")
    if max(sides) > LARGEST_SIDE:
        raise BadInput(f"{path} takes images of {max(sides):,} pixels a side. Pictures show up to {LARGEST_SIDE:,}.")
    return checkpoint


def _load(path: Path) -> Trained:
    checkpoint = _checked(path)
    try:
        model = checkpoint.model().requires_grad_(False)
    except (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, AssertionError) as error:
        raise BadInput(f"{path} is damaged: its weights do not fit its network. Train it again.") from error
    for module in model.modules():
        if hasattr(module, "impl"):
            module.impl = "torch"  # type: ignore[assignment]  # a few images are not worth compiling kernels for
    return Trained(path, checkpoint, model)
