"""From an image to pixel values, through an image processor."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from PIL import Image

from nhlora_hf.data.decoding import bits_used, decoding_config, warn_of_misfit
from nhlora_hf.data.images import NAME, Source, kept, open_image
from nhlora_hf.data.lazy import is_tensor
from nhlora_hf.data.threads import AHEAD, in_threads
from nhlora_hf.defaults import MAX_IMAGE_SIZE
from nhlora_hf.errors import NHLoraError, as_user_error, require
from nhlora_hf.handler import PROCESSOR_NAME as PROCESSOR_NAME
from nhlora_hf.handler import least_jpeg_side, require_fitting_levels, to_rgb

if TYPE_CHECKING:
    from torch import Tensor

DARK_BY_CHANCE = 2  # bits that the images of one call may leave unused without a warning
Pixels = TypeVar("Pixels")


def jpeg_side(processor: Any) -> int | None:
    """The `least_side` with which to open images for a processor."""
    return least_jpeg_side({key: getattr(processor, key, None) for key in ("reduce_jpegs", "do_resize", "size")})


def as_rgb(processor: Any, image: Image.Image) -> Image.Image:
    """An image from `open_image` in the 8-bit sRGB that processors and augmentations expect."""
    return to_rgb(kept(image), decoding_config(processor))


def preprocess(processor: Any, image: Any) -> "Tensor":
    """Pixel values [3, H, W]. One image at a time, since a batch of full-size photos may not fit in memory.

    Args:
        processor: An image processor.
        image: From `open_image`. A tensor is taken for finished pixel values.
    """
    return (
        image if is_tensor(image) else processor([_checked(processor, image)], return_tensors="pt")["pixel_values"][0]
    )


def _checked(processor: Any, image: Image.Image) -> Image.Image:
    """`as_rgb`, of an image whose levels suit the processor's bit depth."""
    with as_user_error(f"cannot read {getattr(image, NAME, 'an image')}", ValueError):
        require_fitting_levels(kept(image), decoding_config(processor))
    return as_rgb(processor, image)


def read_ahead(
    processor: Any,
    prepare: Callable[[Image.Image], Pixels],
    images: Iterable[tuple[str, Source]],
    slack: int = DARK_BY_CHANCE,
    ahead: int = AHEAD,
) -> Iterator[Pixels | NHLoraError]:
    """In order, each named image's pixel values, or why it cannot be read.

    Args:
        processor: Its attributes say how images are decoded.
        prepare: From an RGB image to pixel values.
        images: Each with what an error would call it.
        slack: There is a warning at the end if the images leave more of their bits unused.
        ahead: How many images may be decoded before they are asked for.
    """
    side, most_bits = jpeg_side(processor), 0

    def read(named: tuple[str, Source]) -> tuple[Pixels | NHLoraError, int]:
        try:
            image = open_image(named[1], named[0], side)
            return prepare(_checked(processor, image)), bits_used(processor, image)
        except NHLoraError as error:
            return error, 0

    # The caller may close or refill an image in memory as soon as we ask for the next.
    for pixels, bits in in_threads(read, images, ahead, lambda named: isinstance(named[1], str | bytes | Path)):
        most_bits = max(most_bits, bits)
        yield pixels
    warn_of_misfit(processor, most_bits, slack)


def require_rgb(backbone: Any) -> None:
    """Refuse a backbone that does not take three channels."""
    channels = backbone.config.num_channels
    require(
        channels == 3,
        f"{backbone.name_or_path} has num_channels {channels}; choose a base model for RGB, which also reads grey",
    )


def require_one_size(processor: Any) -> None:
    shapes = {preprocess(processor, Image.new("RGB", size)).shape for size in [(8, 12), (12, 8), (8, 8)]}
    require(len(shapes) == 1, "the image processor must give every image one size; set its height and width")


def require_image_size(fields: dict[str, Any], owner: str) -> None:
    """Refuse preprocessing whose images are past the limit.

    Args:
        fields: The contents of a preprocessor_config.json.
        owner: Whose they are, for the message.
    """
    sizes = [fields.get(key) for key in ("size", "crop_size", "pad_size")]
    sides = [side for size in sizes for side in (size.values() if isinstance(size, dict) else [size])]
    require(
        all(side is None or (isinstance(side, int) and 0 < side <= MAX_IMAGE_SIZE) for side in sides),
        f"{owner} declares an image size outside 1 to {MAX_IMAGE_SIZE}",
    )
