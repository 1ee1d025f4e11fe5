"""What the rounds after the first add: take a field run's first adapter, and learn the other tasks in other ways."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer
from nhlora_hf.backbones.precision import multiply_in_bfloat16
from nhlora_hf.cli.settings import Settings
from nhlora_hf.cli.train import read_stream
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import with_rehearsal
from nhlora_hf.learning.boundaries import base_of

ROOT = Path(__file__).parents[1]
# The effort of the later rounds, and the old images per class that they rehearse. No field has more than 100.
VARIANTS = {"head": ("head", 0), "rehearse_5": ("auto", 5), "rehearse_all": ("auto", 100)}


def final_accuracy(run: Path, data: Path, variant: str) -> float:
    effort, rehearsed = VARIANTS[variant]
    stream = read_stream(Settings.read([ROOT / f"configs/field/{data.name}.yaml"], ["--dataset", str(data)]))
    tests = Examples.joined([task.test for task in stream if task.test])
    stream = with_rehearsal(stream, rehearsed) if rehearsed else stream
    later = [dataclasses.replace(task, test=None) for task in stream[1:]]
    later[-1] = dataclasses.replace(later[-1], test=tests)
    first = Classifier.load(run / "task-001")
    if json.loads((run / "results.json").read_bytes())["config"]["bf16_base"]:
        multiply_in_bfloat16(base_of(first.model))
    with tempfile.TemporaryDirectory() as folder:
        args = ContinualArguments(folder, effort=effort, disable_tqdm=True)
        results = ContinualTrainer(first.model, args, processing_class=first.processor).train_stream(later)
    return results["tasks"][-1]["accuracies"][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the default's run of a field")
    parser.add_argument("data", type=Path, help="that field's folder")
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--output", type=Path, default=ROOT / "results/rounds.json")
    options = parser.parse_args()
    for variant in options.variants:
        accuracy = final_accuracy(options.run, options.data, variant)
        kept = json.loads(options.output.read_bytes()) if options.output.exists() else {}
        kept.setdefault(options.data.name, {})[variant] = accuracy
        options.output.write_text(json.dumps(kept, indent=1) + "\n")
        print(options.data.name, variant, accuracy)


if __name__ == "__main__":
    main()
