"""Novelty and rejection from logits and features, alike in `predict`, in `review` and in an exported graph."""

import torch
from torch import Tensor

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import require
from nhlora_hf.heads.novelty import by_cosine, by_distance, novelty
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.forward import NHLoraOutput


class Rejection:
    def __init__(self, adapter: Adapter, reject_rate: float | None = None) -> None:
        """Without a `reject_rate`, the adapter's own decides."""
        self.head, self.scores, self.reject_rate = adapter.head, adapter.config.current_novelty_scores(), reject_rate
        self.own_rate = adapter.config.reject_rate
        if reject_rate is not None:
            require(0 <= reject_rate < 1, f"reject_rate is a fraction below 1, such as 0.05, not {reject_rate}")
            require(
                self.scores,
                "reject_rate needs the scores of held-out images, and this adapter has none: learn a class from two "
                f"images or more, or restore its {STATE_NAME}",
            )

    def __call__(self, output: NHLoraOutput) -> dict[str, Tensor]:
        """Whether each image is `rejected`, and its `novelty`, which is NaN without `scores`."""
        logits = output.logits
        if not self.scores:
            return {"rejected": self.head.rejects(logits), "novelty": torch.full_like(logits[:, 0], torch.nan)}
        score = by_distance(self.head, output.features)
        novelties = novelty(self.scores, by_cosine(self.head, logits) if score is None else score)
        rejected = novelties > 1 - (self.own_rate if self.reject_rate is None else self.reject_rate)
        if self.reject_rate is None and score is None:  # the saved thresholds, as format 1 means them
            rejected = self.head.rejects(logits)
        return {"rejected": rejected, "novelty": novelties}
