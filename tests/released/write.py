"""Writes one small folder of each stored kind, with its answers. Run it once for each format, on its release:

    python -m tests.released.write tests/released/format-N

It uses only released names. The folders name their base as `base`, beside them.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import ViTModel

from nhlora_hf import Classifier, NHLoraConfig
from nhlora_hf.cli.main import main
from tests.support import tiny

QUICK = tiny.TRAINING | {"logging_strategy": "no"}
ROUNDS = [tiny.names("red"), tiny.names("blue"), tiny.names("red", start=4)]
METHODS = {
    "baseline": ("cl_lora", {"shared_blocks": 1, "r": 2, "head": "both"}),
    "representation": ("cassle", tiny.VIEWS | {"adapters": "nhlora", "head": "calibrated"}),
    "run": ("nhlora", tiny.PAPER_OPTIONS),
    "replay": ("er", tiny.REPLAY["er"]),
    "stopped": ("nhlora", {"r": 2}),
}
ADAPTERS = ["rounds", "edited", "unlabeled", "paper", "trained", "head_only", "combined"]


def train_words(kind, data, output_dir):
    """The command that wrote the run of this kind."""
    method, options = METHODS[kind]
    order = [name for classes in ROUNDS for name in classes]
    keys = {"dataset": data, "base_model": "base", "output_dir": output_dir, "method": method, "num_tasks": 2}
    keys |= {"class_order": json.dumps(order[:8]), "layers_to_transform": "[1, 2]"} | QUICK
    keys |= {"effort": "full"} if kind == "stopped" else {}
    keys |= {f"method_args.{key}": value for key, value in options.items()}
    return ["train", "empty.yaml", *(word for key, value in keys.items() for word in (f"--{key}", str(value)))]


def write_data(root):
    classes = [name for classes in ROUNDS for name in classes]
    tiny.write_folder(root / "train", classes)
    tiny.write_folder(root / "test", classes, 5, "test")


def write_adapters():
    classifier = Classifier.create("base", config=NHLoraConfig(**tiny.PAPER_OPTIONS))
    for number, classes in enumerate(ROUNDS):
        classifier.learn(tiny.dataset(classes), f"scratch/{number}", **QUICK)
    classifier.save("rounds")
    classifier.edit(rename={"red 0": "scarlet"}, merge={"red 1": "red 2"}, retire=["blue 3"])
    classifier.save("edited")
    Classifier.load("rounds").learn(tiny.dataset(["green 0", "green 1"]), "unlabeled", unlabeled=True, **QUICK)
    paper = Classifier.create("base", config=NHLoraConfig.preset("nhlora_paper", **tiny.PAPER_OPTIONS))
    for number, classes in enumerate(ROUNDS):
        paper.learn(tiny.dataset(classes), f"scratch/paper-{number}", **QUICK)
    paper.save("paper")


def write_default_adapters():
    """Under the default config, as `nhlora learn` writes them."""
    Classifier.create("base").learn(tiny.dataset(ROUNDS[0]), "scratch/parent", effort="full", **QUICK)
    Classifier.load("scratch/parent").learn(tiny.dataset(ROUNDS[1]), "trained", effort="full", **QUICK)
    Classifier.load("scratch/parent").learn(tiny.dataset(ROUNDS[2]), "scratch/side", effort="head", **QUICK)
    Classifier.combine(["trained", "scratch/side"], "combined", parent="scratch/parent")
    classifier = Classifier.create("base")
    for number, classes in enumerate(ROUNDS):
        classifier.learn(tiny.dataset(classes), f"scratch/head-{number}", effort="head", **QUICK)
    classifier.save("head_only")
    Classifier.load("trained").export("export")


def write_stopped_run():
    """SIGTERM arrives during the second task."""

    def stop(*args):
        if Path("stopped/task-001").exists():
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop):
        assert main(train_words("stopped", "scratch/data", "stopped")) == 143
    assert main(train_words("stopped", "scratch/data", "scratch/unbroken")) == 0


def write_predictions():
    """From files, so that decoding, scores and novelty are pinned too."""
    Path("photos").mkdir()
    for name, suffix in [("red 0", "png"), ("blue 1", "jpg"), ("green 0", "png")]:
        tiny.images(name, 1, "probe")[0].resize((72, 56)).save(f"photos/{name[:-2]}.{suffix}")
    photos = sorted(Path("photos").iterdir())
    found = {kind: [vars(own) for own in Classifier.load(kind).predict(photos, top_k=2)] for kind in ADAPTERS}
    Path("predictions.json").write_text(json.dumps(found))


def write(root):
    root.mkdir()
    os.chdir(root)
    tiny.backbone(ViTModel, hidden_size=16).save_pretrained("base")
    tiny.processor().save_pretrained("base")
    write_adapters()
    write_default_adapters()
    write_data(Path("scratch/data"))
    Path("empty.yaml").touch()
    finished = [kind for kind in METHODS if kind != "stopped"]
    for kind in finished:
        assert main(train_words(kind, "scratch/data", kind)) == 0
    write_stopped_run()
    write_predictions()
    answers = {"pixel_values": tiny.pixels()}
    for folder in [*ADAPTERS, *finished, "stopped", "scratch/unbroken"]:
        with torch.no_grad():
            answers[Path(folder).name] = Classifier.load(folder).model(pixel_values=answers["pixel_values"]).logits
    save_file(answers, "logits.safetensors")
    shutil.rmtree("scratch")
    for leftover in [Path("empty.yaml"), *Path().glob("*/.lock")]:
        leftover.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(str(Path("base").resolve()), "base"))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
