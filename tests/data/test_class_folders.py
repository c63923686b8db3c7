import io

import numpy as np
import pytest
from PIL import Image

from cnnbench.data import load, pictures
from cnnbench.errors import BadInput
from data.data_files import packed, under, write


def encoded(picture: Image.Image, kind="PNG", **options) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def greys(*classes: str, count=10) -> dict[str, bytes]:
    """Each picture has its own shade: 50 x the class's position, plus its number."""
    return {
        f"{name}/{number}.png": encoded(Image.new("L", (5 + number, 9), 50 * position + number))
        for position, name in enumerate(classes)
        for number in range(count)
    }


def test_each_class_is_split_alike_wherever_the_pictures_lie(tmp_path):
    files = greys("cat", "dog", "train")
    clutter = {".DS_Store": b"x", "cat/._0.png": b"x", "cat/Thumbs.db": b"x", "__MACOSX/cat/0.png": b"x"}
    dataset = load(None, write(tmp_path / "pets", files | clutter), default="cifar10", image_size=8)
    assert (dataset.name, dataset.classes, dataset.complete) == (
        "images:pets",
        ("cat", "dog", "train"),
        False,
    )
    assert "held out" in dataset.note
    assert dataset.train.images.shape == (24, 1, 8, 8)
    assert np.bincount(dataset.test.labels).tolist() == [2, 2, 2]
    for split in (dataset.train, dataset.test):
        np.testing.assert_array_equal(split.images[:, 0, 0, 0] // 50, split.labels)
    assert not set(dataset.train.images.flat) & set(dataset.test.images.flat)

    write(tmp_path, {"pets.zip": packed(under("wrapper", files | clutter), "zip")})
    zipped = load(None, str(tmp_path / "pets.zip"), default="cifar10", image_size=8)
    assert zipped.fingerprint == dataset.fingerprint


@pytest.mark.parametrize("folder", ["test", "val", "Validation"])
def test_a_given_split_is_kept(tmp_path, folder):
    files = under("train", greys("a", "b", count=3)) | under(folder, greys("b", count=2))
    dataset = load(None, write(tmp_path, files), default="cifar10", image_channels=3)
    assert dataset.train.images.shape == (6, 3, 32, 32)
    assert dataset.test.labels.tolist() == [1, 1]
    assert f"tested on {folder}/" in dataset.note


def test_unlabelled_test_pictures_are_left_out_with_a_note(tmp_path, capsys):
    files = under("train", greys("a", "b", count=5)) | greys("test", count=3)
    dataset = load(None, write(tmp_path, files), default="cifar10")
    assert (dataset.classes, len(dataset.test.labels)) == (("a", "b"), 2)
    assert "Left out 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("a.JPG", Image.new("CMYK", (40, 20), (0, 255, 255, 0)), (255, 0, 0)),
        ("a.png", Image.new("I;16", (3, 3), 128 * 257), (128, 128, 128)),
        ("a.tiff", Image.new("F", (3, 3), 0.5), (128, 128, 128)),
        ("a.png", Image.new("RGBA", (3, 3), (0, 0, 0, 0)), (255, 255, 255)),
        ("a.png", Image.new("LA", (3, 3), (0, 128)), (127, 127, 127)),
        ("a.gif", Image.new("RGB", (1, 1), (0, 0, 255)), (0, 0, 255)),
        ("a.bmp", Image.new("1", (3, 3), 1), (255, 255, 255)),
    ],
)
def test_modes_become_eight_bit_colour(tmp_path, name, picture, colour):
    write(tmp_path, under("train", greys("a", "b", count=1)))
    (tmp_path / "test/a").mkdir(parents=True)
    picture.save(tmp_path / "test/a" / name)
    images = load(None, str(tmp_path), default="cifar10", image_channels=3).test.images
    np.testing.assert_allclose(images[0, :, 16, 16], colour, atol=2)


def test_exif_rotation_is_applied():
    left_is_white = Image.fromarray(np.tile(np.uint8([255, 255, 0, 0]), (4, 1)))
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise
    upright = np.asarray(pictures.decode(encoded(left_is_white, exif=exif), 4, "a.png"))
    assert upright[:, 3, 0].tolist() == [255, 255, 0, 0]


@pytest.mark.parametrize(("asked", "channels"), [(None, 3), (1, 1)])
def test_one_coloured_picture_makes_a_coloured_set(tmp_path, asked, channels):
    files = greys("a", "b", count=2) | {"b/red.png": encoded(Image.new("RGB", (4, 4), "red"))}
    dataset = load(None, write(tmp_path, files), default="mnist", image_channels=asked)
    assert dataset.train.images.shape[1] == dataset.test.images.shape[1] == channels


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (greys("a"), "fewer than two classes"),
        (greys("a", "b", count=1), "only picture of the class 'a'"),
        (under("train", greys("a", "b")) | under("test", greys("c")), "'c' is in test/"),
        (greys("a", "b") | {"b/page.jpg": b"<html>"}, "page.jpg is damaged"),
        (
            greys("a", "b") | {"b/half.bmp": encoded(Image.new("L", (64, 64)), "BMP")[:2000]},
            "half.bmp is dam",
        ),
        (greys("a", "b") | {"b/vast.pgm": b"P5 10000 10000 255\n"}, "vast.pgm has over"),
    ],
)
def test_bad_folders_are_explained(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        load(None, write(tmp_path, files), default="cifar10")


def test_a_set_too_large_for_the_limit_is_refused_before_decoding(tmp_path):
    with pytest.raises(BadInput, match="limit of 4,096 MiB"):
        load(None, write(tmp_path, greys("a", "b")), default="cifar10", image_size=20_000)
