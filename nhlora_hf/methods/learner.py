"""A `Method` as the trainer sees it between tasks."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from nhlora_hf.data.feed import Batch
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require
from nhlora_hf.methods.folder import MethodState, is_memory, load_state, restore, save_method
from nhlora_hf.methods.lesson import MethodLesson
from nhlora_hf.methods.method import Method
from nhlora_hf.methods.registry import name_of
from nhlora_hf.training.callback import LessonCallback
from nhlora_hf.training.learner import Learner, base_settings, learner_of


class MethodCallback(LessonCallback):
    end = staticmethod(MethodLesson.finish)

    @staticmethod
    def begin(method: Method, *args: Any, **kwargs: Any) -> MethodLesson:
        return (method.lesson or MethodLesson)(method, *args, **kwargs)


class MethodLearner(Learner):
    callback = MethodCallback
    model: Method

    def __init__(self, method: Method) -> None:
        self.model = self.frozen = method
        self._heads = [name for name in ("head", "calibrated") if getattr(method, name) is not None]
        self.heads, self.backbone = len(self._heads), method.backbone
        self.needs_probe = not method.has_classifier and method.options.head != "calibrated"

    @property
    def classes(self) -> list[str]:
        return self.model.classes

    @property
    def task_index(self) -> int:
        return len(self.model.log)

    @property
    def fingerprint(self) -> str | None:
        return self.last_entry()["fingerprint"] if self.model.log else None

    def check(self, args: TrainingArguments) -> None:
        for key in ("push_to_hub", "activation_checkpointing"):
            require(not getattr(args, key), f"{key} works only with NH-LoRA, not with {name_of(self.model)}")

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return self.model.arrange(stream)

    def logits(self, batch: Batch) -> Tensor:
        return self.model.logits(batch.prefix, self.heads)

    def features(self, prefix: Tensor) -> Tensor:
        return self.model.features(self.model.unpack(prefix))

    def replay(self) -> dict[str, Tensor]:
        return self.model.replay

    def keeps_images(self) -> int:
        return self.model.keeps_images()

    def sizes(self) -> list[dict[str, int]]:
        heads = ["probe"] * self.needs_probe + self._heads
        counts = dict.fromkeys([*heads, ""], 0)
        for key, tensor in self.model.tensors().items():
            owner = key.partition(".")[0]
            counts[owner if owner in counts else ""] += tensor.numel() * (not is_memory(key))
        rank = self.model.active_rank()
        return [
            {"parameters_stored": counts[""] + counts[head], "head_parameters": counts[head], "active_rank": rank}
            for head in heads
        ]

    @contextmanager
    def bare_backbone(self) -> Iterator[Any]:
        with self.model.switched_off():
            yield self.model.backbone.stock_forward

    def settings(self) -> dict[str, Any]:
        method = self.model
        base = base_settings(method.base.name_or_path, method.base.config, method.base_fingerprint)
        return base | {"method": name_of(method), "method_args": dataclasses.asdict(method.options)}

    def last_entry(self) -> dict[str, Any]:
        return self.model.log[-1]

    def snapshot(self) -> MethodState:
        tensors, replay = ({key: t.clone() for key, t in own.items()} for own in (self.model.tensors(), self.replay()))
        return MethodState(self.model.log, tensors, replay)

    def restore(self, snapshot: MethodState) -> None:
        restore(self.model, snapshot)

    def save(self, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None:
        save_method(self.model, processor, folder)

    def load(self, folder: Path) -> None:
        restore(self.model, load_state(folder))


learner_of.register(Method, MethodLearner)
