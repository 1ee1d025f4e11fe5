"""One open task of a `ViewMethod`. Each method's own lesson adds its losses."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nhlora_hf.data.feed import Feed
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import gather
from nhlora_hf.errors import require
from nhlora_hf.methods.lesson import MethodLesson
from nhlora_hf.plasticity.unlabeled import UnlabeledBoundary
from nhlora_hf.representation.method import ViewMethod, per_view
from nhlora_hf.representation.views import Views
from nhlora_hf.training.base_lesson import Transform
from nhlora_hf.training.lesson import RATES, rated_groups
from nhlora_hf.training.structure import Structure

# The heads start at random, and the adapters at a good backbone. The dot keeps `nhlora_parts` from matching.
VIEW_RATES = {"memory.": 5.0, ".lora_": 1.0, "columns.": 1.0} | RATES


class ViewLesson(MethodLesson):
    method: ViewMethod

    def __init__(
        self, method: ViewMethod, task: Task, processor: Any, *, transform: Transform | None, **options: Any
    ) -> None:
        require(transform is None, "this method makes its own two views; leave out augmentation")
        self.options, self.seed, self._cache_gb = method.options, options["seed"], options["prefix_cache_gb"]
        self.views = Views(processor, self.options.least_area, self.options.flip)
        self.steps = torch.tensor(0)
        super().__init__(method, task, processor, transform=self.views, **options)

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weighted losses. The batch's `pixel_values` are what `Views` gave."""
        raise NotImplementedError

    def distils(self) -> bool:
        """Whether this task needs the model as it stood before."""
        return False

    def heads(self) -> list[nn.Module]:
        """Those that train on this task."""
        return list(self.method.memory.values())

    def has_new_head(self) -> bool:
        return not self.method.log

    def after_step(self) -> None:
        """After each step that moved the weights."""
        self.steps += 1

    def _open(self) -> list[nn.Parameter]:
        method, self.teacher = self.method, None
        if self.distils():
            shared = [method.replay, method.calibrated, *method.frozen_weights()]
            self.teacher = copy.deepcopy(method, {id(part): part for part in shared})
        method.objective = None
        if method.host:
            adapter, task = method.host.adapter, Task(self.task.train, unlabeled=True)
            feed = Feed(adapter, task.train, self.feed.processor, self.feed.batch_size, self._cache_gb)
            method.objective = Structure(UnlabeledBoundary(adapter, task, feed))
        return [*method.trainable(), *(weight for head in self.heads() for weight in head.parameters())]

    def optimizer(
        self, learning_rate: float, weight_decay: float, kind: Callable[..., torch.optim.Optimizer], **options: Any
    ) -> torch.optim.Optimizer:
        optimizer = kind(rated_groups(self.method, learning_rate, weight_decay, VIEW_RATES), **options)
        if self.method.objective is not None:
            self.method.objective.gates.guard(optimizer)
        optimizer.register_step_post_hook(self._stepped)
        return optimizer

    @torch.no_grad()
    def _stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # Under fp16, a fused optimizer runs its hooks even on a step that it skips because the gradients overflowed.
        if not getattr(optimizer, "found_inf", False):
            self.after_step()

    def step_state(self) -> dict[str, Tensor]:
        return {"steps": self.steps}

    def before_step(self, batch: dict[str, Tensor]) -> None:
        """The views are no pixel values yet, and no such method takes a step of its own."""

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        terms = {}
        if (structure := self.method.objective) is not None:
            weights = structure.config.options()
            terms = {name: weights[f"{name}_weight"] * term for name, term in structure.go_live().items()}
        terms = self.terms(model, batch) | terms
        self._tally(terms)
        return torch.stack(list(terms.values())).sum()

    def prefix(self, images: Tensor) -> Tensor:
        """[B, views, H, W, 3] -> the prefix of each view, an image's views side by side."""
        return self.method.prefix(self.views.pixels(images.flatten(0, 1).to(self.method.device)))

    def tokens(self, model: Any, prefix: Tensor) -> Tensor:
        """[B x views, d]. The gradient of a random head would only harm the adapters, so at first they get none."""
        tokens = model(prefix=prefix).float()
        warming = self.has_new_head() and self.steps < self.options.projector_warmup
        return tokens.detach() + 0 * tokens if warming else tokens  # DDP needs a gradient for every weight

    def project(self, projector: Any, tokens: Tensor) -> Tensor:
        """[2 B, d] -> [images of all processes, 2, features]."""
        return per_view(projector, gather(tokens.float()).unflatten(0, (-1, 2)))

    @torch.no_grad()
    def taught(self, prefix: Tensor) -> Tensor:
        assert self.teacher is not None
        tokens = self.teacher(prefix=prefix)
        with self.exact():
            return self.project(self.teacher.memory.projector, tokens)

    def exact(self) -> torch.autocast:
        """Heads and losses run in float32."""
        return torch.autocast(self.method.device.type, enabled=False)

    def _close(self) -> dict[str, Any]:
        if (structure := self.method.objective) is None:
            return {}
        structure.boundary.close(None, structure.go_still())
        entry = structure.boundary.memory.log[-1]
        return {key: entry[key] for key in ("decisions", "consolidation", "slots")}
