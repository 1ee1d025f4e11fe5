"""Folders of images as people keep them: one subfolder a class, with or without split folders above."""

import logging
from collections.abc import Iterator
from pathlib import Path

import datasets

from nhlora_hf.data.examples import DECODED_ONCE, UNLABELED, class_name
from nhlora_hf.data.images import open_image, pixel_digests
from nhlora_hf.errors import require, shortlist

SPLITS = {"train": "train", "test": "test", "val": "validation", "valid": "validation", "validation": "validation"}
SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir"}
logger = logging.getLogger(__name__)


def entries(folder: Path) -> list[Path]:
    """A folder's contents without what operating systems leave there."""
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in SYSTEM_FILES)


def files_under(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:  # a link may lead back up
        for entry in entries(path):
            yield from files_under(entry, (*above, path.resolve()))


def split_folders(root: Path) -> dict[str, Path]:
    """A folder named like a split is one when it holds class folders, and a class when it holds only images."""
    folders = [entry for entry in entries(root) if entry.is_dir()]
    splits = [f for f in folders if f.name.lower() in SPLITS and any(entry.is_dir() for entry in entries(f))]
    if not splits:
        return {"train": root}
    others = [f.name for f in folders if f not in splits and (f.name.lower() not in SPLITS or any(files_under(f)))]
    require(
        not others,
        f"{splits[0]} looks like a split, but {shortlist(others)} beside it like classes; move those into a split, "
        "or if it is a class, move its images out of their subfolders",
    )
    named = {SPLITS[folder.name.lower()]: folder for folder in splits}
    require(len(named) == len(splits), f"{root} has two folders for one split; merge or rename them")
    _warn_of_loose_files(root)
    return named


def read_class_folders(root: Path, skip_unreadable: bool) -> datasets.Dataset:
    paths: list[str] = []
    labels: list[str] = []
    for folder in (entry for entry in entries(root) if entry.is_dir()):
        files = list(files_under(folder))
        if not files:
            logger.warning("skipped %s (an empty class)", folder)
        paths += map(str, files)
        labels += [class_name(folder.name)] * len(files)
    require(paths, f"no images in class folders under {root}; put each class's images in a subfolder named after it")
    _warn_of_loose_files(root)
    return _read_files(root, paths, labels, skip_unreadable)


def read_unlabeled(root: Path, skip_unreadable: bool) -> datasets.Dataset:
    """Every file, at any depth."""
    paths = list(map(str, files_under(root)))
    return _read_files(root, paths, [UNLABELED] * len(paths), skip_unreadable)


def _read_files(root: Path, paths: list[str], labels: list[str], skip_unreadable: bool) -> datasets.Dataset:
    digests = pixel_digests(lambda position: open_image(paths[position]), len(paths), skip_unreadable)
    require(digests, f"no readable image under {root}")
    # Ordered by content, so that file names and nesting cannot change a result.
    order = sorted(digests, key=lambda position: (labels[position], digests[position]))
    columns = {"image": [paths[i] for i in order], "label": [labels[i] for i in order]}
    return datasets.Dataset.from_dict(columns, info=datasets.DatasetInfo(description=DECODED_ONCE)).cast_column(
        "image", datasets.Image()
    )


def _warn_of_loose_files(root: Path) -> None:
    if loose := [entry.name for entry in entries(root) if not entry.is_dir()]:
        logger.warning("skipped %s (in %s, outside any class folder)", shortlist(loose), root)
