"""Folders as people keep them give the examples of a clean one, in the same order."""

import shutil
import unicodedata

import pytest

from nhlora_hf import NHLoraError, class_incremental
from nhlora_hf.data.sources import load_examples, load_splits
from tests.support import tiny

CLASSES = ["cats [old] (2)", "test_tube", "train", "고양이"]


def read(root, skip=False):
    examples = load_examples(root, ["train"], None, None, skip)
    return [(label, examples.image(index).tobytes()) for index, label in enumerate(examples.labels)]


def upper_case_extensions(root):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_name(f"IMG [{9 - int(path.stem)}].PNG"))


def nested_subfolders(root):
    for path in [root / "test_tube/1.png", root / "고양이/2.png"]:
        (path.parent / "2024/test").mkdir(parents=True)
        path.rename(path.parent / "2024/test" / path.name)


def system_files(root):
    for name in [".DS_Store", "Thumbs.db", "train/Thumbs.db", "train/._0.png", "__MACOSX/train/._0.png", ".git/x"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"\0\5\26\7")


def decomposed_names(root):
    (root / "고양이").rename(root / unicodedata.normalize("NFD", "고양이"))


def an_empty_class(root):
    (root / "nothing yet").mkdir()


def split_folders(root):
    shutil.move(root.rename(root.with_name("moved")), root / "Train")
    tiny.write_folder(root / "Test", CLASSES[:2], 1, "test")


def a_link_back_up(root):
    (root / "test_tube/again").symlink_to(root / "test_tube")


@pytest.fixture
def root(tmp_path):
    return tiny.write_folder(tmp_path / "my photos [1]", CLASSES, 3)


@pytest.mark.parametrize(
    "habit",
    [
        upper_case_extensions,
        nested_subfolders,
        system_files,
        decomposed_names,
        an_empty_class,
        split_folders,
        a_link_back_up,
    ],
)
def test_a_habit_changes_nothing(root, habit):
    clean = read(root)
    assert [label for label, _ in clean] == [name for name in CLASSES for _ in range(3)]
    habit(root)
    assert read(root) == clean


def test_a_test_folder_that_lacks_classes_shifts_no_label(tmp_path):
    tiny.write_folder(tmp_path / "Train", CLASSES, 2)
    tiny.write_folder(tmp_path / "Test", CLASSES[2:], 1, "test")
    (task,) = class_incremental(load_splits(tmp_path), 1, class_order_seed=None)
    assert task.test.labels == CLASSES[2:]
    assert task.test.image(1).tobytes() == tiny.images("고양이", 1, "test")[0].tobytes()


def test_every_unreadable_file_is_named_whether_refused_or_skipped(root, caplog):
    clean, whole = read(root), (root / "train/0.png").read_bytes()
    bad = {"cut.png": whole[:200], "empty.jpg": b"", "phone.HEIC": b"\0\0\0\x18ftypheic", "scan.dcm": b"hello"}
    for name, content in bad.items():
        (root / "train" / name).write_bytes(content)
    with pytest.raises(NHLoraError, match="--skip_unreadable") as error:
        read(root)
    assert read(root, skip=True) == clean
    assert all(name in str(error.value) and name in caplog.text for name in bad)


def test_an_empty_class_and_a_loose_file_are_mentioned(root, caplog):
    an_empty_class(root)
    shutil.copy(root / "train/0.png", root / "stray.png")
    read(root)
    assert "nothing yet" in caplog.text and "stray.png" in caplog.text


def test_a_folder_that_may_be_a_split_or_a_class_is_not_guessed(root):
    tiny.write_folder(root / "train", ["steam"], 1)
    with pytest.raises(NHLoraError, match="looks like a split"):
        read(root)


def test_images_with_no_class_folder_get_advice(root):
    with pytest.raises(NHLoraError, match="subfolder named after it"):
        read(root / "train")
