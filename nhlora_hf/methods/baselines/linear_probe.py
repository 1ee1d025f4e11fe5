"""Logistic regression on the frozen features of every image so far. It keeps them all, so it is not rehearsal-free."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.heads.token_heads import TokenHead, TrainedTask, extend, memory
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.interface import TaskSettings, TaskState

logger = logging.getLogger(__name__)


class LogisticHead(TokenHead):
    bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("bias", torch.zeros(0))
        self.memory: Any = memory(tokens=torch.zeros(0, width), rows=torch.zeros(0, dtype=torch.long))

    def add_classes(self, count: int) -> None:
        extend(self, "weight bias", count)

    def learn(self, trained: TrainedTask) -> None:
        """As ten lines of scikit-learn would: standardised, with C = 1."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        kept = self.memory
        kept.tokens = torch.cat([kept.tokens, trained.tokens])
        kept.rows = torch.cat([kept.rows, trained.rows[trained.labels]])
        if len(self.weight) > 1:
            scaler = StandardScaler()
            fitted = LogisticRegression(max_iter=2000).fit(scaler.fit_transform(kept.tokens.cpu()), kept.rows.cpu())
            weight = fitted.coef_ / scaler.scale_
            # Of two classes, scikit-learn scores only the second.
            self.weight[-len(weight) :] = self.weight.new_tensor(weight)
            self.bias[-len(weight) :] = self.bias.new_tensor(fitted.intercept_ - weight @ scaler.mean_)

    def forward(self, token: Tensor) -> Tensor:
        return F.linear(token, self.weight, self.bias)


class LinearProbe(Method):
    drifts = False
    head: Any

    def make_head(self) -> TokenHead:
        return LogisticHead(self.width)

    def begin_task(self, task: Task, settings: TaskSettings) -> TaskState:
        if self.head is not None and not self.log:
            logger.warning("linear_probe is not rehearsal-free: it keeps the features of every image")
        return super().begin_task(task, settings)

    def keeps_images(self) -> int:
        return 0 if self.head is None else len(self.head.memory.rows)

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        if self.head is not None:
            extend(self.head.memory, "tokens rows", len(tensors.get("head.memory.rows", ())))
