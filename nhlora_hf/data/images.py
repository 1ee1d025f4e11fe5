"""Decoding: every image, whatever its mode, becomes the picture that a viewer would show."""

import contextlib
import hashlib
import io
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image

from nhlora_hf.data.lazy import is_tensor
from nhlora_hf.data.threads import in_threads
from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.handler import DAMAGE, DECODING, Decoded, is_deep_grey, open_file, read_pixels, to_rgb

if TYPE_CHECKING:
    from torch import Tensor

is_deep = is_deep_grey
MAX_NAMED = 10  # unreadable files in one message
CHANNELS = (1, 3, 4)
OVERSHOOT = 0.01  # past 0 or 1, as rounding leaves it in a resized array of floats
# Attributes of an image from `open_image`. Unlike its `info`, they are not passed on to a cropped or turned copy.
KEPT = "nhlora_decoded"
NAME = "nhlora_name"
Source: TypeAlias = "str | Path | bytes | Image.Image | np.ndarray | Tensor"
logger = logging.getLogger(__name__)


def open_image(source: Source, name: str = "an image", least_side: int | None = None) -> Image.Image:
    """Decode an image, upright and laid on white.

    The result is RGB, or mode I for grey of more than 8 bits. How levels, colour profiles and transparency are read
    depends on the model, so the result carries them along: pass it unchanged to `preprocess` or `as_rgb`.

    Args:
        source: A path, a file's bytes, a PIL image, or an array or tensor of shape [H, W], [H, W, C] or [C, H, W].
        name: What an error calls a source that has no path.
        least_side: A JPEG file may be decoded at a fraction of its size, if both sides stay this long.
    """
    with undecoded(source, name) as image:
        shown = as_shown(image, None if image is source else least_side)  # the caller's own image must keep its size
    setattr(shown, NAME, str(source) if isinstance(source, str | Path) else name)
    return shown


def as_shown(image: Image.Image, least_side: int | None) -> Image.Image:
    """`open_image`, for an image that is already open."""
    decoded = getattr(image, KEPT, None) or read_pixels(image, least_side)
    if is_deep(decoded.image):
        shown = Image.fromarray(np.asarray(decoded.image).astype(np.int32))  # Pillow garbles 16-bit modes in rotation
    else:
        shown = to_rgb(decoded, {})
        shown = shown.copy() if shown is decoded.image else shown
    shown.info = {}  # or opening it again would turn it again
    own = decoded.image
    if is_deep(own) or decoded.low_bytes or own.has_transparency_data or own.info.get("icc_profile"):
        setattr(shown, KEPT, decoded)
    return shown


def kept(image: Image.Image) -> Decoded:
    """An image from `open_image`, with the levels, colour profile and transparency that its file had."""
    return getattr(image, KEPT, None) or Decoded(image, plain=image.mode == "I")


@contextlib.contextmanager
def undecoded(source: Any, name: str) -> Iterator[Image.Image]:
    """An image of which only the header has been read. An error within the block names it."""
    name = str(source) if isinstance(source, str | Path) else name
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, np.ndarray) or is_tensor(source):
            yield _from_array(source)
        elif isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                yield open_file(file)
        else:
            is_file = isinstance(source, bytes) or hasattr(source, "read")
            require(is_file, f"expected a path, bytes, a PIL image, an array or a tensor, not {type(source).__name__}")
            yield open_file(io.BytesIO(source) if isinstance(source, bytes) else source)
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise NHLoraError(f"cannot read {name} ({first_line(error)})") from error


def _from_array(array: Any) -> Image.Image:
    if is_tensor(array):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    shape = list(array.shape)
    require(array.size, "it has no pixels")
    if array.ndim != 2:
        first, last = (array.ndim == 3 and shape[axis] in CHANNELS for axis in (0, -1))
        require(first or last, f"its shape is {shape}; give [H, W], [H, W, C] or [C, H, W], with 1, 3 or 4 channels")
        require(first != last, f"its shape, {shape}, may have the channels first or last; give a PIL image")
        array = np.moveaxis(array, 0, -1) if first else array
        array = array[..., 0] if array.shape[-1] == 1 else array
    require(array.dtype.kind in "buif", f"it holds {array.dtype}, not pixels")
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        require(array.ndim == 2, "uint16 is read only as grey levels; give colours as uint8, or as floats from 0 to 1")
        return Image.fromarray(array.astype(np.uint16))
    low, high = float(array.min()), float(array.max())
    found = f"its {array.dtype} values run from {low:.4g} to {high:.4g}"
    if array.dtype.kind in "bf":
        require(
            low >= -OVERSHOOT and high <= 1 + OVERSHOOT,
            f"{found}; give floats from 0 to 1 or integers from 0 to 255, and do not normalise them",
        )
        array = (array.astype(np.float32).clip(0, 1) * 255).round()
    else:
        require(low >= 0 and high <= 255, f"{found}; give integers from 0 to 255, or deeper grey levels as uint16")
    return Image.fromarray(array.astype(np.uint8))


def pixel_digests(read: Callable[[int], Image.Image], count: int, skip_unreadable: bool) -> dict[int, bytes]:
    """Decode everything once, and give each readable image's digest by position.

    Args:
        read: Opens the image at a position.
        count: How many there are.
        skip_unreadable: Log each of the others. Otherwise an error names the first few.
    """

    def attempt(position: int) -> bytes | NHLoraError:
        try:
            return pixel_digest(read(position))
        except NHLoraError as error:
            return error

    outcomes = list(in_threads(attempt, range(count)))
    report_unreadable([str(outcome) for outcome in outcomes if isinstance(outcome, NHLoraError)], skip_unreadable)
    return {position: outcome for position, outcome in enumerate(outcomes) if isinstance(outcome, bytes)}


def image_key(digest: bytes) -> int:
    """The 64 bits of an image's digest by which an adapter knows it."""
    return int.from_bytes(hashlib.sha256(digest).digest()[:8], "little", signed=True)


def label_key(name: str) -> int:
    """Likewise for a class's name. Unlike a row of the head, it outlives its class."""
    return zlib.crc32(name.encode(errors="replace")) >> 1


def decode_all(images: Iterable[tuple[str, Source]]) -> Iterator[NHLoraError | None]:
    """For each named image, why it cannot be read."""

    def attempt(image: tuple[str, Source]) -> NHLoraError | None:
        try:
            open_image(image[1], image[0], least_side=1)
        except NHLoraError as error:
            return error
        return None

    return in_threads(attempt, images)


def report_unreadable(problems: list[str], skip_unreadable: bool) -> None:
    """Log each, or else refuse with the first few."""
    more = f"; and {len(problems) - MAX_NAMED:,} more" if len(problems) > MAX_NAMED else ""
    require(
        skip_unreadable or not problems,
        f"{'; '.join(problems[:MAX_NAMED])}{more}. Repair or remove them, or pass --skip_unreadable, which names each",
    )
    for problem in problems:
        logger.warning("skipped: %s", problem)


def pixel_digest(image: Image.Image) -> bytes:
    """Stored runs are ordered by the digest of 8 bits, so that comes first. The rest covers what those bits lose."""
    decoded = kept(image)
    parts = [to_rgb(Decoded(image), {"bit_depth": 16}).tobytes()]
    if is_deep(image):
        parts.append(np.asarray(image, np.uint16).tobytes())
    elif decoded.low_bytes is not None:
        parts.append(decoded.low_bytes.tobytes())
    elif decoded.image.has_transparency_data:
        shown = to_rgb(decoded, {"decoding": DECODING}).tobytes()
        parts += [shown] if shown != parts[0] else []
    return b"".join(hashlib.sha256(part).digest() for part in parts)
