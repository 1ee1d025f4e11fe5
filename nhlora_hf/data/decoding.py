"""How an adapter decodes images, above all how many bits of a 16-bit file its camera uses.

One bit depth serves all images, so that their brightness stays comparable. These settings are stored with the
preprocessing, so that a new release changes no old answer.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import is_deep, kept, open_image, undecoded
from nhlora_hf.errors import require, shortlist
from nhlora_hf.handler import DARK_BITS, DECODING, Decoded, is_deep_colour, misfit

logger = logging.getLogger(__name__)

COMMON_DEPTHS = (8, 10, 12, 14, 16)
MISFITS = ("clipped", "dark")

DECODING_KEYS = ("bit_depth", "decoding", "reduce_jpegs", "refuse_levels")


def stored_bit_depth(processor: Any) -> int | None:
    """The depth at which a processor reads deep images, if it has one.

    Args:
        processor: An image processor. Its `bit_depth` is saved with its other attributes.
    """
    depth = getattr(processor, "bit_depth", None)
    _check(depth)
    return depth


def decoding_config(processor: Any) -> dict[str, Any]:
    """The attributes of a processor that say how images are decoded, in the form that `handler` takes.

    Args:
        processor: An image processor.
    """
    decoding, refused = getattr(processor, "decoding", None), getattr(processor, "refuse_levels", None)
    require(decoding in (None, DECODING), f"decoding {decoding!r:.20} is unknown to this version; upgrade nhlora-hf")
    require(refused is None or isinstance(refused, list), f"refuse_levels must be a list, not {refused!r:.20}")
    return {"bit_depth": stored_bit_depth(processor), "decoding": decoding, "refuse_levels": refused}


def _check(depth: object) -> None:
    require(depth is None or depth in range(8, 17), f"bit_depth must be between 8 and 16, not {depth!r:.20}")


def bits_used(processor: Any, image: Image.Image) -> int:
    """The least common depth that holds an image's brightest level, or 0 if no bit depth would apply to it."""
    decoded = kept(image)
    return _bits(decoded.histogram()) if decoded.is_deep(decoding_config(processor)) else 0


def most_bits_used(processor: Any, parts: Iterable[Examples]) -> int:
    """The greatest `bits_used` of any image.

    Args:
        processor: The preprocessing that will read them.
        parts: Examples that are known to be readable.
    """
    config = decoding_config(processor)
    return max((_bits(own.histogram()) for _, own in _deep_images(parts) if own.is_deep(config)), default=0)


def _deep_images(parts: Iterable[Examples]) -> Iterator[tuple[str, Decoded]]:
    """Each image of more than 8 bits, with its label. Of any other file, only the header is read."""
    for part in parts:
        for index, label in enumerate(part.labels):
            with undecoded(part.source(index), "an image") as image:
                deep = is_deep(image) or is_deep_colour(image) or kept(image).low_bytes is not None
                decoded = kept(open_image(image)) if deep else None
            if decoded is not None:
                yield label, decoded


def with_bit_depth(processor: Any, parts: Iterable[Examples], given: int | None) -> Any:
    """The processor to learn a round with. The first round that meets a deep image stores the depth in a copy.

    Args:
        processor: The preprocessing so far.
        parts: The round's images.
        given: The depth that the user chose. It also allows images that are clipped or dark at that depth.
    """
    _check(given)
    stored = stored_bit_depth(processor)
    require(
        not (stored and given) or stored == given,
        f"this adapter reads 16-bit files at bit_depth {stored}, and keeps that; rescale the new files to it",
    )
    by_class, misfits = _survey(decoding_config(processor) | {"bit_depth": stored or given}, parts)
    used = max(by_class.values(), default=0)
    if not (used or given):
        return processor
    depth = stored or given or used
    if not given:
        _require_one_depth(by_class, depth)
    if not (stored or given) and used < 16:
        logger.warning(
            "no level of the 16- or 32-bit images exceeds %d, so they are read as %d-bit, now and whenever the "
            "adapter is used; pass --bit_depth if the camera gives more",
            2**used - 1,
            used,
        )
    refused = getattr(processor, "refuse_levels", None if stored else MISFITS)
    processor = copy.deepcopy(processor)
    processor.bit_depth = depth
    if refused is not None:
        processor.refuse_levels = [kind for kind in refused if (depth, kind) not in misfits]
    return processor


def require_bit_depth(processor: Any, examples: Examples) -> None:
    """Refuse to learn images that a processor of the user's own would leave dark, for lack of a `bit_depth`.

    Args:
        processor: The preprocessing that will read them.
        examples: A task's images. All are read only if the first of some class is deep.
    """
    if stored_bit_depth(processor) is None and any(_deep_images([examples.of_classes(examples.classes, 1)])):
        used = max(_survey(decoding_config(processor), [examples])[0].values(), default=16)
        require(
            used == 16,
            f"the 16- or 32-bit images use only {used} bits, and would be too dark; set `bit_depth = {used}` on the "
            "image processor, or 16 if they really are that dark",
        )


def _survey(config: dict[str, Any], parts: Iterable[Examples]) -> tuple[dict[str, int], set[tuple[int, str | None]]]:
    """The bits that each class uses, and each way in which some image misfits each depth that may be chosen."""
    depths = [config["bit_depth"]] if config["bit_depth"] else COMMON_DEPTHS
    by_class, misfits, truncated = defaultdict[str, int](int), set[tuple[int, str | None]](), 0
    for label, decoded in _deep_images(parts):
        if decoded.is_deep(config):
            histogram = decoded.histogram()
            by_class[label] = max(by_class[label], _bits(histogram))
            misfits.update((depth, misfit(histogram, depth)) for depth in depths)
        elif decoded.low_bytes is not None:
            truncated = max(truncated, _bits(decoded.histogram()))
    require(
        truncated in (0, 16),
        f"the 16-bit colour images use only {truncated} bits, and this adapter was trained to read the top 8; rescale "
        "them to 8 bits, or learn a new adapter",
    )
    return by_class, misfits


def _require_one_depth(by_class: dict[str, int], depth: int) -> None:
    used = max(by_class.values())
    effect = "clip what is brighter" if used > depth else "learn them as dark as they are"
    require(
        used == _common(depth),
        f"these images use {used} bits, and this adapter reads 16-bit files at bit_depth {depth}; rescale them, or "
        f"pass --bit_depth {depth} to {effect}",
    )
    dark = sorted(label for label, bits in by_class.items() if bits <= depth - DARK_BITS)
    require(
        not dark,
        f"the images of {shortlist(dark)} would be nearly black at the {depth} bits that the others use; rescale them "
        f"if they are from another camera, or pass --bit_depth {depth} to learn them as dark as they are",
    )


def warn_of_misfit(processor: Any, used: int, slack: int = 0) -> None:
    """Say so if a set of deep images as a whole seems to be from another camera, though none had to be refused.

    Args:
        processor: The preprocessing that will read them.
        used: Their `most_bits_used`.
        slack: How many bits they may leave unused, since a few images can all be dark by chance.
    """
    stored = stored_bit_depth(processor)
    depth = _common(stored or 16)
    if used > depth and not hasattr(processor, "refuse_levels"):
        logger.warning("some images use %d bits, and are clipped at bit_depth %d; rescale them", used, stored)
    elif 0 < used < depth - slack:
        logger.warning(
            "the 16- or 32-bit images use only %d bits, and may be too dark at bit_depth %d; rescale them%s",
            used,
            stored or 16,
            "" if stored else f", or learn with bit_depth {used}",
        )


def _bits(histogram: np.ndarray) -> int:
    return _common(int(np.flatnonzero(histogram).max(initial=0)).bit_length())


def _common(depth: int) -> int:
    return next(bits for bits in COMMON_DEPTHS if depth <= bits)


def round_decoding(
    processor: Any,
    parts: Iterable[Examples],
    bit_depth: int | None,
    first_round: bool,
    begun: Mapping[str, Any] | None = None,
) -> Any:
    """The processor to learn a round with. The one that was passed is not changed.

    Args:
        processor: The preprocessing so far.
        parts: The round's images.
        bit_depth: The one that the user chose, if any.
        first_round: Whether nothing was learnt before, so that the current decoding can be adopted.
        begun: The preprocessing in the record of the run that is resumed. The run keeps its decoding.
    """
    processor = copy.deepcopy(processor)
    if begun:
        vars(processor).update({key: begun[key] for key in DECODING_KEYS if key in begun})
        if bit_depth is not None:
            processor.bit_depth = bit_depth  # the trainer refuses one that differs from the record
        return processor
    if first_round:
        vars(processor).update(decoding=DECODING, reduce_jpegs=True, refuse_levels=list(MISFITS))
    return with_bit_depth(processor, parts, bit_depth)


def shared_decoding(processors: Mapping[str, Any]) -> Any:
    """The processor of a combination, from those of its adapters, which agree in all but `DECODING_KEYS`.

    Args:
        processors: Each adapter's, by its location.
    """
    configs = {location: decoding_config(processor) for location, processor in processors.items()}
    deep = {location: config for location, config in configs.items() if config["bit_depth"]}
    depths = {config["bit_depth"] for config in deep.values()}
    stated = shortlist([f"{config['bit_depth']} in {location}" for location, config in deep.items()])
    require(len(depths) < 2, f"the adapters differ in their preprocessing: bit_depth is {stated}; teach one again")
    require(
        len({config["decoding"] for config in deep.values()}) < 2,
        f"{shortlist(deep)} were begun by versions that decode 16-bit files differently; teach the classes of one to "
        "the other, with `nhlora learn --adapter`",
    )
    # An adapter that has learnt deep images depends most on its decoding. Among the others, the newest wins.
    chosen = max(deep or configs, key=lambda location: configs[location]["decoding"] or 0)
    processor = copy.deepcopy(processors[chosen])
    if deep:
        lists = [config["refuse_levels"] for config in deep.values() if config["refuse_levels"] is not None]
        # Version 0.1.0 read deep images of later rounds at 16 bits without a record. They must not be clipped unseen.
        unrecorded = any(not own["bit_depth"] and own["refuse_levels"] is None for own in configs.values())
        if lists:
            processor.refuse_levels = [kind for kind in MISFITS if all(kind in own for own in lists)]
        elif unrecorded:
            processor.refuse_levels = ["clipped"]
    return processor
