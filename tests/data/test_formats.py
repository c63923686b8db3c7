import gzip
import os
import pickle
import struct
from functools import partial

import numpy as np
import pytest

from cnnbench.data import limits, load
from cnnbench.errors import BadInput
from data.data_files import (
    assert_holds,
    cifar_files,
    colour_noise,
    idx_bytes,
    idx_files,
    noise,
    packed,
    python2_pickle,
    under,
    write,
)

DIGITS, PHOTOS = noise(), colour_noise()
IMAGES = "train-images-idx3-ubyte.gz"
ROWS = PHOTOS[1].images.reshape(10, -1)


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}-{kind}-idx{rank}-ubyte",
        "MNIST/raw/{split}-{kind}-idx{rank}-ubyte.gz",
        "{split}-{kind}.idx{rank}-ubyte",
        "{split}-{kind}-IDX{rank}-UBYTE.GZ",  # named as gzipped, but plain
        "archive/{split}-{kind}-idx{rank}-ubyte/{split}-{kind}.idx{rank}-ubyte",
    ],
)
def test_idx_layouts(tmp_path, pattern):
    assert_holds(load(None, write(tmp_path, idx_files(DIGITS, pattern)), default="mnist"), DIGITS)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_editions(tmp_path, name, classes, binary):
    splits = colour_noise(classes=classes, sizes=(100, 10))
    files = cifar_files(splits, hundred=classes == 100, binary=binary)
    dataset = load(name, write(tmp_path, files), default="mnist")
    assert_holds(dataset, splits)
    assert (dataset.name, len(dataset.classes), dataset.complete) == (f"{name}-subset", classes, False)


@pytest.mark.parametrize(
    "dump",
    [
        python2_pickle,
        *(partial(pickle.dumps, protocol=protocol) for protocol in range(2, 6)),
        lambda batch: pickle.dumps({key.encode(): value for key, value in batch.items()}, protocol=2),
        lambda batch: pickle.dumps(batch | {"labels": np.array(batch["labels"], ">i4")}),
        lambda batch: pickle.dumps(batch | {"labels": list(np.array(batch["labels"]))}),
        lambda batch: pickle.dumps(batch | {"data": np.asfortranarray(batch["data"])}),
        lambda batch: pickle.dumps(batch | {"filenames": np.array(["a.png"], object)}),
    ],
)
def test_pickle_dialects(tmp_path, dump):
    assert_holds(load(None, write(tmp_path, cifar_files(PHOTOS, dump=dump)), default="cifar10"), PHOTOS)


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_archives_are_read_in_place(tmp_path, kind):
    write(tmp_path, {"download": packed(under("../batches", cifar_files(PHOTOS)), kind)})
    assert_holds(load(None, str(tmp_path / "download"), default="cifar10"), PHOTOS)
    assert os.listdir(tmp_path) == ["download"]


def test_published_archive_is_found_in_a_folder(tmp_path):
    files = {"cifar-10-binary.tar.gz": packed(cifar_files(PHOTOS, binary=True), "tar.gz")}
    assert_holds(load(None, write(tmp_path, files), default="cifar10"), PHOTOS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx_files(DIGITS)[IMAGES][:2000], "ended before"),
        (b"<html>Not found</html>", "does not begin as"),
        (b"", "does not begin as"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "header announces"),
        (idx_bytes(DIGITS[0].images[:, 0]) + b"\0", "header announces"),
        (idx_bytes(DIGITS[0].images[:0, 0]), "empty"),
        (idx_bytes(DIGITS[0].images[:19, 0]), "19 images"),
    ],
    ids=["half", "html", "empty", "huge-header", "long", "no-images", "miscounted"],
)
def test_damaged_idx_is_named(tmp_path, content, cause):
    with pytest.raises(BadInput, match=f"{IMAGES}.*{cause}"):
        load(None, write(tmp_path, idx_files(DIGITS) | {IMAGES: content}), default="mnist")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("test_batch.bin", bytes(3000), "whole number"),
        ("test_batch.bin", b"", "empty"),
        ("test_batch.bin", b"\x0a" + bytes(3072), "labels outside"),
        ("test_batch", cifar_files(PHOTOS)["test_batch"][:5000], "only"),
        ("test_batch", pickle.dumps([1]), "no dictionary"),
        ("test_batch", pickle.dumps({"data": ROWS}), "lacks the field"),
        ("test_batch", pickle.dumps({"data": ROWS, "labels": [0]}), "for each label"),
        ("test_batch", pickle.dumps({"data": ROWS, "labels": [-1] * 10}), "labels outside"),
        ("test_batch", pickle.dumps({"data": ROWS, "labels": np.zeros(10, object)}), "other than integers"),
        ("test_batch", b"\x80\x04\x8e" + struct.pack("<Q", 2**50), "only 0 remain"),
        ("test_batch", b"\x80\x02}r\xff\xff\xff\x7f.", "lacks the field"),  # a memo index of two billion
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_cifar_is_named(tmp_path, file, content, cause):
    files = cifar_files(PHOTOS, binary=file.endswith(".bin")) | {file: content}
    with pytest.raises(BadInput, match=f"{file} is damaged.*{cause}"):
        load(None, write(tmp_path, files), default="cifar10")


def test_pickle_never_runs_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = cifar_files(PHOTOS) | {"test_batch": pickle.dumps({"data": MakesFolder(), "labels": []})}
    with pytest.raises(BadInput, match=r"test_batch.*asks to run.*mkdir"):
        load(None, write(tmp_path, files), default="cifar10")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "missing"), [(idx_files(DIGITS), "t10k-labels-idx1-ubyte"), (cifar_files(PHOTOS), "test_batch")]
)
def test_missing_file_is_named(tmp_path, files, missing):
    rest = {name: content for name, content in files.items() if missing not in name}
    with pytest.raises(BadInput, match=f"lacks.*{missing}"):
        load(None, write(tmp_path, rest), default="mnist")


@pytest.mark.parametrize("kind", ["gz", "zip", "tar.gz"])
def test_decompression_bomb_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "EXEMPT_BYTES", limits.MIB)
    zeros = bytes(4 * limits.MIB)
    bomb = gzip.compress(zeros) if kind == "gz" else packed({"padding": zeros}, kind)
    write(tmp_path, idx_files(DIGITS) | {IMAGES: bomb})
    with pytest.raises(BadInput, match=f"{IMAGES}.*limit of 1 MiB"):
        load(None, str(tmp_path if kind == "gz" else tmp_path / IMAGES), default="mnist")


def test_oversized_file_is_refused_unread(tmp_path):
    write(tmp_path, idx_files(DIGITS))
    os.truncate(tmp_path / IMAGES, limits.MAX_BYTES + 1)
    with pytest.raises(BadInput, match="limit of 1,024 MiB"):
        load(None, str(tmp_path), default="mnist")


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_truncated_archive_is_named(tmp_path, kind):
    write(tmp_path, {"half": packed(cifar_files(PHOTOS), kind)[:40_000]})
    with pytest.raises(BadInput, match="half is damaged"):
        load(None, str(tmp_path / "half"), default="cifar10")


@pytest.mark.parametrize(
    "files",
    [idx_files(DIGITS, "{split}-{kind}-idx{rank}-ubyte"), cifar_files(PHOTOS, hundred=True)],
    ids=["idx", "pickle"],
)
def test_scrambled_headers_load_or_give_a_message(tmp_path, files):
    rng = np.random.default_rng(0)
    name, original = next(iter(files.items()))
    write(tmp_path, files)
    refusals = 0
    for _ in range(100):
        content = bytearray(original)
        content[rng.integers(-60, 60)] = rng.integers(256)
        write(tmp_path, {name: content})
        try:
            assert len(load(None, str(tmp_path), default="mnist").train.labels) == 20
        except BadInput as error:
            assert name in str(error)
            refusals += 1
    assert refusals > 5
