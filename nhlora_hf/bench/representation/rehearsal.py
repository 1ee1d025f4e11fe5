"""Representation methods that replay old images."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.bench.baselines.replay import MAX_BUFFER
from nhlora_hf.bench.representation.base import ViewMethod, ViewTask
from nhlora_hf.bench.representation.losses import perceptron, supcon
from nhlora_hf.bench.representation.views import picture
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank, world_size
from nhlora_hf.errors import check_range
from nhlora_hf.learning.feature_cache import FeatureCache, balanced_sample
from nhlora_hf.learning.losses import gather, relation_distillation
from nhlora_hf.learning.open_task import TaskSettings
from nhlora_hf.learning.training_items import TrainingItems

DRAW, OFFER, OTHER = range(3)


class Reservoir:
    """A buffer in which every image ever offered is equally likely to be. All processes keep the same one."""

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


class DER(ViewMethod):
    """DER (Buzzega et al., 2020) over SimSiam: a buffered view must keep the features that it was stored with."""

    @dataclass
    class Options(ViewMethod.Options):
        buffer_size: int = 256
        alpha: float = 0.1

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 1, MAX_BUFFER)
            check_range(self, "alpha", 0)

    def keeps_images(self) -> int:
        return self.options.buffer_size

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        open_reservoir(self, current, images=current.views.blank(), tokens=torch.zeros(self.width))
        return current

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        views, buffer = batch["pixel_values"][:, :2], current.buffer
        places = buffer.draw(len(views))
        images = torch.cat([views.flatten(0, 1), buffer.store["images"][places].to(views)])
        hidden = self.hidden_views(current, images[:, None])
        tokens, replayed = self.view_tokens(current, model, hidden).split([2 * len(views), len(places)])
        shift = F.mse_loss(replayed, buffer.store["tokens"][places].to(replayed), reduction="sum")
        buffer.offer(images=views[:, 0], tokens=tokens[::2])
        terms = self.projection_losses(current, hidden[: len(tokens)], self.project(tokens))
        return terms | {"replay": self.options.alpha * shift / max(replayed.numel(), 1)}


def blend(views: Tensor, partners: Tensor, share: float) -> Tensor:
    """[N, 2, ...]: both views of an image keep one `share`, beside one partner. Images past the last stay whole."""
    blended = views.float()
    return torch.cat([partners.to(blended).lerp(blended[: len(partners)], share), blended[len(partners) :]])


class LUMP(ViewMethod):
    """LUMP (Madaan et al., 2022): the base loss on blends of the task's images with buffered ones."""

    @dataclass
    class Options(ViewMethod.Options):
        adapters: Literal["lora", "nhlora"] = "lora"
        buffer_size: int = 256
        base_loss: Literal["simsiam", "barlow"] = "simsiam"
        alpha: float = 0.4

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 1, MAX_BUFFER)
            check_range(self, "alpha", 1e-3)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-5}

    def keeps_images(self) -> int:
        return self.options.buffer_size

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        open_reservoir(self, current, images=current.views.blank(), second_views=current.views.blank())
        return current

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images, buffer, alpha = batch["pixel_values"], current.buffer, self.options.alpha
        views, places = images[:, :2], buffer.draw(len(images))
        if len(places):
            fresh = [current.views.view(picture(image), False) for image in buffer.store["images"][places]]
            partners = torch.stack([torch.stack(fresh), buffer.store["second_views"][places]], dim=1)
            views = blend(views, partners, buffer.chance().beta(alpha, alpha))
        buffer.offer(images=images[:, 2], second_views=images[:, 1])
        return super().view_losses(current, model, {"pixel_values": views})


class Co2L(ViewMethod):
    """Co2L (Cha et al., 2021): supervised contrast in which old images are no anchors, and relation distillation."""

    @dataclass
    class Options(ViewMethod.Options):
        adapters: Literal["lora", "nhlora"] = "lora"
        projector_width: int = 512
        buffer_size: int = 200
        temperature: float = 0.5
        asymmetric: bool = True
        distillation_weight: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 0, MAX_BUFFER)
            check_range(self, "temperature", 1e-3)
            check_range(self, "distillation_weight", 0)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}

    def make_heads(self) -> dict[str, nn.Module]:
        wide = self.options.projector_width
        return {"projector": perceptron(self.width, wide, wide // 4, norm=False)}

    def keeps_images(self) -> int:
        return self.options.buffer_size

    def distils(self) -> bool:
        return bool(self.log and self.options.distillation_weight)

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        if self.replay:
            labels = [self.classes[row] for row in self.replay["rows"].tolist()]
            old = Examples(list(map(picture, self.replay["images"])), list(range(len(labels))), labels, self.classes)
            joined = FeatureCache(self, Examples.joined([task.train, old]), settings.processor, settings.batch_size, 0)
            current.dataset = TrainingItems(joined, current.views)
        return current

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        options, hidden = self.options, self.hidden_views(current, batch["pixel_values"][:, :2])
        tokens = self.view_tokens(current, model, hidden)
        frozen = self.taught(current, hidden) if self.distils() else None
        anchors = (gather(batch["indices"]) < len(current.cache)) | (not options.asymmetric)
        with self.exact():
            projected = self.project(tokens)
            terms = {"contrast": supcon(projected, gather(batch["labels"]), anchors, options.temperature)}
            if frozen is not None:
                relations = relation_distillation(projected.flatten(0, 1), frozen.flatten(0, 1))
                terms["distillation"] = options.distillation_weight * relations
        return terms

    def end_task(self, current: ViewTask, entry: dict[str, Any]) -> None:
        """After t tasks the last has a t-th of the buffer, and any room that the others leave."""
        replay, size, earlier = self.replay, self.options.buffer_size, len(self.log)
        if size:
            kept = balanced_sample(replay["rows"], size * earlier // (earlier + 1)) if replay else torch.arange(0)
            chosen = current.cache.balanced_sample(size - len(kept))
            pictures = (as_rgb(current.cache.processor, current.task.train.image(index)) for index in chosen.tolist())
            images = torch.stack(list(map(current.views.whole, pictures)))
            for name, part in [("images", images), ("rows", current.rows.cpu()[current.cache.labels[chosen]])]:
                replay[name] = torch.cat([replay.get(name, part)[kept], part])
        super().end_task(current, entry)
