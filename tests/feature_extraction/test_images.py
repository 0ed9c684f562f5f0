import io
import re
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from etils import epath
from PIL import Image, ImageOps

from feature_extraction import InputError
from feature_extraction.image_folders import find_images
from feature_extraction.images import Preprocessing, check_image, decode

from ..support import SAMPLES, write_images


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(width, height, depth, colour_type, row):
    """Made by hand: Pillow cannot write 16-bit colour, nor a header without its pixels."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", width, height, depth, colour_type),
        b"IDAT" + zlib.compress((b"\0" + row) * height),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def deep_png(colour_type, *channels):
    return png(8, 8, 16, colour_type, struct.pack(f">{len(channels)}H", *channels) * 8)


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


def flat(mode, colour, kind="PNG", **options):
    return encoded(Image.new(mode, (8, 8), colour), kind, **options)


COLOURS = {
    "jpeg": (flat("RGB", (254, 0, 0), "JPEG"), (254, 0, 0)),
    "webp": (flat("RGB", (1, 2, 3), "WEBP", lossless=True), (1, 2, 3)),
    "grey": (flat("L", 70), (70, 70, 70)),
    "grey jpeg": (flat("L", 70, "JPEG"), (70, 70, 70)),
    "1-bit": (flat("1", 1), (255, 255, 255)),
    "palette": (flat("P", (255, 0, 0)), (255, 0, 0)),
    "cmyk": (flat("CMYK", (255, 0, 0, 0), "JPEG"), (0, 255, 255)),
    "cmyk with black": (flat("CMYK", (0, 255, 0, 55), "JPEG", quality=100), (200, 0, 200)),
    "transparent": (flat("RGBA", (0, 0, 0, 0)), (255, 255, 255)),
    "transparent palette": (flat("P", (255, 0, 0), transparency=0), (255, 255, 255)),
    "transparent colour": (flat("RGB", (9, 8, 7), transparency=(9, 8, 7)), (255, 255, 255)),
    # An alpha of 51 is a fifth of the colour and four fifths of white.
    "translucent": (flat("RGBA", (0, 100, 255, 51)), (204, 224, 255)),
    "translucent grey": (flat("LA", (100, 51)), (224, 224, 224)),
    "translucent webp": (flat("RGBA", (0, 100, 255, 51), "WEBP", lossless=True), (204, 224, 255)),
    "16-bit grey": (deep_png(0, 0x4680), (70, 70, 70)),
    "16-bit grey tiff": (flat("I;16B", 0x4680, "TIFF"), (70, 70, 70)),
    "16 bits that hold 8": (flat("I;16", 70, "TIFF"), (70, 70, 70)),
    "float to 1": (flat("F", 0.4, "TIFF"), (102, 102, 102)),
    "float to 255": (flat("F", 70.0, "TIFF"), (70, 70, 70)),
    "32 bits that hold 8": (flat("I", 70, "TIFF"), (70, 70, 70)),
    "32 bits that hold 16": (flat("I", 0x4680, "TIFF"), (70, 70, 70)),
    "png with broken exif": (flat("RGB", (1, 2, 3), exif=b"Exif\0\0nonsense"), (1, 2, 3)),
    "webp with broken exif": (
        flat("RGB", (1, 2, 3), "WEBP", lossless=True, exif=b"nonsense"),
        (1, 2, 3),
    ),
    "16-bit colour": (deep_png(2, 0x0A80, 0x4680, 0xFFFF), (10, 70, 255)),
    "16-bit translucent": (deep_png(6, 0, 100 * 257, 0xFFFF, 51 * 257), (204, 224, 255)),
}


@pytest.mark.parametrize(("content", "colour"), COLOURS.values(), ids=COLOURS)
def test_colour_modes(content, colour, tmp_path):
    (tmp_path / "picture").write_bytes(content)
    assert check_image(epath.Path(tmp_path / "picture")) == ""
    assert np.unique(pixels(content).reshape(-1, 3), axis=0).tolist() == [list(colour)]


# Where the stored rows and columns lie in the scene, by the EXIF standard's table.
STORED = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: np.rot90(scene),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(kind):
    # Flat blocks on JPEG's grid, so that it loses next to nothing.
    scene = np.asarray(noise(3, 4)).repeat(8, 0).repeat(8, 1)
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    expected = pixels(encoded(Image.fromarray(scene))).astype(int)
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encoded(Image.fromarray(store(scene)), kind, exif=exif, **options)
        assert np.abs(pixels(content) - expected).max() <= (2 if kind == "JPEG" else 0)


def test_a_200_megapixel_photo_passes(tmp_path):
    (tmp_path / "large.jpg").write_bytes(encoded(Image.new("L", (16320, 12240), 70), "JPEG"))
    assert check_image(epath.Path(tmp_path / "large.jpg")) == ""


@pytest.mark.parametrize("kind", ["JPEG", "progressive", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_the_check_agrees_with_decoding_on_damaged_files(kind, tmp_path):
    options = {"kind": "JPEG", "progressive": True} if kind == "progressive" else {"kind": kind}
    whole, random = encoded(noise(48, 40), **options), np.random.RandomState(0)
    cut = [whole[:length] for length in [*range(0, len(whole), len(whole) // 15), -1, -2, -13]]
    offsets = random.randint(len(whole) // 4, len(whole), 15)
    changed = [whole[:at] + random.bytes(4) + whole[at + 4 :] for at in offsets]
    path, reasons = epath.Path(tmp_path / "picture"), []
    for content in [whole, *cut, *changed]:
        path.write_bytes(content)
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of a TIFF's cut tags.
            reasons.append(check_image(path))
            if reasons[-1]:
                with pytest.raises(InputError, match=re.escape(f"picture {reasons[-1]}.")):
                    pixels(content)
            else:
                pixels(content)
    assert reasons[0] == ""
    assert all(reasons[1:15])


def test_the_check_names_what_is_no_file(tmp_path):
    assert check_image(epath.Path(tmp_path / "gone.jpg")) == "does not exist"
    assert check_image(epath.Path(tmp_path)) == "cannot be read: Is a directory"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "picture is not an image"),
        (encoded(noise(64, 64), "JPEG")[:900], "picture is cut short"),
        (encoded(noise(2000, 1)), "picture is 2000 x 1 pixels"),
        # These have no pixels, so only the header can have been judged.
        (png(25000, 20001, 8, 2, b""), "picture has more than the limit of 500,000,000 pixels"),
        (png(90000, 90000, 8, 2, b""), "picture has more than the limit of 500,000,000 pixels"),
        (flat("F", -3.0, "TIFF"), "picture has values from -3 to -3, not within"),
        (flat("F", np.nan, "TIFF"), "picture has values from nan"),
        (flat("I", 2**20, "TIFF"), "picture has values from 1.04858e"),
    ],
    ids=["empty", "cut off", "strip", "just too large", "far too large", "below", "nan", "above"],
)
def test_bad_images_are_named(content, message):
    with pytest.raises(InputError, match=message):
        pixels(content)


def test_finding_passes_over_hidden_files_and_link_loops(tmp_path, caplog):
    folder = write_images(tmp_path / "in", ["b/2.JPG", "a/1.png", "a/._1.png", ".trash/3.png"])
    for other in ("notes.txt", ".DS_Store", "b/._2.JPG"):
        (folder / other).touch()
    write_images(folder, ["c.WebP", "d.JPEG", "e.PNG"])
    (folder / "linked").symlink_to(write_images(tmp_path / "elsewhere", ["4.png"]))
    (folder / "a/up").symlink_to(folder)
    (tmp_path / "elsewhere/back").symlink_to(folder)
    expected = ["a/1.png", "b/2.JPG", "c.WebP", "d.JPEG", "e.PNG", "linked/4.png"]
    assert find_images(epath.Path(folder)) == expected
    assert caplog.messages == [
        f"Passed over in {folder}: 4 hidden: .DS_Store, .trash/, a/._1.png and 1 more; "
        "2 leading back up: a/up/, linked/back/; 1 ending in .txt: notes.txt"
    ]


def test_a_heic_photo_is_read_upright():
    decoded = pixels((SAMPLES / "turned.heic").read_bytes())
    np.testing.assert_allclose(decoded[[0, -1], 100], [(255, 0, 0), (0, 0, 255)], atol=8)


@pytest.mark.parametrize("orientation", STORED)
def test_strips_give_the_pixels_that_the_whole_image_gives(orientation, monkeypatch):
    monkeypatch.setattr("feature_extraction.pixels._STRIP_PIXELS", 1000)
    exif, random = Image.Exif(), np.random.RandomState(orientation)
    exif[0x0112] = orientation
    for shape in [(301, 173, 4), (40, 61, 4), (1500, 9, 4), (30, 2900, 4)]:
        content = encoded(Image.fromarray(random.randint(0, 256, shape, np.uint8)), exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        expected = whole.convert("RGB").resize((64, 64), Image.Resampling.BICUBIC)
        preprocessing = Preprocessing(64, 64, "bicubic", whole=True)
        np.testing.assert_array_equal(decode(content, preprocessing, "picture"), expected)


MEASURE = """
import pathlib, re, sys
from feature_extraction.images import Preprocessing, decode

def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = memory("VmRSS")
for name in sys.argv[1:]:
    decode(pathlib.Path(name).read_bytes(), Preprocessing(), name)
    print(memory("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_decoding_takes_the_memory_that_the_limits_state(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6000, 4000), "red").save(tmp_path / "plain.jpg")
    Image.new("RGB", (6000, 4000), "red").save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (6000, 4000), (9, 9, 9, 9)).save(tmp_path / "alpha.png", compress_level=1)
    paths = [tmp_path / name for name in ("plain.jpg", "turned.jpg", "alpha.png")]
    used = subprocess.check_output([sys.executable, "-c", MEASURE, *paths]).split()
    assert [int(size) / 24e6 for size in used] == pytest.approx([4.5, 8.5, 8.5], abs=0.9)


@pytest.mark.parametrize("whole", [False, True])
def test_a_draft_is_near_the_whole_jpeg_and_leaves_other_images_alone(whole):
    blotches = Image.fromarray(np.random.RandomState(0).randint(0, 256, (6, 9, 3), np.uint8))
    large, turned = blotches.resize((900, 600), Image.Resampling.BICUBIC), Image.Exif()
    turned[0x0112] = 6
    plain, draft = (Preprocessing(48, 48, whole=whole, draft=draft) for draft in (False, True))

    def difference(content):
        return np.abs(np.int16(decode(content, draft, "")) - decode(content, plain, "")).mean()

    jpeg = encoded(large, "JPEG", exif=turned, subsampling=0)
    assert 0 < difference(jpeg) < 2
    assert difference(encoded(large)) == difference(encoded(large.resize((136, 102)), "JPEG")) == 0
    assert difference(opened := Image.open(io.BytesIO(jpeg))) == 0
    assert opened.size == (900, 600)
    with pytest.raises(InputError, match=r"a\.jpg is cut short"):
        decode(jpeg[: len(jpeg) // 2], draft, "a.jpg")
