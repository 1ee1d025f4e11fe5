"""What the stored classes contradict: wrong labels, old classes at risk, and one class under two names."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.review.duplicates import Copies
from nhlora_hf.review.whitening import LeftOut, StoredClasses, chunks

SCORED_AT_ONCE = 512  # images; with thousands of classes, all at once would take gigabytes
MIN_IMAGES = 3  # in a class, copies counted once, for the others to speak against one of them
PROBABLY = 0.5
OLD_CLASS_ODDS = 0.1  # that an image is of a stored class outside the data, against one of the data's classes
SCALES = torch.linspace(0.5, 4.0, 15).exp()
# Where classes are tight, a soft softmax explains wrong labels as well as an error rate does, so it must do better.
SCALE_PRIOR = torch.where(SCALES < 6, -4.0, 0.0)
ERROR_RATES = torch.tensor([0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3])
MAX_BORDERLINE = 0.25  # images near a boundary for each that is far across it, if the classes count as separate
LEARNT_GAP = 0.25
LEANING_SCALE = 6.0  # soft, so that near misses count too

# For old classes at risk:
# A class of average length lies this many deviations from the centre. The round's own images would say more, but they
# tend to be more alike than those that come later.
SIGNAL = 3.5
SAMPLES = 1500
CANDIDATES = 200
SHARE_NAMED = 0.2  # of the old classes at most, beside those past `CLEAR_LOSS`
LEAST_LOSS = 0.01
CLEAR_LOSS = 0.2
MUTUAL = 0.4  # confusion runs both ways, so a class that new images lean towards ranks higher

# For classes that are alike:
CHANCE = 2.5  # the most squared distance of two means, as a multiple of what sampling alone gives
NEARER = 0.7  # the most whitened squared distance, as a share of that to any third class


@dataclass(frozen=True)
class CrossValidated:
    """Labelled images, each scored by all the others that are no copies of it."""

    known: StoredClasses  # with these images, one of each set of copies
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


def cross_validate(
    known: StoredClasses, features: Tensor, labels: list[str], sketches: Tensor | None = None
) -> CrossValidated:
    """Score each image without itself or its copies. If some labels look wrong, score once more without those too.

    Args:
        known: The stored classes, which must not hold these images.
        features: [images, features].
        labels: Their classes, new or known.
        sketches: [images, levels], from `sketch`. They help to find copies, but features alone find most.
    """
    known, rows = known.placed(features, labels)
    firsts = Copies(known, features, rows).firsts(sketches)
    held, is_new = firsts == torch.arange(len(rows)), known.statistics.counts[rows] == 0
    for _ in range(2):
        joined = known.with_images(features, rows, held)
        scored = _scored(joined, LeftOut(joined, features, rows, held, firsts), is_new)
        doubted = [each.index for each in suspects(scored)]
        if not held[doubted].any():
            break
        held[doubted] = False
    return scored


def _scored(known: StoredClasses, left_out: LeftOut, is_new: Tensor) -> CrossValidated:
    """One pass over the images, which keeps a few numbers for each and none for each class."""
    numbers = {name: number for number, name in enumerate(known.names)}
    owners = torch.tensor([numbers[name] for name in known.names])
    rows, firsts, counts = left_out.rows, left_out.firsts, known.statistics.counts
    labels = owners[rows]
    prior = torch.where(torch.isin(owners, labels), 1.0, OLD_CLASS_ODDS).log().masked_fill(counts == 0, -torch.inf)
    best = torch.cat([left_out.cosines(part).amax(dim=1) for part in left_out.sample.split(SCORED_AT_ONCE)])
    unit = best.mean().clamp_min(1e-6)
    # Copies under one label count as one image together.
    _, sets, sizes = (firsts * len(owners) + labels).unique(return_inverse=True, return_counts=True)
    weights = 1 / sizes[sets]
    new_weights = torch.where(is_new, weights, 0)

    against = torch.empty(len(SCALES), len(rows))  # the log odds of another class, from the image alone
    rivals = torch.empty(len(SCALES), len(rows), dtype=torch.long)
    attraction = torch.zeros(len(owners))
    for part in torch.arange(len(rows)).split(SCORED_AT_ONCE):
        cosines, is_own = left_out.cosines(part) / unit, labels[part, None] == owners
        attraction += new_weights[part] @ (LEANING_SCALE * cosines).softmax(dim=1)
        for number, scale in enumerate(SCALES):
            logits = scale * cosines + prior
            others, own = logits.masked_fill(is_own, -torch.inf), logits.masked_fill(~is_own, -torch.inf)
            against[number, part] = others.logsumexp(dim=1) - own.logsumexp(dim=1)
            rivals[number, part] = others.argmax(dim=1)
    attraction *= len(rows[is_new].unique()) / new_weights.sum().clamp_min(1)

    is_counted = left_out.held[firsts] & (labels[firsts] == labels)
    judged = owners.bincount(counts)[labels] + ~is_counted >= MIN_IMAGES
    if not judged.any() or len(owners[counts > 0].unique()) < 2:
        return CrossValidated(known, rows, left_out.means, attraction, torch.full((len(rows),), -torch.inf), rows)
    scale_number, prior_odds = _fit_errors(against[:, judged], weights[judged], len(labels.unique()))
    doubts = (against[scale_number] + prior_odds).masked_fill(~judged, -torch.inf)
    return CrossValidated(known, rows, left_out.means, attraction, doubts, rivals[scale_number])


def _fit_errors(against: Tensor, weights: Tensor, classes: int) -> tuple[int, Tensor]:
    """A label is taken to be right, or with some rate drawn at random. That rate and the softmax's scale are fitted.

    Returns the scale's place in `SCALES`, and the prior log odds of one particular wrong label.
    """
    right, each_wrong = 1 - ERROR_RATES[:, None], ERROR_RATES[:, None] / max(classes - 1, 1)
    by_scale = [(right * (-odds).sigmoid() + each_wrong * odds.sigmoid()).log() @ weights for odds in against]
    likelihoods = torch.stack(by_scale) + SCALE_PRIOR[:, None]
    # Labels that are wrong in one way pull a mean towards them. In large classes that outweighs the prior on the scale.
    if _are_separate(against[-1], weights):
        likelihoods[:-1] = -torch.inf
    scale, rate = divmod(int(likelihoods.argmax()), len(ERROR_RATES))
    return scale, (each_wrong / right)[rate].log()


def _are_separate(against: Tensor, weights: Tensor) -> bool:
    """Whether overlap cannot explain the contradicted labels: it puts more images near a boundary than far across."""
    half_margin = against.abs().median() / 2
    borderline, across = weights[against.abs() <= half_margin].sum(), weights[against > half_margin].sum()
    return bool(borderline < MAX_BORDERLINE * across and across <= ERROR_RATES[-1] * weights.sum())


def suspects(scored: CrossValidated) -> list[Suspect]:
    """Those likelier wrong than right, worst first. A class always keeps its most credible image."""
    names, rows, found = scored.known.names, scored.rows.tolist(), []
    left, doubts = scored.rows.bincount().tolist(), scored.doubts.sigmoid().tolist()
    for index in scored.doubts.argsort(descending=True, stable=True).tolist():
        if doubts[index] > PROBABLY and left[rows[index]] > 1:
            left[rows[index]] -= 1
            found.append(Suspect(index, names[rows[index]], names[scored.rivals[index]], doubts[index]))
    return found


def has_learnt(known: StoredClasses, features: Tensor, labels: list[str]) -> bool:
    """Whether the stored statistics seem to hold these very images, which would then vouch for themselves.

    The mean of n fresh images misses the stored mean by at least the class's variance over n.
    """
    placed, rows = known.placed(features, labels)
    stored, gain = placed.statistics, known.statistics.gain(known.settings.width)
    counts = rows.bincount(minlength=len(stored.counts))
    means = torch.zeros_like(stored.means).index_add(0, rows, features) / counts.clamp_min(1)[:, None]
    squares = [((features[part] - means[rows[part]]) * gain).square().sum(dim=1) for part in chunks(len(rows))]
    spreads = torch.zeros(len(counts)).index_add(0, rows, torch.cat(squares))
    gaps = ((means - stored.means) * gain).square().sum(dim=1) * counts * (counts - 1)
    compared = (counts >= MIN_IMAGES) & (stored.counts > 0)
    return bool((gaps < LEARNT_GAP * spreads)[compared].any())


def at_risk(before: StoredClasses, after: CrossValidated) -> list[dict[str, Any]]:
    """Each such `class`, and the new one that it loses most `to`; the worst first."""
    names, present = after.known.names, after.known.statistics.counts > 0
    was = F.pad(before.statistics.counts, (0, len(names) - len(before.names))) > 0
    old, new = was.nonzero().flatten(), (present & ~was).nonzero().flatten()
    if not len(old) or not len(new):
        return []
    losses, takers = _simulated_losses(after.means, old, new)
    most, found = max(round(SHARE_NAMED * len(old)), 1), dict[str, str]()
    risks = (losses + MUTUAL * after.attraction[old]) * (losses >= LEAST_LOSS)
    for place, index in enumerate(risks.argsort(descending=True, stable=True).tolist()):
        if losses[index] >= (LEAST_LOSS if place < most else CLEAR_LOSS):
            found.setdefault(names[old[index]], names[takers[index]])
    return [{"class": name, "to": taker} for name, taker in found.items()]


def _simulated_losses(means: Tensor, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Draw images round each old class's whitened mean. It loses those that it won, if a new class wins them."""
    directions, lengths = F.normalize(means, dim=1), means.norm(dim=1)
    signals = SIGNAL * lengths / lengths[torch.cat([old, new])].mean().clamp_min(1e-12)
    noise = torch.randn(SAMPLES, means.shape[1], generator=torch.Generator().manual_seed(0)) @ directions.T
    nearness = (directions[old] @ directions[new].T).amax(dim=1)
    losses, takers = torch.zeros(len(old)), new[:1].repeat(len(old))
    for index in nearness.topk(min(CANDIDATES, len(old))).indices.tolist():
        row = old[index]
        scores = noise + (signals[row] - noise[:, row, None]) * (directions @ directions[row])
        best, winners = scores[:, new].max(dim=1)
        lost = (scores[:, old].argmax(dim=1) == index) & (best > scores[:, row])
        if lost.any():
            losses[index], takers[index] = lost.float().mean(), new[winners[lost].mode().values]
    return losses, takers


def alike_classes(known: StoredClasses, holders: Tensor) -> list[tuple[str, str]]:
    """`holders` [rows, adapters] says who had each row. Two that one adapter had are known to differ."""
    statistics = known.statistics
    counts, variance = statistics.counts, statistics.variance()
    doubtful = (~holders.all(dim=1)).nonzero().flatten()
    if not len(doubtful):
        return []
    means = known.whiten(statistics.means[:0])[1]
    nearest: dict[int, int] = {}
    for rows in doubtful.split(SCORED_AT_ONCE):
        # In units of the means' noise, or a class of few images would be far from everything.
        distances = torch.cdist(means[rows], means).square() / (1 / counts[rows, None] + 1 / counts)
        distances = torch.cat([distances.scatter(1, rows[:, None], torch.inf), distances[:, :1] + torch.inf], dim=1)
        (best, second), others = (part.T for part in distances.topk(2, dim=1, largest=False))
        clear = best < NEARER * second
        nearest |= dict(zip(rows[clear].tolist(), others[0][clear].tolist(), strict=True))

    pairs, unit = [], variance + 0.01 * variance.mean() / statistics.gain(known.settings.width).square() + 1e-12
    for row, other in nearest.items():
        gap = ((statistics.means[row] - statistics.means[other]).square() / unit).sum()
        by_chance = (variance / unit).sum() * (1 / counts[row] + 1 / counts[other])
        is_open = known.names[row] != known.names[other] and not (holders[row] & holders[other]).any()
        if row < other and nearest.get(other) == row and is_open and gap <= CHANCE * by_chance:
            pairs.append((known.names[row], known.names[other]))
    return pairs
