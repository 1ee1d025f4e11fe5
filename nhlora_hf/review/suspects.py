"""Labels that are probably wrong: those that the other images of the data, and the stored classes, contradict."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.heads.held_out import SCORED_AT_ONCE
from nhlora_hf.review.whitening import Known, left_out_cosines

MIN_IMAGES = 3  # in a class, for the others to speak against one of them
PROBABLY = 0.5
OLD_CLASS_ODDS = 0.1  # that an image is of a stored class outside the data, against one of the data's classes
SCALES = torch.linspace(0.5, 4.0, 15).exp()
# Where classes are tight, a soft softmax explains wrong labels as well as an error rate does, so it must do better.
SCALE_PRIOR = torch.where(SCALES < 6, -4.0, 0.0)
ERROR_RATES = torch.tensor([0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3])
LEARNT_GAP = 0.25
LEANING_SCALE = 6.0  # soft, so that near misses count too


@dataclass(frozen=True)
class CrossValidated:
    """Labelled images, each scored by all the others."""

    known: Known  # with these images
    rows: Tensor  # [images]: of their labels
    means: Tensor  # [rows, features], whitened
    attraction: Tensor  # [rows]: how much of a new class's worth of images leans towards each
    doubts: Tensor  # [images]: the log odds that the label is wrong
    rivals: Tensor  # [images]: the likeliest row of another class


@dataclass(frozen=True)
class Suspect:
    index: int
    label: str
    suggestion: str
    doubt: float  # the probability that the label is wrong

    def record(self) -> dict[str, Any]:
        return {"label": self.label, "suggestion": self.suggestion, "doubt": self.doubt}


def cross_validate(known: Known, features: Tensor, labels: list[str]) -> CrossValidated:
    """Score each image without itself; and if some labels look wrong, once more without those, which blur the classes.

    Args:
        known: The stored classes, which must not hold these images.
        features: [images, features].
        labels: Their classes, new or known.
    """
    known, rows = known.placed(features, labels)
    held, is_new = torch.ones(len(rows), dtype=torch.bool), known.statistics.counts[rows] == 0
    for _ in range(2):
        joined = known.with_images(features[held], rows[held])
        cosines, means = left_out_cosines(joined, features, rows, held)
        attraction = _attraction(cosines, rows, is_new)
        scored = CrossValidated(joined, rows, means, attraction, *_doubts(joined, cosines, rows, held))
        held[[each.index for each in suspects(scored)]] = False
        if held.all():
            break
    return scored


def _attraction(cosines: Tensor, rows: Tensor, is_new: Tensor) -> Tensor:
    scale, total = LEANING_SCALE / cosines.amax(dim=1).mean().clamp_min(1e-6), torch.zeros(cosines.shape[1])
    for part in is_new.nonzero().flatten().split(SCORED_AT_ONCE):
        total += (scale * cosines[part]).softmax(dim=1).sum(dim=0)
    return total * len(rows[is_new].unique()) / is_new.sum().clamp_min(1)


def _doubts(known: Known, cosines: Tensor, rows: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """A label is taken to be right, or with some rate drawn at random. That rate and the softmax's scale are fitted."""
    numbers = {name: number for number, name in enumerate(known.names)}
    owners, counts = torch.tensor([numbers[name] for name in known.names]), known.statistics.counts
    present = torch.isin(owners, owners[rows])
    judged = owners.bincount(counts)[owners[rows]] + ~held >= MIN_IMAGES
    prior = torch.where(present, 1.0, OLD_CLASS_ODDS).log().masked_fill(counts == 0, -torch.inf)
    if not judged.any() or len(owners[counts > 0].unique()) < 2:
        return torch.full((len(rows),), -torch.inf), rows
    unit, parts = cosines.amax(dim=1).mean().clamp_min(1e-6), torch.arange(len(rows)).split(SCORED_AT_ONCE)

    def split_logits(scale: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the other classes' rows, and those of the label's own."""
        logits, own = scale * (cosines[part] / unit) + prior, owners[rows[part], None] == owners
        return logits.masked_fill(own, -torch.inf), logits.masked_fill(~own, -torch.inf)

    def odds(scale: Tensor, part: Tensor) -> Tensor:
        """The log odds of another class, from the image alone."""
        others, own = split_logits(scale, part)
        return others.logsumexp(dim=1) - own.logsumexp(dim=1)

    against = torch.stack([torch.cat([odds(scale, part) for part in parts]) for scale in SCALES])[:, None]
    right, each_wrong = 1 - ERROR_RATES[:, None], ERROR_RATES[:, None] / max(len(owners[rows].unique()) - 1, 1)
    likelihoods = (right * (-against).sigmoid() + each_wrong * against.sigmoid()).log()[:, :, judged].sum(dim=2)
    scale, rate = divmod(int((likelihoods + SCALE_PRIOR[:, None]).argmax()), len(ERROR_RATES))
    doubts = against[scale, 0] + (each_wrong / right)[rate].log()
    rivals = torch.cat([split_logits(SCALES[scale], part)[0].argmax(dim=1) for part in parts])
    return doubts.masked_fill(~judged, -torch.inf), rivals


def suspects(scored: CrossValidated) -> list[Suspect]:
    """Those likelier wrong than right, worst first. A class always keeps its most credible image."""
    names, rows, found = scored.known.names, scored.rows.tolist(), []
    left, doubts = scored.rows.bincount().tolist(), scored.doubts.sigmoid().tolist()
    for index in scored.doubts.argsort(descending=True, stable=True).tolist():
        if doubts[index] > PROBABLY and left[rows[index]] > 1:
            left[rows[index]] -= 1
            found.append(Suspect(index, names[rows[index]], names[scored.rivals[index]], doubts[index]))
    return found


def has_learnt(known: Known, features: Tensor, labels: list[str]) -> bool:
    """Whether the stored statistics seem to hold these very images, which would then vouch for themselves.

    The mean of n fresh images misses the stored mean by at least the class's variance over n.
    """
    placed, rows = known.placed(features, labels)
    stored, gain = placed.statistics, known.statistics.gain(known.settings.width)
    counts = rows.bincount(minlength=len(stored.counts))
    means = torch.zeros_like(stored.means).index_add(0, rows, features) / counts.clamp_min(1)[:, None]
    spreads = torch.zeros(len(counts)).index_add(0, rows, ((features - means[rows]) * gain).square().sum(dim=1))
    gaps = ((means - stored.means) * gain).square().sum(dim=1) * counts * (counts - 1)
    compared = (counts >= MIN_IMAGES) & (stored.counts > 0)
    return bool((gaps < LEARNT_GAP * spreads)[compared].any())
