"""Writes small data sets in the formats that users have."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np

from cnnbench.data import Dataset, Split

Files = dict[str, bytes]
Splits = tuple[Split, Split]


def noise(shape=(1, 28, 28), *, mean=33, classes=10, sizes=(20, 10), seed=0) -> Splits:
    """By default as dark as MNIST; a mean of 73 is Fashion-MNIST's."""
    rng = np.random.default_rng(seed)
    train, test = (
        Split(rng.integers(0, 2 * mean + 1, (size, *shape), np.uint8), rng.permutation(size) % classes)
        for size in sizes
    )
    return train, test


def colour_noise(**options) -> Splits:
    return noise((3, 32, 32), mean=127, **options)


def idx_bytes(array: np.ndarray) -> bytes:
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def idx_files(splits: Splits, pattern="{split}-{kind}-idx{rank}-ubyte.gz") -> Files:
    files = {}
    for name, split in zip(("train", "t10k"), splits, strict=True):
        for kind, array in (("images", split.images[:, 0]), ("labels", split.labels)):
            content = idx_bytes(array)
            file = pattern.format(split=name, kind=kind, rank=array.ndim)
            files[file] = gzip.compress(content, mtime=0) if file.endswith(".gz") else content
    return files


def cifar_files(splits: Splits, *, hundred=False, binary=False, dump=pickle.dumps) -> Files:
    train, test = splits
    if hundred:
        batches = {"train": train, "test": test}
    else:
        parts = zip(np.array_split(train.images, 5), np.array_split(train.labels, 5), strict=True)
        batches = {f"data_batch_{i}": Split(*part) for i, part in enumerate(parts, 1)} | {"test_batch": test}
    files = {}
    for name, batch in batches.items():
        rows = batch.images.reshape(len(batch.labels), -1)
        if binary:
            coarse = [np.full(len(rows), 19)] if hundred else []
            files[f"{name}.bin"] = np.column_stack([*coarse, batch.labels, rows]).astype("u1").tobytes()
        else:
            files[name] = dump({"data": rows, "fine_labels" if hundred else "labels": batch.labels.tolist()})
    return files


def python2_pickle(batch: dict) -> bytes:
    """As the published batches were written: every string and the pixels are Python 2 `str`."""
    rows, labels = batch["data"], batch["labels"]
    return (
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04"
        b"K\x00\x85U\x01b\x87Rq\x05(K\x01M%bM\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T%b%btbU\x06labelsq\x08]q\t(%beu."
    ) % (
        struct.pack("<H", len(rows)),
        struct.pack("<I", rows.size),
        rows.tobytes(),
        b"".join(b"K" + bytes([label]) for label in labels),
    )


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": content for name, content in files.items()}


def write(folder: Path, files: Files) -> str:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def packed(files: Files, kind: str) -> bytes:
    """`kind` is zip, tar, tar.gz, tar.bz2 or tar.xz."""
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, content in files.items():
                zipped.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{kind[4:]}") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_holds(dataset: Dataset, splits: Splits) -> None:
    for got, expected in zip((dataset.train, dataset.test), splits, strict=True):
        np.testing.assert_array_equal(got.images, expected.images, strict=True)
        np.testing.assert_array_equal(got.labels, expected.labels.astype(np.int64), strict=True)
        assert got.images.flags.writeable and got.images.flags.c_contiguous  # as torch.from_numpy wants
