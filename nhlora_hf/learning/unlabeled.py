"""A task without labels. Guesses stand in for them, and no class is added or counted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.learning.editing import refit_head
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import LearningState
from nhlora_hf.tuner.adapter import Adapter

CLUSTERS = 8
ROUNDS = 5


def guess_rows(adapter: Adapter, cache: FeatureCache) -> Tensor:
    """Relabel the cache with guesses, and return the head's row for each. With no class known, they are clusters."""
    features = encode_sample(adapter, cache, torch.arange(len(cache))).features
    tokens = features[:, : adapter.backbone.width]
    if adapter.config.classes:
        guesses = _correct_guesses(adapter.head.cosines(features).argmax(dim=1), tokens)
    else:
        from sklearn.cluster import KMeans  # slow to import, and only this needs it

        clusters = KMeans(min(CLUSTERS, len(tokens)), random_state=0).fit_predict(tokens.cpu().numpy())
        guesses = torch.from_numpy(clusters).long().to(tokens.device)
    rows, labels = guesses.unique(return_inverse=True)
    cache.classes, cache.labels = list(map(str, rows.tolist())), labels.cpu()
    return rows


def _correct_guesses(rows: Tensor, tokens: Tensor) -> Tensor:
    """The head knows where classes lay in other domains. A few rounds of k-means follow the images' own clusters."""
    tokens = F.normalize(tokens - tokens.mean(dim=0), dim=1)
    for _ in range(ROUNDS):
        present, local = rows.unique(return_inverse=True)
        centres = F.normalize(tokens.new_zeros(len(present), tokens.shape[1]).index_add(0, local, tokens), dim=1)
        rows = present[(tokens @ centres.T).argmax(dim=1)]
    return rows


def discount_shift(adapter: Adapter, state: LearningState, guessed: NewClasses) -> None:
    """The way from the known images to these says nothing of the class, so the head learns to discount it."""
    if adapter.config.classes:
        stored, seen = state.statistics, guessed.statistics
        shift = seen.counts @ (seen.means - stored.means[guessed.rows]) / seen.counts.sum()
        stored.discount(shift, float(seen.counts.sum()), adapter.backbone.width)
        refit_head(adapter, state)
