"""The scripts in examples/ run as written, and the reference is enough to write EWC and ER."""

import runpy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from nhlora_hf import Classifier, get_method, register_method
from tests.support import tiny
from tests.support.processes import ROOT
from tests.test_guides import desk  # noqa: F401


def run(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def test_learn_and_predict(desk):  # noqa: F811
    assert run("learn_and_predict")["prediction"].label == "cat"
    assert len(Classifier.load("v2").classes) == 6


def test_several_labels(desk):  # noqa: F811
    next(image for image, labels in tiny.scenes(30, seed=2) if labels == ["red", "blue"]).save("photo.jpg", "png")
    assert set(dict(run("several_labels")["prediction"].labels)) == {"red", "blue"}


def test_good_samples(desk):  # noqa: F811
    tiny.parts(1, 9, "red")[0].save("photo.jpg", "png")
    assert run("good_samples")["prediction"].label == "red" and (desk / "heat.jpg").exists()


def test_the_stock_trainer(desk):  # noqa: F811
    run("stock_trainer")
    assert [task["images"] for task in Classifier.load("v2").inspect()["tasks"]] == [48, 24]


def test_the_example_ewc_finds_the_fisher_information_of_the_shipped_one(desk, cli):  # noqa: F811
    run("own_method")
    assert cli("train", "stream.yaml", "--method", "ewc", "--output_dir", "runs/ewc").status == 0
    own, shipped = (
        load_file(f"runs/{name}/task-001/continual_state.safetensors")["memory.fisher"] for name in ("my_ewc", "ewc")
    )
    assert shipped.max() > 0
    torch.testing.assert_close(own / shipped.max(), shipped / shipped.max(), atol=1e-4, rtol=0)
    assert len(Classifier.load("runs/my_ewc").classes) == 4


def test_replay_needs_only_what_the_reference_shows(desk, cli):  # noqa: F811
    seen = set()

    class Replay(get_method("lora")):
        def keeps_images(self):
            return 8

        def task_losses(self, current, model, batch):
            hidden = batch["hidden"] if "hidden" in batch else self.prefix(batch["pixel_values"])
            rows = current.rows[batch["labels"]]
            if self.replay:
                hidden = torch.cat([hidden, self.prefix(self.replay["pixels"])])
                rows = torch.cat([rows, self.replay["rows"]])
            seen.add(len(rows.unique()))
            tokens = model(prefix=hidden)
            logits = self.head(tokens).index_copy(1, current.rows, self.task_logits(tokens))
            return {"classification": F.cross_entropy(logits, rows)}

        def end_task(self, current, entry):
            chosen = current.cache.balanced_sample(4)
            new = {"pixels": current.cache.pixels(chosen.tolist()), "rows": current.rows[current.cache.labels[chosen]]}
            for name, tensor in new.items():
                self.replay[name] = torch.cat([self.replay.get(name, tensor[:0]), tensor])
            super().end_task(current, entry)

    register_method("my_replay", Replay)
    outcome = cli("train", "stream.yaml", "--method", "my_replay", "--output_dir", "run")
    assert outcome.status == 0, outcome.err
    assert seen == {2, 4}
    assert load_file("run/replay/task-002.safetensors")["rows"].bincount().tolist() == [2, 2, 2, 2]
