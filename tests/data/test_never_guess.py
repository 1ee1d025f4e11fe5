"""Data with one reading is read and the rest is counted. Data with two is refused, and each offered command works."""

import json
import logging
import shutil
import tracemalloc
import zipfile
from collections import Counter

import datasets
import numpy as np
import openpyxl
import pytest
from PIL import Image

from nhlora_hf import NHLoraError, by_task_column, class_incremental
from nhlora_hf.data.readers import documents, finder
from nhlora_hf.data.sources import Splits, list_images
from nhlora_hf.data.splits import LoadOptions, NoLabelsError
from tests.data import writers
from tests.data.support import labelled, lines, load, offered, picture, png, write

ANIMALS = ["ant", "bee", "cow"]
EACH = dict.fromkeys(ANIMALS, 2)
LATER = {"first_round": False}


def put(root, pattern, classes=ANIMALS, count=2):
    """Writes images at a pattern of the class `c` and the number `n`. Returns each one's path and class."""
    labels = [label for label in classes for _ in range(count)]
    rows = [(pattern.format(c=label, n=n), label) for n, label in enumerate(labels)]
    for path, _ in rows:
        write(root / path, picture(path))
    return rows


def put_masks(root, pattern, rows):
    for n, (_, label) in enumerate(rows):
        write(root / pattern.format(c=label, n=n), Image.fromarray(np.tri(8, k=n, dtype=np.uint8) * 255))


def counts(data, *arguments, **options):
    return dict(Counter(load(data, *arguments, **options).labels))


def test_the_first_line_names_the_format_and_counts_everything_else(tmp_path, caplog):
    rows = put(tmp_path, "images/{n}.png", count=4)
    cells = [(*row, "test" if n == 0 else "train") for n, row in enumerate(rows[:9])]
    cells += [cells[1], (rows[9][0], "", "train"), ("lost.png", "ant", "train"), ("bad.png", "ant", "train")]
    write(tmp_path / "labels.csv", "Our animals\n" + lines("file,label,split", cells))
    write(tmp_path / "bad.png", b"no image")
    write(tmp_path / "notes.txt", "hello")
    with caplog.at_level(logging.INFO, "nhlora_hf.data.readers"):
        examples = load(tmp_path, skip=True)
    assert (len(examples), examples.format) == (8, "sheet")
    assert examples.left_out == {
        "images of other splits": 1,
        "images that have no row": 2,
        "rows that have no label": 1,
        "repeated rows": 1,
        "title rows": 1,
        "missing files": 1,
        "unreadable images": 1,
        "files that hold neither images nor labels": 1,
    }
    (line,) = (record.getMessage() for record in caplog.records if record.levelno == logging.INFO)
    assert line.startswith("format: sheet (labels.csv); left out images of other splits: 1, images that have no row: 2")


def test_a_format_that_cannot_be_obeyed_is_refused(tmp_path):
    sheet = write(tmp_path / "labels.csv", lines("file,label", put(tmp_path, "{n}.png")))
    for data, name, message in [
        (tmp_path, "cocoa", "did you mean 'coco'"),
        (tmp_path, "coco", "no file .* is in the format coco"),
        (sheet, "coco", "not in the format coco"),
        (sheet, "folders", "is for a folder"),
        (tmp_path, "parquet", "no table of images"),
        (tmp_path, "mvtec", "PRODUCT/train"),
        (labelled(), "sheet", "files on disk"),
    ]:
        with pytest.raises(NHLoraError, match=message):
            load(data, format=name)


def test_one_corrected_label_beside_class_folders_stops_with_both_readings(tmp_path):
    rows = put(tmp_path, "{c}/{n}.png")
    write(tmp_path / "cow/fixes.csv", lines("file,label", [(rows[0][0], "bee"), *rows[1:]]))
    assert offered(tmp_path, "differ on 1 images") == [EACH, {"ant": 1, "bee": 3, "cow": 2}]
    write(tmp_path / "cow/fixes.csv", lines("file,label", rows))
    assert counts(tmp_path) == EACH


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.xls", b"\xd0\xcf", "save it as .xlsx"),
        ("fixes.csv", "file,label\n0.png,caf\xe9\n".encode("cp1252"), "not UTF-8"),
        ("fixes.txt", "0.png bee\n1.png bee\n".encode("utf-16"), "not UTF-8"),
        ("export.xml", "".join(f'<image name="{n}.png"><tag label="bee"/></image>' for n in range(6)), "names images"),
        ("export.json", json.dumps({"a": {"b": [[f"{n}.png", "bee"] for n in range(6)]}}), "names images"),
    ],
)
def test_a_label_file_that_cannot_be_read_is_not_passed_over(tmp_path, name, content, cause):
    put(tmp_path, "{c}/{n}.png")
    write(tmp_path / name, content)
    assert offered(tmp_path, cause) == [EACH]


def test_label_files_that_disagree_are_offered_one_by_one(tmp_path):
    rows = put(tmp_path, "images/{n}.png")
    write(tmp_path / "first.csv", lines("file,label", rows))
    write(tmp_path / "second.json", json.dumps({path: "bee" for path, _ in rows}))
    assert offered(tmp_path, "label files conflict") == [EACH, {"bee": 6}]


def test_a_file_in_two_splits_is_refused(tmp_path):
    rows = put(tmp_path, "images/{n}.png")
    sheet = write(tmp_path / "all.csv", lines("file,label,split", [(*r, "train") for r in rows] + [(*rows[0], "test")]))
    assert offered(sheet, r"overlap.*train \(.*line 2\) and test \(.*line 8\)") == []
    sheet.unlink()
    write(tmp_path / "train.csv", lines("file,label", rows))
    write(tmp_path / "val.txt", " ".join(rows[0]))
    with pytest.raises(NHLoraError, match="splits overlap"):
        load(tmp_path)


def test_copies_of_training_images_are_not_scored(tmp_path):
    put(tmp_path, "train/{c}/{n}.png")
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(NHLoraError, match="copy of a training image"):
        load(tmp_path, "test train", scored_as=ANIMALS)
    put(tmp_path, "test/{c}/new {n}.png", count=1)
    examples = load(tmp_path, "test", scored_as=ANIMALS)
    assert (examples.labels, examples.left_out["copies of training images"]) == (ANIMALS, 6)


def test_lists_of_splits_beside_class_folders_keep_the_test_images_out(tmp_path):
    paths = [path.removesuffix(".png") for path, _ in put(tmp_path / "images", "{c}/{n}.png")]
    write(tmp_path / "meta/train.txt", "\n".join(paths[::2]))
    write(tmp_path / "meta/test.txt", "\n".join(paths[1::2]))
    assert offered(tmp_path, "two ways") == [EACH, dict.fromkeys(ANIMALS, 1)]


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("Usage", "Training", "PublicTest"),
        ("stage", "train", "test"),
        ("is_train", 1, 0),
        ("set", "UNASSIGNED", "TEST"),
    ],
)
def test_a_column_of_splits_is_known_by_its_title_or_its_values(tmp_path, title, train, test):
    cells = [(*row, test if n % 3 == 2 else train) for n, row in enumerate(put(tmp_path, "{n}.png", count=3))]
    write(tmp_path / "labels.csv", lines(f"file,label,{title}", cells))
    assert (counts(tmp_path), counts(tmp_path, "test")) == (EACH, dict.fromkeys(ANIMALS, 1))


@pytest.mark.parametrize(
    ("title", "values", "cause"),
    [
        ("split", ["train", "holdout"], "'holdout'"),
        ("split", [0, 1], "unknown splits"),
        ("is_valid", [0, 1], "may mark"),
    ],
)
def test_rows_of_an_unknown_split_do_not_vanish(tmp_path, title, values, cause):
    cells = [(*row, values[n % 2]) for n, row in enumerate(put(tmp_path, "{n}.png"))]
    assert offered(write(tmp_path / "labels.csv", lines(f"file,label,{title}", cells)), cause) == []


def test_a_list_may_state_splits(tmp_path):
    rows = put(tmp_path, "{n}.png", ["red fox", "ant"], 3)
    write(tmp_path / "all.txt", "\n".join(f"{p} {c} {'train' if n % 3 else 'val'}" for n, (p, c) in enumerate(rows)))
    assert counts(tmp_path) == {"ant": 2, "red fox": 2}


@pytest.mark.parametrize("classes", [["expired", "forged", "valid"], ["bus", "test", "train"]])
def test_a_class_named_as_a_split_stays_a_class_in_a_sheet(tmp_path, classes):
    sheet = write(tmp_path / "labels.csv", lines("file,label", put(tmp_path, "{c}/{n}.png", classes)))
    assert counts(sheet) == counts(tmp_path) == dict.fromkeys(classes, 2)


def test_a_first_row_without_an_extension_is_no_header(tmp_path):
    rows = put(tmp_path, "images/img_{n}.png")
    for text in ("".join(f"{c}, {p[:-4]}\n" for p, c in rows), "".join(f"{p[7:-4]};{c}\n" for p, c in rows)):
        assert counts(write(tmp_path / "labels.csv", text)) == EACH


@pytest.mark.parametrize(
    ("header", "cells", "readings"),
    [
        ("file,photographer", lambda n, c: [f"p{n % 2}"], [{"p0": 3, "p1": 3}]),
        ("file,label,new label", lambda n, c: [c, c if n else "bee"], [EACH, {"ant": 1, "bee": 3, "cow": 2}]),
        ("file,label,kind", lambda n, c: [n // 2, c], [EACH, {"0": 2, "1": 2, "2": 2}]),
        ("file,species,health", lambda n, c: [c, "ab"[n % 2]], [EACH, {"a": 3, "b": 3}]),
        ("file,target,rock", lambda n, c: [int(n < 2), int(n > 1)], [{"target": 2, "rock": 4}, {"0": 4, "1": 2}]),
        ("file,ant,bee", lambda n, c: [int(c == "ant"), int(c == "bee")], [{"ant": 2, "bee": 2}]),
    ],
)
def test_a_doubtful_column_is_not_taken_for_the_labels(tmp_path, header, cells, readings):
    rows = [(path, *cells(n, label)) for n, (path, label) in enumerate(put(tmp_path, "images/{n}.png"))]
    sheet = write(tmp_path / "labels.csv", lines(header, rows))
    assert offered(sheet) == offered(tmp_path) == readings


def test_names_are_preferred_to_numbers_unless_the_numbers_are_known(tmp_path):
    rows = [(path, n // 2, label) for n, (path, label) in enumerate(put(tmp_path, "{n}.png"))]
    sheet = write(tmp_path / "labels.csv", lines("Filename,Label,Species", rows))
    assert (counts(sheet), load(sheet, known=["0"]).classes) == (EACH, ["0", "1", "2"])


def test_a_competitions_test_sheet_may_have_other_columns(tmp_path):
    write(tmp_path / "train.csv", lines("image,target,sex", [(*row, "f") for row in put(tmp_path, "train/{n}.png")]))
    write(tmp_path / "test.csv", lines("image,sex", [(path, "f") for path, _ in put(tmp_path, "test/{n}.png")]))
    assert counts(tmp_path, "test train") == EACH


def test_captions_are_not_taken_for_labels(tmp_path):
    rows = put(tmp_path, "{n}.png", count=7)
    write(tmp_path / "captions.txt", "\n".join(f"{path} photo {n} of a {c}" for n, (path, c) in enumerate(rows)))
    assert [len(reading) for reading in offered(tmp_path, "captions or ids")] == [21]


@pytest.mark.parametrize("cell", ["ant bee", "ant|bee", "ant;wasp", "ant, bee", "['ant', 'bee']", '["ant", "bee"]'])
def test_several_labels_in_a_cell_are_named_as_the_cause(tmp_path, cell):
    rows = put(tmp_path, "{n}.png")
    sheet = write(tmp_path / "labels.csv", writers.csv_text([["file", "labels"], (rows[0][0], cell), *rows[1:]]))
    with pytest.raises(NHLoraError, match=r"line 2 has several labels \(ant, ") as refusal:
        load(sheet)
    assert ("--format sheet" in str(refusal.value)) != cell.startswith("[")
    assert cell.startswith("[") or cell in load(sheet, format="sheet").classes


def test_several_labels_are_named_as_the_cause_in_other_formats(tmp_path):
    put(tmp_path, "{n}.png")
    annotations = [{"image_id": 0, "category_id": number} for number in (1, 2)]
    categories = [{"id": 1, "name": "ant"}, {"id": 2, "name": "bee"}]
    coco = {"images": [{"id": 0, "file_name": "0.png"}], "categories": categories, "annotations": annotations}
    for data in [
        write(tmp_path / "coco.json", json.dumps(coco)),
        write(tmp_path / "_classes.csv", "filename,ant,bee\n0.png,1,1\n"),
        write(tmp_path / "vertex.csv", "gs://b/0.png,ant,bee\n"),
        write(tmp_path / "list.txt", "0.png 3 4\n1.png 5\n"),
        write(tmp_path / "twice.json", '{"0.png": "ant", "0.png": "bee"}'),
        datasets.Dataset.from_dict({"image": [picture("a")], "labels": [[0, 1]]}),
    ]:
        with pytest.raises(NHLoraError, match="several labels"):
            load(data)


def test_a_deeply_nested_label_is_refused(tmp_path):
    put(tmp_path, "{n}.png")
    for depth in (20, 700, 100_000):
        sheet = write(tmp_path / "s.json", f'[{{"file": "1.png", "label": {"[" * depth}"a"{"]" * depth}}}]')
        with pytest.raises(NHLoraError, match=r"nested|recursion"):
            load(sheet)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/{n}.png", "masks/{n}.png"),
        ("images/{c}/{n}.png", "Ground Truth/{c}/{n}.png"),
    ],
)
def test_masks_are_left_out(tmp_path, images, masks):
    put_masks(tmp_path, masks, put(tmp_path, images))
    assert (counts(tmp_path), load(tmp_path).left_out) == (EACH, {"masks": 6})


@pytest.mark.parametrize("classes", [["gloves", "masks"], ["mask", "no_mask"], ["no_label", "torn_label"]])
def test_classes_that_sound_like_masks_or_like_no_class_stay(tmp_path, classes):
    put(tmp_path, "{c}/{n}.png", classes)
    assert load(tmp_path).classes == classes


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unsorted"])
def test_a_folder_of_unlabelled_images_is_no_class(tmp_path, name):
    put(tmp_path, "{c}/{n}.png", [*ANIMALS, name])
    assert (counts(tmp_path), load(tmp_path).left_out) == (EACH, {"images in a folder for unlabelled ones": 2})
    assert len(load(tmp_path, unlabeled=True)) == len(load(tmp_path, format="top-folders")) == 8


@pytest.mark.parametrize("folders", [["images"], ["skin_images_part_1", "skin_images_part_2"], ["batch 1", "batch 2"]])
def test_folders_that_only_store_images_are_no_classes(tmp_path, folders):
    put(tmp_path, "{c}/{n}.png", folders)
    with pytest.raises(NoLabelsError):
        load(tmp_path, **LATER)


def test_classes_in_several_deliveries_are_offered_at_both_levels(tmp_path):
    for day in ("friday", "monday"):
        put(tmp_path, day + "/{c}/{n}.png", count=1)
    assert offered(tmp_path, **LATER) == [{"friday": 3, "monday": 3}, EACH]


def test_years_within_classes_are_no_classes(tmp_path):
    for year in ("2023", "2024"):
        put(tmp_path, "{c}/" + year + "/{n}.png", count=1)
    assert counts(tmp_path) == EACH


def test_a_test_folder_beside_or_inside_classes_is_not_learnt(tmp_path):
    put(tmp_path / "beside", "{c}/{n}.png", [*ANIMALS, "test"])
    assert offered(tmp_path / "beside", "move it away") == [EACH | {"test": 2}]
    put(tmp_path / "inside", "{c}/{n}.png")
    put(tmp_path / "inside", "ant/test/{n}.png", ["ant"])
    assert offered(tmp_path / "inside", "split inside a class")[-1] == EACH | {"ant": 4}


def test_one_mvtec_product_has_good_and_its_defects_as_classes(tmp_path):
    put(tmp_path, "bottle/train/{c}/{n}.png", ["good"])
    put_masks(tmp_path, "bottle/ground_truth/{c}/{n}.png", put(tmp_path, "bottle/test/{c}/{n}.png", ["crack", "good"]))
    assert (counts(tmp_path), counts(tmp_path, "test")) == ({"good": 2}, {"crack": 2, "good": 2})
    assert load(tmp_path / "bottle").format == "mvtec"


@pytest.mark.parametrize("test", ["test", "test/images", "test/unknown"])
def test_a_test_split_without_labels_gives_way_to_validation(tmp_path, test):
    for pattern in ("train/{c}/{n}.png", "val/{c}/{n}.png", test + "/{n}.png"):
        put(tmp_path, pattern)
    assert load(tmp_path, "test validation train", scored_as=ANIMALS).split == "validation"


def test_unlabelled_reading_leaves_out_the_test_rows_of_a_sheet(tmp_path):
    cells = [(*row, "test" if n % 2 else "train") for n, row in enumerate(put(tmp_path, "{n}.png"))]
    write(tmp_path / "labels.csv", lines("file,label,split", cells))
    assert len(load(tmp_path, unlabeled=True)) == 3


def test_a_table_of_images_needs_a_title_and_follows_its_splits(tmp_path):
    columns = {"image": [picture(str(n)) for n in range(4)], "author": [*"abab"], "split": ["train"] * 3 + ["test"]}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "all.parquet")
    assert counts(tmp_path, label_column="author") == {"a": 2, "b": 1}
    datasets.Dataset.from_dict(columns).remove_columns("split").to_parquet(tmp_path / "all.parquet")
    with pytest.raises(NHLoraError, match="--label_column author"):
        load(tmp_path)


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    put(tmp_path, "00{n}.png")
    book = openpyxl.Workbook()
    train, test = book.active, book.create_sheet("Test")
    for row in [["id", "label"], [0, "ant"], [1, None], [2, 7.0], [3, True]]:
        train.append(row)
    for (cell,) in train["A2:A5"]:
        cell.number_format = "000"
    train.merge_cells("B2:B3")
    for row in [["id", "label"], ["004.png", "#N/A"]]:
        test.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert counts(tmp_path) == {"7": 1, "TRUE": 1, "ant": 2}
    with pytest.raises(NHLoraError, match=r"\[Test\], row 2 has the spreadsheet error"):
        load(tmp_path, "test")


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_CELLS"])
def test_a_workbook_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    book = write(tmp_path / "labels.xlsx", writers.workbook({"a": [["file", "label"], *put(tmp_path, "{n}.png")]}))
    monkeypatch.setattr(documents, limit, 10)
    with pytest.raises(NHLoraError, match="over the limit"):
        load(book)


def test_a_zip_whose_names_are_not_utf8_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("NAME/1.png", png(picture("a")))
    content = (tmp_path / "data.zip").read_bytes().replace(b"NAME", "表面".encode("cp932"))
    with pytest.raises(NHLoraError, match="not encoded as UTF-8"):
        load(write(tmp_path / "data.zip", content))


def test_listing_a_zip_holds_one_member_at_a_time(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(40):
            archive.writestr(f"{number}.bmp", bytes(2**20))
    tracemalloc.start()
    try:
        sizes = [len(source) for _, source in list_images([tmp_path / "data.zip"])[::2]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [2**20] * 20 and peak < 6 * 2**20


@pytest.mark.parametrize("start", ["", "/home/ana/study/", "D:\\study\\"])
def test_a_folder_for_each_sample_takes_linear_work(tmp_path, monkeypatch, start):
    rows = put(tmp_path, "case{n}/image.png", count=40)
    write(tmp_path / "labels.csv", lines("file,label", [(start + path, label) for path, label in rows]))
    calls = []
    folders_of = finder.Finder.folders_of
    monkeypatch.setattr(finder.Finder, "folders_of", lambda *given: calls.append(1) or folders_of(*given))
    assert counts(tmp_path) == dict.fromkeys(ANIMALS, 40) and len(calls) < 6 * len(rows)


def test_too_many_images_are_refused_before_any_is_decoded(tmp_path):
    put(tmp_path, "{c}/{n}.png")
    write(tmp_path / "ant/bad.png", b"no image")
    with pytest.raises(NHLoraError, match=r"7 images.* at most 6"):
        Splits(tmp_path, LoadOptions(max_images=6)).first(["train"])


def test_an_order_is_a_list_of_names():
    with pytest.raises(NHLoraError, match="not one string"):
        class_incremental(labelled(["a", "b"]), 2, class_order="ab")
    with pytest.raises(NHLoraError, match="not one string"):
        by_task_column(labelled(["a", "b"]), "label", task_order="ab")


def test_bottom_folders_keep_a_class_called_valid_and_make_none_of_a_flat_split(tmp_path):
    put(tmp_path, "train/monday/{c}/{n}.png", ["forged", "valid"])
    put(tmp_path, "valid/{n}.png")
    assert counts(tmp_path, "validation train", format="bottom-folders") == {"forged": 2, "valid": 2}
