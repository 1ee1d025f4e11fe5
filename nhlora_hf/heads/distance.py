"""The relative Mahalanobis distance: to the nearest class, less that to all classes taken as one.

Whatever the class means do not span cancels out. So it needs a row for each class, and no precision matrix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.covariance import Covariance

MIN_ROWS = 8  # fewer means span so little that the cosine does as well, or better
# A wholly foreign image may differ only outside that span, so this share of its squared length counts too.
LENGTH_SHARE = 0.02


class RelativeDistance(nn.Module):
    """Beside a head whose `weight` is the class means times the precision, each row up to a factor."""

    factors: Tensor
    offsets: Tensor
    background: Tensor
    length_weight: Tensor

    def __init__(self, rows: int, features: int) -> None:
        super().__init__()
        self.register_buffer("factors", torch.zeros(rows))
        self.register_buffer("offsets", torch.zeros(rows))
        self.register_buffer("background", torch.zeros(min(rows, features), features))
        self.register_buffer("length_weight", torch.zeros(()))

    def fit(self, means: Tensor, solved: Tensor, covariance: Covariance, norms: Tensor, rest: float) -> None:
        """`means` are standardised, and `solved` is their product with the precision.

        The head's rows are divided by `norms`, and both they and its whitened features are too long by `rest`'s root.
        """
        rows, lengths = len(means), (solved * means).sum(dim=1)
        if rows > means.shape[1]:  # only their outer products matter, and fewer rows have the same
            means = torch.linalg.qr(off_mps(means), mode="r").R.to(means)
            solved = covariance.solve(means)
        # All classes as one have the covariance C + M'M / rows, whose inverse differs from C's by `background` squared.
        spreads, directions = torch.linalg.eigh(off_mps(solved).double() @ off_mps(means).double().T)
        background = (directions / (spreads.clamp_min(0) + rows).sqrt()).T.float().to(solved) @ solved
        unit = lengths.mean().clamp_min(1e-12)  # in which scores stay comparable from one task to the next
        self.factors, self.offsets = 2 * norms / rest**0.5 / unit, lengths / unit
        self.length_weight = LENGTH_SHARE / rest / unit
        self.background = (background / unit.sqrt()).contiguous()

    def forward(self, standardised: Tensor, whitened: Tensor, weight: Tensor) -> Tensor:
        """[B]: the distance, negated, so that a known image scores high."""
        nearest = (standardised @ weight.float().T * self.factors - self.offsets).amax(dim=1)
        background = (standardised @ self.background.float().T).square().sum(dim=1)
        return nearest - background - self.length_weight * whitened.square().sum(dim=1)

    def keep_rows(self, rows: Tensor, more: int = 0) -> None:
        """Follow the head's shape until the next `fit`. The `more` new rows are near to nothing."""
        self.factors, self.offsets = (
            F.pad(self.factors[rows], (0, more)),
            F.pad(self.offsets[rows], (0, more), value=1e4),
        )
        size = min(len(self.factors), self.background.shape[1])
        self.background = F.pad(self.background[:size], (0, 0, 0, max(size - len(self.background), 0)))
