"""The history bank (equations 10 and 11): a summary of each planned task, with what hindsight says of its plan."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.devices import adaptive_average

POOLED = 32
HORIZON = 32  # older tasks drop out, so that planning does not slow down
SIGNALS = ("novelty", "conflict", "rank", "consolidation", "gate")


def state_width(blocks: int) -> int:
    return 2 * POOLED + blocks + 2


@dataclass(frozen=True)
class History:
    states: Tensor  # [tasks, state]: equation 6
    outcomes: Tensor  # [tasks, 2 * blocks]: slot usage and rank
    priors: Tensor  # [tasks, blocks, signals], in logits
    hindsight: Tensor  # the same shape: what each signal should have been, or -1 where the task could not tell

    @classmethod
    def empty(cls, blocks: int) -> Self:
        signals = blocks, len(SIGNALS)
        return cls(*(torch.zeros(0, *shape) for shape in [(state_width(blocks),), (2 * blocks,), signals, signals]))

    def extended(self, *entry: Tensor) -> Self:
        pairs = zip((self.states, self.outcomes, self.priors, self.hindsight), entry, strict=True)
        return type(self)(*(torch.cat([stored, new[None].to(stored)])[-HORIZON:] for stored, new in pairs))

    def task_state(self, mean: Tensor, variance: Tensor, gradient_norms: Tensor, entropy: float) -> Tensor:
        """Equation 6, each group standardised. Equation 4 compares means through the same pooling."""
        groups = [adaptive_average(group[None, None], POOLED)[0, 0] for group in (mean, variance)]
        groups = [(g - g.mean()) / (g.std(correction=0) + 1e-12) for g in (*groups, (gradient_norms + 1e-12).log())]
        similarity = max(F.cosine_similarity(self.states[:, :POOLED], groups[0][None]).tolist(), default=0.0)
        return torch.cat([*groups, mean.new_tensor([similarity, entropy])])
