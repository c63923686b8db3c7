"""Each model's usual data and recipe, and the papers' experiments."""

from dataclasses import dataclass

from cnnbench import printed
from cnnbench.records import Data, Network, Recipe

# The paper fixes only the epochs. The rest was chosen on a validation split: see docs/lenet.md.
LENET_RECIPE = Recipe(
    epochs=25, batch=128, lr=0.2, schedule="cosine", nesterov=True, weight_decay=2e-4, warmup=0.04, label_smoothing=0.1
)
# Li et al., Section 4.1.
CIFAR_RECIPE = Recipe(epochs=300, batch=100, lr=0.1, schedule="step", weight_decay=1e-4, crop=4, flip=True)


USUAL_STACK = (8, 64)  # depth and width
# Training images, test images, classes and channels.
PUBLISHED = {"mnist": (60_000, 10_000, 10, 1), "cifar10": (50_000, 10_000, 10, 3), "cifar100": (50_000, 10_000, 100, 3)}


def published_size(name: str) -> Data:
    train, test, classes, channels = PUBLISHED[name]
    return Data(name, train, test, classes, (channels, 32, 32), True, None, "")


@dataclass(frozen=True)
class Preset:
    dataset: str
    recipe: Recipe
    channels: int | None = None  # where the network fixes them


PRESETS = {
    "lenet": Preset("mnist", LENET_RECIPE, channels=1),
    "stack": Preset("cifar10", CIFAR_RECIPE),
    **dict.fromkeys(("vgg11", "vgg13", "vgg16", "vgg19", "xception", "se-xception"), Preset("cifar100", CIFAR_RECIPE)),
}


def preset_for(model: str) -> Preset:
    """Models from elsewhere are treated as the stacks are."""
    return PRESETS.get(model, PRESETS["stack"])


@dataclass(frozen=True)
class Experiment:
    source: str
    networks: tuple[Network, ...]
    seeds: int = 1
    rivals: tuple[Network, ...] = ()  # each gets a standard network of equal MACs

    @property
    def preset(self) -> Preset:
        return PRESETS[self.networks[0].model]


_ABLATED = tuple(Network("stack", "comb", depth, 64) for depth in (8, 16))
EXPERIMENTS = {
    "lenet-mnist": Experiment("Mamalet and Garcia, Table 2", tuple(printed.LENET), seeds=6),
    "comb-ablation": Experiment(
        "Li et al., Table 1", (*printed.STACKS, *(network.baseline for network in _ABLATED)), rivals=_ABLATED
    ),
    "comb-vgg": Experiment("Li et al., Table 2", tuple(printed.VGG)),
    "comb-xception": Experiment("Li et al., Table 3", tuple(printed.XCEPTION)),
}
