import io
import struct
import zlib

import numpy as np
import png as pypng
import pytest
from PIL import Image

from stillhouse.data.images import Picture
from stillhouse.errors import RowError
from stillhouse.store import LocalPath
from tests.support.rows import encoded, png


def pixels(content):
    return np.asarray(Picture(content).decode()).astype(int)


def test_a_sideways_photo_is_turned_once_from_bytes_and_from_a_path(tmp_path):
    image, exif = Image.new("RGB", (64, 32), "black"), Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6
    (tmp_path / "photo.jpg").write_bytes(data := encoded(image, "JPEG", exif=exif))
    upright = pixels(data)
    assert Picture(data).size == (32, 64)
    assert upright[:24].min() > 240
    assert upright[40:].max() < 15
    assert (pixels(LocalPath(tmp_path / "photo.jpg")) == upright).all()


@pytest.mark.parametrize(
    ("mode", "colour", "options"),
    [
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}),
        ("L", 7, {"transparency": 7}),
        ("P", 0, {"transparency": 0}),
        ("I;16", 300, {"transparency": 300}),
        ("RGBA", (9, 9, 9, 0), {}),
        ("LA", (9, 0), {}),
    ],
)
def test_transparency_becomes_white(mode, colour, options):
    assert (pixels(encoded(Image.new(mode, (4, 4), colour), **options)) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled(kind):
    ramp = (np.arange(256, dtype=np.uint16) * 257)[None]
    assert pixels(encoded(Image.fromarray(ramp), kind))[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize("data", [b"", b"not a picture", png(0, (300, 300))[:200]])
def test_broken_pictures_fail_their_row(data):
    with pytest.raises(RowError, match="unreadable"):
        Picture(data).decode()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    data = bytearray(png(0))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(RowError, match="more than 80,000,000 pixels"):
        Picture(bytes(data)).decode()


def test_every_orientation_of_real_photographs(shared):
    for name in ("Landscape", "Portrait"):
        upright = np.asarray(Image.open(io.BytesIO((shared / f"exif_orientation/{name}_1.jpg").read_bytes())))
        for orientation in range(9):
            turned = pixels((shared / f"exif_orientation/{name}_{orientation}.jpg").read_bytes())
            assert np.abs(turned - upright).mean() < 6


def test_every_file_of_pngsuite_against_another_decoder(shared):
    files = sorted((shared / "pngsuite").glob("*.png"))
    assert len(files) > 150
    for file in files:
        width, height, rows, facts = pypng.Reader(bytes=file.read_bytes()).read()
        stored = np.array(list(rows), float).reshape(height, width, -1)
        if facts.get("palette") and stored.shape[2] == 1:
            values = np.array([(*colour, 255)[:4] for colour in facts["palette"]])[stored[..., 0].astype(int)] / 255
        else:
            values = stored / (2 ** facts["bitdepth"] - 1)
        colour, alpha = (values[..., :-1], values[..., -1:]) if values.shape[2] in (2, 4) else (values, 1)
        if "transparent" in facts:
            alpha = (stored != facts["transparent"]).any(-1, keepdims=True)
        # Pillow drops the low byte of deep colour and of deep alpha, where this rounds.
        error = np.abs(pixels(file.read_bytes()) - 255 * (colour * alpha + 1 - alpha)).max()
        assert error < (2 if facts["bitdepth"] == 16 else 0.6), file.name


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_becomes_the_colour_that_it_prints(kind):
    assert np.abs(pixels(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 51)), kind)) - (204, 0, 0)).max() <= 2
