"""How many bits of a 16-bit file a camera uses. One figure serves all images, and is stored with the preprocessing."""

import copy
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import open_image, undecoded
from nhlora_hf.errors import require
from nhlora_hf.handler import is_deep, is_plain

COMMON_DEPTHS = (8, 10, 12, 14, 16)
DARK = 64  # of 255: colour files that all stay below it use 14 bits at most
logger = logging.getLogger(__name__)


def stored_bit_depth(processor: Any) -> int | None:
    """The depth at which a processor reads deep images, if it has one.

    Args:
        processor: An image processor. Its `bit_depth` is saved with its other attributes.
    """
    depth = getattr(processor, "bit_depth", None)
    _check(depth)
    return depth


def _check(depth: object) -> None:
    require(depth is None or depth in range(8, 17), f"bit_depth must be between 8 and 16, not {depth!r:.20}")


def bits_used(processor: Any, image: Image.Image) -> int:
    """The least common depth that holds an image's brightest level, or 0 if no bit depth would apply to it."""
    if not is_deep(image) or (is_plain(image) and stored_bit_depth(processor) is None):
        return 0
    return _common(int(np.asarray(image).max()).bit_length())


def most_bits_used(processor: Any, parts: Iterable[Examples]) -> int:
    """The greatest `bits_used` of any image. Of an 8-bit file, only the header is read.

    Args:
        processor: The preprocessing that will read them.
        parts: Examples that are known to be readable.
    """
    bits, colour_peaks = 0, []
    for part in parts:
        for index in range(len(part)):
            with undecoded(part.source(index), "an image") as image:
                if is_deep(image):
                    bits = max(bits, bits_used(processor, open_image(image)))
                elif any(";16" in str(tile.args) for tile in getattr(image, "tile", [])):
                    colour_peaks.append(np.asarray(image.convert("RGB")).max())
    if colour_peaks and max(colour_peaks) < DARK:
        logger.warning(
            "the 16-bit colour images use only their low bits, and Pillow reads only the top 8, so they are nearly "
            "black; rescale them to 8 bits"
        )
    return bits


def with_bit_depth(processor: Any, parts: Iterable[Examples], given: int | None, first_round: bool) -> Any:
    """The processor to learn a round with: the one that was passed, or a copy that has a bit depth.

    Args:
        processor: The preprocessing so far.
        parts: The round's images.
        given: The depth that the user chose. Brighter levels are then clipped, with a warning.
        first_round: Whether the images may decide. Later rounds must be read as the earlier ones were.
    """
    _check(given)
    stored, used = stored_bit_depth(processor), most_bits_used(processor, parts)
    require(
        not (stored and given) or stored == given,
        f"this adapter reads 16-bit files at bit_depth {stored}, and keeps that; rescale the new files to it",
    )
    require(
        given or not stored or used <= _common(stored),
        f"these images use {used} bits, and this adapter reads 16-bit files at bit_depth {stored}; rescale them, or "
        f"pass --bit_depth {stored} to clip what is brighter",
    )
    if not stored and (given or (first_round and used)):
        processor = copy.deepcopy(processor)
        processor.bit_depth = given or used
        if not given and used < 16:
            logger.warning(
                "no level of the 16- or 32-bit images exceeds %d, so they are read as %d-bit, now and whenever the "
                "adapter is used; pass --bit_depth if the camera gives more",
                2**used - 1,
                used,
            )
    warn_of_misfit(processor, used)
    return processor


def warn_of_misfit(processor: Any, used: int, slack: int = 0) -> None:
    """Say so if deep images will be clipped, or come out dark.

    Args:
        processor: The preprocessing that will read them.
        used: Their `most_bits_used`.
        slack: How many bits they may leave unused, since a few images can all be dark by chance.
    """
    stored = stored_bit_depth(processor)
    depth = _common(stored or 16)
    if used > depth:
        logger.warning("some images use %d bits, and are clipped at bit_depth %d; rescale them", used, stored)
    elif 0 < used < depth - slack:
        logger.warning(
            "the 16- or 32-bit images use only %d bits, and may be too dark at bit_depth %d; rescale them%s",
            used,
            stored or 16,
            "" if stored else f", or learn with bit_depth {used}",
        )


def _common(depth: int) -> int:
    return next(bits for bits in COMMON_DEPTHS if depth <= bits)
