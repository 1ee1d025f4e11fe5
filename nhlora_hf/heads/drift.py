"""Drift compensation: move the stored statistics as the current task's features moved."""

import torch
from torch import Tensor

from nhlora_hf.devices import solve_positive_definite
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.heads.statistics import ClassStatistics

RIDGE = 1.0
# The map is fitted on new classes and errs on old ones, most of all in the directions in which features moved.
# The covariance widens by this many times that movement, so that the head leans on the other directions.
WIDENING = 2.0


class Drift:
    """A ridge regression from all features before training to the change in the class token, the first `width`."""

    def __init__(self, statistics: ClassStatistics, width: int) -> None:
        self.statistics, self.width = statistics, width
        self.gain = statistics.gain(width)
        self.centre = statistics.means[statistics.counts > 0].mean(dim=0)
        self.centre[:width] = 0
        self.gram = torch.zeros_like(statistics.scatter)
        self.cross = torch.zeros_like(statistics.scatter[:, :width])
        self.movement = statistics.scatter.new_zeros(width, width)
        self.images = statistics.scatter.new_zeros(())

    def add(self, before: Tensor, token: Tensor) -> None:
        inputs, change = (before - self.centre) * self.gain, token - before[:, : self.width]
        self.gram.addmm_(inputs.T, inputs)
        self.cross.addmm_(inputs.T, change)
        self.movement.addmm_(change.T, change)
        self.images += len(change)

    def compensate(self, exposure: Tensor) -> float:
        """Move each class by its `exposure` times the map. Returns the squared drift that the map leaves."""
        sum_over_processes(self.gram, self.cross, self.movement, self.images)
        statistics, width = self.statistics, self.width
        self.gram.diagonal().add_(RIDGE)
        fitted = solve_positive_definite(self.gram, self.cross)
        unexplained = self.movement.trace() - (fitted * self.cross).sum() - RIDGE * fitted.square().sum()

        mapping, known = self.gain[:, None] * fitted, statistics.counts > 0
        statistics.means[known, :width] += (exposure[:, None] * (statistics.means - self.centre) @ mapping)[known]
        exposed = (exposure * statistics.counts).sum() / statistics.counts.sum()
        mapping *= exposed
        statistics.scatter[:, :width] += statistics.scatter @ mapping
        statistics.scatter[:width] += mapping.T @ statistics.scatter
        statistics.scatter[:width, :width] += WIDENING * exposed * statistics.freedom * self.movement / self.images
        return max(float(unexplained), 0.0)
