"""Classify images with an exported NH-LoRA model, on onnxruntime, numpy and Pillow alone.

    python handler.py photo.jpg more-photos/ --top_k 3

`EndpointHandler` is what Hugging Face's Inference Endpoints call. `nhlora export` writes this very file beside the
model, and nhlora-hf itself decodes images and answers requests with it, so it imports nothing of that package.
"""

import argparse
import base64
import contextlib
import functools
import hashlib
import io
import json
import math
import os
import struct
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it once, when it is imported
with contextlib.suppress(ImportError):  # only HEIC files need it
    from pillow_heif import register_heif_opener

    register_heif_opener()

MODEL_NAME = "model.onnx"
CLASSES_NAME = "classes.json"
PROCESSOR_NAME = "preprocessor_config.json"
MANIFEST_NAME = "manifest.json"
HANDLER_NAME = "handler.py"
REQUIREMENTS_NAME = "requirements.txt"
EXPORT_FILES = (MODEL_NAME, CLASSES_NAME, PROCESSOR_NAME, MANIFEST_NAME, HANDLER_NAME, REQUIREMENTS_NAME)
MIXED = "its files are from different exports, or were edited; copy all the files of one export"
MAX_PIXELS = 80_000_000
# Only these are ever decoded: some of Pillow's other decoders start programs. TGA has no signature, so it is last.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
INSTALL_HEIC = "install pillow-heif, which is the extra nhlora-hf[heic]"
SEVERAL_PICTURES = "it holds several pages or frames; save each as a file, or in Python pass a copy() of each"
DECODING = 2  # in preprocessor_config.json. Without it, a model keeps the decoding that it was trained with
JPEG_MARGIN = 1.5  # a JPEG is never decoded at less than this many times the model's side
MAX_TIFF_PAGES = 64  # that are searched for a second picture
BAND_PIXELS = 2**18  # converted at a time, which bounds the memory of temporary arrays
NEARLY_WHITE = 240  # of 255
DARK_BITS = 4  # an image that leaves this many bits unused is nearly black
HOT_PIXELS = 0.01  # the share of an image that may be clipped
# By EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow keeps the high byte of 16-bit colours. Decoding them again in the opposite byte order gives the low byte.
LOW_BYTE_MODES = {
    f"{mode};16{order}": f"{mode};16{opposite}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, opposite in [("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L")]
} | {"LA;16B": "RGBA"}
# What Pillow and the HEIC decoder raise for a damaged file.
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, TypeError, struct.error)
UNKNOWN_DEFECT = "unknown defect"
FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}
Box = tuple[int, int, int, int]


class TooLargeError(ValueError):
    """An image past the limit on pixels."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class Decoded:
    """An upright image with all that its file says. `to_rgb` turns it into what a given model is shown."""

    image: Image.Image  # in its own mode, with its transparency and colour profile
    low_bytes: Image.Image | None = None  # of 16-bit colours
    plain: bool = False  # it came as 32-bit integers, which imply no range
    white_is_zero: bool = False

    def is_deep(self, config: Mapping[str, Any]) -> bool:
        """Whether a model with this preprocessing reads it at its `bit_depth`."""
        if self.plain and not config.get("bit_depth") and np.asarray(self.image).max() < 2**8:
            return False  # which is how `datasets` stores an array of 8-bit levels
        return is_deep_grey(self.image) or (self.low_bytes is not None and as_viewer(config))

    def bands(self) -> Iterator[Box]:
        """Boxes of whole rows that cover the image."""
        width, height = self.image.size
        rows = max(BAND_PIXELS // width, 1)
        return ((0, top, width, min(top + rows, height)) for top in range(0, height, rows))

    def levels(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The 16-bit levels [rows, width, 1 or 3] of part of a deep image, and its 8-bit alpha [rows, width]."""
        stored = np.atleast_3d(np.asarray(self.image.crop(box))).astype(np.uint16)
        levels = stored[..., :3]
        if self.low_bytes is not None:
            levels = levels * 256 + np.asarray(self.low_bytes.crop(box))[..., :3]
        alpha = stored[..., 3] if stored.shape[2] == 4 else np.full(stored.shape[:2], 255)
        if (transparent := self.image.info.get("transparency")) is not None:
            alpha = np.where((levels == transparent).all(axis=2), 0, alpha)
        return levels, alpha.astype(np.uint8)

    def histogram(self) -> np.ndarray:
        """How often each level occurs in the visible part of a deep image."""
        counts = np.zeros(2**16, np.int64)
        for levels, alpha in map(self.levels, self.bands()):
            counts += np.bincount((levels if alpha.all() else levels[alpha > 0]).ravel(), minlength=2**16)
        return counts


def as_viewer(config: Mapping[str, Any]) -> bool:
    """Whether a model was trained with colour profiles, 16-bit colour and all forms of transparency applied."""
    decoding = config.get("decoding")
    _require(decoding in (None, DECODING), f"{PROCESSOR_NAME} asks for a newer decoding; upgrade nhlora-hf")
    return decoding == DECODING


def is_deep_grey(image: Image.Image) -> bool:
    """Whether an image holds grey levels of more than 8 bits."""
    return image.mode.startswith("I")


def is_heic(content: bytes) -> bool:
    """From a file's first 12 bytes."""
    return content[4:8] == b"ftyp" and content[8:12] in HEIC_BRANDS


def open_file(file: IO[bytes], heic: bool = True) -> Image.Image:
    """Read the header of a file in one of `FORMATS`, whatever its name says."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN and (heic or name != "HEIF")]
    try:
        return Image.open(file, formats=formats)
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        file.seek(0)
        if "HEIF" not in formats and is_heic(file.read(12)):
            advice = INSTALL_HEIC if heic else "send a JPEG, or start the server with --heic"
            raise ValueError(f"it is a HEIC file; {advice}") from error
        raise ValueError("not an image in a format we can read") from error


def read_pixels(image: Image.Image, least_side: int | None = None, max_pixels: int = MAX_PIXELS) -> Decoded:
    """Decode an image, and turn it upright.

    Args:
        image: Opened, and perhaps not yet decoded.
        least_side: A JPEG may be decoded at a half, a quarter or an eighth, if both sides stay this long.
        max_pixels: A larger image is refused before it is decoded.
    """
    pending = getattr(image, "tile", None)
    _require(not pending or image.format in (*FORMATS, "MPO"), f"{image.format} files are not read; save it as PNG")
    _select_picture(image, max_pixels)
    _require(image.width and image.height, "it has no pixels")
    _require(image.mode != "F", "floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if least_side and image.format in ("JPEG", "MPO"):
        image.draft(None, (least_side, least_side))
    tags, low_bytes = getattr(image, "tag_v2", {}), None
    plain = image.mode == "I" and image.format != "PPM"
    white_is_zero = is_deep_grey(image) and tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if is_deep_colour(image):
        image, low_bytes = _both_bytes(image)
    else:
        image = _upright(image)
    if image.mode == "I":
        extremes = np.array(image.getextrema())
        _require(0 <= extremes[0] <= extremes[1] < 2**16, "pixels beyond 16 bits; save it with 8 or 16")
    if image.mode in ("RGBA", "LA"):
        *colours, alpha = np.array(image.getextrema())
        _require(alpha.any() or not np.ptp(colours, axis=1).any(), "it is wholly transparent; save it without alpha")
    return Decoded(image, low_bytes, plain, white_is_zero)


def _select_picture(image: Any, max_pixels: int) -> None:
    """Refuse a file that is too large or has several pictures. A phone's previews and depth maps do not count."""
    chosen = image.tell() > 0 or (image.format in ("GIF", "TIFF") and not image.tile)  # by the caller
    if not chosen and image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False):
        _require(image.format == "TIFF", SEVERAL_PICTURES)
        _select_page(image)
    if image.width * image.height > max_pixels:
        raise TooLargeError(f"over the limit of {max_pixels:,} pixels")


def _select_page(image: Any) -> None:
    """Move to a TIFF's one full-size page. The others may be thumbnails, masks and the levels of a pyramid."""
    sizes = {}
    for page in range(MAX_TIFF_PAGES):
        try:
            with contextlib.suppress(SyntaxError, TypeError):  # Pillow has read the page's tags, but has no mode for it
                image.seek(page)
        except EOFError:
            break
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:  # neither a reduced copy nor a mask
            sizes[page] = [image.tag_v2.get(tag, 1) for tag in (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength)]
    image.seek(0)
    first, *others = sizes or [0]
    for page in others:
        (width, height), (small_width, small_height) = sizes[first], sizes[page]
        same_shape = abs(small_width * height - small_height * width) <= max(width, height)
        _require(same_shape and 2 * small_width <= width + 1, SEVERAL_PICTURES)
    image.seek(first)


def is_deep_colour(image: Any) -> bool:
    """Whether an image that is not yet decoded has 16 bits in each of several channels."""
    if not getattr(image, "tile", None) or len(image.getbands()) == 1:
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    args = image.tile[0].args
    return (image.format == "PNG" and ";16" in args) or (image.format == "PPM" and args[-1] == 2**16 - 1)


def _both_bytes(image: Any) -> tuple[Image.Image, Image.Image | None]:
    """The high and the low bytes of 16-bit colours. `image` stays undecoded, so that it can be read again."""
    first = image.tile[0]
    mode = first.args if isinstance(first.args, str) else first.args[0]
    planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    advice = "save it as a 16-bit PNG"
    _require(not (planar and first.codec_name == "raw"), f"its 16-bit colours are in separate planes; {advice}")

    def reopened() -> Any:
        again = open_file(image.fp)
        again.seek(image.tell())
        return again

    _require(image.fp, "its file is closed")
    high = _upright(reopened())
    if planar or mode not in LOW_BYTE_MODES:
        peak = np.max(high.convert("RGB").getextrema())
        _require(peak >= 2 ** (8 - DARK_BITS), f"only the top 8 of its 16 bits can be read, and are black; {advice}")
        return high, None
    low, swapped = reopened(), LOW_BYTE_MODES[mode]
    low.tile = [tile._replace(args=swapped if tile.args == mode else (swapped, *tile.args[1:])) for tile in low.tile]
    low = _upright(low)
    return high, low.getchannel("G").convert("RGB") if mode == "LA;16B" else low


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes all the tags back, and fails on any odd value among them."""
    image.load()  # which turns a TIFF, and drops its tag
    with contextlib.suppress(SyntaxError, struct.error, ValueError):  # tags that no viewer could read
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return image.transpose(TURNS[orientation])
    return image


def to_rgb(decoded: Decoded, config: Mapping[str, Any]) -> Image.Image:
    """8-bit sRGB without transparency, as a model was trained to see it.

    Args:
        decoded: From `read_pixels`.
        config: The contents of the model's preprocessor_config.json.
    """
    image, viewer, deep = decoded.image, as_viewer(config), decoded.is_deep(config)
    profile = image.info.get("icc_profile") if viewer else None
    transform = _to_srgb(profile, _colour_space(image, profile)) if isinstance(profile, bytes) else None
    transparent = image.has_transparency_data and (viewer or not is_deep_grey(image))
    if not (deep or transform or transparent):
        return image if image.mode == "RGB" else image.convert("RGB")

    def eight_bits(box: Box) -> Image.Image:
        if not deep:
            return image.crop(box).convert("RGBA") if transparent else image.crop(box)
        levels, alpha = decoded.levels(box)
        white = 2 ** (config.get("bit_depth") or 16) - 1
        scaled = (levels / (white / 255)).round().clip(0, 255).astype(np.uint8)
        scaled = 255 - scaled if decoded.white_is_zero and viewer else scaled
        return Image.fromarray(np.dstack([scaled, alpha])).convert("RGBA")

    ground = "black" if viewer and transparent and _is_white(map(eight_bits, decoded.bands())) else "white"
    shown = Image.new("RGB", image.size)
    for box in decoded.bands():
        band = eight_bits(box)
        colours = transform.apply(band.convert(transform.input_mode)) if transform else band.convert("RGB")
        if transparent:
            colours.putalpha(band.getchannel("A"))
            colours = Image.alpha_composite(Image.new("RGBA", band.size, ground), colours)
        shown.paste(colours.convert("RGB"), box)
    return shown


def _is_white(bands: Iterator[Image.Image]) -> bool:
    """Whether what is visible of an RGBA image would vanish on white."""
    opacity = lightness = 0
    for band in bands:
        red, green, blue, alpha = map(np.asarray, band.split())
        opacity += int(alpha.sum())
        lightness += int((np.minimum(np.minimum(red, green), blue) * alpha.astype(np.uint16)).sum())
    return lightness > NEARLY_WHITE * opacity


def _is_grey(image: Image.Image) -> bool:
    red, green, blue = (channel.tobytes() for channel in image.split()[:3])
    return red == green == blue


def _colour_space(image: Image.Image, profile: bytes) -> str:
    """The mode in which a profile applies. Pillow opens some grey files as RGB, and a caller may have converted one."""
    if profile[16:20] == b"GRAY" and Image.getmodebands(image.mode) >= 3:
        return "L" if _is_grey(image) else "RGB"
    return "CMYK" if image.mode == "CMYK" else "L" if Image.getmodebase(image.mode) == "L" else "RGB"


@functools.lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, and for a damaged or unfitting one, which viewers ignore too."""
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE  # the fast path is coarse in dark greys
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def misfit(histogram: np.ndarray, bit_depth: int) -> str | None:
    """Whether a deep image would be `clipped` or `dark` at a bit depth."""
    if histogram[2**bit_depth :].sum() > HOT_PIXELS * histogram.sum():
        return "clipped"
    dark = bit_depth > 8 and histogram[1:].any() and not histogram[2 ** (bit_depth - DARK_BITS) :].any()
    return "dark" if dark else None


def require_fitting_levels(decoded: Decoded, config: Mapping[str, Any]) -> None:
    """Refuse a deep image that would be clipped or nearly black, unless the model has learnt such images."""
    if config.get("refuse_levels") and decoded.is_deep(config):
        histogram, depth = decoded.histogram(), config.get("bit_depth") or 16
        if (problem := misfit(histogram, depth)) in config["refuse_levels"]:
            raise ValueError(
                f"its levels reach {np.flatnonzero(histogram)[-1]:,}, so it would be "
                f"{'nearly black' if problem == 'dark' else problem} at this model's bit_depth of {depth}; rescale it "
                f"to {depth} or 8 bits, or learn a round with such images"
            )


def least_jpeg_side(config: Mapping[str, Any]) -> int | None:
    """For `read_pixels`, from the contents of preprocessor_config.json. None where JPEGs are decoded whole."""
    if not (config.get("reduce_jpegs") and config.get("do_resize")):
        return None
    return math.ceil(JPEG_MARGIN * max(side for side in dict(config["size"]).values() if side))


@contextlib.contextmanager
def _opened(image: bytes | Image.Image, max_pixels: int, heic: bool) -> Iterator[Image.Image]:
    """Whatever is wrong with an image, here or within the block, becomes a `ValueError`."""
    try:
        yield open_file(io.BytesIO(image), heic) if isinstance(image, bytes) else image
    except (Image.DecompressionBombError, TooLargeError) as error:
        raise TooLargeError(f"the image is over the limit of {max_pixels:,} pixels") from error
    except DAMAGE as error:
        raise ValueError(f"cannot read the image ({error})") from error


def image_size(content: bytes, max_pixels: int, heic: bool) -> tuple[int, int]:
    """The width and height, from a file's header."""
    with _opened(content, max_pixels, heic) as image:
        _select_picture(image, max_pixels)
        return image.size


def decode(source: bytes | Image.Image, config: Mapping[str, Any], max_pixels: int, heic: bool) -> Image.Image:
    """From a file's bytes or a PIL image to the RGB image that a model with this preprocessing is shown."""
    with _opened(source, max_pixels, heic) as image:
        decoded = read_pixels(image, None if image is source else least_jpeg_side(config), max_pixels)
        require_fitting_levels(decoded, config)
        return to_rgb(decoded, config)


def require_not_thin(shortest_edge: int | None, image: Image.Image, max_pixels: int) -> None:
    """Resized by its shorter side, a strip one pixel wide would become enormous."""
    if shortest_edge and shortest_edge**2 * max(image.size) / min(image.size) > max_pixels:
        raise TooLargeError(f"the image is so thin that it would be resized to over {max_pixels:,} pixels")


def pixel_values(config: Mapping[str, Any], image: Image.Image) -> np.ndarray:
    """[3, height, width]: what the image processor that `config` describes makes of an RGB image."""
    size = config["size"]
    if short := size.get("shortest_edge"):
        long = int(short * max(image.size) / min(image.size))
        image = image.resize((short, long) if image.width <= image.height else (long, short), config["resample"])
    else:
        image = image.resize((size["width"], size["height"]), config["resample"])
    if config.get("do_center_crop"):
        width, height = config["crop_size"]["width"], config["crop_size"]["height"]
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    levels = np.arange(256)[:, None].repeat(3, axis=1)  # each level's value is worked out once, and then looked up
    values = (levels * (config["rescale_factor"] if config.get("do_rescale") else 1.0)).astype(np.float32)
    if config.get("do_normalize"):
        values = (values - np.float32(config["image_mean"])) / np.float32(config["image_std"])
    return np.stack(
        [np.asarray(band.point(own.tolist(), "F")) for band, own in zip(image.split(), values.T, strict=True)]
    )


class Scored(NamedTuple):
    """What the model makes of one image."""

    logits: np.ndarray
    rejected: bool  # at the model's own rate
    novelty: float = math.nan  # NaN if the model has none
    anomaly: float = math.nan  # likewise

    @classmethod
    def each(cls, outputs: Mapping[str, np.ndarray]) -> list["Scored"]:
        """From a batch's outputs by name."""
        figures = [outputs[name].tolist() for name in cls._fields[1:] if name in outputs]
        return list(map(cls, outputs["logits"], *figures))


class Model(ABC):
    """A classifier in any runtime. Several threads may use it at once.

    Attributes:
        classes: The names, in the order of the logits.
        config: The contents of preprocessor_config.json. A multi-label model adds `label_thresholds`, and one that
            knows what good images look like adds `normal_class`.
    """

    classes: list[str]
    config: dict[str, Any]

    def prepare(self, image: Image.Image) -> np.ndarray:
        """[3, height, width], from an RGB image."""
        _require(not self.config.get("needs_processor"), "this export needs its image processor; serve the adapter")
        return pixel_values(self.config, image)

    def pixels(self, image: bytes | Image.Image, max_pixels: int = MAX_PIXELS, heic: bool = True) -> np.ndarray:
        """[3, height, width], from a file's bytes or a PIL image."""
        shown = decode(image, self.config, max_pixels, heic)
        require_not_thin(dict(self.config.get("size") or {}).get("shortest_edge"), shown, max_pixels)
        return self.prepare(shown)

    @abstractmethod
    def score(self, pixels: np.ndarray) -> list[Scored]:
        """For each image of a batch [B, 3, height, width]."""


@dataclass(frozen=True)
class Parameters:
    """Those of Hugging Face's image-classification task, rejection, and the classes that can occur."""

    top_k: int = 5
    function_to_apply: str | None = None
    reject: bool = False
    reject_rate: float | None = None
    only: Sequence[str] | None = None

    @classmethod
    def read(cls, given: object) -> "Parameters":
        """From JSON, in which null stands for the default, or from the text of a query."""
        if not isinstance(given, dict):
            raise ValueError("parameters must be an object")
        names = cls.__dataclass_fields__
        _require(given.keys() <= names.keys(), f"unknown parameter; choose from {', '.join(names)}")
        own = cls(**parsed(given))
        _require(type(own.top_k) is int and own.top_k >= 1, "top_k must be at least 1, and a whole number")
        _require(own.function_to_apply in (None, *FUNCTIONS), "function_to_apply: softmax, sigmoid or none")
        _require(own.reject in (True, False), "reject must be true or false")
        rate = own.reject_rate
        is_rate = rate is None or (isinstance(rate, int | float) and not isinstance(rate, bool) and 0 <= rate < 1)
        _require(is_rate, "reject_rate is a fraction below 1, such as 0.05")
        is_names = isinstance(own.only, list | tuple) and own.only and all(isinstance(name, str) for name in own.only)
        _require(own.only is None or is_names, "only must be a list of one or more class names")
        return own

    def rows(self, model: Model) -> np.ndarray:
        """The numbers of the classes that may be answered."""
        if self.only is None:
            return np.arange(len(model.classes))
        wanted = {unicodedata.normalize("NFC", name) for name in self.only}
        unknown = wanted.difference(model.classes)
        _require(not unknown, f"only names a class that the model does not know: {min(unknown, default='')!r:.60}")
        return np.flatnonzero([name in wanted for name in model.classes])

    def rejects(self, model: Model, scored: Scored) -> bool:
        """Whether the image is to get no label. A model with a normal class always says so of an unknown defect."""
        normal = model.config.get("normal_class")
        if self.reject_rate is None:
            return scored.rejected and (self.reject or normal is not None)
        is_novel = scored.novelty > 1 - self.reject_rate
        if normal is None:
            _require(not math.isnan(scored.novelty), "reject_rate needs novelty, and this model has none")
            return is_novel
        return scored.anomaly > 1 - self.reject_rate and (is_novel or model.classes[scored.logits.argmax()] == normal)

    def answer(self, model: Model, scored: Scored) -> dict[str, Any]:
        """A line of `predict --json`, with the `top_k` likeliest classes as `top`."""
        rows, thresholds = self.rows(model), model.config.get("label_thresholds")
        logits = scored.logits[rows].astype(np.float64)
        scores = FUNCTIONS[self.function_to_apply or ("sigmoid" if thresholds else "softmax")](logits)
        order = np.argsort(-logits, kind="stable")

        def entries(places: np.ndarray) -> list[dict[str, Any]]:
            return [{"label": model.classes[rows[place]], "score": float(scores[place])} for place in places]

        top = entries(order[: self.top_k])
        line = {"label": None if self.rejects(model, scored) else top[0]["label"], "score": top[0]["score"]}
        line["novelty"] = None if math.isnan(scored.novelty) else scored.novelty
        if not math.isnan(scored.anomaly):
            line["anomaly"] = scored.anomaly
        if thresholds:
            applies = FUNCTIONS["sigmoid"](logits) >= np.take(thresholds, rows)
            line["labels"] = entries(order[applies[order]])
            line |= line["labels"][0] if line["labels"] else {"label": None}
        return line | {"top": top}

    def reply(self, model: Model, scored: Scored) -> list[dict[str, Any]]:
        """As Hugging Face's task has it: the likeliest classes, or nothing for an image that is rejected."""
        line = self.answer(model, scored)
        if "labels" in line:
            others = [entry | {"applies": False} for entry in line["top"] if entry not in line["labels"]]
            return [entry | {"applies": True} for entry in line["labels"]] + others
        if "anomaly" in line:
            top = [{"label": UNKNOWN_DEFECT, "score": line["anomaly"]}] if line["label"] is None else line["top"]
            return [entry | {"anomaly": line["anomaly"]} for entry in top]
        return [] if line["label"] is None else line["top"]


def parsed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, with numbers and truth values that came as text converted."""

    def value(name: str, text: str) -> Any:
        if name == "only":
            return [text]
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(text)
        return {"true": True, "false": False, "": True}.get(text.lower(), text)

    return {
        name: value(name, own) if isinstance(own, str) else own for name, own in parameters.items() if own is not None
    }


def request_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """Those under `parameters`, and those beside `inputs`. `options` addresses Hugging Face's gateway, not a model."""
    _require(isinstance(request.get("parameters") or {}, dict), "parameters must be an object")
    inside = parsed(request.get("parameters") or {})
    beside = parsed({name: own for name, own in request.items() if name not in ("inputs", "parameters", "options")})
    _require(inside | beside == beside | inside, "a parameter has two values; give it once, under parameters")
    return inside | beside


def from_base64(text: object) -> bytes:
    """A request's `inputs`, which are never taken for a path or a URL."""
    problem = "inputs must be one image file in base64; paths and URLs are not opened"
    if not isinstance(text, str):
        raise ValueError(problem)
    try:
        encoded = text.partition(",")[2] if text.startswith("data:") else text
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise ValueError(problem) from error


def _require_unclipped(image: Image.Image, bit_depth: int | None) -> None:
    """Inference Endpoints convert an upload to RGB before we see it, which makes every level above 255 white."""
    if image.mode == "RGB" and image.format is None:
        white = image.histogram()[255] / (image.width * image.height)
        _require(
            white <= (HOT_PIXELS if (bit_depth or 8) > 8 else 0.999) or not _is_grey(image),
            "the image looks like a 16-bit file that was clipped when it was converted to RGB; send the file itself, "
            'as {"inputs": BASE64}',
        )


def export_id(model: bytes, classes: list[str], config: Mapping[str, Any]) -> str:
    """A digest of the three files that decide the answers. It ignores how the JSON is laid out."""
    described = json.dumps([classes, {key: own for key, own in config.items() if key != "export_id"}], sort_keys=True)
    return hashlib.sha256(hashlib.sha256(model).digest() + described.encode()).hexdigest()


def read_export(folder: Path) -> tuple[bytes, list[str], dict[str, Any]]:
    """An export's model, classes and preprocessing. Files of different exports are a `ValueError`."""
    model = (folder / MODEL_NAME).read_bytes()
    classes, config = (json.loads((folder / name).read_bytes()) for name in (CLASSES_NAME, PROCESSOR_NAME))
    _require(isinstance(classes, list) and isinstance(config, dict), f"{CLASSES_NAME} or {PROCESSOR_NAME} is damaged")
    if "export_id" in config:  # version 0.1.0 wrote none
        _require(config["export_id"] == export_id(model, classes, config), MIXED)
    return model, classes, config


def read_manifest(folder: Path) -> dict[str, Any]:
    """Check that an export's files belong together, and give its manifest: empty for an export of version 0.1.0."""
    own_id, path = read_export(folder)[2].get("export_id"), folder / MANIFEST_NAME
    manifest = json.loads(path.read_bytes()) if path.exists() else {}
    _require(isinstance(manifest, dict) and manifest.get("export_id") == own_id, MIXED)
    return manifest


def onnx_session(model: bytes, threads: int, providers: tuple[str, ...] = ("CUDA", "CPU")) -> Any:
    """An ONNX Runtime session. With 0 `threads`, it takes all cores."""
    import onnxruntime  # here, as decoding alone does not need it

    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # in case it was imported before this module
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the decoding
    available = [name for name in onnxruntime.get_available_providers() if name.startswith(providers)]
    return onnxruntime.InferenceSession(model, options, available)


def allowed_threads() -> int:
    """As `OMP_NUM_THREADS` has it, or 0 for no limit."""
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0)


class EndpointHandler(Model):
    """An exported folder. Several threads may call it at once.

    Args:
        path: The folder. By default the one that holds this file.
    """

    def __init__(self, path: str | Path = "") -> None:
        model, self.classes, self.config = read_export(Path(path or Path(__file__).parent))
        self.session = onnx_session(model, allowed_threads())
        shapes = {output.name: output.shape for output in self.session.get_outputs()}
        _require(shapes["logits"][1] == len(self.classes), MIXED)
        needs_id = "has_export_id" in self.session.get_modelmeta().custom_metadata_map
        _require("export_id" in self.config or not needs_id, MIXED)
        self._outputs = [name for name in Scored._fields if name in shapes]

    def score(self, pixels: np.ndarray) -> list[Scored]:
        outputs = self.session.run(self._outputs, {"pixel_values": pixels})
        return Scored.each(dict(zip(self._outputs, outputs, strict=True)))

    def __call__(self, data: dict[str, Any]) -> list[dict[str, Any]]:
        """The likeliest classes as `label` and `score`, or an empty list for an image that is rejected.

        Args:
            data: `inputs`, which is a PIL image, a file's bytes or those in base64; and optional `parameters`.
        """
        parameters, image = Parameters.read(request_parameters(data)), data.get("inputs")
        pixels = self.pixels(image if isinstance(image, bytes | Image.Image) else from_base64(image))
        if isinstance(image, Image.Image):
            _require_unclipped(image, self.config.get("bit_depth"))
        return parameters.reply(self, self.score(pixels[None])[0])


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    suffixes = {".heic", ".heif"} | {end for end, name in Image.registered_extensions().items() if name in FORMATS}
    found = (file for file in path.rglob("*") if file.suffix.lower() in suffixes)
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def main(argv: list[str] | None = None) -> int:
    """Print a line of JSON for each image, as `nhlora predict --json` does. An unreadable one makes the status 1."""
    parser = argparse.ArgumentParser(description="Label images with the exported model beside this file.")
    parser.add_argument("paths", nargs="+", type=Path, help="images, or folders of them")
    parser.add_argument("--top_k", type=int, default=1, help="how many classes to give for each image")
    parser.add_argument("--reject", action="store_true", help="give no label to an image unlike every class")
    parser.add_argument("--reject_rate", type=float, help="reject, so that this share of known images goes too")
    parser.add_argument("--only", nargs="+", metavar="CLASS", help="answer only with these classes")
    options = vars(parser.parse_args(argv))
    files = [file for path in options.pop("paths") for file in _files(path)]
    try:
        _require(files, "no images were found")
        parameters = Parameters.read(options)
    except ValueError as error:
        parser.error(str(error))
    try:
        handler = EndpointHandler()
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load the export: {error}\n")
    status = 0
    for file in files:
        try:
            (scored,) = handler.score(handler.pixels(file.read_bytes())[None])
            line = {"path": str(file)} | parameters.answer(handler, scored)
        except (OSError, ValueError) as error:
            print(f"{str(file)!r}: {error}", file=sys.stderr)
            status = 1
            continue
        print(json.dumps({key: own for key, own in line.items() if key != "top" or parameters.top_k > 1}), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
