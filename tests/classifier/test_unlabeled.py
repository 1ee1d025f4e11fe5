import pytest
import torch
from PIL import ImageEnhance

from nhlora_hf import Classifier, NHLoraError, Task
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.processes import stored_tensors

CLASSES = tiny.names("red")


def new_camera(root, count, split, flat=False):
    """The first task's classes, with their colours drained."""
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for number, image in enumerate(tiny.images(name, count, split)):
            path = root / f"{number}{name[::-1]}.png" if flat else root / name / f"{number}.png"
            ImageEnhance.Color(image).enhance(0.2).save(path)
    return root


def test_it_follows_a_new_camera_and_keeps_its_classes(run, tmp_path, cli):
    images, checks = new_camera(tmp_path / "images", 20, "new", flat=True), new_camera(tmp_path / "checks", 50, "test")
    outcome = cli("learn", images, "--unlabeled", "--adapter", run / "task-001", "--output_dir", tmp_path / "v2")
    assert outcome.status == 0 and "4 classes, 0 of them new" in outcome.out, outcome.err
    before, after = Classifier.load(run / "task-001"), Classifier.load(tmp_path / "v2")
    old = tiny.dataset(CLASSES, 10, "test")
    assert 1 - after.evaluate(checks)["accuracy"] <= 0.9 * (1 - before.evaluate(checks)["accuracy"])
    assert after.evaluate(old)["accuracy"] >= before.evaluate(old)["accuracy"]
    entry = after.inspect()["tasks"][-1]
    assert entry["unlabeled"] and tiny.actions(entry) == ["open_new_slot"] * 2
    assert Adapter(after.model).state.tensors["moments.counts"].tolist() == [12] * 4  # a guess counts for no class

    after.learn(tiny.dataset(tiny.names("blue")), tmp_path / "v3")
    assert after.evaluate(checks)["accuracy"] > before.evaluate(checks)["accuracy"]


def test_folder_names_are_never_read(run, tmp_path):
    for name, flat in [("flat", True), ("nested", False)]:
        images = new_camera(tmp_path / f"{name}-images", 5, "new", flat)
        Classifier.load(run).learn(images, tmp_path / name, unlabeled=True)
    assert not tiny.differing(stored_tensors(tmp_path / "flat"), stored_tensors(tmp_path / "nested"))


def test_what_cannot_be_learnt_without_labels_is_refused_and_loses_nothing(run, base, tmp_path, cli):
    few, out = new_camera(tmp_path / "few", 2, "new"), ["--output_dir", tmp_path / "new", "--unlabeled"]
    assert "pass --adapter" in cli("learn", few, *out).err
    assert "replace needs labels" in cli("learn", few, *out, "--adapter", run, "--replace").err
    classifier = Classifier.load(run)
    before = tiny.logits(classifier.model)
    with pytest.raises(NHLoraError, match="fewer than 16 images"):
        classifier.learn(few, tmp_path / "new", unlabeled=True)
    assert torch.equal(tiny.logits(classifier.model), before) and not (tmp_path / "new").exists()
    with pytest.raises(NHLoraError, match="with labels, first"):
        Classifier.create(base).learn(few, tmp_path / "new", unlabeled=True)


def test_a_stream_may_hold_a_task_without_labels(tmp_path):
    images = tiny.dataset(CLASSES, split="new").remove_columns("label")
    tasks = [tiny.task(CLASSES), Task.from_dataset(images, tiny.dataset(CLASSES, 5, "later"), unlabeled=True)]
    results = tiny.trainer(tiny.adapted(), tmp_path, probes=["knn"], task_il=True).train_stream(tasks)
    assert min(results["accuracy_matrix"][-1]) >= 0.9 and results["tasks"][-1]["classes"] == []
    alone = tiny.trainer(tiny.adapted(), tmp_path / ".alone", probes=["knn"]).train_stream(tasks[:1])
    assert results["probes"]["knn"]["accuracy_matrix"][0][0] == alone["probes"]["knn"]["accuracy_matrix"][0][0]
    assert results["probes"]["knn_task_il"]["accuracy_matrix"][-1][1] is None
