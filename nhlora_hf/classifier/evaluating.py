"""What `evaluate` reports of one model, and of its change since an earlier one."""

import logging
from statistics import fmean
from typing import Any

import numpy as np
import torch

from nhlora_hf.classifier import gate
from nhlora_hf.classifier.predicting import Prediction, predictions
from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import require, shortlist
from nhlora_hf.evaluation.class_report import class_report
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.learning.state import read_index
from nhlora_hf.serving.runtimes import RoutedModel
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

logger = logging.getLogger(__name__)
Answers = dict[int, Prediction]  # by the image's index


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
    labels, new, old = examples.labels, models[0], next(iter(models[1:]), None)
    report, answers = _score(new, examples, reject, reject_rate)
    if "rejection" in report:
        rate = Adapter(learners[0]).config.reject_rate if reject_rate is None else reject_rate
        report["rejection"] = {"reject_rate": rate} | _rejection(labels, report["rejection"], answers, rate)
    report |= {"split": examples.split, **new.route._asdict(), "learnt": _learnt(learners, examples)}
    if old is not None:
        old_report, old_answers = _score(old, examples)
        now_right = _right(labels, answers) & old_answers.keys()
        report |= gate.compare(labels, report, old_report, now_right, _right(labels, old_answers))
        known = set(old.classes)
        report["new_classes"] = [name for name in new.classes if name not in known]
    if old is not None or min_recall is not None:
        report |= gate.verdict(report, new.classes, old.classes if old else None, set(labels), tolerance, min_recall)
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


def _score(
    model: RoutedModel, examples: Examples, reject: bool = False, reject_rate: float | None = None
) -> tuple[dict[str, Any], Answers]:
    """The report, and the answers for the images of known classes. Only `rejection` counts a rejected image."""
    known, labels, reject = set(model.classes), examples.labels, reject or reject_rate is not None
    require(known & set(labels), f"the adapter knows none of the data's classes ({shortlist(examples.classes)})")
    indices = [index for index, label in enumerate(labels) if reject or label in known]
    images = ((examples.name(index), examples.source(index)) for index in indices)
    every = dict(zip(indices, predictions(model, images, 0, reject=reject, reject_rate=reject_rate), strict=True))
    answers = {index: answer for index, answer in every.items() if labels[index] in known}
    report = class_report([labels[index] for index in answers], [answer.top[0][0] for answer in answers.values()])
    errors = [
        {"path": examples.name(i), "label": labels[i], "predicted": a.top[0][0], "score": a.score, "novelty": a.novelty}
        for i, a in sorted(answers.items(), key=lambda item: -item[1].score)
        if a.top[0][0] != labels[i]
    ]
    report |= {"unknown_classes": [name for name in examples.classes if name not in known], "errors": errors}
    if reject:
        report["rejection"] = every
    return report, answers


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


def _right(labels: list[str], answers: Answers) -> set[int]:
    return {index for index, answer in answers.items() if answer.top[0][0] == labels[index]}
