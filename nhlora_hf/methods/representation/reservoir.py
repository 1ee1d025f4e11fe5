"""A buffer in which every image ever offered is equally likely to be. All processes keep the same one."""

import numpy as np
import torch
from torch import Tensor

from nhlora_hf.distributed import gather, rank, world_size
from nhlora_hf.methods.representation.base import ViewMethod, ViewTask

DRAW, OFFER, OTHER = range(3)


class Reservoir:
    def __init__(self, store: dict[str, Tensor], capacity: int, seed: int, **blank: Tensor) -> None:
        """It lives in `store`. Each of `blank` has the shape of one part of an entry."""
        self.store, self.capacity, self.seed = store, capacity, seed
        self.offered = store.setdefault("offered", torch.tensor(0))
        for name, part in blank.items():
            store.setdefault(name, part.new_zeros(capacity, *part.shape))

    def chance(self, purpose: int = OTHER) -> np.random.Generator:
        """The same in every process, and after a resume. It moves on with each offer."""
        return np.random.default_rng([self.seed, int(self.offered), purpose])

    def draw(self, count: int) -> Tensor:
        """Up to `count` places for this process, none of them twice."""
        places = self.chance(DRAW).permutation(min(int(self.offered), self.capacity))
        each = min(count, len(places) // world_size())
        return torch.from_numpy(places[rank() * each : (rank() + 1) * each])

    def offer(self, **parts: Tensor) -> None:
        parts = {name: gather(part.detach()).cpu() for name, part in parts.items()}
        count, chance = len(next(iter(parts.values()))), self.chance(OFFER)
        for row, number in enumerate(range(int(self.offered), int(self.offered) + count)):
            place = number if number < self.capacity else int(chance.integers(number + 1))
            if place < self.capacity:
                for name, part in parts.items():
                    self.store[name][place] = part[row]
        self.offered += count


def open_reservoir(method: ViewMethod, current: ViewTask, **blank: Tensor) -> None:
    """Give a task the method's buffer, which its checkpoints then hold."""
    current.buffer = Reservoir(method.replay, method.options.buffer_size, current.seed, **blank)
    current.step_state |= {f"replay.{name}": part for name, part in method.replay.items()}
