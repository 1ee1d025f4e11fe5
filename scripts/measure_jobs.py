"""Several labels on an image, and good samples only, each beside what a user could do instead."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from speed.timing import compare, in_turn

from nhlora_hf import Classifier
from nhlora_hf.defaults import DEFAULT_BASE

GOOD_SETS = ("good_solar", "good_paper", "good_toy")  # the first chooses the rival's settings, as it chose ours
PATCH_CHOICES = [(blocks, side) for blocks in [(6,), (9,), (12,), (6, 9)] for side in (1, 3)]


def split(data: Path, name: str, part: str) -> Any:
    return datasets.Dataset.from_parquet(str(data / name / f"{part}.parquet"))


def names_of(dataset: Any, column: str) -> list[Any]:
    feature = dataset.features[column]
    names = getattr(getattr(feature, "feature", feature), "names", None)
    return [
        feature.int2str(own) if hasattr(feature, "names") else [names[n] for n in own] if names else own
        for own in dataset[column]
    ]


def having(dataset: Any, column: str, cells: list[Any]) -> Any:
    return dataset.remove_columns(column).add_column(column, cells)


def learn(classifier: Classifier, dataset: Any, **options: Any) -> int:
    """Returns the bytes that prediction needs."""
    with tempfile.TemporaryDirectory() as scratch:
        classifier.learn(dataset, Path(scratch, "adapter"), hold_back=False, disable_tqdm=True, **options)
        return Path(scratch, "adapter/adapter_model.safetensors").stat().st_size


@cache
def bare() -> Any:
    return transformers.AutoModel.from_pretrained(DEFAULT_BASE).eval()


@torch.no_grad()
def frozen(dataset: Any) -> Iterator[Any]:
    """The bare backbone's outputs, with our preprocessing."""
    processor = Classifier.create().processor
    for batch in dataset.iter(8):
        pixels = processor([image.convert("RGB") for image in batch["image"]], return_tensors="pt")
        yield bare()(**pixels, output_hidden_states=True)


def logistic_regression(splits: dict[str, Any], labels: list[str]) -> dict[str, Any]:
    """On every training embedding. Its features and its penalty are chosen on `validation`."""
    features, truth = {}, {}
    for part, dataset in splits.items():
        features[part] = torch.cat(
            [torch.cat([own.pooler_output, own.last_hidden_state[:, 1:].mean(1)], 1) for own in frozen(dataset)]
        ).numpy()
        truth[part] = np.array([[name in own for name in labels] for own in dataset["labels"]])
    tried = []
    for width in (bare().config.hidden_size, None):
        for penalty in np.logspace(-4, 1, 11):
            model = OneVsRestClassifier(LogisticRegression(C=penalty, max_iter=2000)).fit(
                features["train"][:, :width], truth["train"]
            )
            tried.append(
                [
                    average_precision_score(truth[own], model.decision_function(features[own][:, :width]))
                    for own in ("validation", "test")
                ]
            )
    return {"mean_average_precision": max(tried)[1]}


def labels(data: Path) -> dict[str, Any]:
    splits = {part: split(data, "voc6", part) for part in ("train", "validation", "test")}
    splits = {part: having(own, "labels", names_of(own, "labels")) for part, own in splits.items()}
    train = splits["train"]
    names = sorted({name for own in train["labels"] for name in own})
    rounds = [
        having(train, "labels", [[name for name in own if name in names[n : n + 2]] for own in train["labels"]])
        for n in (0, 2, 4)
    ]
    ways = {
        "one round": ([train], {}),
        "three rounds": (rounds, {}),
        "three rounds of other images": ([own.shard(3, n, contiguous=False) for n, own in enumerate(rounds)], {}),
        "trained": ([train], {"effort": "full"}),
    }
    found = {"logistic regression": logistic_regression(splits, names)}
    for way, (parts, options) in ways.items():
        classifier = Classifier.create()
        for part in parts:
            learn(classifier, part, multi_label=True, **options)
        report = classifier.evaluate(splits["test"])
        f1 = float(np.mean([own["f1"] for own in report["classes"].values()]))
        found[way] = {"mean_average_precision": report["mean_average_precision"], "f1": f1}
        print(way, found[way], flush=True)
    return found


def nearest_patches(train: Any, test: Any, choices: list[Any]) -> dict[Any, tuple[float, int]]:
    """The AUROC and the bytes of all stored patches, for each choice of blocks and of the side of a neighbourhood."""

    def patches(outputs: list[Any], blocks: tuple[int, ...], side: int) -> torch.Tensor:
        tokens = torch.cat(
            [torch.cat([bare().layernorm(own[block][:, 1:]) for block in blocks], dim=2) for own in outputs]
        )
        grids = tokens.mT.unflatten(2, (int(tokens.shape[1] ** 0.5), -1))
        return F.normalize(F.avg_pool2d(grids, side, 1, side // 2, count_include_pad=False).flatten(2).mT, dim=2)

    stored, tested = ([own.hidden_states for own in frozen(part)] for part in (train, test))
    found = {}
    for choice in choices:
        with torch.no_grad():
            memory = patches(stored, *choice).flatten(0, 1)
            distances = torch.stack([1 - (own @ memory.T).amax(dim=1) for own in patches(tested, *choice)])
        scores = distances.topk(max(distances.shape[1] // 100, 1) + 1).values.mean(dim=1)
        found[choice] = roc_auc_score([label != "good" for label in names_of(test, "label")], scores), memory.nbytes
    return found


def good(data: Path) -> dict[str, Any]:
    found, choices = {}, PATCH_CHOICES
    for name in GOOD_SETS:
        train, test = (split(data, name, part) for part in ("train", "test"))
        rival = nearest_patches(train, test, choices)
        choices = [max(rival, key=rival.__getitem__)]
        classifier = Classifier.create()
        size = learn(classifier, train, normal="good")
        found[name] = classifier.evaluate(test, reject_rate=0.05)["anomaly"] | {"bytes": size}
        found[name] |= dict(zip(("patches_auroc", "patches_bytes"), rival[choices[0]], strict=True)) | {
            "patches_choice": choices[0]
        }
        print(name, found[name], flush=True)
    return found


def unnamed(data: Path) -> dict[str, Any]:
    """The first class by name is good, and the next two are named in a second round."""
    found = {}
    for name in ("neu_steel", "plant_seedlings"):
        train, test = (split(data, name, part) for part in ("train", "test"))
        normal, *others = sorted(set(names_of(train, "label")))

        def of(dataset: Any, *classes: str) -> Any:
            return dataset.select([row for row, label in enumerate(names_of(dataset, "label")) if label in classes])

        classifier, aurocs = Classifier.create(), []
        for part in (of(train, normal), of(train, *others[:2])):
            learn(classifier, part, normal=normal)
            aurocs.append(classifier.evaluate(of(test, normal, *others[2:]))["anomaly"]["auroc"])
        found[name] = {"auroc": aurocs, "named_accuracy": classifier.evaluate(of(test, *others[:2]))["accuracy"]}
    return found


@torch.no_grad()
def inference(data: Path) -> dict[str, Any]:
    """In torch and float32, on batches of four. The export is checked on 20 test images."""
    found = {}
    kinds: dict[str, dict[str, Any]] = {"voc6": {"multi_label": True}, "good_solar": {"normal": "good"}}
    for name, options in kinds.items():
        classifier, images = Classifier.create(), split(data, name, "test")[:20]["image"]
        learn(classifier, split(data, name, "train").select(range(60)), **options)
        pixels = classifier.processor([own.convert("RGB") for own in images[:4]], return_tensors="pt")
        times = in_turn({"ours": partial(classifier.model, **pixels), "bare": partial(bare(), **pixels)}, 15)
        with tempfile.TemporaryDirectory() as scratch:
            found[name] = compare(times["ours"], times["bare"]) | classifier.export(
                Path(scratch, "export"), check_on=images
            )
    return found


def main() -> None:
    parts = {part.__name__: part for part in (labels, good, unnamed, inference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--output", type=Path, default=Path("jobs.json"), help="parts that were not run are kept")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in options.parts:
        found = {name: parts[name](options.data)}
        kept = json.loads(options.output.read_bytes()) if options.output.exists() else {}
        options.output.write_text(json.dumps(kept | found, indent=1) + "\n")


if __name__ == "__main__":
    main()
