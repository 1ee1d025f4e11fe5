"""Labels for images that came without any."""

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor

from nhlora_hf.tuner.head import CosineHead

CLUSTERS = 8
ROUNDS = 5


def guess_classes(head: CosineHead, features: Tensor, width: int) -> Tensor:
    """The head's answers, then a few rounds of k-means from them on the class tokens, the first `width` features.

    The head knows where classes lay in other domains. The images' own clusters correct it.
    """
    rows, tokens = head.cosines(features).argmax(dim=1), features[:, :width]
    tokens = F.normalize(tokens - tokens.mean(dim=0), dim=1)
    for _ in range(ROUNDS):
        present, local = rows.unique(return_inverse=True)
        centres = F.normalize(tokens.new_zeros(len(present), width).index_add(0, local, tokens), dim=1)
        rows = present[(tokens @ centres.T).argmax(dim=1)]
    return rows


def guess_clusters(tokens: Tensor) -> Tensor:
    """For an adapter that knows no class."""
    clusters = KMeans(min(CLUSTERS, len(tokens)), random_state=0).fit_predict(tokens.cpu().numpy())
    return torch.from_numpy(clusters).long().to(tokens.device)
