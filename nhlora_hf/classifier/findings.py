"""What is said about the data before training: its classes, and the signs of a mistake in them."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import shortlist

MAX_CLASSES_SHOWN = 100
MAX_PAIRS_SHOWN = 5
logger = logging.getLogger(__name__)


def findings(examples: Examples, known: Collection[str], unlabeled: bool) -> dict[str, Any]:
    """The split, the number of images, and each class with its count and whether it is new.

    Args:
        examples: A round's images.
        known: The classes that were learnt before it.
        unlabeled: Whether its labels go unread.
    """
    counts, known = Counter(examples.labels), set(known)
    classes = {name: {"images": counts[name], "new": name not in known} for name in examples.classes}
    return {"split": examples.split, "images": len(examples), "classes": {} if unlabeled else classes}


def announce(found: dict[str, Any], task: str | None = None) -> None:
    """Log findings, with a line for each class.

    Args:
        found: From `findings`.
        task: What to call a task of a stream, whose classes then share one line.
    """
    classes, split = found["classes"], f" of split {found['split']}" if found["split"] else ""
    new = sum(entry["new"] for entry in classes.values())
    count = "1 class" if len(classes) == 1 else f"{len(classes)} classes"
    heading = f"{found['images']} images{split}, " + (f"in {count}, {new} new" if classes else "without labels")
    lines = [f"{name}: {entry['images']} ({'new' if entry['new'] else 'known'})" for name, entry in classes.items()]
    if task:
        logger.info("%s: %s: %s", task, heading, shortlist(lines))
        return
    logger.info("found %s", heading)
    for line in lines[:MAX_CLASSES_SHOWN]:
        logger.info("  %s", line)
    if rest := [entry["images"] for entry in classes.values()][MAX_CLASSES_SHOWN:]:
        logger.info("  and %d more classes, of %d to %d images", len(rest), min(rest), max(rest))


def announce_precision(precision: str) -> None:
    """Log the precision that a round learns in.

    Args:
        precision: From `round_precision`.
    """
    logger.info("precision: %s", precision)


def warn_of_near_names(names: Iterable[str], known: Collection[str]) -> None:
    """Warn of a new class whose name differs from another's only in case, spaces or the dashes between words.

    Args:
        names: The classes of the data.
        known: The classes of the adapter.
    """
    first, pairs, known = {_plain(name): name for name in known}, [], set(known)
    for name in names:
        if name not in known and (other := first.setdefault(_plain(name), name)) != name:
            pairs.append(f"{name!r} and {other!r}")
    if pairs:
        logger.warning(
            "these names are nearly the same, but count as different classes: %s. If they are one, spell them alike",
            shortlist(pairs, MAX_PAIRS_SHOWN),
        )


def _plain(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold()
    return "".join(re.sub(r"(?<=\w)-(?=\w)|_", " ", name).split())


def warn_of_shared_images(parts: Iterable[Examples]) -> None:
    """Warn of images that have the same pixels and different classes.

    Args:
        parts: Labelled examples.
    """
    copies: dict[bytes, dict[str, tuple[Examples, int]]] = defaultdict(dict)
    for part in parts:
        for index, (digest, label) in enumerate(zip(part.digests(), part.labels, strict=True)):
            copies[digest].setdefault(label, (part, index))
    shared = [list(places.values())[:2] for places in copies.values() if len(places) > 1]
    if pairs := [" = ".join(part.name(index) for part, index in places) for places in shared]:
        logger.warning("the same image is in more than one class: %s", shortlist(pairs, MAX_PAIRS_SHOWN))
