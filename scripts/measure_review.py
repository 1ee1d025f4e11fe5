"""Wrong labels, rejection, candidate classes, old classes at risk and heat maps, on three field protocols.

The frozen backbone reads each image once, and every round is then learnt from those features, as `--effort head` does.
"""

import argparse
import copy
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import yaml
from comparisons import ROOT
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale
from torch import Tensor

from nhlora_hf import Classifier, class_incremental
from nhlora_hf.classifier.evaluating import matching_rate
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.heads.calibration import Confidence, update_head
from nhlora_hf.heads.held_out import SAMPLE_IMAGES, HeldOut, NewClasses
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.novelty import by_cosine, by_distance, novelty, novelty_scores
from nhlora_hf.learning.feature_cache import balanced_sample
from nhlora_hf.review.groups import candidate_classes
from nhlora_hf.review.heat import heat_map
from nhlora_hf.review.suspects import at_risk, cross_validate, suspects
from nhlora_hf.review.whitening import StoredClasses, read_features, read_known
from nhlora_hf.tuner.adapter import Adapter

VALIDATION_CAPS = {"grocery": 8, "plant_seedlings": 20, "plankton": 8}
RATES = (0.02, 0.05, 0.1)
ORDERS = 4  # the protocol's own, and shuffles of it
HEAT_IMAGES = 10
CALIBRATION_BINS = 15
Split = tuple[Tensor, Tensor]  # features, and classes numbered in the order of learning


@dataclass
class Stream:
    train: Split
    validation: Split
    scored: Split
    rounds: list[range]
    blank: StoredClasses


def within(split: Split, classes: range) -> Split:
    chosen = (split[1] >= classes.start) & (split[1] < classes.stop)
    return split[0][chosen], split[1][chosen]


def names(rows: Tensor) -> list[str]:
    return [f"{row:03}" for row in rows.tolist()]


def learnt(known: StoredClasses, features: Tensor, rows: Tensor) -> StoredClasses:
    placed, own = known.placed(features, names(rows))
    return placed.with_images(features, own)


def fitted(known: StoredClasses) -> WhitenedHead:
    head = WhitenedHead(known.settings, len(known.names))
    head.fit(known.statistics, known.patch_gain)
    return head


def right(known: StoredClasses, features: Tensor, rows: Tensor) -> Tensor:
    return (torch.tensor(list(map(int, known.names)))[fitted(known)(features).argmax(dim=1)] == rows).float()


def wrong_labels(stream: Stream) -> dict[str, float]:
    """A tenth of each round's labels go to another of its classes."""
    knowns, counts = dict.fromkeys(["clean", "swapped", "dropped"], stream.blank), defaultdict[str, int](int)
    for classes in stream.rounds:
        features, rows = within(stream.train, classes)
        wrong, given = torch.randperm(len(rows))[: len(rows) // 10], rows.clone()
        shifts = torch.randint(1, len(classes), wrong.shape)
        given[wrong] = classes.start + (rows[wrong] - classes.start + shifts) % len(classes)
        scored = cross_validate(knowns["dropped"], features, names(given))
        tokens = scale(features[:, : stream.blank.settings.width].double().numpy())
        rival = cross_val_predict(LogisticRegression(max_iter=1000), tokens, given.numpy(), method="predict_proba")
        doubts = {"ours": scored.doubts, "logistic": -torch.from_numpy(rival)[range(len(rows)), given - classes.start]}
        for key, own in doubts.items():
            counts[key] += int(torch.isin(wrong, own.topk(round(0.15 * len(rows))).indices).sum())
        kept = torch.ones(len(rows), dtype=torch.bool)
        kept[[each.index for each in suspects(scored)]] = False
        counts["wrong"] += len(wrong)
        counts["named"] += int((~kept).sum())
        counts["named_rightly"] += int((~kept[wrong]).sum())
        counts["named_when_clean"] += len(suspects(cross_validate(knowns["clean"], features, names(rows))))
        parts = {"clean": (features, rows), "swapped": (features, given), "dropped": (features[kept], given[kept])}
        knowns = {key: learnt(known, *parts[key]) for key, known in knowns.items()}
    accuracies = {key: float(right(known, *stream.scored).mean()) for key, known in knowns.items()}
    return {"images": len(stream.train[1]), **counts, **accuracies}


def calibrated(stream: Stream) -> tuple[StoredClasses, WhitenedHead, list[float]]:
    """After all rounds but the last."""
    settings, cpu = stream.blank.settings, torch.device("cpu")
    head, known, confidence = WhitenedHead(settings, 0), stream.blank, Confidence.empty(0, cpu)
    for classes in stream.rounds[:-1]:
        (features, rows), own = within(stream.train, classes), torch.tensor(classes)
        known, labels = copy.deepcopy(known.placed(features, names(rows))[0]), rows - classes.start
        more = vars(Confidence.empty(len(classes), cpu))
        confidence = Confidence(**{key: torch.cat([old, more[key]]) for key, old in vars(confidence).items()})
        sample = balanced_sample(labels, SAMPLE_IMAGES)
        held_out = HeldOut(features[sample], own[labels[sample]])
        new = NewClasses(own, learnt(stream.blank, features, labels).statistics, held_out)
        update_head(head, known.statistics, confidence, new, update_patch_gain=False)
    assert confidence.distances is not None
    return known, head, novelty_scores(confidence.distances, confidence.images)


def novelties(head: WhitenedHead, scores: list[float], features: Tensor) -> Tensor:
    distances = by_distance(head, features)
    assert distances is not None
    return novelty(scores, distances)


def calibration_error(logits: Tensor, rows: Tensor) -> float:
    """The expected calibration error, over bins of equal width."""
    scores, best = logits.softmax(dim=1).max(dim=1)
    bins = (scores * CALIBRATION_BINS).long().clamp_max(CALIBRATION_BINS - 1)
    return float(bins.bincount(scores - (best == rows).float()).abs().sum()) / len(rows)


def rejection(stream: Stream, known: StoredClasses, head: WhitenedHead, scores: list[float]) -> dict[str, float]:
    old, (features, rows) = range(len(known.names)), stream.scored
    (stored, labels), unknown, ours = within(stream.train, old), rows >= len(old), novelties(head, scores, features)
    rivals = {"ours": -ours, "cosine": by_cosine(head, head(features))}
    units = [F.normalize(head.standardise(own), dim=1) for own in (stored, features)]
    for suffix, (own, images) in {
        "": (known, features),
        "_unit": (learnt(stream.blank, units[0], labels), units[1]),
    }.items():
        whitened, means = own.whiten(images)
        nearest = torch.cdist(whitened, means).square().amin(dim=1)
        total = torch.eye(means.shape[1]) + means.T @ means / len(means)
        rivals["mahalanobis" + suffix] = -nearest
        rivals["relative" + suffix] = (torch.linalg.solve(total, whitened.T).T * whitened).sum(dim=1) - nearest
    both = torch.cat([stored, features])
    for key, points in {
        "neighbour": both[:, : known.settings.width],
        "neighbour_whitened": known.whiten(both)[0],
    }.items():
        points = F.normalize(points, dim=1)
        rivals[key] = (points[len(stored) :] @ points[: len(stored)].T).amax(dim=1)
    figures = {key: float(roc_auc_score(unknown, -score)) for key, score in rivals.items()}
    figures["calibration_error"] = calibration_error(head(features[~unknown]), rows[~unknown])
    checks = novelties(head, scores, within(stream.validation, old)[0]).tolist()
    for rate in RATES:
        for key, asked in {"": rate, "matched_": matching_rate(checks, rate)}.items():
            figures[f"{key}known_{rate}"] = float((ours[~unknown] > 1 - asked).float().mean())
            figures[f"{key}unknown_{rate}"] = float((ours[unknown] > 1 - asked).float().mean())
    return figures


def discovery(stream: Stream, known: StoredClasses, head: WhitenedHead, scores: list[float]) -> dict[str, float]:
    """The last round's training images, among as many validation images of known classes."""
    last = stream.rounds[-1]
    new, old = within(stream.train, last), within(stream.validation, range(last.start))
    mixed = torch.randperm(len(old[1]))[: len(new[1])]
    features, rows = (torch.cat([own, others[mixed]]) for own, others in zip(new, old, strict=True))
    groups, given = candidate_classes(known, features, novelties(head, scores, features)), torch.full_like(rows, -1)
    for group in groups:
        given[group] = rows[group].mode().values
    tested, named = within(stream.scored, last), given >= 0
    return {
        "names_a_class": len(groups) / len(last),
        "by_groups": float(right(learnt(known, features[named], given[named]), *tested).mean()),
        "by_labels": float(right(learnt(known, features, rows), *tested).mean()),
    }


def losses(stream: Stream) -> dict[str, int]:
    known, recalls, counts = stream.blank, list[float](), defaultdict[str, int](int)
    for classes in stream.rounds:
        features, rows = within(stream.train, classes)
        named = {entry["class"] for entry in at_risk(known, cross_validate(known, features, names(rows)))}
        known, tested = learnt(known, features, rows), within(stream.scored, range(classes.stop))
        hits = right(known, *tested)
        now = [float(hits[tested[1] == row].mean()) for row in range(classes.stop)]
        fallen = {known.names[row] for row, was in enumerate(recalls) if was - now[row] >= 0.15 - 1e-6}
        for key, own in {"old": recalls, "named": named, "fell": fallen, "fell_and_named": fallen & named}.items():
            counts[key] += len(own)
        recalls = now
    return counts


def masking(classifier: Classifier, known: StoredClasses, examples: Examples) -> dict[str, float]:
    """The mean fall of the top logit when a fifth of the patches take the mean colour."""
    adapter, drops = Adapter(classifier.model), []
    adapter.head.fit(known.statistics, known.patch_gain)
    for index in torch.randperm(len(examples))[:HEAT_IMAGES].tolist():
        pixels = preprocess(classifier.processor, examples.image(index))
        heat, batch = heat_map(adapter, pixels), [pixels]
        for levels in (heat, torch.rand_like(heat)):
            kept = levels < levels.flatten().topk(heat.numel() // 5).values[-1]
            batch.append(pixels * F.interpolate(kept[None, None].float(), pixels.shape[1:])[0])
        logits = adapter.model(pixel_values=torch.stack(batch)).logits
        own = logits[:, logits[0].argmax()]
        drops.append(own[0] - own[1:])
    return dict(zip(["hottest", "random"], torch.stack(drops).mean(dim=0).tolist(), strict=True))


def cached(classifier: Classifier, examples: Examples, path: Path) -> dict[str, Any]:
    if not path.exists():
        images = map(examples.image, range(len(examples)))
        features = read_features(Adapter(classifier.model), classifier.processor, images)
        torch.save({"features": features, "labels": examples.labels, "classes": examples.classes}, path)
    return torch.load(path)


def measure(field: str, options: argparse.Namespace) -> dict[str, Any]:
    config = yaml.safe_load((ROOT / f"configs/field/{field}.yaml").read_bytes())
    classifier, parts = Classifier.create(config["base_model"], image_size=config["image_size"]), dict[str, Examples]()
    blank = read_known(Adapter(classifier.model))
    blank = replace(blank, settings=replace(blank.settings, distances=True))
    for split, cap in {"validation": VALIDATION_CAPS[field], "test": config["max_eval_per_class"]}.items():
        caps = {"max_train_per_class": config["max_train_per_class"], "max_eval_per_class": cap}
        (task,) = class_incremental(options.data / field, 1, eval_split=split, **caps)
        parts |= {"train": task.train, split: task.test or task.train}
    splits = ("train", "validation", options.split)
    data = [cached(classifier, parts[split], options.cache / f"{field}-{split}.pt") for split in splits]
    classes, found = data[0]["classes"], defaultdict[str, Any](list)
    size = len(classes) // config["num_tasks"]
    for seed in range(ORDERS):
        torch.manual_seed(seed)
        order = list(np.random.default_rng(seed).permutation(classes)) if seed else classes
        train, checks, scored = ((own["features"], torch.tensor(list(map(order.index, own["labels"])))) for own in data)
        stream = Stream(train, checks, scored, [range(n, n + size) for n in range(0, len(classes), size)], blank)
        if not seed:
            found["suspects"] = wrong_labels(stream)
            found["heat"] = masking(classifier, learnt(blank, *train), parts[options.split])
        taught = calibrated(stream)
        found["rejection"].append(rejection(stream, *taught))
        torch.manual_seed(seed)
        found["groups"].append(discovery(stream, *taught))
        found["at_risk"].append(losses(stream))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds a data set for each field")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        print(json.dumps({field: measure(field, options) for field in VALIDATION_CAPS}, indent=1))


if __name__ == "__main__":
    main()
