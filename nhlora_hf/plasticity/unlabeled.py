"""The two ends of a task without labels. Guesses stand in for them, and no class is added or counted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.errors import require
from nhlora_hf.plasticity.boundary import Boundary
from nhlora_hf.plasticity.calibration import calibrate
from nhlora_hf.plasticity.guessing import guess_classes, guess_clusters
from nhlora_hf.plasticity.recording import Recording
from nhlora_hf.plasticity.sensing import Survey, encode_sample


class UnlabeledBoundary(Boundary):
    def _take_in(self) -> None:
        adapter, feed, width = self.adapter, self.feed, self.adapter.backbone.width
        features = encode_sample(adapter, feed, torch.arange(len(feed))).features
        known = bool(adapter.config.classes)
        guesses = guess_classes(adapter.head, features, width) if known else guess_clusters(features[:, :width])
        self.rows, labels = guesses.unique(return_inverse=True)
        feed.classes, feed.labels = list(map(str, self.rows.tolist())), labels.cpu()
        self.new_classes = []
        self.others = self.memory.moments.counts > 0
        if known:
            self.others[self.rows] = False
            reason = self._why_head_only()
            require(not reason, f"cannot learn without labels, as the adapter would not train: {reason}")

    def _why_untrainable(self) -> str | None:
        return super()._why_untrainable() if self.adapter.config.classes else None

    def _training_head(self, found: Survey) -> None:
        width, stored = self.adapter.backbone.width, self._stored_rows()
        self.own_rows = stored[self.rows] if len(stored) else F.normalize(found.class_means[:, :width], dim=1)
        self.other_rows, self.local_loss = stored[self.others], False

    def _store(self, recording: Recording, head_rows: Tensor | None) -> None:
        """The way from the known images to these says nothing of the class, so the head learns to discount it."""
        if self.adapter.config.classes:
            stored, seen = self.memory.moments, recording.moments
            shift = seen.counts @ (seen.means - stored.means[self.rows]) / seen.counts.sum()
            stored.discount(shift, float(seen.counts.sum()), self.adapter.backbone.width)
            calibrate(self.adapter, self.memory)
