"""The 5,000 MNIST digits that ship with the tool. `mnist-sample.txt` credits them."""

from pathlib import Path

from cnnbench.data.arrays import read_splits
from cnnbench.data.catalogue import MNIST
from cnnbench.data.dataset import Dataset, fingerprint, sizes_in_words


def load_sample() -> Dataset:
    train, test = read_splits(Path(__file__).with_name("mnist-sample.npz"))
    note = (
        f"The bundled sample of MNIST, {sizes_in_words(train, test)}; for the full set, run without --data "
        "while online, or give --data a folder with its four IDX files."
    )
    return Dataset("mnist-sample", train, test, MNIST.classes, False, note, fingerprint(train, test))
