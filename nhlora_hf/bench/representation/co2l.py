"""Co2L (Cha et al., 2021): supervised contrast in which old images are no anchors, and relation distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from nhlora_hf.bench.baselines.replay import MAX_BUFFER
from nhlora_hf.bench.representation.base import ViewMethod, ViewTask
from nhlora_hf.bench.representation.losses import supcon
from nhlora_hf.bench.representation.self_supervision import perceptron
from nhlora_hf.bench.representation.views import picture
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb
from nhlora_hf.data.streams import Task
from nhlora_hf.fields import check_range
from nhlora_hf.learning.feature_cache import FeatureCache, balanced_sample
from nhlora_hf.learning.interface import TaskSettings
from nhlora_hf.learning.losses import gather, relation_distillation
from nhlora_hf.learning.training_items import TrainingItems


class Co2L(ViewMethod):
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
