"""Drift compensation: move the stored statistics as the current task's features moved."""

import torch
from torch import Tensor

from nhlora_hf.devices import solve_positive_definite
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.plasticity.moments import Moments

RIDGE = 1.0
# The map is fitted on new classes and errs on old ones, most of all in the directions in which features moved.
# The covariance widens by this many times that movement, so that the head leans on the other directions.
DOUBT = 2.0


class Drift:
    """A ridge regression from all features before training to the change in the class token, the first `width`."""

    def __init__(self, moments: Moments, width: int) -> None:
        self.moments, self.width = moments, width
        self.gain = moments.gain(width)
        self.centre = moments.means[moments.counts > 0].mean(dim=0)
        self.centre[:width] = 0
        self.gram = torch.zeros_like(moments.scatter)
        self.cross = torch.zeros_like(moments.scatter[:, :width])
        self.movement = moments.scatter.new_zeros(width, width)
        self.images = moments.scatter.new_zeros(())

    def add(self, before: Tensor, token: Tensor) -> None:
        inputs, change = (before - self.centre) * self.gain, token - before[:, : self.width]
        self.gram.addmm_(inputs.T, inputs)
        self.cross.addmm_(inputs.T, change)
        self.movement.addmm_(change.T, change)
        self.images += len(change)

    def compensate(self, exposure: Tensor) -> float:
        """Move each class by its `exposure` times the map. Returns the squared drift that the map leaves."""
        sum_over_processes(self.gram, self.cross, self.movement, self.images)
        moments, width = self.moments, self.width
        self.gram.diagonal().add_(RIDGE)
        fitted = solve_positive_definite(self.gram, self.cross)
        unexplained = self.movement.trace() - (fitted * self.cross).sum() - RIDGE * fitted.square().sum()

        mapping, known = self.gain[:, None] * fitted, moments.counts > 0
        moments.means[known, :width] += (exposure[:, None] * (moments.means - self.centre) @ mapping)[known]
        exposed = (exposure * moments.counts).sum() / moments.counts.sum()
        mapping *= exposed
        moments.scatter[:, :width] += moments.scatter @ mapping
        moments.scatter[:width] += mapping.T @ moments.scatter
        moments.scatter[:width, :width] += DOUBT * exposed * moments.freedom * self.movement / self.images
        return max(float(unexplained), 0.0)
