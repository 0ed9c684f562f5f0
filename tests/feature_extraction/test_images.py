import io

import numpy as np
import pytest
from etils import epath
from PIL import Image

from feature_extraction import InputError
from feature_extraction.images import Preprocessing, decode, find_images

from ..support import write_images


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def pixels(content):
    return decode(content, Preprocessing(), "picture")


def noise(width, height):
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8))


# torchvision truncates the longer side, and rounds the offset half to even.
@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    [
        ((136, 102), (341, 256), (58, 16)),
        ((135, 102), (338, 256), (57, 16)),
        ((512, 686), (256, 343), (16, 60)),
    ],
)
def test_resize_and_crop_round_as_torchvision_does(size, resized, corner):
    image, (left, top) = noise(*size), corner
    expected = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(pixels(encoded(image)), expected[top:, left:][:224, :224])


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (8, 8), 70)), (70, 70, 70)),
        (encoded(Image.new("I;16", (8, 8), 70 * 257)), (70, 70, 70)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("P", (8, 8), (255, 0, 0))), (255, 0, 0)),
        (encoded(Image.new("P", (8, 8), (255, 0, 0)), transparency=0), (255, 255, 255)),
        (encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (encoded(Image.new("RGB", (8, 8), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
    ],
    ids=["grey", "16-bit", "transparent", "palette", "transparent palette", "cmyk", "webp"],
)
def test_colour_modes(content, colour):
    assert np.unique(pixels(content).reshape(-1, 3), axis=0).tolist() == [list(colour)]


def test_a_photo_taken_sideways_is_turned_upright():
    upright, exif = noise(30, 40), Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    np.testing.assert_array_equal(pixels(sideways), pixels(encoded(upright)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "picture is not an image"),
        (encoded(noise(64, 64), "JPEG")[:900], "picture cannot be decoded"),
        (encoded(noise(2000, 1)), "picture is 2000 x 1 pixels"),
    ],
    ids=["empty", "cut off", "strip"],
)
def test_bad_images_are_named(content, message):
    with pytest.raises(InputError, match=message):
        pixels(content)


def test_finding_passes_over_hidden_files_and_link_loops(tmp_path):
    folder = write_images(tmp_path / "in", ["b/2.JPG", "a/1.png", "a/._1.png", ".trash/3.png"])
    (folder / "notes.txt").touch()
    (folder / "linked").symlink_to(write_images(tmp_path / "elsewhere", ["4.png"]))
    (folder / "a/up").symlink_to(folder)
    (tmp_path / "elsewhere/back").symlink_to(folder)
    assert find_images(epath.Path(folder)) == ["a/1.png", "b/2.JPG", "linked/4.png"]
