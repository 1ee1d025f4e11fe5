"""Novelty, anomaly and rejection from the model's output, alike in `predict`, in `review` and in an exported graph."""

from typing import Any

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
        self.head, self.config, self.reject_rate = adapter.head, adapter.config, reject_rate
        self.scores = adapter.config.current_novelty_scores()
        if reject_rate is not None:
            require(not self.config.multi_label, "a multi-label adapter rejects no image; leave out reject_rate")
            require(0 <= reject_rate < 1, f"reject_rate is a fraction below 1, such as 0.05, not {reject_rate}")
            require(
                self.scores,
                "reject_rate needs the scores of held-out images, and this adapter has none: learn a class from two "
                f"images or more, or restore its {STATE_NAME}",
            )

    def settings(self) -> dict[str, Any]:
        """What `handler.Parameters` must know of the adapter's kind."""
        if self.config.multi_label:
            return {"label_thresholds": self.head.thresholds.tolist()}
        return {} if self.config.normal_class is None else {"normal_class": self.config.normal_class}

    def __call__(self, output: NHLoraOutput) -> dict[str, Tensor]:
        """Whether each image is `rejected`; its `novelty`, which is NaN without `scores`; and any `anomaly`."""
        logits, rate = output.logits, self.config.reject_rate if self.reject_rate is None else self.reject_rate
        if not self.scores:
            novelties = torch.full_like(logits[:, 0], torch.nan)
            return {
                "rejected": novelties > 1 if self.config.multi_label else self.head.rejects(logits),
                "novelty": novelties,
            }
        score = by_distance(self.head, output.features)
        novelties = novelty(self.scores, by_cosine(self.head, logits) if score is None else score)
        rejected = novelties > 1 - rate
        if self.config.normal_class is not None:  # an unknown defect: not good, and no known defect either
            anomaly = self.head.normal.anomaly(output.heat)
            is_unnamed = rejected | (logits.argmax(dim=1) == self.config.classes.index(self.config.normal_class))
            return {"rejected": (anomaly > 1 - rate) & is_unnamed, "novelty": novelties, "anomaly": anomaly}
        if self.reject_rate is None and score is None:  # the saved thresholds, as format 1 means them
            rejected = self.head.rejects(logits)
        return {"rejected": rejected, "novelty": novelties}
