"""What `evaluate` reports of one model and of its change since an earlier one, and the release gate on that report."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest

from nhlora_hf.classifier.predicting import Prediction, parameters_for, predictions, scores
from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import require, shortlist
from nhlora_hf.evaluation.class_report import class_report, got_worse
from nhlora_hf.handler import FUNCTIONS, UNKNOWN_DEFECT
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.learning.state import read_index
from nhlora_hf.results import average_precision
from nhlora_hf.serving.runtimes import RoutedModel
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

logger = logging.getLogger(__name__)

Answers = dict[int, Prediction]  # by the image's index
Cases = dict[Any, tuple[str, str]]  # the right answer and the one given, for each thing that a model was asked

SIGNIFICANCE = 0.05
# A class that loses this share of its recall, and this many images, fails even if they are too few for a test.
COLLAPSE_SHARE = 0.5
COLLAPSE_IMAGES = 3
ROUNDING = 1e-9


class Judged(NamedTuple):
    report: dict[str, Any]
    cases: Cases

    @property
    def right(self) -> set[Any]:
        return {case for case, (truth, answer) in self.cases.items() if truth == answer}


def evaluation(
    models: list[RoutedModel],
    learners: list[Any],
    examples: Examples,
    tolerance: float | None,
    min_recall: float | None,
    reject: bool,
    reject_rate: float | None,
) -> dict[str, Any]:
    """What `Classifier.evaluate` returns. `models` are the new one and any old one, which answer for the `learners`."""
    new, old = models[0], next(iter(models[1:]), None)
    if "label_thresholds" in new.config:
        judge, rate = _judge_labels, reject_rate
    else:
        judge = _judge_defects if "normal_class" in new.config else _judge_classes
        own_rate = Adapter(learners[0]).config.reject_rate if is_nhlora(learners[0]) else None
        rate = own_rate if reject_rate is None else reject_rate
    asked = {"reject": reject, "reject_rate": reject_rate}
    judged = judge(new, examples, asked, rate, old.classes if old else new.classes)
    report = judged.report | {"split": examples.split, **new.route._asdict(), "learnt": _learnt(learners, examples)}
    report["unknown_classes"] = [name for name in examples.label_names if name not in new.classes]
    if old is not None:
        before = judge(old, examples, asked if judge is _judge_defects else {}, rate, old.classes)
        now_right, was_right = judged.right & before.cases.keys(), before.right
        truths = {case: truth for case, (truth, _) in before.cases.items()}
        report |= compare(truths, _recalls(judged.cases), _recalls(before.cases), now_right, was_right)
        report["new_classes"] = [name for name in new.classes if name not in set(old.classes)]
    if old is not None or min_recall is not None:
        tested = set(examples.label_names)
        report |= verdict(report, new.classes, old.classes if old else None, tested, tolerance, min_recall)
    return report


def _learnt(models: list[Any], examples: Examples) -> list[str]:
    """The images that one of the models holds, and is therefore no test of. Without its state, none is recognised."""
    keys, is_learnt = image_keys(examples), torch.zeros(len(examples), dtype=torch.bool)
    for adapter in map(Adapter, filter(is_nhlora, models)):
        try:
            index = None if adapter.config.state_source.get() is None else read_index(adapter)
        except StateUnreachableError as error:
            logger.warning("it was not checked whether these images were learnt: %s", error)
            continue
        if index is not None:
            is_learnt |= index.find(keys) >= 0
    names = [examples.name(index) for index in is_learnt.nonzero().flatten().tolist()]
    if names:
        logger.warning(
            "%d of these images were learnt, so the figures are too high: %s", len(names), shortlist(names, 5)
        )
    return names


def _answers(model: RoutedModel, examples: Examples, indices: Sequence[int], **asked: Any) -> Answers:
    images = ((examples.name(index), examples.source(index)) for index in indices)
    return dict(zip(indices, predictions(model, images, 0, **asked), strict=True))


def _judge_classes(
    model: RoutedModel, examples: Examples, asked: dict[str, Any], rate: Any, named: list[str]
) -> Judged:
    """On the images of known classes. Only `rejection` counts a rejected image."""
    known, labels = set(model.classes), examples.labels
    rejects = asked.get("reject") or asked.get("reject_rate") is not None
    require(known & set(labels), f"the adapter knows none of the data's classes ({shortlist(examples.classes)})")
    every = _answers(
        model, examples, [index for index, label in enumerate(labels) if rejects or label in known], **asked
    )
    answers = {index: answer for index, answer in every.items() if labels[index] in known}
    cases = {index: (labels[index], answer.top[0][0]) for index, answer in answers.items()}
    report = _report(cases, answers, examples)
    if rejects:
        report["rejection"] = {"reject_rate": rate} | _rejection(labels, every, answers, rate)
    return Judged(report, cases)


def _recalls(cases: Cases) -> dict[str, Any]:
    return class_report(*zip(*cases.values(), strict=True))


def _report(cases: Cases, answers: Answers, examples: Examples) -> dict[str, Any]:
    errors = [
        {
            "path": examples.name(i),
            "label": cases[i][0],
            "predicted": cases[i][1],
            "score": a.score,
            "novelty": a.novelty,
        }
        for i, a in sorted(answers.items(), key=lambda item: -item[1].score)
        if cases[i][0] != cases[i][1]
    ]
    return _recalls(cases) | {"errors": errors}


def _judge_defects(
    model: RoutedModel, examples: Examples, asked: dict[str, Any], rate: Any, named: list[str]
) -> Judged:
    """Every class but the normal one is a defect. One that is not `named` is right under any answer but good."""
    from sklearn.metrics import roc_auc_score  # slow to import

    normal, labels = model.config.get("normal_class"), examples.labels
    require(normal is not None, "against must have a normal class too")
    answers = _answers(model, examples, range(len(examples)), **asked)
    cases = {}
    for index, answer in answers.items():
        is_caught = labels[index] not in (*named, normal) and answer.label != normal
        cases[index] = labels[index], labels[index] if is_caught else answer.label or UNKNOWN_DEFECT
    anomalies = np.array([answer.anomaly for answer in answers.values()])
    is_good = np.array([label == normal for label in labels])
    is_flagged = np.array([answer.label != normal for answer in answers.values()])
    is_unnamed = ~np.isin(labels, model.classes)

    def auroc(defects: np.ndarray) -> float | None:
        used = defects | is_good
        return float(roc_auc_score(defects[used], anomalies[used])) if defects.any() and is_good.any() else None

    figures = {
        "normal_class": normal,
        "auroc": auroc(~is_good),
        "auroc_of_unnamed": auroc(is_unnamed),
        "reject_rate": rate,
        "good_images": int(is_good.sum()),
        "false_alarms": float(is_flagged[is_good].mean()) if is_good.any() else None,
        "defect_images": int((~is_good).sum()),
        "defects_caught": None if is_good.all() else float(is_flagged[~is_good].mean()),
    }
    return Judged(_report(cases, answers, examples) | {"anomaly": figures}, cases)


def _judge_labels(model: RoutedModel, examples: Examples, asked: dict[str, Any], rate: Any, named: list[str]) -> Judged:
    """Each annotation of a known label is a case, of the class `LABEL` or `not LABEL`."""
    names, truth = model.classes, examples.annotated().of_labels(model.classes)
    require((truth >= 0).any(), f"the adapter knows none of the data's labels ({shortlist(examples.label_names)})")
    parameters_for(model, **asked)
    images = ((examples.name(index), examples.source(index)) for index in range(len(examples)))
    logits = np.stack([scored.logits for scored in scores(model, images, 0)]).astype(np.float64)
    probabilities = FUNCTIONS["sigmoid"](logits)
    applies = probabilities >= model.config["label_thresholds"]
    cases: Cases = {}
    classes: dict[str, Any] = {}
    errors: list[dict[str, Any]] = []
    for column, name in enumerate(names):
        rows, sides = np.flatnonzero(truth[:, column] >= 0), (f"not {name}", name)
        shown, said = truth[rows, column] > 0, applies[rows, column]
        for row, is_shown, is_said in zip(rows.tolist(), shown.tolist(), said.tolist(), strict=True):
            cases[row, name] = sides[is_shown], sides[is_said]
            if is_shown != is_said:
                score = float(probabilities[row, column] if is_said else 1 - probabilities[row, column])
                errors.append(
                    {"path": examples.name(row), "label": sides[is_shown], "predicted": sides[is_said], "score": score}
                )
        if shown.any():
            hits = int((shown & said).sum())
            classes[name] = {
                "images": int(shown.sum()),
                "average_precision": average_precision(shown, logits[rows, column]),
                "precision": hits / int(said.sum()) if said.any() else None,
                "recall": hits / int(shown.sum()),
                "f1": 2 * hits / int(shown.sum() + said.sum()),
            }
    report = {"images": len(examples), "classes": classes, "errors": sorted(errors, key=lambda entry: -entry["score"])}
    report["mean_average_precision"] = fmean(own["average_precision"] for own in classes.values()) if classes else None
    return Judged(report | {"accuracy": 1 - len(errors) / len(cases)}, cases)


def _rejection(labels: list[str], every: Answers, known: Answers, rate: float) -> dict[str, Any]:
    unknown = [answer for index, answer in every.items() if index not in known]
    accepted = [answer.label == labels[index] for index, answer in known.items() if answer.label is not None]
    novelties, auroc = [answer.novelty for answer in every.values()], None
    if unknown and None not in novelties:
        from sklearn.metrics import roc_auc_score  # slow to import

        auroc = float(roc_auc_score([index not in known for index in every], novelties))
    own = [answer.novelty for answer in known.values() if answer.novelty is not None]
    return {
        "known_images": len(known),
        "known_rejected": 1 - len(accepted) / len(known),
        "unknown_images": len(unknown),
        "unknown_rejected": fmean(answer.label is None for answer in unknown) if unknown else None,
        "accepted_accuracy": fmean(accepted) if accepted else None,
        "auroc": auroc,
        "matching_rate": matching_rate(own, rate) if own else None,
    }


def matching_rate(novelties: list[float], share: float) -> float:
    """The rate that rejects this share of images like these. Those of another day or camera need a lower one."""
    return 1 - float(np.quantile(novelties, 1 - share, method="weibull"))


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
