"""The losses of hard training on few classes. They act on the pooled patches, most of the head's evidence.

Cross-entropy over a task's few classes teaches the adapters to ignore whatever else tells images apart, and later
classes need just that. So each augmented view must also be recognised as its own image, among the features that the
task's images had before training. That keeps the detail, and teaches invariance to the augmentation.

References:
    Wu et al., 2018. Unsupervised Feature Learning via Non-Parametric Instance Discrimination.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.learning import losses

INSTANCE_SCALE = 10.0


class PatchLosses(nn.Module):
    """A temporary cosine head on the pooled patches, and instance discrimination. Only `rows` goes in a checkpoint.

    Args:
        means: [classes, vectors, d]: the class means of the CLS token and of the pooled vectors that training changes.
        before: [images, vectors, d]: the same features of a sample of the images, before training.
        places: [training items]: each item's place in that sample, or -1.
    """

    def __init__(self, means: Tensor, before: Tensor, places: Tensor) -> None:
        super().__init__()
        self.class_centre = means.mean(dim=0)
        self.image_centre = before.mean(dim=0)
        self.rows = nn.Parameter(F.normalize(means - self.class_centre, dim=2)[:, 1:].clone())
        self.targets = F.normalize(before - self.image_centre, dim=2)
        self.places = places

    def forward(self, features: Tensor, labels: Tensor, indices: Tensor, margin: float) -> dict[str, Tensor]:
        """The unweighted terms, for `features` [B, vectors, d] of the training items at `indices`."""
        pooled = F.normalize(features - self.class_centre, dim=2)[:, 1:]
        logits = TRAINING_SCALE * _mean_cosines(pooled, F.normalize(self.rows, dim=2))
        places = self.places[indices]
        matches = INSTANCE_SCALE * _mean_cosines(F.normalize(features - self.image_centre, dim=2), self.targets)
        instance = F.cross_entropy(matches, places, ignore_index=-1, reduction="sum") / (places >= 0).sum().clamp_min(1)
        return {"patch": losses.classification(logits, labels, TRAINING_SCALE * margin), "instance": instance}


def _mean_cosines(first: Tensor, second: Tensor) -> Tensor:
    """[n, m]: the mean over the vectors, for unit vectors [n, vectors, d] and [m, vectors, d]."""
    return torch.einsum("nvd,mvd->nm", first, second) / max(first.shape[1], 1)
