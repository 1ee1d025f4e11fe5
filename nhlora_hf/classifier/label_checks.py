"""What is checked and said about labels before anything is learnt or scored."""

import dataclasses
import logging
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import Examples
from nhlora_hf.defaults import FINDINGS_LOGGER
from nhlora_hf.errors import NHLoraError, require, require_known, shortlist
from nhlora_hf.text import counted

logger = logging.getLogger(FINDINGS_LOGGER)

MAX_CLASSES_SHOWN = 100

MAX_PAIRS_SHOWN = 5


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


def name_mapping(given: object, argument: str) -> dict[str, str]:
    """A user's mapping from one class name to another."""
    if not isinstance(given, Mapping | None):
        raise NHLoraError(f"{argument} must be a dict from one class name to another, such as {{'a': 'b'}}")
    return {class_name(old): class_name(new) for old, new in (given or {}).items()}


def renamed(examples: Examples, rename: Mapping[str, str]) -> Examples:
    """The examples with other labels, in the order that they would have had under those labels."""
    if not rename:
        return examples
    require(all(rename.values()), "rename needs a class name for each label, and one is empty")
    if examples.annotations:
        return dataclasses.replace(examples, annotations=examples.annotations.renamed(rename))
    labels = [rename.get(label, label) for label in examples.labels]
    order = list(dict.fromkeys(rename.get(name, name) for name in examples.order))
    return dataclasses.replace(examples, labels=labels, order=order).canonical(False)


def require_labels_exist(rename: Mapping[str, str], parts: Iterable[Examples]) -> None:
    require_known(rename, [name for part in parts for name in part.label_names], "label to rename")


def near_names(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Maps each new name to another that differs from it only in case, spaces or the dashes between words."""
    first = {_plain(name): name for name in known}
    known = set(known)
    others = {name: first.setdefault(_plain(name), name) for name in names if name not in known}
    return {name: other for name, other in others.items() if other != name}


def _plain(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold()
    return "".join(re.sub(r"(?<=\w)-(?=\w)|_", " ", name).split())


def former_names(log: Iterable[Mapping[str, Any]], known: Collection[str]) -> dict[str, str]:
    """Maps each name that an edit has replaced to the present class that it became."""
    became: dict[str, str] = {}
    for entry in log:
        if edit := entry.get("edit"):
            merge, rename = edit["merge"], edit["rename"]
            moves = rename | {name: rename.get(target, target) for name, target in merge.items()}
            became = {old: moves.get(now, now) for old, now in became.items() if now not in edit["retire"]} | moves
    return {old: now for old, now in became.items() if old not in known and now in known}


def require_clear_names(
    names: Collection[str], known: Collection[str], former: Mapping[str, str], remedy: str | None = None
) -> None:
    """Refuse labels that may be new classes or other names for existing ones.

    Args:
        names: The labels of the data.
        known: The classes of the adapter.
        former: From `former_names`.
        remedy: How to say that they are the same classes, for a command without `--rename`.
    """
    plain_former = {_plain(old): now for old, now in former.items()}
    near = near_names(names, known)
    returned = {
        name: plain_former[_plain(name)] for name in names if name not in known and _plain(name) in plain_former
    }
    if not (meanings := returned | near):
        return
    doubts = [
        f"{name!r} is spelt almost like {other!r}" if name in near else f"{name!r} was renamed or merged into {other!r}"
        for name, other in meanings.items()
    ]
    flags = " ".join(shlex.join(["--rename", *pair]) for pair in meanings.items())
    raise NHLoraError(
        f"{shortlist(doubts, MAX_PAIRS_SHOWN)}. To treat them as the same class, {remedy or f'add {flags}'}. "
        "To treat them as different classes, add --force"
    )


def without_conflicts(parts: Sequence[Examples]) -> list[Examples]:
    """Leave out and name every image whose pixels occur under more than one label."""
    first: dict[bytes, str] = {}
    pairs = (pair for part in parts for pair in zip(part.digests(), part.labels, strict=True))
    conflicts: dict[bytes, dict[str, tuple[Examples, int]]] = {
        digest: {} for digest, label in pairs if first.setdefault(digest, label) != label
    }
    if not conflicts:
        return list(parts)
    for part in parts:
        for index, (digest, label) in enumerate(zip(part.digests(), part.labels, strict=True)):
            conflicts.get(digest, {}).setdefault(label, (part, index))
    named = [" = ".join(part.name(index) for part, index in places.values()) for places in conflicts.values()]
    problem = f"the same image is in more than one class: {shortlist(named, MAX_PAIRS_SHOWN)}"
    return leave_out(parts, conflicts, problem)


def leave_out(parts: Sequence[Examples], digests: Collection[bytes], problem: str) -> list[Examples]:
    """The parts without the images that have these digests. It is refused if a class would lose all of its images."""
    kept = [part.select(i for i, digest in enumerate(part.digests()) if digest not in digests) for part in parts]
    for part, rest in zip(parts, kept, strict=True):
        emptied = [name for name in part.classes if name not in rest.by_class]
        require(not emptied, f"{problem}. No other image of {shortlist(emptied)} is left, so correct the data")
    if count := sum(map(len, parts)) - sum(map(len, kept)):
        logger.warning("left out %d images, because %s", count, problem)
    return kept
