"""Accuracy, precision, recall and confusions by class, and what got worse between two adapters."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

CONFUSIONS = 3


def class_report(labels: Sequence[str], predicted: Sequence[str]) -> dict[str, Any]:
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for label, answer in zip(labels, predicted, strict=True):
        answers[label][answer] += 1
    given = Counter(predicted)
    classes: dict[str, dict[str, Any]] = {
        name: {
            "images": counts.total(),
            "recall": counts[name] / counts.total(),
            "precision": counts[name] / given[name] if given[name] else None,
            "confused_with": dict([pair for pair in counts.most_common() if pair[0] != name][:CONFUSIONS]),
        }
        for name, counts in answers.items()
    }
    return {
        "images": len(labels),
        "accuracy": sum(counts[name] for name, counts in answers.items()) / len(labels),
        "balanced_accuracy": fmean(entry["recall"] for entry in classes.values()),
        "classes": classes,
    }


def got_worse(new: dict[str, Any], old: dict[str, Any]) -> list[dict[str, Any]]:
    """Classes whose recall fell, the largest drop first. One that `new` no longer knows has a recall of 0."""
    recalls = {
        name: (entry["recall"], new["classes"].get(name, {}).get("recall", 0.0))
        for name, entry in old["classes"].items()
    }
    worse = [
        {"class": name, "old": was, "new": now, "drop": was - now} for name, (was, now) in recalls.items() if now < was
    ]
    return sorted(worse, key=lambda entry: -entry["drop"])
