"""Every way to write several labels gives the same annotations."""

import json

import datasets
import pytest

from nhlora_hf import NHLoraError
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions
from tests.support import tiny

LABELS = [["cat", "dog"], ["dog"], [], ["cat"]]
VALUES = [[1, 1], [0, 1], [0, 0], [1, 0]]
SHEETS = {
    "semicolons": "file,labels\n000.png,cat; dog\n001.png,dog\n002.png,[]\n003.png,cat\n",
    "commas": 'file,labels\n000.png,"cat,dog"\n001.png,dog\n002.png,[]\n003.png,cat\n',
    "pandas": "file,labels\n000.png,\"['cat', 'dog']\"\n001.png,['dog']\n002.png,[]\n003.png,['cat']\n",
    "one_hot": "file,cat,dog\n000.png,1,1\n001.png,0,1\n002.png,0,0\n003.png,1,0\n",
    "repeated": "file,label\n000.png,cat\n000.png,dog\n001.png,dog\n002.png,[]\n003.png,cat\n",
}


@pytest.fixture
def folder(tmp_path):
    tiny.save_all(tmp_path, tiny.parts(4))
    return tmp_path


def read(data, multi_label=True):
    examples = Splits(data, LoadOptions(multi_label=multi_label)).first(["train"])
    found = examples.annotated()
    return found.names, found.values.tolist()


@pytest.mark.parametrize("layout", SHEETS)
def test_a_sheet(folder, layout):
    (folder / "labels.csv").write_text(SHEETS[layout])
    assert read(folder) == (["cat", "dog"], VALUES)


def test_json_lines(folder):
    rows = [{"file_name": f"{number:03}.png", "labels": own} for number, own in enumerate(LABELS)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(folder) == (["cat", "dog"], VALUES)


def write_coco(folder):
    ids = {"cat": 7, "dog": 9}
    boxes = [(image, name) for image, own in enumerate(LABELS) for name in own * 2]
    content = {
        "images": [{"id": number, "file_name": f"{number:03}.png"} for number in range(4)],
        "categories": [{"id": own, "name": name} for name, own in ids.items()],
        "annotations": [{"image_id": image, "category_id": ids[name], "bbox": [0, 0, 2, 2]} for image, name in boxes],
    }
    (folder / "_annotations.coco.json").write_text(json.dumps(content))


def test_coco(folder):
    write_coco(folder)
    assert read(folder) == (["cat", "dog"], VALUES)


def test_a_data_set_of_lists_or_class_labels():
    plain = datasets.Dataset.from_dict({"image": tiny.parts(4), "labels": LABELS})
    numbered = datasets.Dataset.from_dict({"image": tiny.parts(4), "labels": [[0, 1], [1], [], [0]]})
    named = numbered.cast_column("labels", datasets.Sequence(datasets.ClassLabel(names=["cat", "dog"])))
    assert read(plain) == read(named) == (["cat", "dog"], VALUES)


def test_a_blank_cell_is_not_annotated(folder):
    (folder / "labels.csv").write_text("file,cat,dog\n000.png,1,\n001.png,,1\n002.png,0,0\n003.png,1,0\n")
    assert read(folder)[1] == [[1, -1], [-1, 1], [0, 0], [1, 0]]
    (folder / "labels.csv").write_text("file,labels\n000.png,cat;dog\n001.png,\n002.png,[]\n003.png,cat\n")
    assert [row for row in read(folder)[1] if max(row) >= 0] == [[1, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize("layout", [*SHEETS, "coco"])
def test_without_the_flag_it_stops_and_names_the_flag(cli, base, folder, layout):
    write_coco(folder) if layout == "coco" else (folder / "labels.csv").write_text(SHEETS[layout])
    outcome = cli("learn", folder, "--base_model", base, "--output_dir", folder.with_name(f"{folder.name}-out"))
    assert outcome.status == 1 and "--multi_label" in outcome.err


def test_a_data_set_of_lists_needs_the_flag_too():
    with pytest.raises(NHLoraError, match="multi_label"):
        read(datasets.Dataset.from_dict({"image": tiny.parts(4), "labels": LABELS}), multi_label=False)
