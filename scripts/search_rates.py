"""Search a method's learning rate on the validation images of cifar50's first two tasks, into results/rates.json."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nhlora_hf.cli.settings import Settings
from nhlora_hf.cli.train import prepare

ROOT = Path(__file__).parents[1]
RATES = (2e-6, 7e-6, 2e-5, 7e-5, 2e-4, 7e-4, 2e-3, 6e-3, 2e-2, 6e-2, 2e-1, 6e-1)
SEARCH = "--eval_split validation --num_classes 20 --num_tasks 2 --eval_every_tasks 2 --method_args.head both"


def climb(score: Callable[[float], float], start: float) -> dict[float, float]:
    """The scores of `start` and of further `RATES`, until the best has both its neighbours.

    They stay in the order tried, since a tie goes to the first, here and wherever they are read.
    """
    scores = {start: score(start)}
    while True:
        best = RATES.index(max(scores, key=scores.__getitem__))
        if best in (0, len(RATES) - 1):
            raise ValueError(f"the best rate is at an end of RATES: {scores}")
        untried = [rate for rate in (RATES[best + 1], RATES[best - 1]) if rate not in scores]
        if not untried:
            return scores
        scores[untried[0]] = score(untried[0])


def accuracy(settings: Settings, rate: float) -> float:
    """Under the better of the method's two heads."""
    with tempfile.TemporaryDirectory() as scratch:
        stream, trainer = prepare(settings.updated({"learning_rate": rate, "output_dir": scratch}))
        results = trainer().train_stream(stream)
    return max(results["final_accuracy"], results["calibrated_head"]["final_accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are config keys.", allow_abbrev=False)
    parser.add_argument("name", help="of the row: a method, or METHOD-BASE_LOSS")
    parser.add_argument("--output", type=Path, default=ROOT / "results/rates.json")
    options, flags = parser.parse_known_args()
    method, _, base_loss = options.name.partition("-")
    flags += ["--method", method, *(["--method_args.base_loss", base_loss] if base_loss else [])]
    settings = Settings.read([ROOT / "configs/small/cifar50.yaml"], [*SEARCH.split(), *flags])
    scores = climb(partial(accuracy, settings), settings.training()["learning_rate"])
    stored = json.loads(options.output.read_bytes()) if options.output.exists() else {}
    options.output.write_text(json.dumps(stored | {options.name: scores}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
