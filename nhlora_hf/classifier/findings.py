"""What is said about the data before training: its classes and their sizes."""

import logging
from collections import Counter
from collections.abc import Collection
from typing import Any

from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import shortlist
from nhlora_hf.text import counted

MAX_CLASSES_SHOWN = 100
logger = logging.getLogger(__name__)


def findings(examples: Examples, known: Collection[str], unlabeled: bool) -> dict[str, Any]:
    """The split, the number of images, and each class with its count and whether it is new.

    Args:
        examples: A round's images.
        known: The classes that were learnt before it.
        unlabeled: Whether its labels go unread.
    """
    counts, known = Counter(examples.labels), set(known)
    if examples.annotations:
        given = examples.annotated()
        counts = Counter(dict(zip(given.names, (given.values > 0).sum(axis=0).tolist(), strict=True)))
    classes = {name: {"images": counts[name], "new": name not in known} for name in examples.label_names}
    return {"split": examples.split, "images": len(examples), "classes": {} if unlabeled else classes}


def announce(found: dict[str, Any], task: str | None = None) -> None:
    """Log findings, with a line for each class.

    Args:
        found: From `findings`.
        task: What to call a task of a stream, whose classes then share one line.
    """
    classes, split = found["classes"], f" of split {found['split']}" if found["split"] else ""
    new = sum(entry["new"] for entry in classes.values())
    count = counted(len(classes), "class", "classes")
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


def announce_sorting(counts: dict[str, int]) -> None:
    """Log how many images are new, known and relabelled.

    Args:
        counts: Those of a `Delivery`.
    """
    if counts:
        logger.info("images: %d new, %d known, %d relabelled", counts["new"], counts["known"], counts["relabelled"])
    if counts.get("repeated"):
        logger.info("%d more repeat another image of the data, and count once", counts["repeated"])
    if counts.get("removed"):
        logger.warning(
            "left out %d images that were forgotten, relabelled, replaced or retired; --force learns them again",
            counts["removed"],
        )


def announce_precision(precision: str) -> None:
    """Log the precision that a round learns in.

    Args:
        precision: From `round_precision`.
    """
    logger.info("precision: %s", precision)
