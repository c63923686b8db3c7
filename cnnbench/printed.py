"""Figures as the papers print them. They are the authors' results, not measurements of this tool."""

from dataclasses import dataclass

from cnnbench.records import Network


@dataclass(frozen=True)
class Printed:
    dataset: str
    test_error: float  # percent
    train_error: float | None = None
    speedup: float | None = None  # of an epoch
    mega_macs: float | None = None
    weights: int | None = None


def _lenet(weights: int, train_error: float, test_error: float, speedup: float) -> Printed:
    return Printed("mnist", test_error, train_error, speedup, weights=weights)


def _accuracy(dataset: str, percent: float, mega_macs: float | None = None) -> Printed:
    return Printed(dataset, round(100 - percent, 2), mega_macs=mega_macs)


# Mamalet and Garcia, Table 2 and Section 3.1. Each error is the best of six runs.
LENET = {
    Network("lenet", "standard"): _lenet(14_408, 0.46, 1.28, 1.0),
    Network("lenet", "cs"): _lenet(14_762, 0.07, 1.32, 2.6),
    Network("lenet", "sep-hv"): _lenet(13_814, 0.68, 1.52, 1.6),
    Network("lenet", "sep-vh"): _lenet(13_814, 0.44, 1.45, 1.6),
    Network("lenet", "cs-sep-hv"): _lenet(13_829, 0.36, 1.49, 3.3),
    Network("lenet", "cs-sep-vh"): _lenet(13_829, 0.14, 1.61, 2.9),
}
FUSED_INFERENCE_SPEEDUP = 2.5  # "up to", Section 2.1

# Li et al., Table 1: widths 32, 48, 64 and 96, then width 64 without interleaving and with post-BN.
_STACK_ACCURACY = {8: (85.68, 87.56, 88.28, 89.74, 87.86, 88.46), 16: (88.36, 89.55, 90.53, 91.50, 90.00, 90.42)}
STACKS = {
    network: _accuracy("cifar10", percent)
    for depth, row in _STACK_ACCURACY.items()
    for network, percent in zip(
        (
            *(Network("stack", "comb", depth, width) for width in (32, 48, 64, 96)),
            Network("stack", "comb", depth, 64, interleave=False),
            Network("stack", "comb", depth, 64, norm="post"),
        ),
        row,
        strict=True,
    )
}


def _cifar100(rows: dict[str, tuple[tuple[float, float], tuple[float, float]]]) -> dict[Network, Printed]:
    """Each row is (accuracy, millions of MACs) for the standard network and then for comb."""
    return {
        Network(model, name): _accuracy("cifar100", *figures)
        for model, pair in rows.items()
        for name, figures in zip(("standard", "comb"), pair, strict=True)
    }


# Li et al., Tables 2 and 3.
VGG = _cifar100(
    {
        "vgg11": ((63.79, 169.80), (57.82, 93.50)),
        "vgg13": ((68.45, 245.30), (62.55, 131.24)),
        "vgg16": ((70.30, 330.24), (65.63, 173.71)),
        "vgg19": ((69.42, 500.11), (63.33, 258.65)),
    }
)
XCEPTION = _cifar100(
    {"xception": ((69.53, 208.85), (69.67, 206.71)), "se-xception": ((69.89, 209.91), (69.70, 207.77))}
)

PRINTED = LENET | STACKS | VGG | XCEPTION

# Mamalet and Garcia, Table 1: (W, H, K, K') of its two columns, then each row's figures in those columns.
TABLE1_SIZES = ((40, 50, 7, 5), (28, 28, 5, 5))
TABLE1_COSTS = {
    "C": (98_000, 19_600),
    "S": (12_500, 4_900),
    "cs": (36_500, 8_820),
    "sep-hv": (45_360, 12_880),
    "sep-vh": (46_200, 12_880),
    "cs-sep-hv": (17_440, 5_208),
    "cs-sep-vh": (17_800, 5_208),
}
TABLE1_SPEEDUPS = {
    "cs": (3.0, 2.8),
    "sep-hv": (2.2, 1.5),
    "sep-vh": (2.1, 1.5),
    "cs-sep-hv": (6.3, 4.7),
    "cs-sep-vh": (6.2, 4.7),
}
ABSTRACT_SPEEDUP = 5.0  # "up to five times faster"

COMB_MATRIX_NONZEROS = 20  # Li et al., Section 3.2: a 3x3 kernel on a 4x4 input
COMB_ABSTRACT_REDUCTION = 50  # percent, "while still maintaining the accuracy"
