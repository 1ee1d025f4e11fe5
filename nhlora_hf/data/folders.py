"""Folders of images as people keep them: one subfolder a class, with or without split folders or a wrapper above."""

import logging

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import UNLABELED, Examples
from nhlora_hf.data.splits import SPLITS, USUAL, NoLabelsError, Reading, split_in, words
from nhlora_hf.data.tree import File, Folder, warn_of_sidecars
from nhlora_hf.errors import require, shortlist

CONTAINERS = {"image", "images", "img", "imgs", "photos", "pictures", "data", "dataset", "set", "files", "upload"}
STRAY_SHARE = 0.1  # of a wrapper's images may lie outside its classes
logger = logging.getLogger(__name__)


def is_container(name: str) -> bool:
    """Whether a name says only that images are kept there, as `train_images` does and `test_tube` does not."""
    return bool(words(name)) and all(word in SPLITS or word in CONTAINERS for word in words(name))


def container_split(name: str) -> str | None:
    """The split that a container's name mentions."""
    return split_in(name) if is_container(name) else None


def split_folders(root: Folder) -> dict[str | None, Folder]:
    """The folder of each split, or `root` under None. Splits are folders so named, of which some hold class folders."""
    named = [folder for folder in root.image_folders if folder.name.lower() in SPLITS or _has_twin(folder, root)]
    nested = [folder for folder in named if folder.image_folders]
    others = [folder.name for folder in root.image_folders if folder not in named]
    # Among classes, one folder called `training` or `dev` is likelier a class than a split.
    if not nested or (others and len(nested) == 1 and nested[0].name.lower() not in USUAL):
        return {None: root}
    require(
        not others,
        f"{nested[0].path} looks like a split, but {shortlist(others)} beside it like classes; move those into a "
        "split, or if it is a class, move its images out of their subfolders",
    )
    splits: dict[str | None, Folder] = {split_in(folder.name): folder for folder in named}
    require(len(splits) == len(named), f"{root.path} has two folders for one split; merge or rename them")
    return splits


def _has_twin(folder: Folder, root: Folder) -> bool:
    """Whether it is one of a pair such as `seg_train` and `seg_test`, of which the first holds class folders."""

    def rest(each: Folder) -> list[str]:
        return [word for word in words(each.name) if word not in SPLITS and word not in CONTAINERS]

    if not split_in(folder.name):
        return False
    twins = {
        split_in(each.name): each for each in root.image_folders if split_in(each.name) and rest(each) == rest(folder)
    }
    return len(twins) > 1 and "train" in twins and bool(twins["train"].image_folders)


def inside_wrapper(root: Folder) -> Folder | None:
    """The first folder with several subfolders of images, if only lone folders lead from `root` down to it."""
    inner = root
    while len(inner.image_folders) == 1:
        inner = inner.image_folders[0]
    wrapped = sum(len(folder.images) for folder in inner.image_folders)
    return inner if inner is not root and wrapped and wrapped >= (1 - STRAY_SHARE) * len(root.images) else None


def class_roots(root: Folder, reading: Reading) -> dict[str | None, Folder]:
    """For each split, the folder whose subfolders are its classes.

    Args:
        root: The data's folder.
        reading: Says whether a lone folder of subfolders is a wrapper or a class.
    """
    lone = root.image_folders[0] if len(root.image_folders) == 1 else None
    if lone and reading.may_wrap(class_name(lone.name)) and None in split_folders(root) and inside_wrapper(root):
        return class_roots(lone, reading)
    splits = split_folders(root)
    # A lone folder is a class if another split has it among several, as where only cats are tested.
    classes = {inner.name for each in splits.values() if len(each.image_folders) > 1 for inner in each.image_folders}
    for split, folder in splits.items():
        inner, name = inside_wrapper(folder), next((each.name for each in folder.image_folders), "")
        if inner and name not in classes and reading.may_wrap(class_name(name)):
            splits[split] = inner
    return splits


def read_class_folders(folder: Folder, outside: list[File], skip_unreadable: bool) -> Examples:
    """The images of each subfolder, at any depth, under its name.

    Args:
        folder: One of `class_roots`.
        outside: The data's files that belong to no split, which are to be mentioned.
        skip_unreadable: Leave out the files that cannot be decoded, instead of refusing them.
    """
    if not folder.image_folders:
        kinds = shortlist(sorted({file.suffix for file in folder.all_files if file.is_sidecar}), 5)
        raise NoLabelsError(
            f"no images in class folders under {folder.path}{f' (its {kinds} files are no images)' * bool(kinds)}; put "
            "each class's images in a subfolder named after it, or add a sheet with the columns file and label"
        )
    warn_of_sidecars([*outside, *folder.all_files])
    if empty := [str(inner.path) for inner in folder.folders if not inner.images]:
        logger.warning("skipped %s (an empty class)", shortlist(empty))
    if loose := [str(file.path) for file in [*outside, *folder.files] if not file.is_sidecar]:
        logger.warning("skipped %s (outside any class folder)", shortlist(loose))
    _warn_of_other_readings(folder)
    files = [file for inner in folder.image_folders for file in inner.images]
    labels = [inner.name for inner in folder.image_folders for _ in inner.images]
    return Examples.of_files(files, labels, skip_unreadable)


def _warn_of_other_readings(folder: Folder) -> None:
    classes = folder.image_folders
    if len(classes) == 1 and classes[0].image_folders:
        inner = inside_wrapper(folder) or classes[0]
        logger.warning(
            "read all of %s as one class, %r. To read %s as the classes or splits instead, give the folder %s",
            classes[0].path,
            classes[0].name,
            shortlist([each.name for each in inner.image_folders], 5),
            inner.path,
        )
        return
    named = [each for each in classes if container_split(each.name)]
    if doubtful := [each for each in named if each.image_folders or len(named) == len(classes)]:
        logger.warning(
            "read %s as classes. If they are splits, call them train and test, and put class folders or a label sheet "
            "in them",
            shortlist([str(each.path) for each in doubtful], 5),
        )


def read_unlabeled(folder: Folder, skip_unreadable: bool) -> Examples:
    """Every image, at any depth."""
    warn_of_sidecars(folder.all_files)
    require(folder.images, f"no images under {folder.path}")
    return Examples.of_files(folder.images, [UNLABELED] * len(folder.images), skip_unreadable)
