"""What the rows share: models, images and the LoRA reference."""

import tempfile
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageClassification, PrinterCallback, Trainer, TrainingArguments

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, NHLoraConfig, Task, class_incremental
from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.loading import load_backbone
from nhlora_hf.data.sources import load_splits
from nhlora_hf.evaluation.evaluator import LabelledPixels
from nhlora_hf.learning.training_items import Transform


@dataclass
class Setting:
    dataset: str
    label_column: str
    large_model: str
    small_model: str
    small_image_size: int
    structure: str
    adapter: str | None
    step_batch: int
    device: str
    repeats: int
    scratch: str

    def tasks(self, count: int, classes: int, images: int, first: int | None = None) -> list[Task]:
        """`classes` in all, of `images` each, with no test sets."""
        stream = class_incremental(
            load_splits(self.dataset),
            count,
            label_column=self.label_column,
            num_classes=classes,
            first_task_classes=first,
            max_train_per_class=images,
        )
        return [Task(task.train) for task in stream]

    def small_classifier(self) -> Classifier:
        return Classifier.create(self.small_model, image_size=self.small_image_size).to(self.device)

    def _arguments(self, batch: int) -> dict[str, Any]:
        return {
            "output_dir": tempfile.mkdtemp(dir=self.scratch),
            "per_device_train_batch_size": batch,
            "use_cpu": self.device == "cpu",
            "disable_tqdm": True,
        }

    def our_trainer(
        self, classifier: Classifier, batch: int, transform: Transform | None = None, **arguments: Any
    ) -> ContinualTrainer:
        args = ContinualArguments(**self._arguments(batch), **arguments)
        trainer = ContinualTrainer(
            classifier.model, args, processing_class=classifier.processor, train_transform=transform
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def lora_trainer(self, base: str, processor: Any, task: Task, batch: int, **arguments: Any) -> Trainer:
        """Stock PEFT on our modules and blocks, at the shared rank plus one slot's, under the stock `Trainer`."""
        ours, view = NHLoraConfig(), backbone_of(load_backbone(base))
        blocks = ours.default_blocks(len(view.blocks))
        targets = [f"{index}.{path}" for index in blocks for path in view.projections(index, ours.target_modules)]
        del view
        config = LoraConfig(r=ours.core_rank + ours.r, target_modules=targets, modules_to_save=["classifier"])
        model = AutoModelForImageClassification.from_pretrained(
            base, num_labels=len(task.classes), ignore_mismatched_sizes=True
        )
        images = LabelledPixels(task.train, processor, {name: row for row, name in enumerate(task.classes)})
        pinned = self.device != "cpu"
        args = TrainingArguments(
            **self._arguments(batch), dataloader_pin_memory=pinned, save_strategy="no", **arguments
        )
        trainer = Trainer(get_peft_model(model, config), args, train_dataset=images)
        trainer.remove_callback(PrinterCallback)
        return trainer
