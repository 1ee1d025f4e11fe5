"""Decoding: every image, whatever its mode, becomes the RGB picture that a viewer would show."""

import hashlib
import io
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nhlora_hf.errors import NHLoraError, require

MAX_PIXELS = 80_000_000
Source = str | Path | bytes | Image.Image
logger = logging.getLogger(__name__)


def open_image(source: Source, name: str = "an image") -> Image.Image:
    """`name` stands in an error for a source that has no path."""
    name = str(source) if isinstance(source, str | Path) else name
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise NHLoraError(f"cannot read {name} (over the limit of {MAX_PIXELS:,} pixels)") from error
    except Image.UnidentifiedImageError as error:
        raise NHLoraError(f"cannot read {name} (not an image in a format we can read)") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise NHLoraError(f"cannot read {name} ({error})") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    require(image.width * image.height <= MAX_PIXELS, f"over the limit of {MAX_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    require(image.mode != "F", "floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        levels = np.asarray(image)
        require(0 <= levels.min() <= levels.max() < 2**16, "pixels beyond 16 bits; save it with 8 or 16")
        image = Image.fromarray((levels / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixel_digests(read: Callable[[int], Image.Image], count: int, skip_unreadable: bool) -> dict[int, bytes]:
    """Decode everything once. Gives each readable image's digest by position, and names all the others."""

    def attempt(position: int) -> bytes | NHLoraError:
        try:
            return hashlib.sha256(read(position).tobytes()).digest()
        except NHLoraError as error:
            return error

    with ThreadPoolExecutor(max_workers=4) as pool:
        outcomes = list(pool.map(attempt, range(count)))
    problems = [str(outcome) for outcome in outcomes if isinstance(outcome, NHLoraError)]
    require(skip_unreadable or not problems, f"{'; '.join(problems)}. Repair or remove them, or pass --skip_unreadable")
    for problem in problems:
        logger.warning("skipped: %s", problem)
    return {position: outcome for position, outcome in enumerate(outcomes) if isinstance(outcome, bytes)}
