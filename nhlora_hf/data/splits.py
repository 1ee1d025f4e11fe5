"""The names of splits, which are those of `datasets`, and the options under which data is read."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from nhlora_hf.errors import NHLoraError

USUAL = {"train": "train", "test": "test", "val": "validation", "valid": "validation", "validation": "validation"}
SPLITS = USUAL | {"training": "train", "dev": "validation", "testing": "test", "eval": "test", "evaluation": "test"}
EVERYDAY_WORDS = {"valid", "dev", "training", "evaluation"}  # names of splits that are also likely names of classes
STORAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "jpegimages"}
STORAGE_WORDS |= {"data", "dataset", "set", "files", "upload", "batch"}
Read = TypeVar("Read")
logger = logging.getLogger(__name__)


class NoLabelsError(NHLoraError):
    """A whole split has no labels, as a competition's test split has none."""


@dataclass(frozen=True)
class LoadOptions:
    """What the user has said about their data. `load_examples` describes the fields."""

    image_column: str | None = None
    label_column: str | None = None
    skip_unreadable: bool = False
    unlabeled: bool = False
    first_round: bool = True
    scored_as: Collection[str] | None = None
    task_column: str | None = None
    format: str | None = None
    known: Collection[str] = ()
    max_images: int | None = None  # more image files than this are refused before any is decoded
    multi_label: bool = False

    @property
    def known_classes(self) -> frozenset[str]:
        """The classes of the adapter that the data is for."""
        return frozenset([*self.known, *(self.scored_as or ())])


def words(name: str) -> list[str]:
    """The words of a name in lower case, without digits: `trainLabels_2` gives `train` and `labels`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(name: str) -> str | None:
    """The split that a name mentions. A usual word beats a rare one, so `dev/train-0.parquet` is `train`."""
    return next((names[word] for names in (USUAL, SPLITS) for word in words(name) if word in names), None)


def only_split_in(name: str) -> str | None:
    """The split that a name mentions, unless it mentions several, as `train_test_split` does."""
    return split_in(name) if len({USUAL[word] for word in words(name) if word in USUAL}) < 2 else None


def is_storage(name: str) -> bool:
    """Whether a name says only that images are kept there, as `train_images` does and `test_tube` does not."""
    own = set(words(name)) - {"part"}
    return bool(own) and all(word in SPLITS or word in STORAGE_WORDS for word in own)


def splits_among(names: Collection[str]) -> dict[str, str]:
    """The split of each of some sibling folders that is named as one: `test`, `test_set`, `seg_test` by `seg_train`."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := split_in(name):
            rest = () if is_storage(name) else [word for word in words(name) if word not in {*SPLITS, *STORAGE_WORDS}]
            groups[tuple(rest)][name] = split
    found = groups.pop((), {})
    for group in groups.values():
        if "train" in group.values() and len(set(group.values())) > 1:
            found |= group
    # `valid` beside `forged` is a class.
    is_class = len(found) == 1 and next(iter(found)).lower() in EVERYDAY_WORDS and not all(map(is_storage, names))
    return {} if is_class else found


def matching_splits(wanted: Iterable[str], present: Collection[str]) -> list[str]:
    """The splits that are wanted, best first and under their own names: `valid` answers for `validation`.

    Args:
        wanted: Split names in order of preference.
        present: The names that the data has.
    """
    found = []
    for name in wanted:
        found += [name] if name in present else []
        found += [own for own in present if SPLITS.get(own.lower(), own) == SPLITS.get(name.lower(), name)]
    return list(dict.fromkeys(found))


def first_labelled(names: Iterable[str], read: Callable[[str], Read]) -> Read | None:
    """The first split that has labels, with a warning for each that has none.

    Args:
        names: The splits to try.
        read: Reads one, or raises `NoLabelsError`.
    """
    for name in names:
        try:
            return read(name)
        except NoLabelsError:
            logger.warning("passed over the split %r, which has no labels", name)
    return None
