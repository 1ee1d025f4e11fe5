"""`Classifier`: a published adapter with its backbone and preprocessing, for people with folders of photos."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import datasets
import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from PIL import Image

from nhlora_hf.classifier.base_model import DEFAULT_BASE, load_backbone, saved_processor, whole_image_processor
from nhlora_hf.classifier.export import export
from nhlora_hf.classifier.learning import learn
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feed import preprocess
from nhlora_hf.data.images import Source, open_image
from nhlora_hf.data.sources import load_examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require, shortlist
from nhlora_hf.evaluation.class_report import class_report, got_worse
from nhlora_hf.hub.download import fetch_adapter
from nhlora_hf.hub.folder import METHOD_CONFIG_NAME, read_snapshot, require_free
from nhlora_hf.methods.folder import read_method_config
from nhlora_hf.methods.learner import MethodLearner
from nhlora_hf.methods.method import Method
from nhlora_hf.methods.registry import get_method
from nhlora_hf.plasticity.editing import edit_classes
from nhlora_hf.training.learner import learner_of
from nhlora_hf.tuner.adapter import Adapter, measuring
from nhlora_hf.tuner.config import NHLoraConfig

BATCH_SIZE = 32
Data: TypeAlias = str | Path | datasets.Dataset


@dataclass(frozen=True)
class Prediction:
    label: str | None  # None: none of the known classes
    score: float  # the probability of the likeliest class
    top: list[tuple[str, float]]


class Classifier:
    def __init__(self, model: PeftModel | Method, processor: Any) -> None:
        self.model, self.processor = model.eval(), processor

    @classmethod
    def create(
        cls, base_model: str = DEFAULT_BASE, *, image_size: int | None = None, config: NHLoraConfig | None = None
    ) -> Self:
        """One that knows no class yet."""
        backbone = load_backbone(str(base_model), announce_head=True)
        processor = whole_image_processor(backbone, image_size)
        return cls(get_peft_model(backbone, config or NHLoraConfig()), processor)

    @classmethod
    def load(cls, adapter: str | Path, *, base_model: str | None = None) -> Self:
        """From a folder, `user/repo` or `user/repo@task-003`. `base_model` says where the backbone is now."""
        folder, state = fetch_adapter(adapter)
        if (folder / METHOD_CONFIG_NAME).exists():
            return cls(_load_method(folder, base_model), saved_processor(folder))
        snapshot, processor = read_snapshot(folder), saved_processor(folder)
        config = snapshot.config
        require(config.task_index and config.classes, f"{adapter} has learnt no class")
        require(
            base_model or config.base_model_name_or_path, f"{adapter} does not name its base model; give base_model"
        )
        backbone = load_backbone(str(base_model or config.base_model_name_or_path), config.revision)
        config.state_source = state
        model = PeftModel(backbone, config)
        model.active_peft_config.base_model_name_or_path = backbone.name_or_path
        set_peft_model_state_dict(model, snapshot.tensors)
        return cls(model, processor)

    @property
    def classes(self) -> list[str]:
        return list(learner_of(self.model).classes)

    def _adapter(self, purpose: str) -> Adapter:
        require(not isinstance(self.model, Method), f"`{purpose}` needs an NH-LoRA adapter, and this is another method")
        return Adapter(self.model)

    def to(self, device: str | torch.device) -> Self:
        self.model.to(device)
        return self

    def save(self, output_dir: str | Path) -> None:
        learner_of(self.model).save(self.processor, Path(output_dir))

    def export(self, output_dir: str | Path) -> None:
        """Write one ONNX model, with the class names and the preprocessing beside it."""
        export(self._adapter("export"), self.processor, Path(output_dir))

    def learn(
        self,
        data: Data,
        output_dir: str | Path,
        *,
        replace: bool = False,
        unlabeled: bool = False,
        hold_back: bool = True,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
        **training: Any,
    ) -> dict[str, Any]:
        """Learn one task and save the adapter. `training` takes `ContinualArguments`. Returns the task's record."""
        adapter = self._adapter("learn")
        require_free(Path(output_dir))
        examples = load_examples(data, ["train"], image_column, label_column, skip_unreadable, unlabeled)
        task = Task(examples, replace=replace, unlabeled=unlabeled)
        learn(self.model, self.processor, task, Path(output_dir), hold_back and not unlabeled, training)
        return adapter.state.log[-1]

    def predict(self, images: Iterable[Source], *, top_k: int = 1, reject: bool = False) -> list[Prediction]:
        """Each image is a path, a file's bytes or a PIL image."""
        require(not isinstance(images, str | bytes | Path | Image.Image), "pass a list of images")
        require(top_k >= 1, f"top_k must be at least 1, not {top_k}")
        return list(self._predictions(map(open_image, images), top_k, reject))

    def _predictions(self, images: Iterator[Image.Image], top_k: int, reject: bool) -> Iterator[Prediction]:
        classes, head = self.classes, self._adapter("reject").head if reject else None
        require(classes, "this classifier has learnt no class yet")
        pixels = (preprocess(self.processor, image) for image in images)
        while batch := list(islice(pixels, BATCH_SIZE)):
            with measuring(self.model):
                logits = self.model(pixel_values=torch.stack(batch).to(self.model.device)).logits
            scores, rows = logits.softmax(dim=1).topk(min(top_k, len(classes)), dim=1)
            unlike = [False] * len(logits) if head is None else head.rejects(logits).tolist()
            for own_scores, own_rows, rejected in zip(scores.tolist(), rows.tolist(), unlike, strict=True):
                top = [(classes[row], score) for row, score in zip(own_rows, own_scores, strict=True)]
                yield Prediction(None if rejected else top[0][0], top[0][1], top)

    def evaluate(
        self,
        data: Data,
        *,
        against: "Classifier | None" = None,
        split: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Accuracy, and figures by class. With `against`, `worse` lists the classes whose recall fell since then."""
        splits = [split] if split else ["test", "validation", "train"]
        examples = load_examples(data, splits, image_column, label_column, skip_unreadable)
        report = self._report(examples)
        if against is not None:
            old = against._report(examples)
            report |= {"old_accuracy": old["accuracy"], "worse": got_worse(report, old)}
        return report

    def _report(self, examples: Examples) -> dict[str, Any]:
        known = set(self.classes)
        scored = examples.of_classes([name for name in examples.classes if name in known])
        require(scored, f"the adapter knows none of the data's classes ({shortlist(examples.classes)})")
        predictions = self._predictions(map(scored.image, range(len(scored))), 1, False)
        report = class_report(scored.labels, [prediction.top[0][0] for prediction in predictions])
        return report | {"unknown_classes": [name for name in examples.classes if name not in known]}

    def edit(
        self,
        *,
        rename: dict[str, str] | None = None,
        merge: dict[str, str] | None = None,
        retire: list[str] | None = None,
    ) -> None:
        """Both maps go from a present name to what it becomes. An edit counts as a task; `save` it afterwards."""
        adapter = self._adapter("edit")
        with adapter.measuring():
            edit_classes(adapter, rename or {}, merge or {}, retire or [])

    def inspect(self) -> dict[str, Any]:
        adapter = self._adapter("inspect")
        config = adapter.config
        return {
            "base_model": config.base_model_name_or_path,
            "fingerprint": config.fingerprint,
            "classes": dict(zip(config.classes, config.class_ids, strict=True)),
            "shared_rank": config.shared_rank,
            "slot_ranks": config.slot_ranks,
            "tasks": adapter.state.log,
        }


def _load_method(folder: Path, base_model: str | None) -> Method:
    config = read_method_config(folder)
    kind, base = get_method(config["method"]), str(base_model or config["base_model"])
    require(base, f"{folder} does not name its base model; give base_model")
    method = kind(load_backbone(base), **config["method_args"])
    require(
        method.base_fingerprint == config["base_fingerprint"],
        f"wrong base model: {folder} was trained on {config['base_model']} with fingerprint "
        f"{config['base_fingerprint']}, but {base} has {method.base_fingerprint}; load the base it was trained on",
    )
    MethodLearner(method).load(folder)
    return method
