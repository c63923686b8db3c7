"""The figures of Mamalet and Garcia, "Simplifying ConvNets for Fast Learning"."""

from collections.abc import Iterator

from cnnbench import claims, models, printed
from cnnbench.models.lenet import INPUT_SHAPE
from cnnbench.papers.comparison import Comparison, Section

PAPER = claims.MG_PAPER
COLUMNS = [claims.Sizes(*sizes) for sizes in printed.TABLE1_SIZES]


def sections() -> list[Section]:
    tables = [
        Section(f"{PAPER}, Table 1: back-propagation, {_named(sizes)}", "figure", list(_table1(column)))
        for column, sizes in enumerate(COLUMNS)
    ]
    return [
        *tables,
        Section(f"{PAPER}, Section 3.1: LeNet's weights", "network", list(_weights())),
        Section(f"{PAPER} against their own text", "speed-up", list(_contradictions())),
    ]


def _named(sizes: claims.Sizes) -> str:
    return f"{sizes.W}x{sizes.H}, K={sizes.K}, K'={sizes.next_K}"


def _table1(column: int) -> Iterator[Comparison]:
    sizes = COLUMNS[column]
    for name, costs in printed.TABLE1_COSTS.items():
        yield Comparison(f"{name} cost", costs[column], claims.table1_cost(name, sizes))
    for name, speedups in printed.TABLE1_SPEEDUPS.items():
        row = claims.TABLE1[name]
        yield Comparison(f"{name} speed-up over {'+'.join(row.replaces)}", speedups[column], row.speedup(sizes), 1)


def _weights() -> Iterator[Comparison]:
    for network, figures in printed.LENET.items():
        assert figures.weights is not None
        weights = sum(parameter.numel() for parameter in models.build(network, INPUT_SHAPE, 10).parameters())
        yield Comparison(network.filter, figures.weights, weights)


def _contradictions() -> Iterator[Comparison]:
    yield Comparison(
        "abstract, against Table 2",
        printed.ABSTRACT_SPEEDUP,
        max(figures.speedup or 0 for figures in printed.LENET.values()),
        1,
        'The abstract says "up to five times faster". Ours is the best speed-up in Table 2.',
        from_the_paper=True,
    )
    for name in ("cs-sep-hv", "cs-sep-vh"):
        for sizes, speedup in zip(COLUMNS, printed.TABLE1_SPEEDUPS[name], strict=True):
            cost = claims.table1_cost(name, sizes)
            dropped = (sizes.W / 2) * (sizes.H / 2) * (sizes.next_K + 1) / 2
            yield Comparison(
                f"{name}, {_named(sizes)}",
                speedup,
                claims.TABLE1[name].speedup(sizes) * cost / (cost + dropped),
                1,
                "Table 1 drops the term (W/2)(H/2)(K'+1)/2 of Section 2.3. Ours keeps it.",
                from_the_paper=True,
            )
