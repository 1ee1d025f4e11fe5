"""`Learner`: what the trainer needs of a model between tasks, whatever its method; and NH-LoRA's answer."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import singledispatch
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from nhlora_hf.data.feed import Batch
from nhlora_hf.data.streams import Task
from nhlora_hf.evaluation.scored import Scored
from nhlora_hf.hub.folder import read_snapshot, save_adapter
from nhlora_hf.locations import public_name
from nhlora_hf.training.callback import LessonCallback, NHLoraCallback
from nhlora_hf.tuner.adapter import Adapter, Snapshot


class Learner(Scored):
    callback: type[LessonCallback]

    @property
    @abstractmethod
    def task_index(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str | None: ...

    def check(self, args: TrainingArguments) -> None:
        """Refuse what the method cannot do."""

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return stream

    def replay(self) -> dict[str, Tensor]:
        """The images that a method keeps, by reference: updating it restores them. They join no task's folder."""
        return {}

    def keeps_images(self) -> int:
        """At most this many."""
        return 0

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """For the config in `results.json`."""

    @abstractmethod
    def last_entry(self) -> dict[str, Any]:
        """The log entry of the task that has just ended."""

    @abstractmethod
    def snapshot(self) -> Any: ...

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def save(self, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...


def base_settings(name: str | None, config: Any, fingerprint: str | None) -> dict[str, Any]:
    revision = getattr(config, "_commit_hash", None)
    return {"base_model": public_name(name or ""), "base_revision": revision, "base_fingerprint": fingerprint}


class AdapterLearner(Learner):
    callback = NHLoraCallback

    def __init__(self, model: Any) -> None:
        self._peft_model = model
        self.frozen = self.adapter = Adapter(model)
        self.model, self.backbone = self.adapter.model, self.adapter.backbone

    @property
    def classes(self) -> list[str]:
        return self.adapter.config.classes

    @property
    def task_index(self) -> int:
        return self.adapter.config.task_index

    @property
    def fingerprint(self) -> str | None:
        return self.adapter.config.fingerprint

    def logits(self, batch: Batch) -> Tensor:
        return self.adapter.head(batch.features(self.adapter.encode(batch.prefix).token))[None]

    def features(self, prefix: Tensor) -> Tensor:
        return self.adapter.encode(prefix).token

    def sizes(self) -> list[dict[str, int]]:
        adapter = self.adapter
        sizes = {
            "parameters_stored": sum(tensor.numel() for tensor in adapter.tensors().values()),
            "head_parameters": sum(tensor.numel() for tensor in adapter.head.state_dict().values()),
            "active_rank": adapter.active_rank,
        }
        return [sizes]

    @contextmanager
    def bare_backbone(self) -> Iterator[Any]:
        with self.adapter.switched_off():
            yield self.adapter.backbone.stock_forward

    def settings(self) -> dict[str, Any]:
        config = self.adapter.config
        base = base_settings(config.base_model_name_or_path, self.model.config, config.base_fingerprint)
        return base | {"method_args": config.options()}

    def last_entry(self) -> dict[str, Any]:
        return self.adapter.state.log[-1]

    def snapshot(self) -> Snapshot:
        return self.adapter.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self.adapter.restore(snapshot)

    def save(self, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None:
        save_adapter(self._peft_model, processor, folder, results)

    def load(self, folder: Path) -> None:
        self.adapter.load(read_snapshot(folder))


@singledispatch
def learner_of(model: Any) -> Learner:
    return AdapterLearner(model)
