"""Two tasks of CIFAR-100 under `ContinualTrainer`, and under transformers' own `Trainer` with `NHLoraCallback`."""

import argparse
import contextlib
import json
import sys
import tempfile
from typing import Any

from transformers import Trainer, TrainingArguments

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, NHLoraCallback, class_incremental
from nhlora_hf.data.examples import Examples
from nhlora_hf.evaluation.evaluator import LabelledPixels

TRAINING: dict[str, Any] = {"learning_rate": 2e-3, "per_device_train_batch_size": 32, "disable_tqdm": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="uoft-cs/cifar100")
    parser.add_argument("--image_size", type=int, default=84)
    options = parser.parse_args()
    stream = class_incremental(options.dataset, 2, label_column="fine_label", num_classes=20, max_train_per_class=30)
    ours, stock = (Classifier.create(image_size=options.image_size) for _ in range(2))
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        args = ContinualArguments(f"{scratch}/ours", eval_every_tasks=2, **TRAINING)
        results = ContinualTrainer(ours.model, args, processing_class=ours.processor).train_stream(stream)

        names = [name for task in stream for name in task.classes]
        labels = {name: label for label, name in enumerate(names)}
        for task in stream:
            images = LabelledPixels(task.train, stock.processor, labels)
            trainer = Trainer(stock.model, TrainingArguments(f"{scratch}/stock", **TRAINING), train_dataset=images)
            trainer.add_callback(NHLoraCallback(trainer, names))
            trainer.train()
        tests = Examples.joined([task.test for task in stream if task.test])
        answers = trainer.predict(LabelledPixels(tests, stock.processor, labels))
    accuracy = float((answers.predictions.argmax(axis=1) == answers.label_ids).mean())
    print(json.dumps({"ContinualTrainer": results["final_accuracy"], "Trainer": accuracy}, indent=1))


if __name__ == "__main__":
    main()
