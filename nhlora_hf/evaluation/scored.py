"""What evaluation needs of a model, whatever its method."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from nhlora_hf.data.feed import Batch, FrozenPart


class Scored(ABC):
    model: Any
    frozen: FrozenPart
    heads = 1  # the first is the one that predicts

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """[heads, B, classes]."""

    @abstractmethod
    def sizes(self) -> list[dict[str, int]]:
        """For each head: `parameters_stored`, all that inference needs; `head_parameters`; `active_rank`."""

    @abstractmethod
    def bare_backbone(self) -> AbstractContextManager[Any]:
        """Gives the forward pass of the backbone alone."""
