"""What evaluation needs of a model, whatever its method."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from nhlora_hf.data.feed import Batch, FrozenPart
from nhlora_hf.tuner.backbones import Backbone


class Scored(ABC):
    model: Any
    frozen: FrozenPart
    backbone: Backbone
    heads = 1  # the first is the one that predicts
    needs_probe = False  # it has no classifier of its own, so kNN is scored ahead of its heads

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """[heads, B, classes]."""

    @abstractmethod
    def features(self, prefix: Tensor) -> Tensor:
        """[B, features]: what probes read."""

    def answer(self, pixel_values: Tensor) -> Any:
        """One whole forward pass, for timing."""
        if self.needs_probe:
            return self.features(self.frozen.prefix(pixel_values))
        return self.model(pixel_values=pixel_values)

    @abstractmethod
    def sizes(self) -> list[dict[str, int]]:
        """For each head: `parameters_stored`, all that inference needs; `head_parameters`; `active_rank`."""

    @abstractmethod
    def bare_backbone(self) -> AbstractContextManager[Any]:
        """Gives the forward pass of the backbone alone."""
