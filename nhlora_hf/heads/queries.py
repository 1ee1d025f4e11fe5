"""Query slots: a way for a later task to grow the network without changing a feature that old classes depend on.

A slot is one learnt query, which attends to an image's patch tokens while nothing attends to it. The mean of the
tokens under its attention is a new feature vector, with class statistics and an LDA of its own. Classes that were
learnt before the slot have no statistics there, so a slot only reorders the classes that it has seen:

    blend = (1 - share) * cosines + share * the slot's scores
    cosines = blend - max(blend) + max(cosines),    over the slot's classes

Its best row thus keeps the cosine with which it competes against the other classes.

References:
    Ilse, Tomczak and Welling, 2018. Attention-based Deep Multiple Instance Learning.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.heads.separation import discriminant, separations
from nhlora_hf.heads.statistics import ClassStatistics

MIN_IMAGES = 5  # that a slot must have seen of a class in order to score it
MIN_SHARE = 0.5  # of the class's images, as later ones are often its hard cases
STRENGTH = 0.35  # the weight of a slot that separates its classes as well as the head's best vector does
MAX_ADVANTAGE = 1.5
BELOW_ANY = -1e4  # score; an infinite one would make NaN in a slot that scores no row
LEAST_SIGNAL = 0.05  # the share of a mean's squared norm that is never put down to sampling noise
MAX_CLASSES = 256  # that are compared with each other
STEPS = 100
BATCH_SIZE = 16
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.1
PRIOR_RATE = 0.05  # for the weights of salience and closeness, which start at 1
DROPOUT = 0.3
LABEL_SMOOTHING = 0.1


def attend(inputs: Tensor, query: Tensor) -> Tensor:
    """[B, d]: the tokens' mean under a query [d + 2]. `inputs` [B, patches, d + 2] are from `query_inputs`."""
    with torch.autocast(inputs.device.type, enabled=False):
        attention = (inputs @ query.float()).softmax(dim=1)
        return (attention[:, None] @ inputs)[:, 0, :-2]


class QuerySlot(nn.Module):
    """One query, and the LDA on what it pools.

    Attributes:
        query: [d + 2]: its last two entries weigh a patch's salience and its closeness to the centre.
        weight: [rows, d]: with `bias` [rows], the LDA, scaled to the size of the head's cosines.
        scored: [rows]: 1 for the rows that it scores, and 0 for the others.
        share: []: its share of the blend.
    """

    query: Tensor
    weight: Tensor
    bias: Tensor
    scored: Tensor
    share: Tensor

    def __init__(self, width: int, rows: int) -> None:
        super().__init__()
        shapes = {"query": (width + 2,), "weight": (rows, width), "bias": (rows,), "scored": (rows,), "share": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, cosines: Tensor, pooled: Tensor) -> Tensor:
        """The head's `cosines` [B, rows], reordered by what the query has `pooled` [B, d]."""
        scores = F.linear(pooled, self.weight.float(), self.bias.float())
        blend = cosines + self.share.float() * (scores - cosines)
        is_scored = self.scored > 0
        best, best_blend = (
            torch.where(is_scored, own, BELOW_ANY).amax(dim=1, keepdim=True) for own in (cosines, blend)
        )
        return torch.where(is_scored, blend - best_blend + best, cosines)

    def keep_rows(self, rows: Tensor, more: int = 0) -> None:
        """Match the head's rows until the next fit. It does not score the `more` new ones."""
        self.weight = F.pad(self.weight[rows], (0, 0, 0, more))
        self.bias = F.pad(self.bias[rows], (0, more))
        self.scored = F.pad(self.scored[rows], (0, more))


def train_query(inputs: Tensor, labels: Tensor) -> Tensor:
    """A query [d + 2] whose pooled tokens tell the classes apart, learnt with a temporary linear head.

    Args:
        inputs: [images, patches, d + 2], from `query_inputs`.
        labels: [images], counted from 0.
    """
    width, device = inputs.shape[2] - 2, labels.device
    generator = torch.Generator().manual_seed(0)
    some = inputs[:: len(inputs) // 64 + 1, :, :width].flatten(0, 1).float().to(device)
    centre = some.mean(dim=0)
    scale = (some - centre).square().mean().clamp_min(1e-12).rsqrt()
    direction = torch.zeros(width, device=device, requires_grad=True)
    prior = torch.ones(2, device=device, requires_grad=True)
    classifier = torch.zeros(int(labels.max()) + 1, width, device=device, requires_grad=True)
    groups: list[dict[str, Any]] = [
        {"params": [direction, classifier]},
        {"params": [prior], "lr": PRIOR_RATE, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for _ in range(STEPS):
            batch = torch.randint(len(labels), (BATCH_SIZE,), generator=generator)
            pooled = attend(inputs[batch].to(device).float(), torch.cat([direction * scale, prior]))
            kept = (torch.rand(pooled.shape, generator=generator) >= DROPOUT).to(pooled) / (1 - DROPOUT)
            logits = ((pooled - centre) * scale * kept) @ classifier.T
            optimizer.zero_grad()
            F.cross_entropy(logits, labels[batch], label_smoothing=LABEL_SMOOTHING).backward()
            optimizer.step()
    return torch.cat([direction * scale, prior]).detach()


def scored_rows(seen: ClassStatistics, counts: Tensor) -> Tensor:
    """The rows that a slot with these statistics scores. `counts` are the head's. Empty if there would be one."""
    rows = ((seen.counts >= MIN_IMAGES) & (seen.counts >= MIN_SHARE * counts)).nonzero().flatten()
    return rows if len(rows) > 1 else rows[:0]


def fit_slots(
    slots: Sequence[QuerySlot],
    pooled: Sequence[ClassStatistics],
    statistics: ClassStatistics,
    head: Any,
    expected: Tensor,
) -> list[float]:
    """Fit each slot's LDA and share. Returns each slot's influence, where the head's is 1.

    Args:
        slots: Oldest first.
        pooled: The statistics of each slot's features.
        statistics: Those of the head's features.
        head: A `Head` that is fitted to them.
        expected: [rows]: the cosine that it expects for an image of each class.
    """
    settings = head.settings
    influences: list[float] = []
    for slot, seen in zip(slots, pooled, strict=True):
        slot.weight, slot.bias, slot.scored = (
            torch.zeros_like(like) for like in (seen.means, seen.counts, seen.counts)
        )
        rows = scored_rows(seen, statistics.counts)
        influence = 0.0
        if len(rows):
            lda = discriminant(seen.part(rows, slice(None)), settings.shrinkage)
            rival = max(separations(statistics, settings.width, settings.shrinkage, rows))
            influence = STRENGTH * min(lda.separation / max(rival, 1e-12), MAX_ADVANTAGE)

            # Scale the scores so that an image's own class leads the others by as much as it does in the head.
            some = rows[:MAX_CLASSES]
            cosines = head.cosines(statistics.means[some])[:, some]
            lead = (1 - cosines.mean(dim=1) / cosines.diagonal().clamp_min(1e-6)) * expected[some]
            signal = (lda.lengths - lda.noise / seen.counts[rows]).clamp_min(LEAST_SIGNAL * lda.lengths)
            own_lead = (signal / lda.lengths.sqrt()).mean()
            slot.weight[rows] = lda.rows / lda.lengths.sqrt()[:, None] * (lead.mean().clamp_min(0) / own_lead)
            slot.bias[rows] = -slot.weight[rows] @ lda.centre
            slot.scored[rows] = 1.0
        # The slots apply one after another, so these shares make a weighted mean of the head and the slots so far.
        overlaps = [float(other.scored[rows].sum()) / max(len(rows), 1) for other in slots[: len(influences)]]
        earlier = sum(other * overlap for other, overlap in zip(influences, overlaps, strict=True))
        slot.share = torch.full_like(slot.share, influence / (1 + earlier + influence))
        influences.append(influence)
    return influences
