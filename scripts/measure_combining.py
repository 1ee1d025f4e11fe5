"""Train siblings on field configs, or strangers on two; combine them, and score the result.

    python scripts/measure_combining.py siblings configs/field/pcb_defects.yaml --data DATA --work runs/combine

DATA holds a folder for each config's `dataset`. Other flags are config keys. The figures are printed as JSON.
`cost` gives each task after the first to a sibling of its own, and times the combination against one of them.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from chain_fields import field_settings
from measure_inference import compare_inference
from torch import Tensor

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, Task
from nhlora_hf.cli.settings import ModelKeys, Settings
from nhlora_hf.cli.train import read_stream
from nhlora_hf.data.examples import Examples
from nhlora_hf.review.whitening import read_features
from nhlora_hf.tuner.adapter import Adapter

UNLABELED_IMAGES = 200
Field = tuple[Settings, list[Task], Path]  # with its stream, and the folder for its runs


def teach(settings: Settings, start: Path | None, tasks: list[Task], folder: Path) -> Path:
    """A run that is already there is kept, so that ways of combining can be compared on the same adapters."""
    if not folder.exists():
        keys = ModelKeys(**settings.given(ModelKeys))
        own = (
            Classifier.load(start)
            if start
            else Classifier.create(keys.base_model, image_size=keys.image_size, config=keys.config())
        )
        args = ContinualArguments(**settings.updated({"output_dir": str(folder), "disable_tqdm": True}).training())
        ContinualTrainer(own.model, args, processing_class=own.processor).train_stream(Task(t.train) for t in tasks)
    return folder


def family(settings: Settings, stream: list[Task], folder: Path) -> list[Path]:
    """Two siblings, each with half of the later tasks; and the first once it has learnt the second's too."""
    middle = 1 + len(stream) // 2
    parent = teach(settings, None, stream[:1], folder / "parent")
    first = teach(settings, parent, stream[1:middle], folder / "first")
    second = teach(settings, parent, stream[middle:], folder / "second")
    return [first, second, teach(settings, first, stream[middle:], folder / "in_turn")]


def features(classifier: Classifier, test: Examples) -> Tensor:
    return read_features(Adapter(classifier.model), classifier.processor, map(test.image, range(len(test))))


def accuracy(test: Examples, *readers: tuple[Classifier, Tensor]) -> float:
    """Each classifier's head reads the features beside it, and the highest probability wins."""
    names = [name for classifier, _ in readers for name in classifier.classes]
    scores = torch.cat([Adapter(own.model).head(read).softmax(dim=1) for own, read in readers], dim=1)
    return fmean(names[best] == label for best, label in zip(scores.argmax(dim=1).tolist(), test.labels, strict=True))


def siblings(field: Field, scratch: Path) -> dict[str, Any]:
    *folders, in_turn = family(*field)
    test = Examples.joined([task.test for task in field[1] if task.test])
    taught = Examples.joined([task.train for task in field[1]])
    images = [taught.image(n) for n in random.Random(0).sample(range(len(taught)), min(UNLABELED_IMAGES, len(taught)))]
    sides, one = [Classifier.load(folder) for folder in folders], Classifier.load(in_turn)
    combined = Classifier.combine(folders, scratch / "combined")
    with patch("nhlora_hf.learning.combine.pooling.is_moved", return_value=False):
        unmoved = Classifier.combine(folders, scratch / "unmoved")
    averaged = features(combined, test)  # images change no weight
    return {
        "images": len(test),
        "in_turn": accuracy(test, (one, features(one, test))),
        "combined": accuracy(test, (combined, averaged)),
        "with_images": accuracy(test, (Classifier.combine(folders, scratch / "seen", images=images), averaged)),
        "averaged_and_refitted": accuracy(test, (unmoved, averaged)),
        "averaged": accuracy(test, *((side, averaged) for side in sides)),
        "higher_score": accuracy(test, *((side, features(side, test)) for side in sides)),
    }


def strangers(fields: list[Field], scratch: Path) -> list[dict[str, Any]]:
    folders = [teach(settings, None, stream, folder / "in_turn") for settings, stream, folder in fields]
    combined, figures = Classifier.combine(folders, scratch / "combined"), []
    for (_, stream, _), folder in zip(fields, folders, strict=True):
        test = Examples.joined([task.test for task in stream if task.test])
        scored = {"alone": Classifier.load(folder), "combined": combined}
        figures.append(
            {"images": len(test)} | {k: accuracy(test, (own, features(own, test))) for k, own in scored.items()}
        )
    return figures


def cost(field: Field, scratch: Path) -> dict[str, Any]:
    settings, (first, *later), folder = field
    parent = teach(settings, None, [first], folder / "parent")
    folders = [teach(settings, parent, [task], folder / f"sibling-{n}") for n, task in enumerate(later)]
    combined, one = Classifier.combine(folders, scratch / "combined"), Classifier.load(folders[0])
    return {"siblings": len(folders)} | compare_inference(combined, one.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["siblings", "strangers", "cost"])
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--work", type=Path, required=True, help="keeps the trained adapters; one for each set of flags"
    )
    options, flags = parser.parse_known_args()
    names, fields = [config.stem for config in options.configs], []
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        for name, config in zip(names, options.configs, strict=True):
            settings = field_settings(config, options.data, flags, {"effort": "full"})
            fields.append((settings, read_stream(settings), options.work / name))
        if options.kind == "strangers":
            figures = strangers(fields, Path(scratch))
        else:
            measure = siblings if options.kind == "siblings" else cost
            figures = [measure(field, Path(scratch, name)) for name, field in zip(names, fields, strict=True)]
    print(json.dumps(dict(zip(names, figures, strict=True)), indent=1))


if __name__ == "__main__":
    main()
