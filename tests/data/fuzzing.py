"""Feeds damaged files to a reader, under a memory cap: `python -m data.fuzzing ROUNDS [READER...]`.

Each must load, or be refused with a message. Running out of memory means that a claimed size was believed.
"""

import gzip
import io
import random
import resource
import signal
import sys
import tarfile
import tempfile
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from cnnbench.data import Split, load
from cnnbench.errors import BadInput
from cnnbench.measure.memory import is_out_of_memory
from cnnbench.pictures import trained
from cnnbench.sweep import shapes
from cnnbench_layers.plans import plan_text, read_plan
from data.data_files import cifar_files, colour_noise, idx_files, noise, packed, python2_pickle, write

SPARE_BYTES = 2**29
HANG_CPU_S = 10
EXTREMES = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"9" * 11, b"-1", b"1E+999"]
WRONG_VALUES = [None, -1, 0, 3, 10**4, 10**9, float("nan"), "", "vgg11", (), (1,), (3, 10**5, 10**5), {}, torch.ones(2)]
CHECKPOINT = (Path(__file__).parents[1] / "stored" / "checkpoint-1.pt").read_bytes()
PHOTOS = colour_noise(sizes=(5, 2))


def damaged(content, rng):
    """Mostly near the ends, where the headers and indexes are."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        near = rng.randrange(min(len(content), rng.choice([20, 200, 10**9])) + 1)
        start = rng.choice([near, near, len(content) - near])
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(EXTREMES), content[:near]])
        content[start : start + rng.choice([len(new), len(new), len(new), 0, 1, len(content)])] = new
    return bytes(content)


def one_damaged(files, rng):
    name = rng.choice(sorted(files))
    return files | {name: damaged(files[name], rng)}


def read_data(folder, files, name=""):
    load(None, str(Path(write(folder, files), name)), default="mnist")


def idx(folder, rng):
    files = idx_files(noise(sizes=(3, 2)), "{split}-{kind}-idx{rank}-ubyte")
    steps = [partial(one_damaged, rng=rng), lambda files: {n: gzip.compress(c, mtime=0) for n, c in files.items()}]
    for step in rng.choice([steps[:1], steps, steps[::-1]]):
        files = step(files)
    read_data(folder, files)


def cifar(folder, rng):
    options = rng.choice([{}, {"binary": True}, {"hundred": True}, {"dump": python2_pickle}])
    read_data(folder, one_damaged(cifar_files(PHOTOS, **options), rng))


def archive(folder, rng):
    kind = rng.choice(["zip", "zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "claim"])
    content = packed(cifar_files(PHOTOS, hundred=True), "tar" if kind == "claim" else kind)
    if kind == "claim":  # a header with a correct checksum, which chance never makes
        member = tarfile.TarInfo("test")
        member.size, member.type = rng.choice([-1024, -512, 0, 2**31, 2**62]), bytes([rng.choice(b"0125LKSxg")])
        end = 10240 * (rng.random() < 0.5)
        content = content[: -end or 0] + member.tobuf(tarfile.GNU_FORMAT) + content
    read_data(folder, {"a": content if kind == "claim" else damaged(content, rng)}, "a")


def class_folders(folder, rng):
    buffer, kind = io.BytesIO(), rng.choice(["png", "jpeg", "bmp", "gif", "tiff", "webp", "ppm"])
    Image.fromarray(PHOTOS[0].images[0, :, :8, :8].transpose(1, 2, 0)).save(buffer, kind)
    names = [f"{label}/{index}.{kind}" for label in "ab" for index in (0, 1)]
    read_data(folder, one_damaged(dict.fromkeys(names, buffer.getvalue()), rng))


def shapes_csv(folder, rng):
    write(folder, {"a": damaged(b'name,cin,cout,k,size,batch,notes\n"a",3,64,3,32x48,8,x\nb,6E+01,8,5,16,1,\n', rng)})
    shapes.read(folder / "a", ())


def plan(folder, rng):
    write(folder, {"a": damaged(plan_text({"features.0": "comb"}).encode(), rng)})
    try:
        read_plan(folder / "a")
    except ValueError as error:
        assert str(folder) in str(error)
        raise BadInput from error


def checkpoint(folder, rng):
    path, kind = folder / "a.pt", rng.choice(["bytes", "pickle", "field"])
    if kind == "bytes":
        path.write_bytes(damaged(CHECKPOINT, rng))
    elif kind == "pickle":  # behind correct checksums
        with zipfile.ZipFile(io.BytesIO(CHECKPOINT)) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, damaged(old.read(name), rng) if name.endswith(".pkl") else old.read(name))
    else:
        part = content = torch.load(io.BytesIO(CHECKPOINT), weights_only=True)
        while isinstance(part[key := rng.choice(sorted(part))], dict) and rng.random() < 0.9:
            part = part[key]
        part[key] = rng.choice(WRONG_VALUES)
        torch.save(content, path)
    (network,) = trained.load([path])
    image = np.zeros((1, len(network.checkpoint.scaling.scale), 32, 32), np.uint8)
    assert network.record and network.prediction(network.model(network.inputs(Split(image, np.zeros(1))))[0])


def fuzz(reader, seed):
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_S)
    with tempfile.TemporaryDirectory() as folder:
        try:
            reader(Path(folder), random.Random(seed))
        except BadInput as error:
            if error.__cause__ and is_out_of_memory(error.__cause__):
                raise
            return "refused"
    return "loaded"


READERS = {reader.__name__: reader for reader in (idx, cifar, archive, class_folders, shapes_csv, plan, checkpoint)}

if __name__ == "__main__":
    torch.set_num_threads(1)  # each thread reserves address space
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    for name in sys.argv[2:] or READERS:
        outcomes = Counter()
        for seed in range(int(sys.argv[1])):
            try:
                outcomes[fuzz(READERS[name], seed)] += 1
            except (Exception, KeyboardInterrupt) as error:
                print(f"FAULT {name}, seed {seed}: {error!r}"[:300])
        print(f"{name}: {outcomes['loaded']} loaded, {outcomes['refused']} refused", flush=True)
