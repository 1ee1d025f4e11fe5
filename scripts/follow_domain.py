"""Teach an adapter one domain of PACS, then show it another without labels. Both are scored before and after."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import datasets

from nhlora_hf import Classifier
from nhlora_hf.data.columns import column_values
from nhlora_hf.data.sources import load_splits


def of_domain(dataset: datasets.Dataset, domain: str) -> datasets.Dataset:
    rows = [row for row, name in enumerate(column_values(dataset, "domain")[0]) if name == domain]
    return dataset.select(rows).remove_columns("domain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--labelled", default="photo")
    parser.add_argument("--unlabeled", nargs="+", default=["sketch"], help="each starts from the same adapter")
    parser.add_argument("--image_size", type=int, default=84)
    options = parser.parse_args()
    splits, figures = load_splits(options.dataset), {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        before = Classifier.create(image_size=options.image_size)
        before.learn(of_domain(splits["train"], options.labelled), Path(scratch, "before"), precision="float32")
        for domain in options.unlabeled:
            after = Classifier.load(Path(scratch, "before"))
            images = of_domain(splits["train"], domain).select_columns("image")
            after.learn(images, Path(scratch, domain), unlabeled=True, precision="float32")
            tests = {name: of_domain(splits[options.split], name) for name in (domain, options.labelled)}
            figures[domain] = {
                name: [own.evaluate(test)["accuracy"] for own in (before, after)] for name, test in tests.items()
            }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
