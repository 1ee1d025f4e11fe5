"""The form in which images come changes no adapter, and no form teaches a class that was not meant."""

import json
import random
import shutil

import datasets
import pytest
import torch

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.classifier import classifier as classifier_module
from nhlora_hf.classifier import learning
from tests.data.support import lines, write, write_classes, write_flat
from tests.data.test_sheets import SHEETS
from tests.support import tiny

QUICK = tiny.TRAINING | {"num_train_epochs": 1}
KINDS = ["metadata.csv", "labels.tsv", "records.json", "metadata.jsonl", "train.csv", "label studio.json"]


def fresh(base):
    torch.manual_seed(0)
    return Classifier.create(base, config=NHLoraConfig(**tiny.OPTIONS))


def shuffled(count):
    pairs = [(image, name) for name in tiny.names("red", 3) for image in tiny.images(name, count)]
    return random.Random(0).sample(pairs, len(pairs))


def table(pairs):
    return datasets.Dataset.from_list([{"image": image, "label": label} for image, label in pairs])


def test_the_same_60_images_give_the_same_adapter(base, tmp_path):
    pairs = shuffled(20)
    folder = write_classes(tmp_path / "folders", pairs)
    rows = [(f"images/{name}", label) for name, label in write_flat(tmp_path / "flat/images", pairs)]
    sheets = [write(tmp_path / "flat" / name, SHEETS[name](rows)) for name in [*KINDS, "label studio.csv"]]
    adapters = []
    for number, data in enumerate([folder, shutil.make_archive(folder, "zip", folder), *sheets, table(pairs)]):
        classifier = fresh(base)
        entry = classifier.learn(data, tmp_path / f"v{number}", **QUICK)
        adapters.append((tiny.tensors(classifier.model), classifier.classes, entry["data_fingerprint"]))
        assert not entry["head_only"] and entry["images"] == 60
    for tensors, *rest in adapters[1:]:
        assert (tiny.differing(tensors, adapters[0][0]), *rest) == ([], *adapters[0][1:])


def test_every_command_reads_a_zipped_sheet(base, tmp_path, cli):
    rows = write_flat(tmp_path / "data/export", shuffled(5))
    cells = [(*row, "ab"[n % 2], "valid" if n >= 12 else "train") for n, row in enumerate(rows)]
    write(tmp_path / "data/export/index.csv", lines("file,kind,site,split", cells, ";"))
    data, run = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data"), tmp_path / "run"
    options = ["--base_model", base, "--label_column", "kind", "--num_train_epochs", "1", "--use_cpu", "true"]
    assert "found 12 images of split train" in "".join(
        cli("learn", data, "--output_dir", run, "--dry_run", *options)[1:]
    )
    config = write(tmp_path / "stream.yaml", json.dumps({"dataset": data, "task_column": "site"}))
    assert cli("train", config, "--output_dir", run, *options).status == 0
    report = json.loads(cli("evaluate", run / "task-002", data, "--label_column", "kind", "--json").out)
    assert (report["split"], report["images"]) == ("validation", 3)
    answers = map(json.loads, cli("predict", run / "task-002", data, "--json").out.splitlines())
    assert [answer["path"] for answer in answers] == [f"{data}/export/{name}" for name, _ in rows]


def test_a_round_begun_in_row_order_resumes_and_is_recognised(base, tmp_path, monkeypatch):
    data, load_examples = table(shuffled(8)), classifier_module.load_examples

    def fail(*_):
        raise OSError("no space")

    with monkeypatch.context() as earlier:
        earlier.setattr(classifier_module, "load_examples", lambda *a, **k: load_examples(*a, **k).in_row_order())
        earlier.setattr(learning, "atomic_move", fail)
        with pytest.raises(NHLoraError, match="not delivered"):
            fresh(base).learn(data, tmp_path / "v1", **QUICK)
    classifier = fresh(base)
    classifier.learn(data, tmp_path / "v1", resume=True, **QUICK)
    assert classifier.learn(data, tmp_path / "v2", dry_run=True)["sorted"]["known"] == len(data)
