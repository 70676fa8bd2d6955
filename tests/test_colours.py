"""Input pictures with colour profiles, damaged tags and great sizes."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import run_cli
from PIL import ExifTags, Image, ImageCms, ImageOps

import sdrt
from sdrt.pictures.reading import MAX_INPUT_PIXELS, read_mask, read_picture, transparent_area

# The XYZ of each primary, adapted to D50.
ADOBE_RGB = np.array([[0.60974, 0.31111, 0.01947], [0.20528, 0.62567, 0.06087], [0.14919, 0.06322, 0.74457]])
SRGB = np.array([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]])
GAMMA = 563 / 256
COLOURS = np.random.default_rng(0).integers(90, 190, (6, 8, 3), np.uint8)


def xyz(values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(x * 65536) for x in values))


def gamma_curve(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IHH", 1, round(gamma * 256), 0)


def icc(space, tags, kind=b"mntr", connection=b"XYZ "):
    """A version 2 profile."""
    white = xyz([0.9642, 1, 0.8249])
    tags = {b"wtpt": white, **tags}
    table, body = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(content))
        body += content
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 2 << 24, kind, space, connection, b"acsp")
    return (header + white[8:]).ljust(128, b"\0") + table + body


def rgb_profile(primaries, curve):
    tags = {f"{name}XYZ".encode(): xyz(row) for name, row in zip("rgb", primaries, strict=True)}
    return icc(b"RGB ", tags | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], curve))


def srgb_levels(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def read(path):
    return np.asarray(read_picture(path, "white"), int)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("RGBA", "webp"), ("P", "png"), ("RGB", "tif")])
def test_adobe_rgb_is_converted(mode, suffix, tmp_path):
    picture = Image.fromarray(COLOURS).convert(mode, palette=Image.Palette.ADAPTIVE)
    picture.save(
        path := tmp_path / f"a.{suffix}", icc_profile=rgb_profile(ADOBE_RGB, gamma_curve(GAMMA)), lossless=True
    )
    want = srgb_levels((COLOURS / 255) ** GAMMA @ ADOBE_RGB @ np.linalg.inv(SRGB))
    assert np.abs(read(path) - want).max() <= 1.5
    assert np.abs(COLOURS - want).max() > 10


def test_a_grey_profile_applies_to_a_picture_under_its_transparency_and_not_to_a_mask(tmp_path):
    picture = Image.new("LA", (2, 1), (64, 255))
    picture.putpixel((1, 0), (64, 0))
    picture.save(tmp_path / "a.png", icc_profile=icc(b"GRAY", {b"kTRC": gamma_curve(1)}))
    assert read(tmp_path / "a.png")[0, :, 0] == pytest.approx([srgb_levels(np.array(64 / 255)), 255], abs=1)
    assert np.asarray(read_mask(tmp_path / "a.png")).tolist() == [[64, 0]]


def test_a_cmyk_profile_is_used(tmp_path):
    """In this profile all four inks together give black, and fewer give the grey of L* 50, which is 119 in sRGB."""
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() * 65536)
    corners = bytes([128, 128, 128] * 15 + [0, 128, 128])
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + matrix + ramp * 4 + corners + ramp * 3
    profile = icc(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    Image.new("CMYK", (8, 8), (200, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    assert np.abs(read(tmp_path / "a.jpg") - 119).max() <= 2


@pytest.mark.parametrize("kind", ["sRGB", "damaged", "grey"])
def test_other_profiles_change_nothing(kind, tmp_path, caplog):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = {"sRGB": srgb, "damaged": srgb[:100], "grey": icc(b"GRAY", {b"kTRC": gamma_curve(1)})}[kind]
    Image.fromarray(COLOURS).save(tmp_path / "a.png", icc_profile=profile)
    assert (read(tmp_path / "a.png") == COLOURS).all()
    assert ("damaged" in caplog.text) == (kind == "damaged")


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(COLOURS).save(tmp_path / "a.png", exif=exif)
    want = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert np.array_equal(read(tmp_path / "a.png"), want)
    assert np.array_equal(read_mask(tmp_path / "a.png"), want.max(2))


_TURNED_WITH_A_BAD_TAG = b"MM\0*\0\0\0\x08\0\2" + struct.pack(">HHIHHHHI4sI", 0x112, 3, 1, 6, 0, 0x11A, 2, 4, b"abc", 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [(b"garbage!", (8, 6)), (b"MM\0*", (8, 6)), (b"MM\0*\0\0\0\x08\xff\xff", (8, 6)), (_TURNED_WITH_A_BAD_TAG, (6, 8))],
)
def test_damaged_exif_does_not_stop_a_picture(exif, size, suffix, tmp_path):
    Image.fromarray(COLOURS).save(path := tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif)
    assert read_picture(path, "white").size == size
    assert "does not record" in run_cli("inspect", path)[2]


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("u2", 65535)])
def test_deep_grey_is_scaled(dtype, white):
    picture = Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(dtype))
    assert np.asarray(read_mask(picture)).tolist() == [[0, 51, 255]]


def test_only_what_is_fully_transparent_is_an_area():
    picture = Image.new("RGBA", (3, 1), (9, 9, 9, 254))
    assert transparent_area(picture) is None
    picture.putpixel((1, 0), (9, 9, 9, 0))
    assert np.asarray(transparent_area(picture)).tolist() == [[0, 255, 0]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(sdrt.SdrtError, match=f"over {MAX_INPUT_PIXELS:,} pixels"):
        read_picture(path, "white")


_PEAK = """
import re, sys
from sdrt.pictures.inputs import read_inputs
from sdrt.pictures.masks import MaskOptions

peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
read_inputs(sys.argv[1], sys.argv[1], MaskOptions(), lambda _: (64, 64))
print(peak() - before)
"""


def test_a_large_picture_is_held_only_twice(tmp_path):
    Image.new("RGBA", (4000, 4000)).save(tmp_path / "a.png", compress_level=1)
    grown = int(
        subprocess.run([sys.executable, "-c", _PEAK, tmp_path / "a.png"], capture_output=True, check=True).stdout
    )
    assert grown < 2.6 * 4 * 4000**2
