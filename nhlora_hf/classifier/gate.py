"""The release gate: whether a new version is worse than an old one, or short of a required recall."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from scipy.stats import binomtest

from nhlora_hf.evaluation.class_report import got_worse

SIGNIFICANCE = 0.05
# A class that loses this share of its recall, and this many images, fails even if they are too few for a test.
COLLAPSE_SHARE = 0.5
COLLAPSE_IMAGES = 3
ROUNDING = 1e-9


def compare(
    labels: Mapping[Any, str], new: dict[str, Any], old: dict[str, Any], now_right: set[Any], was_right: set[Any]
) -> dict[str, Any]:
    """What changed on the images whose classes the old model knows.

    Args:
        labels: The class of each image.
        new: The new model's `class_report`.
        old: The old model's.
        now_right: The images of the old model's classes that the new model gets right.
        was_right: Those that the old model gets right.
    """
    lost = Counter(labels[index] for index in was_right - now_right)
    gained = Counter(labels[index] for index in now_right - was_right)
    level = class_significance((lost + gained).values())
    worse = got_worse(new, old)
    for entry in worse:
        name = entry["class"]
        entry |= {"images": old["classes"][name]["images"], "lost": lost[name], "gained": gained[name]}
        entry["within_chance"] = within_chance(lost[name], gained[name], level)
    return {
        "old_accuracy": old["accuracy"],
        "old_images": old["images"],
        "accuracy_on_old_classes": len(now_right) / old["images"],
        "within_chance": within_chance(lost.total(), gained.total()),
        "worse": worse,
    }


def within_chance(lost: int, gained: int, level: float = SIGNIFICANCE) -> bool:
    """McNemar's exact test, one-sided: could two equally good models differ by this many images?"""
    return not lost or bool(binomtest(lost, lost + gained, alternative="greater").pvalue > level)


def class_significance(changed: Collection[int]) -> float:
    """The level for each class's test, so that many classes do not fail the gate by chance.

    This is Tarone's version of Bonferroni's correction: it counts only the classes with enough changed answers to
    reach the level at all.
    """
    tests = 1
    while sum(0.5**count <= SIGNIFICANCE / tests for count in changed) > tests:
        tests += 1
    return SIGNIFICANCE / tests


def verdict(
    report: dict[str, Any],
    classes: Sequence[str],
    old_classes: Sequence[str] | None,
    tested: Collection[str],
    tolerance: float | None,
    min_recall: float | None,
) -> dict[str, Any]:
    """The gate's part of the report: `passed`, and the classes that stand in its way.

    Args:
        report: With the result of `compare`, if there is an old model.
        classes: Those of the new model.
        old_classes: Those of the old model, if there is one.
        tested: The labels of the data.
        tolerance: The largest drop of a recall that passes. With None, the drops are tested for significance.
        min_recall: The least recall of a new class, or of any class if there is no old model.
    """
    found: dict[str, Any] = {}
    overall_drop = False
    if old_classes is not None:
        found["untested"] = [name for name in old_classes if name not in tested]
        found["failed"] = [entry["class"] for entry in report["worse"] if _fails(entry, tolerance)]
        overall_drop = tolerance is None and not report["within_chance"]
    if min_recall is not None:
        scored = report["classes"]
        found["below_min_recall"] = [
            name
            for name in report.get("new_classes", classes)
            if name not in scored or scored[name]["recall"] < min_recall - ROUNDING
        ]
    return found | {"passed": not (overall_drop or report.get("learnt") or any(found.values()))}


def _fails(entry: dict[str, Any], tolerance: float | None) -> bool:
    if tolerance is not None:
        return entry["drop"] > tolerance + ROUNDING
    halved = entry["drop"] >= COLLAPSE_SHARE * entry["old"] - ROUNDING
    return not entry["within_chance"] or (halved and entry["lost"] - entry["gained"] >= COLLAPSE_IMAGES)
