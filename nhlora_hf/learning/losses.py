"""The terms of the objective: the paper's seven (section 7), one other kind of retention, and two on the patches."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.distributed import world_size
from nhlora_hf.heads.base import TRAINING_SCALE

INSTANCE_SCALE = 10.0


def classification(logits: Tensor, labels: Tensor, margin: float = 0.0) -> Tensor:
    """Cross-entropy, with each image's own logit lowered by `margin`."""
    return F.cross_entropy(logits - margin * F.one_hot(labels, logits.shape[1]), labels)


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) over the old classes' logits [B, classes], times the squared temperature."""
    student, teacher = ((logits / temperature).log_softmax(dim=1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


def feature_retention(student: Tensor, teacher: Tensor) -> Tensor:
    """[B, layers, d]: squared distance, summed over the layers."""
    return (student - teacher).square().sum(dim=(1, 2)).mean()


def relation_distillation(student: Tensor, teacher: Tensor, soft: float = 0.2, sharp: float = 0.01) -> Tensor:
    """Co2L's IRD. [B, d]: cross-entropy between each row's softmaxes over its cosines to the other rows."""
    others = ~torch.eye(len(student), dtype=torch.bool, device=student.device)

    def cosines(rows: Tensor) -> Tensor:
        rows = F.normalize(rows, dim=1)
        return (rows @ rows.T)[others].view(len(rows), len(rows) - 1)

    targets = (cosines(teacher.detach()) / sharp).softmax(dim=1)
    return -(targets * (cosines(student) / soft).log_softmax(dim=1)).sum(dim=1).mean()


def orthogonality(down: Tensor, others: Tensor) -> Tensor:
    """|A_s A_u^T|^2 for A of shape [rank, in]; `others` stacks the ranks of every other slot."""
    return (down @ others.T).square().sum()


def rank(masks: list[Tensor]) -> Tensor:
    """The number of active ranks."""
    return torch.cat(masks).sum()


def growth(novelty: Tensor, conflict: Tensor) -> Tensor:
    """[blocks]: the expected number of slots opened."""
    return (novelty * conflict).sum()


def balance(routing: Tensor) -> Tensor:
    """[B, slots]: KL(mean routing || uniform)."""
    mean = routing.mean(dim=0)
    return (mean * (mean * len(mean)).clamp_min(1e-12).log()).sum()


def gather(rows: Tensor) -> Tensor:
    """All processes' rows, of which each has as many. A loss on them gives DDP the gradient of one large batch."""
    return _Gather.apply(rows) if world_size() > 1 else rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient.chunk(world_size())[dist.get_rank()]


class PatchLosses(nn.Module):
    """A temporary cosine head on the pooled patches, and instance discrimination. Only `rows` goes in a checkpoint.

    Cross-entropy over a task's few classes teaches the adapters to ignore whatever else tells images apart, and later
    classes need just that. So each augmented view must also be recognised as its own image, among the features that
    the task's images had before training (Wu et al., 2018). That keeps the detail, and teaches invariance.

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
        return {"patch": classification(logits, labels, TRAINING_SCALE * margin), "instance": instance}


def _mean_cosines(first: Tensor, second: Tensor) -> Tensor:
    """[n, m]: the mean over the vectors, for unit vectors [n, vectors, d] and [m, vectors, d]."""
    return torch.einsum("nvd,mvd->nm", first, second) / max(first.shape[1], 1)
