"""Methods that fit a head to features which change at most once."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.bench.heads import ClassMeans, TokenHead, TrainedTask, extend, memory
from nhlora_hf.bench.method import Inputs, Method
from nhlora_hf.data.streams import Task
from nhlora_hf.devices import off_mps, solve_positive_definite
from nhlora_hf.errors import check_range
from nhlora_hf.learning.open_task import OpenTask, TaskSettings


class SimpleCIL(Method):
    """SimpleCIL (Zhou et al., 2023): the cosine to class means of the frozen backbone's features."""

    drifts = False

    def make_head(self) -> TokenHead:
        return ClassMeans(self.width)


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
    """Logistic regression on the frozen features of every image so far. It keeps them, so is not rehearsal-free."""

    drifts = False
    head: Any

    def make_head(self) -> TokenHead:
        return LogisticHead(self.width)

    def begin_task(self, task: Task, settings: TaskSettings) -> OpenTask:
        if self.head is not None and not self.log:
            logger.warning("linear_probe is not rehearsal-free: it keeps the features of every image")
        return super().begin_task(task, settings)

    def keeps_images(self) -> int:
        return 0 if self.head is None else len(self.head.memory.rows)

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        if self.head is not None:
            extend(self.head.memory, "tokens rows", len(tensors.get("head.memory.rows", ())))


RIDGES = [10.0**power for power in range(-8, 9)]
FITTED_SHARE = 0.8


def best_ridge(features: Tensor, targets: Tensor) -> float:
    """Fit on the first 80% of the rows. Returns the ridge with the least squared error on the rest.

    Args:
        features: [images, random features], in random order.
        targets: [images, classes], one-hot.
    """
    features, targets = off_mps(features), off_mps(targets)
    fitted = max(int(FITTED_SHARE * len(features)), 1)
    seen, held, wanted = features[:fitted].double(), features[fitted:].double(), targets[:fitted].double()
    # One decomposition, of the smaller of the two products, serves every ridge.
    if fitted <= features.shape[1]:
        values, vectors = torch.linalg.eigh(seen @ seen.T)
        left, right = held @ seen.T @ vectors, vectors.T @ wanted
    else:
        values, vectors = torch.linalg.eigh(seen.T @ seen)
        left, right = held @ vectors, vectors.T @ (seen.T @ wanted)
    errors = [(left / (values.clamp_min(0) + ridge) @ right - targets[fitted:]).square().sum() for ridge in RIDGES]
    return RIDGES[int(torch.stack(errors).argmin())]


class RidgeHead(TokenHead):
    projection: Tensor

    def __init__(self, width: int, features: int) -> None:
        super().__init__(features)
        self.register_buffer("projection", torch.randn(width, features))
        self.memory: Any = memory(gram=torch.zeros(features, features), sums=torch.zeros(0, features))

    def add_classes(self, count: int) -> None:
        super().add_classes(count)
        extend(self.memory, "sums", count)

    def learn(self, trained: TrainedTask) -> None:
        order = torch.randperm(len(trained.labels), generator=torch.Generator().manual_seed(0))
        features, labels = F.relu(trained.tokens[order] @ self.projection), trained.labels[order]
        gram = self.memory.gram.addmm_(features.T, features)
        self.memory.sums.index_add_(0, trained.rows[labels], features)
        # A ridge below the Gram matrix's rounding errors would leave it singular.
        floor = torch.finfo(gram.dtype).eps * float(gram.trace())
        ridged = gram.clone()
        ridged.diagonal().add_(max(best_ridge(features, F.one_hot(labels)), floor))
        self.weight = solve_positive_definite(ridged, self.memory.sums.T).T.contiguous()

    def forward(self, token: Tensor) -> Tensor:
        return F.relu(token @ self.projection) @ self.weight.T


class Bottleneck(nn.Module):
    def __init__(self, width: int, inner: int, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.down, self.up, self.scale = nn.Linear(width, inner), nn.Linear(inner, width), scale
        for tensor in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(tensor)

    def forward(self, tokens: Tensor) -> Tensor:
        learning = self.training and self.up.weight.requires_grad
        hidden = F.dropout(F.relu(self.down(tokens.float())), self.dropout, learning)
        return (self.scale * self.up(hidden)).to(tokens.dtype)


class RanPAC(Method):
    """RanPAC (McDonnell et al., 2023): an adapter for task 1 only, then ridge regression on random features."""

    @dataclass
    class Options(Method.Options):
        adapter_width: int = 64
        adapter_scale: float = 0.1
        random_features: int = 10_000
        adapter_dropout: float = 0.1
        training_head: Literal["imprinted", "random"] = "imprinted"

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "adapter_width", 1, 4096)
            check_range(self, "random_features", 1, 20_000)
            check_range(self, "adapter_dropout", 0, 0.9)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-2}
    drifts = False

    def build(self) -> None:
        options = self.options
        blocks = self.layers if options.layers_to_transform else range(self.depth)
        self.first_block = blocks[0]
        self.imprinted = options.training_head == "imprinted"
        settings = options.adapter_width, options.adapter_scale, options.adapter_dropout
        self.adapters = nn.ModuleDict({str(index): Bottleneck(self.width, *settings) for index in blocks})

    def make_head(self) -> TokenHead:
        return RidgeHead(self.width, self.options.random_features)

    def trainable(self) -> Iterable[nn.Parameter]:
        return () if self.log else self.adapters.parameters()

    def token(self, inputs: Inputs) -> Tensor:
        tokens, adapters = inputs.tokens, dict(self.adapters.items())
        for index in range(self.first_block, self.depth):
            first = self.backbone.pooled_tokens if index == self.depth - 1 else None
            tokens = self.backbone.altered_block(index, tokens, beside_mlp=adapters.get(str(index)), first=first)
        return self.backbone.pool(tokens)

    def active_rank(self) -> int:
        return self.options.adapter_width * len(self.adapters)
