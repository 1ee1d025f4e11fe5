"""Co2L (Cha et al., 2021): supervised contrast in which old images are no anchors, and relation distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feed import Feed, as_rgb, balanced_sample
from nhlora_hf.distributed import gather
from nhlora_hf.fields import check_range
from nhlora_hf.representation.lesson import ViewLesson
from nhlora_hf.representation.losses import supcon
from nhlora_hf.representation.method import MAX_BUFFER, ChoiceOfAdapters, ViewMethod, perceptron
from nhlora_hf.representation.views import picture
from nhlora_hf.training.base_lesson import TrainingItems
from nhlora_hf.training.losses import relation_distillation


class Co2LLesson(ViewLesson):
    def distils(self) -> bool:
        return bool(self.method.log and self.options.distillation_weight)

    def _open(self) -> list[nn.Parameter]:
        method, feed = self.method, self.feed
        if method.replay:
            labels = [method.classes[row] for row in method.replay["rows"].tolist()]
            old = Examples(
                list(map(picture, method.replay["images"])), list(range(len(labels))), labels, method.classes
            )
            joined = Feed(method, Examples.joined([feed.examples, old]), feed.processor, feed.batch_size, 0)
            self.dataset = TrainingItems(joined, self.views)
        return super()._open()

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        options, prefix = self.options, self.prefix(batch["pixel_values"][:, :2])
        tokens, frozen = self.tokens(model, prefix), self.taught(prefix) if self.distils() else None
        anchors = (gather(batch["indices"]) < len(self.feed)) | (not options.asymmetric)
        with self.exact():
            views = self.project(self.method.memory.projector, tokens)
            terms = {"contrast": supcon(views, gather(batch["labels"]), anchors, options.temperature)}
            if frozen is not None:
                relations = relation_distillation(views.flatten(0, 1), frozen.flatten(0, 1))
                terms["distillation"] = options.distillation_weight * relations
        return terms

    def _close(self) -> dict[str, Any]:
        if self.options.buffer_size:
            self._refill(self.method.replay, self.options.buffer_size)
        return super()._close()

    def _refill(self, replay: dict[str, Tensor], size: int) -> None:
        """After t tasks the last has a t-th of the buffer, and any room that the others leave."""
        earlier = len(self.method.log)
        kept = balanced_sample(replay["rows"], size * earlier // (earlier + 1)) if replay else torch.arange(0)
        chosen = self.feed.balanced_sample(size - len(kept))
        pictures = (as_rgb(self.feed.processor, self.task.train.image(index)) for index in chosen.tolist())
        images = torch.stack([self.views.whole(picture) for picture in pictures])
        for name, part in [("images", images), ("rows", self.rows.cpu()[self.feed.labels[chosen]])]:
            replay[name] = torch.cat([replay.get(name, part)[kept], part])


class Co2L(ViewMethod):
    @dataclass
    class Options(ViewMethod.Options, ChoiceOfAdapters):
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

    lesson = Co2LLesson
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}

    def make_heads(self) -> dict[str, nn.Module]:
        wide = self.options.projector_width
        return {"projector": perceptron(self.width, wide, wide // 4, norm=False)}

    def keeps_images(self) -> int:
        return self.options.buffer_size
