"""The tables of docs/results.md that come from measure_review.py."""

import json
from statistics import fmean
from typing import Any

from comparisons import ROOT

Table = list[list[str]]
SCORES = {
    "ours": "`novelty`",
    "relative": "relative Mahalanobis",
    "relative_unit": "the same, on unit features",
    "mahalanobis": "Mahalanobis",
    "mahalanobis_unit": "Mahalanobis, on unit features",
    "cosine": "top cosine",
    "neighbour": "nearest neighbour, CLS token",
    "neighbour_whitened": "nearest neighbour, whitened features",
}


def _table(corner: str, part: str, rows: dict[str, Any]) -> Table:
    """A column for each field. Each of `rows` makes a cell from that field's `part`."""
    fields = json.loads((ROOT / "results/review.json").read_bytes())
    cells = [[title, *(cell(own[part]) for own in fields.values())] for title, cell in rows.items()]
    return [[corner, *(f"`{name}`" for name in fields)], *cells]


def _mean(orders: list[dict[str, float]], key: str) -> float:
    return fmean(order[key] for order in orders)


def _percents(*keys: str) -> Any:
    return lambda orders: " / ".join(f"{100 * _mean(orders, key):.1f}" for key in keys)


def _counted(part: str, whole: str) -> Any:
    return lambda orders: " of ".join(str(sum(order[key] for order in orders)) for key in (part, whole))


def wrong_labels() -> Table:
    rows = {
        "swaps among the 15% most suspect": _counted("ours", "wrong"),
        "the same, by logistic regression": _counted("logistic", "wrong"),
        "flagged labels that were swapped": _counted("named_rightly", "named"),
        "flagged when none is swapped": _counted("named_when_clean", "images"),
        "accuracy, %: clean / swapped / suspects left out": _percents("clean", "swapped", "dropped"),
    }
    return _table("", "suspects", {title: lambda own, cell=cell: cell([own]) for title, cell in rows.items()})


def novelty_scores() -> Table:
    return _table("AUROC, %", "rejection", {title: _percents(key) for key, title in SCORES.items()})


def candidate_classes() -> Table:
    rows = {
        "accuracy on the new classes, %: named groups / all labels": _percents("by_groups", "by_labels"),
        "groups for each new class": lambda own: f"{_mean(own, 'names_a_class'):.1f}",
    }
    return _table("", "groups", rows)


def classes_at_risk() -> Table:
    rows = {
        "flagged, of those that lost 15 points or more": _counted("fell_and_named", "fell"),
        "flagged, of all old classes": _counted("named", "old"),
    }
    return _table("", "at_risk", rows)


def heat_maps() -> Table:
    rows = {f"{key} fifth": lambda own, key=key: f"{own[key]:.1f}" for key in ("hottest", "random")}
    return _table("Fall of the logit, on masking the", "heat", rows)


TABLES = (wrong_labels, novelty_scores, candidate_classes, classes_at_risk, heat_maps)
