"""`Head`: what every head of an adapter shares. A subclass says how it scores, and how it is fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.heads.queries import QuerySlot, attend
from nhlora_hf.heads.statistics import ClassStatistics, Fold

TRAINING_SCALE = 16.0


@dataclass(frozen=True)
class HeadSettings:
    """What a head is told of its adapter.

    Args:
        width: The backbone's hidden size. The first `width` features are the CLS token, normalised to length 1.
        pooled: How many vectors of pooled patch tokens follow it, each as wide.
        shrinkage: The ridge, as a multiple of the mean variance.
        patch_gain: The weight of the pooled patches. With None, it is chosen on held-out images.
        reject_rate: The share of known images that the thresholds are to reject.
        distances: Whether to store the buffers for Mahalanobis novelty scores.
        groups: The group of each pooled vector, if the groups are weighted by how well they separate the classes.
            `patch_gain` then multiplies those weights, and None stands for 1.
    """

    width: int
    pooled: int
    shrinkage: float
    patch_gain: float | None
    reject_rate: float
    distances: bool = False
    groups: tuple[str, ...] = ()

    @property
    def features(self) -> int:
        """How many numbers describe an image."""
        return self.width * (1 + self.pooled)


class Head(nn.Module):
    """The cosine between an image's features and each row of `weight`. Override `fit`, and `cosines` if need be.

    Buffers are saved with the adapter. Only `weight` and `thresholds` may have a row for each class.

    Args:
        settings: The sizes and options.
        rows: One for each class, and one more for each class that was merged into another.
    """

    reads_patches = True  # False gives it the CLS token alone
    trains_rows = False  # True keeps the rows that gradient descent left, so that a task always takes steps
    takes_queries = False  # True lets tasks add query slots, which reorder its cosines
    weight: Tensor
    scale: Tensor
    thresholds: Tensor

    def __init__(self, settings: HeadSettings, rows: int) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("weight", torch.zeros(rows, settings.features))
        self.register_buffer("scale", torch.tensor(TRAINING_SCALE))
        self.register_buffer("thresholds", torch.zeros(rows))
        self.members: Tensor | None = None
        self.queries = nn.ModuleList()
        self.normal: Any = None  # the `PatchGaussians` of an adapter that has a normal class

    @property
    def query_slots(self) -> list[QuerySlot]:
        """Oldest first."""
        return cast(list[QuerySlot], list(self.queries))

    def attend(self, inputs: Tensor) -> Tensor:
        """[B, query slots, d]: what each slot pools. There must be one at least.

        Args:
            inputs: [B, patches, d + 2], from `query_inputs`.
        """
        return torch.stack([attend(inputs, slot.query) for slot in self.query_slots], dim=1)

    def fit(self, statistics: ClassStatistics, patch_gain: float) -> Tensor:
        """Set the head's tensors. It runs after every task: once without each cross-validation fold, then on all.

        Args:
            statistics: Of all classes so far. Leave them as they are.
            patch_gain: The weight of the pooled patches.

        Returns:
            [rows]: the cosine expected for an image of each class. Return ones if you have no estimate.
        """
        self.weight = F.normalize(statistics.means, dim=1)
        return torch.ones_like(statistics.counts)

    def fitter(self, statistics: ClassStatistics, patch_gain: float) -> Callable[[Fold | None], Tensor]:
        """A function that fits without a fold, or on all images. Override it if those fits can share work.

        Args:
            statistics: Of all classes so far, the folds' images included.
            patch_gain: The weight of the pooled patches.
        """
        return lambda fold: self.fit(fold.others() if fold else statistics, patch_gain)

    def cosines(self, features: Tensor) -> Tensor:
        """Scores between -1 and 1, [B, rows].

        Args:
            features: [B, features].
        """
        return F.normalize(features.float(), dim=1) @ self.weight.float().T

    def familiarity(self, features: Tensor) -> Tensor | None:
        """[B]: an in-distribution score, high for known images. With None, novelty comes from the top cosine.

        Args:
            features: [B, features].
        """
        return None

    def imprint(self, class_means: Tensor) -> Tensor:
        """Provisional rows for new classes, until the task ends.

        Args:
            class_means: [new classes, features].
        """
        return F.normalize(class_means, dim=1)

    def forward(self, features: Tensor, attended: Tensor | None = None) -> Tensor:
        """Logits [B, classes].

        Args:
            features: [B, features].
            attended: From `attend`. Without it, the query slots have no say.
        """
        with torch.autocast(features.device.type, enabled=False):
            cosines = self.cosines(features)
            if attended is not None:
                for slot, pooled in zip(self.query_slots, attended.unbind(dim=1), strict=True):
                    cosines = slot(cosines, pooled)
            return self.by_class(self.scale * cosines)

    def by_class(self, logits: Tensor) -> Tensor:
        """Logits [B, classes]. A merged class's probability is the sum of its parts'.

        Args:
            logits: [B, rows].
        """
        if self.members is None:
            return logits
        return F.pad(logits, (0, 1), value=-torch.inf)[:, self.members.to(logits.device)].logsumexp(dim=2)

    def rejects(self, logits: Tensor) -> Tensor:
        """[B]: whether even the likeliest class falls short of its threshold.

        Args:
            logits: [B, classes].
        """
        best, classes = logits.max(dim=1)
        return best < self.scale * self.class_thresholds()[classes]

    def class_thresholds(self) -> Tensor:
        """[classes]. A merged class has the lowest of its parts'."""
        if self.members is None:
            return self.thresholds
        return F.pad(self.thresholds, (0, 1), value=torch.inf)[self.members.to(self.thresholds.device)].amin(dim=1)

    def grow(self, class_means: Tensor) -> None:
        """Add a row for each new class, leaving the old classes' logits as they are.

        Args:
            class_means: [new classes, features].
        """
        for slot in self.query_slots:
            slot.keep_rows(torch.arange(len(self.weight), device=self.weight.device), len(class_means))
        self.weight = torch.cat([self.weight, self.imprint(class_means)])
        self.thresholds = F.pad(self.thresholds, (0, len(class_means)), value=-1.0)

    def keep_rows(self, rows: Tensor) -> None:
        """Drop all other rows.

        Args:
            rows: Those that stay, in their new order.
        """
        self.weight, self.thresholds = self.weight[rows], self.thresholds[rows]
        for slot in self.query_slots:
            slot.keep_rows(rows)

    def group_rows(self, row_classes: list[int]) -> None:
        """Set `members` [classes, most rows], which lists each class's rows, padded with -1.

        Args:
            row_classes: The class of each row; empty if no class was merged.
        """
        groups: list[list[int]] = [[] for _ in set(row_classes)]
        for row, owner in enumerate(row_classes):
            groups[owner].append(row)
        most = max(map(len, groups), default=0)
        padded = [rows + [-1] * (most - len(rows)) for rows in groups]
        self.members = torch.tensor(padded, device="cpu") if groups else None
