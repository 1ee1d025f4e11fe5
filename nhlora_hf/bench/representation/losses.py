"""The self-supervised losses, and their projection heads. Projections are [N, 2, d]: image, view, feature."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SUPCON_UNIT = 0.07  # Co2L's code scales its loss by the temperature over this
OFF_DIAGONAL, BARLOW_SCALE = 0.005, 0.1
INVARIANCE, VARIANCE = 25.0, 25.0
EPSILON = 1e-4

MOCO_TEMPERATURE = 0.2
MAX_QUEUE = 65_536

PROTOTYPES = 3000
SWAV_TEMPERATURE, SINKHORN_EPSILON, SINKHORN_ITERATIONS = 0.1, 0.05, 3

NARROW = {"simclr": 256, "byol": 256, "moco": 128, "swav": 128}  # the output of these heads
AVERAGED = ("byol", "moco")  # their targets come from a moving average of the model
MOMENTUM = 0.99  # of that average


def contrastive(views: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """[N, 2]: each view's mean log loss on the other views of its label, among all other views."""
    rows, labels = F.normalize(views.flatten(0, 1), dim=1), labels.repeat_interleave(2)
    own = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    chances = (rows @ rows.T / temperature).masked_fill(own, -torch.inf).log_softmax(dim=1)
    positive = (labels[:, None] == labels) & ~own
    return -(chances.masked_fill(~positive, 0).sum(dim=1) / positive.sum(dim=1)).view(-1, 2)


def supcon(views: Tensor, labels: Tensor, anchors: Tensor, temperature: float) -> Tensor:
    """Images that are no `anchors` [N] add no term of their own, but count in the mean."""
    return temperature / SUPCON_UNIT * (contrastive(views, labels, temperature) * anchors[:, None]).mean()


def simclr(views: Tensor, temperature: float = 0.2) -> Tensor:
    return contrastive(views, torch.arange(len(views), device=views.device), temperature).mean()


def cosine_distance(predicted: Tensor, targets: Tensor) -> Tensor:
    """2 - 2 cos, between views in the same place. No gradient reaches `targets`."""
    return 2 - 2 * F.cosine_similarity(predicted, targets.detach(), dim=2).mean()


def simsiam(predicted: Tensor, views: Tensor) -> Tensor:
    return cosine_distance(predicted, views.flip(1)) / 2 - 1


def byol(predicted: Tensor, averaged: Tensor) -> Tensor:
    """`averaged` comes from the moving average of the model. The two directions are summed."""
    return 2 * cosine_distance(predicted, averaged.flip(1))


def barlow_twins(views: Tensor) -> Tensor:
    first, second = ((views - views.mean(dim=0)) / _deviation(views)).unbind(dim=1)
    correlation = first.T @ second / len(views)
    return BARLOW_SCALE * ((1 - correlation.diagonal()).square().sum() + OFF_DIAGONAL * _off_diagonal(correlation))


def vicreg(views: Tensor) -> Tensor:
    """The covariance terms of the two views are summed, and their variance terms too."""
    centred = (views - views.mean(dim=0)).unbind(dim=1)
    covariance = sum(_off_diagonal(view.T @ view / max(len(view) - 1, 1)) for view in centred) / views.shape[2]
    variance = 2 * F.relu(1 - _deviation(views)).mean()
    return INVARIANCE * F.mse_loss(views[:, 0], views[:, 1]) + VARIANCE * variance + covariance


def contrastive_distillation(predicted: Tensor, frozen: Tensor, temperature: float = 0.2) -> Tensor:
    """Each prediction must pick its own frozen view among all 2N, and the reverse."""
    ours, theirs = (F.normalize(views.flatten(0, 1), dim=1) for views in (predicted, frozen.detach()))
    scores, own = ours @ theirs.T / temperature, torch.arange(len(ours), device=ours.device)
    return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2


def barlow_distillation(predicted: Tensor, frozen: Tensor) -> Tensor:
    pairs = torch.stack([predicted, frozen.detach()], dim=2)
    return (barlow_twins(pairs[:, 0]) + barlow_twins(pairs[:, 1])) / 2


def vicreg_distillation(predicted: Tensor, frozen: Tensor) -> Tensor:
    return INVARIANCE * F.mse_loss(predicted, frozen.detach())


def _deviation(views: Tensor) -> Tensor:
    """Over the images. It stays finite for one image, and for a constant feature."""
    return (views.var(dim=0, correction=int(len(views) > 1)) + EPSILON).sqrt()


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix.square().sum() - matrix.diagonal().square().sum()


def new_queue(images: int, features: int) -> Tensor:
    """[keys, 2, features], at random. A queue longer than the task would hold several keys of each image."""
    return F.normalize(torch.randn(min(images, MAX_QUEUE), 2, features), dim=2)


def moco(projected: Tensor, averaged: Tensor, queue: Tensor) -> Tensor:
    """MoCo (He et al., 2020): a view must pick its other view's key from a queue of earlier keys.

    Keys come from the moving average of the model. They are features of single images, so the queue ends with its task.

    `projected` and `averaged` are [N, 2, features]. The two directions are averaged.
    """
    queries, keys = F.normalize(projected, dim=2).flip(1), F.normalize(averaged.detach(), dim=2)
    positive = (queries * keys).sum(dim=2, keepdim=True)
    negatives = torch.einsum("nvd,kvd->nvk", queries, queue.clone())  # the queue moves on before the backward pass
    return -(torch.cat([positive, negatives], dim=2) / MOCO_TEMPERATURE).log_softmax(dim=2)[..., 0].mean()


def enqueue(queue: Tensor, averaged: Tensor) -> None:
    """The oldest keys leave."""
    queue.copy_(torch.cat([F.normalize(averaged.detach(), dim=2), queue])[: len(queue)])


class Prototypes(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(PROTOTYPES, features), dim=1))

    def forward(self, views: Tensor) -> Tensor:
        """[N, 2, features] -> their cosines [N, 2, prototypes]."""
        return F.normalize(views, dim=2) @ F.normalize(self.weight, dim=1).T


def assignments(cosines: Tensor) -> Tensor:
    """Sinkhorn-Knopp, for each view: every image's shares sum to 1, and all prototypes get about as much."""
    shares = cosines.detach() / SINKHORN_EPSILON
    for _ in range(SINKHORN_ITERATIONS):
        shares = shares.log_softmax(dim=0).log_softmax(dim=2)
    return shares.exp()


def swav(cosines: Tensor) -> Tensor:
    """SwAV (Caron et al., 2020): each view predicts the prototypes that its other view is assigned to."""
    return _swav_cross_entropy(cosines, assignments(cosines).flip(1))


def swav_distillation(predicted: Tensor, frozen: Tensor) -> Tensor:
    """CaSSLe's term, between cosines to the distiller's own prototypes and to the teacher's."""
    return _swav_cross_entropy(predicted, (frozen.detach() / SWAV_TEMPERATURE).softmax(dim=2))


def _swav_cross_entropy(cosines: Tensor, targets: Tensor) -> Tensor:
    return -(targets * (cosines / SWAV_TEMPERATURE).log_softmax(dim=2)).sum(dim=2).mean()


def perceptron(*widths: int, norm: bool = True) -> nn.Sequential:
    """It always normalises by the batch: it serves only training, where it sees the views of all processes."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after), *[nn.BatchNorm1d(after, track_running_stats=False)] * norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def per_view(head: Any, views: Tensor) -> Tensor:
    """Apply a head to [N, 2, d]."""
    return head(views.flatten(0, 1)).unflatten(0, (-1, 2))


def projection_width(base_loss: str, wide: int) -> int:
    return min(wide, NARROW.get(base_loss, wide))


def make_heads(base_loss: str, width: int, wide: int) -> dict[str, nn.Module]:
    output = projection_width(base_loss, wide)
    if base_loss == "simsiam":
        projector = perceptron(width, wide, wide).append(nn.BatchNorm1d(wide, track_running_stats=False))
        return {"projector": projector, "predictor": perceptron(wide, wide // 4, wide)}
    if base_loss == "byol":
        return {"projector": perceptron(width, 2 * wide, output), "predictor": perceptron(output, 2 * wide, output)}
    if base_loss == "swav":
        return {"projector": perceptron(width, wide, output), "prototypes": Prototypes(output)}
    if base_loss in ("simclr", "moco"):
        return {"projector": perceptron(width, wide, output, norm=False)}
    return {"projector": perceptron(width, wide, wide, wide)}


SYMMETRIC = {"simclr": simclr, "barlow": barlow_twins, "vicreg": vicreg}


def self_supervised_loss(
    base_loss: str, heads: Any, projected: Tensor, averaged: Tensor | None, queue: Tensor | None
) -> Tensor:
    """`projected` [N, 2, features]; `averaged` is the same under the moving average. MoCo's `queue` moves on."""
    if base_loss in SYMMETRIC:
        return SYMMETRIC[base_loss](projected)
    if base_loss == "swav":
        return swav(heads.prototypes(projected))
    if queue is not None and averaged is not None:
        contrast = moco(projected, averaged, queue)
        enqueue(queue, averaged)
        return contrast
    predicted = per_view(heads.predictor, projected)
    return simsiam(predicted, projected) if averaged is None else byol(predicted, averaged)
