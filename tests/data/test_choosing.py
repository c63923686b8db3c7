import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cnnbench.data import DATASETS, Split, load
from cnnbench.data.naming import as_standard, recognise_idx
from cnnbench.errors import BadInput, Failure
from data.data_files import assert_holds, cifar_files, colour_noise, idx_files, noise, under, write

DIGITS, CLOTHES, PHOTOS = noise(), noise(mean=73), colour_noise()


@pytest.mark.parametrize(
    ("folder", "splits", "name"),
    [
        ("files", DIGITS, "mnist-subset"),
        ("files", CLOTHES, "fashion-mnist-subset"),
        ("MNIST/raw", CLOTHES, "fashion-mnist-subset"),
        ("FashionMNIST/raw", noise(mean=127), "fashion-mnist-subset"),
        ("KMNIST/raw", noise(mean=49), "idx:KMNIST"),
        ("QMNIST/raw", DIGITS, "idx:QMNIST"),
        ("letters", noise(classes=20), "idx:letters"),
        ("small", noise((1, 8, 8)), "idx:small"),
    ],
)
def test_idx_is_named_by_content(tmp_path, folder, splits, name):
    dataset = load(None, write(tmp_path, under(folder, idx_files(splits))), default="mnist")
    assert (dataset.name, dataset.complete) == (name, False)
    assert "20 training and 10 test images" in dataset.note
    assert len(dataset.classes) > dataset.train.labels.max()


def test_the_sizes_of_mnist_do_not_make_mnist():
    mnist = DATASETS["mnist"]
    train, test = (Split(np.full((n, 1, 28, 28), 49, np.uint8), np.arange(n) % 10) for n in mnist.sizes)
    assert recognise_idx(train, test, mnist) is None
    assert as_standard(mnist, train, test).name == "mnist-altered"


def test_complete_means_the_published_content_in_any_order():
    train, test = DIGITS
    standard = replace(
        DATASETS["mnist"],
        sizes=(20, 10),
        train_pixel_sum=int(train.images.sum()),
        labelled_sum=sum(int(s.images[i].sum()) * (s.labels[i] + 1) for s in DIGITS for i in range(len(s.labels))),
    )
    whole = as_standard(standard, train, test)
    reordered = as_standard(standard, Split(train.images[::-1], train.labels[::-1]), test)
    relabelled = as_standard(standard, train, Split(test.images, np.roll(test.labels, 1)))
    assert (whole.name, whole.complete, whole.note) == ("mnist", True, None)
    assert reordered.complete
    assert not relabelled.complete
    assert len({whole.fingerprint, reordered.fingerprint, relabelled.fingerprint}) == 3


@pytest.fixture
def collection(tmp_path):
    files = under("MNIST/raw", idx_files(DIGITS)) | under("FashionMNIST/raw", idx_files(CLOTHES))
    files |= under("py", cifar_files(PHOTOS)) | under("bin", cifar_files(PHOTOS, binary=True))
    (tmp_path / "loop").symlink_to(tmp_path)
    return write(tmp_path, files)


@pytest.mark.parametrize(
    ("name", "default", "splits"),
    [(None, "mnist", DIGITS), ("FashionMNIST", "mnist", CLOTHES), (None, "cifar10", PHOTOS)],
)
def test_the_wanted_set_is_picked_among_several(collection, name, default, splits):
    assert_holds(load(name, collection, default=default), splits)


def test_several_other_sets_are_ambiguous(collection):
    with pytest.raises(BadInput, match=r"cifar10.*fashion-mnist.*mnist.*--dataset"):
        load(None, collection, default="cifar100")


def test_two_different_subsets_are_ambiguous(tmp_path):
    files = under("a", idx_files(DIGITS)) | under("b", idx_files(noise(seed=1)))
    with pytest.raises(BadInput, match="several data sets"):
        load(None, write(tmp_path, files), default="mnist")


def test_the_only_set_replaces_a_default_but_not_a_name(tmp_path, capsys):
    source = write(tmp_path, cifar_files(PHOTOS) | cifar_files(PHOTOS, binary=True))
    assert load(None, source, default="cifar100").name == "cifar10-subset"
    printed = capsys.readouterr()
    assert "using cifar10-subset" in printed.err and not printed.out
    with pytest.raises(BadInput, match="holds cifar10, but not cifar100"):
        load("cifar100", source, default="cifar100")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("imagenet", None, "Choose from mnist, fashion-mnist, cifar10, cifar100"),
        ("cifar10", "sample", "sample is of MNIST"),
        (None, "", "--data is empty"),
        (None, "absent", "no folder or archive at absent"),
        (None, "notes/read.txt", "not a tar or zip archive"),
        (None, "notes", "holds no data set"),
        (None, "downloads", "its own path, such as downloads/archive.zip"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(write(tmp_path, {"notes/read.txt": b"hello", "downloads/archive.zip": b""}))
    with pytest.raises(BadInput, match=message):
        load(name, source, default="mnist")


def test_sample_is_split_evenly_and_labelled():
    sample = load(None, "sample", default="mnist")
    assert (sample.name, sample.complete) == ("mnist-sample", False)
    assert "--data" in sample.note
    assert sample.train.images.shape == (4000, 1, 28, 28)
    assert np.bincount(sample.train.labels).tolist() == [400] * 10
    assert np.bincount(sample.test.labels).tolist() == [100] * 10
    assert not set(map(bytes, sample.train.images)) & set(map(bytes, sample.test.images))


def test_offline_only_mnist_falls_back_to_the_sample(capsys):
    assert load(None, None, default="mnist").name == "mnist-sample"
    assert "CNNBENCH_OFFLINE" in capsys.readouterr().err
    with pytest.raises(Failure, match=r"CNNBENCH_OFFLINE.*--data"):
        load("fashion-mnist", None, default="mnist")


def test_importing_the_package_imports_nothing_slow():
    check = "import sys, cnnbench.data; print({'torch', 'pooch', 'requests', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
