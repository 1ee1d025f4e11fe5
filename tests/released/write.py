"""Writes one small folder of each stored kind, with its logits. Run it once for each released format, on that release:

    python -m tests.released.write tests/released/format-N

It uses only released names. The folders name their base as `base`, beside them.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import ViTModel

from nhlora_hf import Classifier, NHLoraConfig
from nhlora_hf.cli.main import main
from tests.support import tiny

QUICK = tiny.TRAINING | {"logging_strategy": "no"}
ROUNDS = [tiny.names("red"), tiny.names("blue"), tiny.names("red", start=4)]
METHODS = {
    "baseline": ("cl_lora", {"shared_blocks": 1, "r": 2, "head": "both"}),
    "representation": ("cassle", tiny.VIEWS | {"adapters": "nhlora", "head": "calibrated"}),
    "run": ("nhlora", tiny.OPTIONS),
}


def train_words(kind, data, output_dir):
    """The command that wrote the run of this kind."""
    method, options = METHODS[kind]
    order = [name for classes in ROUNDS for name in classes]
    keys = {"dataset": data, "base_model": "base", "output_dir": output_dir, "method": method, "num_tasks": 2}
    keys |= {"class_order": json.dumps(order[:8]), "layers_to_transform": "[1, 2]"} | QUICK
    keys |= {f"method_args.{key}": value for key, value in options.items()}
    return ["train", "empty.yaml", *(word for key, value in keys.items() for word in (f"--{key}", str(value)))]


def write_data(root):
    classes = [name for classes in ROUNDS for name in classes]
    tiny.write_folder(root / "train", classes)
    tiny.write_folder(root / "test", classes, 5, "test")


def write_adapters():
    classifier = Classifier.create("base", config=NHLoraConfig(**tiny.OPTIONS))
    for number, classes in enumerate(ROUNDS):
        classifier.learn(tiny.dataset(classes), f"scratch/{number}", **QUICK)
    classifier.save("rounds")
    classifier.edit(rename={"red 0": "scarlet"}, merge={"red 1": "red 2"}, retire=["blue 3"])
    classifier.save("edited")
    Classifier.load("rounds").learn(tiny.dataset(["green 0", "green 1"]), "unlabeled", unlabeled=True, **QUICK)
    paper = Classifier.create("base", config=NHLoraConfig.preset("nhlora_paper", **tiny.OPTIONS))
    for number, classes in enumerate(ROUNDS):
        paper.learn(tiny.dataset(classes), f"scratch/paper-{number}", **QUICK)
    paper.save("paper")


def write(root):
    root.mkdir()
    os.chdir(root)
    tiny.backbone(ViTModel, hidden_size=16).save_pretrained("base")
    tiny.processor().save_pretrained("base")
    write_adapters()
    write_data(Path("scratch/data"))
    Path("empty.yaml").touch()
    for kind in METHODS:
        assert main(train_words(kind, "scratch/data", kind)) == 0
    answers = {"pixel_values": tiny.pixels()}
    for kind in ["rounds", "edited", "unlabeled", "paper", *METHODS]:
        with torch.no_grad():
            answers[kind] = Classifier.load(kind).model(pixel_values=answers["pixel_values"]).logits
    save_file(answers, "logits.safetensors")
    shutil.rmtree("scratch")
    for leftover in [Path("empty.yaml"), *Path().glob("*/.lock")]:
        leftover.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(str(Path("base").resolve()), "base"))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
