import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.data.feed import Feed
from nhlora_hf.data.images import open_image
from nhlora_hf.data.sources import load_examples
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6).repeat(8, 0).repeat(8, 1)
GREY = np.stack([RAMP] * 3, axis=2)
COLOUR = np.stack([RAMP, RAMP[::-1], 255 - RAMP], axis=2)
SEEN = RAMP > 100


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return Image.fromarray(np.rot90(GREY)), {"exif": exif, "quality": 100}


def with_alpha(pixels):
    return Image.fromarray(np.dstack([pixels, SEEN * np.uint8(255)]))


# A file's name: its image, the options it is saved with, and what a viewer shows.
FILES = {
    "1.png": (Image.fromarray(SEEN), {}, (GREY > 100) * 255),
    "L.png": (Image.fromarray(RAMP), {}, GREY),
    "LA.png": (with_alpha(RAMP), {}, np.where(SEEN[..., None], GREY, 255)),
    "P.gif": (Image.fromarray(COLOUR).quantize(), {}, COLOUR),
    "RGBA.png": (with_alpha(COLOUR), {}, np.where(SEEN[..., None], COLOUR, 255)),
    "CMYK.jpg": (Image.fromarray(COLOUR).convert("CMYK"), {"quality": 100}, COLOUR),
    "I16.png": (Image.fromarray(RAMP.astype(np.uint16) * 257), {}, GREY),
    "I16.tif": (Image.fromarray(RAMP.astype(np.uint16) * 257), {}, GREY),
    "turned.jpg": (*turned(), GREY),
}


@pytest.mark.parametrize("name", FILES)
def test_training_and_prediction_see_what_a_viewer_shows(tmp_path, run, name):
    image, options, shown = FILES[name]
    path = tmp_path / "class" / name
    path.parent.mkdir()
    image.save(path, **options)
    np.testing.assert_allclose(np.asarray(open_image(path)), shown, atol=1)

    classifier, seen = Classifier.load(run), []
    feed = Feed(
        Adapter(classifier.model), load_examples(tmp_path, ["train"], None, None, False), tiny.processor(), 1, 0
    )
    classifier.model.register_forward_pre_hook(lambda _, __, kwargs: seen.append(kwargs), with_kwargs=True)
    with Image.open(path) as opened:
        classifier.predict([path, path.read_bytes(), opened])
    assert torch.equal(seen[0]["pixel_values"], feed.pixels([0, 0, 0]))


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    with pytest.raises(NHLoraError, match="over the limit of 80,000,000 pixels"):
        open_image(header)


def test_floating_point_pixels_are_not_guessed_at():
    with pytest.raises(NHLoraError, match="no fixed range"):
        open_image(Image.new("F", (4, 4), 0.5))
