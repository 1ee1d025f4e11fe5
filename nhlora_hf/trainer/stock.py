"""transformers' own `Trainer`, made to take one `train()` for one task.

A `Trainer` builds its optimizer, and wraps the model for DDP, before it tells any callback that training begins.
Planning adds parameters, so it must come earlier. `NHLoraCallback(trainer)` therefore mixes this class in.
"""

import copy
import logging
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate
from transformers import TrainingArguments, default_data_collator
from transformers.trainer_utils import TrainOutput

from nhlora_hf.backbones.loading import base_processor
from nhlora_hf.data.collated import (
    CollatedExamples,
    collate_plain,
    is_plain_image,
    plain_examples,
    with_renumbered_labels,
)
from nhlora_hf.data.decoding import round_decoding
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import open_image
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.learning.boundaries import (
    base_of,
    begin_task,
    default_processor,
    end_task,
    kept_processor,
    require_same_view,
)
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.objective import training_logits
from nhlora_hf.learning.open_task import OpenTask
from nhlora_hf.learning.training_items import TrainingItems
from nhlora_hf.trainer.arguments import (
    ContinualArguments,
    DefaultFloat,
    DefaultInt,
    refuse_unsupported,
    task_options,
    use_one_gpu,
)
from nhlora_hf.trainer.publishing import BETWEEN_TASKS, Publisher
from nhlora_hf.trainer.step_trainer import StepTrainer

logger = logging.getLogger(__name__)

# A float that was never set is the very object that the class holds, so an equal one from the user is told from it.
FLOATS = ("learning_rate", "num_train_epochs", "max_grad_norm")
BATCH = "per_device_train_batch_size"

SAMPLED = 8
SAME_PIXELS = 0.02  # the mean difference that two resampling libraries may leave
OVERSHOOT = 0.05  # past black or white, as a share of the range

# Keys that cannot be followed under a stock Trainer, each with the values that ask for nothing, and the reason.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "label_smoothing_factor": ([0.0], "NH-LoRA has its own loss"),
    "neftune_noise_alpha": ([None], "it adds noise to word embeddings; augment the images instead"),
    "label_names": ([None, ["labels"]], "the collator must call them `labels`"),
    "bf16_full_eval": ([False], "it would round the adapter for good; use bf16"),
    "fp16_full_eval": ([False], "it would round the adapter for good; use fp16"),
    "dataloader_persistent_workers": ([False], "workers would keep a task's images after it has ended"),
    "hub_strategy": (["every_save", "end"], "each finished task is pushed, and no checkpoint"),
    # Those of `ContinualArguments`.
    "resume": ([False], "it is for ContinualTrainer; call train(resume_from_checkpoint=True)"),
    "probes": ([None, []], "it is for ContinualTrainer"),
    "task_il": ([False], "it is for ContinualTrainer"),
    "eval_every_tasks": ([1], "it is for ContinualTrainer"),
}


def replacements(args: TrainingArguments, schedule: dict[str, float]) -> dict[str, float]:
    """The values to train a task with, for the keys that are still at their defaults.

    Python cannot tell a default 8 or 0 from the user's. So the batch and the warm-up change only if nothing else in
    the schedule was set, and the batch grows by accumulating gradients, which needs no more memory.

    Args:
        args: The user's arguments.
        schedule: What the task asks for. For the other keys, the defaults of `ContinualArguments` apply.
    """
    if isinstance(args, ContinualArguments):
        return {
            key: value for key, value in schedule.items() if isinstance(getattr(args, key), DefaultFloat | DefaultInt)
        }
    wanted = {key: getattr(ContinualArguments, key) for key in (*FLOATS, BATCH, "warmup_steps")} | schedule
    values: dict[str, float] = {
        key: float(wanted[key]) for key in FLOATS if getattr(args, key) is getattr(TrainingArguments, key)
    }
    if len(values) == len(FLOATS) and args.max_steps < 0:
        if not args.warmup_steps:
            values["warmup_steps"] = float(wanted["warmup_steps"])
        if (getattr(args, BATCH), args.gradient_accumulation_steps) == (getattr(TrainingArguments, BATCH), 1):
            values["gradient_accumulation_steps"] = wanted[BATCH] // getattr(args, BATCH)
    if args.max_steps > 0:
        values.pop("num_train_epochs", None)
    return {key: value for key, value in values.items() if value != getattr(args, key)}


@contextmanager
def scheduled(args: TrainingArguments, schedule: dict[str, float]) -> Iterator[None]:
    """Apply `replacements` for the length of one task, and log them."""
    values = replacements(args, schedule)
    given = {key: getattr(args, key) for key in values}
    if values and args.process_index == 0:
        changes = ", ".join(f"{key}={value:g}" for key, value in values.items())
        logger.warning("this task trains with %s in place of TrainingArguments' defaults", changes)
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(given)


def processor_behind(model: Any, examples: CollatedExamples, dataset: Any) -> Any:
    """For a `Trainer` without `processing_class`: the default, unless the pixel values show that another was used.

    Returns None if no known processor fits. The adapter then learns all the same, and is saved without one.
    """
    pixels = [examples.image(index) for index in range(min(len(examples), SAMPLED))]
    try:
        default = default_processor(model, pixels[0].shape[-1])
        own = base_processor(base_of(model))
    except NHLoraError as error:
        return _unknown(str(error))
    for image, given in zip(_original_images(dataset), pixels, strict=False):
        if _distance(preprocess(own, image), given) < min(_distance(preprocess(default, image), given), SAME_PIXELS):
            return own
    if not all(_is_in_range(default, given) for given in pixels):
        return _unknown("the pixel values are sized or normalised otherwise than the default processor's")
    return default


def require_size(processor: Any, examples: CollatedExamples) -> None:
    """Refuse pixel values of another size than the processor that is saved with the adapter gives."""
    expected, given = (tuple(pixels.shape[1:]) for pixels in (_plain(processor, 0), examples.image(0)))
    require(
        given == expected,
        f"the data set gives images of {given} pixels, and the adapter's image processor {expected}, so predictions "
        "would differ from training. Give both one size, or pass the data set without a transform",
    )


def _unknown(reason: str) -> None:
    logger.warning(
        "the adapter is saved without an image processor, which prediction needs (%s); pass yours as processing_class",
        reason,
    )


def _original_images(dataset: Any) -> list[Any]:
    """The first images of a data set, as they are before its transform."""
    if not isinstance(dataset, datasets.Dataset):
        return []
    columns = [name for name, kind in dataset.features.items() if isinstance(kind, datasets.Image)]
    return list(map(open_image, dataset.with_format(None)[:SAMPLED][columns[0]])) if columns else []


def _distance(ours: Tensor, given: Tensor) -> float:
    if ours.shape != given.shape:
        return float("inf")
    return min(float((view - given).abs().mean()) for view in (ours, ours.flip(2)))


def _is_in_range(processor: Any, pixels: Tensor) -> bool:
    black, white = _plain(processor, 0), _plain(processor, 255)
    if black.shape != pixels.shape:
        return False
    levels = (pixels - black) / (white - black)
    return bool(levels.min() >= -OVERSHOOT and levels.max() <= 1 + OVERSHOOT)


def _plain(processor: Any, level: int) -> Tensor:
    return preprocess(processor, Image.new("RGB", (8, 8), (level, level, level)))


def patch_trainer(trainer: Any, class_names: list[str] | None) -> None:
    NHLora(trainer.model)  # refuses any other model
    require(trainer.optimizer is None, "each task builds its own optimizer; choose its kind with `optim`")
    require(trainer.lr_scheduler is None, "each task builds its own scheduler; choose it with `lr_scheduler_type`")
    require(trainer.compute_loss_func is None, "NH-LoRA has its own loss; leave out compute_loss_func")
    require(trainer.model_init is None, "a task builds on the model as it is; pass `model` in place of model_init")
    require(not isinstance(class_names, str | Mapping | set), "class_names must be a list, in the order of the labels")
    refuse_unsupported(trainer.args)
    for key, (neutral, reason) in REFUSED.items():
        value = getattr(trainer.args, key, neutral[0])
        require(value in neutral, f"{key} cannot be {getattr(value, 'value', value)}, so leave it out: {reason}")
    use_one_gpu(trainer.args)
    trainer.accelerator.ddp_handler.find_unused_parameters = False  # it would miss the weights that only the loss reads
    if not isinstance(trainer, OneTaskTrainer):
        trainer.__class__ = type(type(trainer).__name__, (OneTaskTrainer, type(trainer)), {})
    trainer._class_names, trainer.label_names = class_names, ["labels"]
    trainer._train_batch_size = trainer.args.train_batch_size


class OneTaskTrainer(StepTrainer):
    _class_names: list[str] | None
    data_collator: Any

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        examples = self._training_examples()
        self._require_named_classes(examples)
        if self.args.push_to_hub:
            Publisher.of(self.args).check([Task(examples)])
        opened = self._begin(examples)
        try:
            output = TrainOutput(0, 0.0, {})
            if opened.trains:
                views = examples.random_views() if isinstance(examples, CollatedExamples) else nullcontext()
                with self._stepping(), views, scheduled(self.args, opened.training_defaults):
                    self._train_batch_size = self.args.train_batch_size
                    opened.epochs = None if self.args.max_steps > 0 else float(self.args.num_train_epochs)
                    output = super().train(*args, **kwargs)
            else:
                logger.warning("only the head learns: %s", opened.head_only)
        except BaseException:
            opened.abandon()
            raise
        end_task(opened)
        self.model.eval()
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.push_to_hub()
        return output

    def _training_examples(self) -> Examples:
        dataset = self.train_dataset
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        require(is_indexed, "a task is read several times, so train_dataset must have a length")
        require(len(dataset), "train_dataset is empty")
        if self._is_plain(dataset):
            return plain_examples(dataset, self._label_names(dataset))
        return CollatedExamples.read(dataset, self._collator(dataset), self._label_names(dataset))

    def _begin(self, examples: Examples) -> OpenTask:
        options = task_options(self.args)
        if not isinstance(examples, CollatedExamples):
            processor = round_decoding(self._plain_processor(), [examples], None, not NHLora(self.model).classes)
            options["prefix_cache_gb"] = getattr(self.args, "prefix_cache_gb", ContinualArguments.prefix_cache_gb)
            return begin_task(self.model, Task(examples), processor, **options)
        processor = self._processor(self.processing_class or processor_behind(self.model, examples, self.train_dataset))
        if processor is not None:
            require_size(processor, examples)
        # Any `transform` stands in for our own augmentation. Nothing is cached, as a view may vary only now and then.
        options |= {"transform": copy.copy if examples.varies() else None, "prefix_cache_gb": 0}
        return begin_task(self.model, Task(examples), processor, **options)

    def _processor(self, given: Any) -> Any:
        """An adapter that knows classes keeps its own, which also says how it decodes files."""
        if given is not None:
            require_same_view(self.model, given)
        kept = kept_processor(self.model) if NHLora(self.model).classes else None
        return kept or given

    def _plain_processor(self) -> Any:
        return self._processor(self.processing_class) or default_processor(self.model)

    def _is_plain(self, dataset: Any) -> bool:
        """Whether neither a transform nor a collator makes pixel values, so that the image processor must."""
        return self.data_collator is default_data_collator and is_plain_image(_first_item(dataset))

    def _collator(self, dataset: Any) -> Any:
        """`Trainer` would drop unused columns from the data set itself, and with them what a transform reads."""
        item = _first_item(dataset)
        if isinstance(item, Mapping) and "pixel_values" in item:
            return self._get_collator_with_removed_columns(self.data_collator)
        return self.data_collator

    def _given_names(self, dataset: Any) -> Any:
        features = getattr(dataset, "features", None)
        column = features.get("labels", features.get("label")) if isinstance(features, dict) else None
        sources = self._class_names, getattr(column, "names", None), getattr(dataset, "classes", None)
        return next((names for names in sources if names is not None), None)  # each may be an array

    def _label_names(self, dataset: Any) -> dict[int, str]:
        names = self._given_names(dataset)
        return NHLora(self.model).model.forward.base_labels[0] if names is None else dict(enumerate(names))

    def _require_named_classes(self, examples: Examples) -> None:
        """A bare number does not say whether it means the class that it meant in an earlier task."""
        names = set(self._label_names(self.train_dataset).values())
        unnamed = {name for name in examples.classes if re.fullmatch(r"LABEL_\d+", name)}
        if self._given_names(self.train_dataset) is not None:
            missing = sorted(name.removeprefix("LABEL_") for name in unnamed - names)
            require(not missing, f"there are {len(names)} class names, and none for the label {shortlist(missing)}")
            return
        known = set(NHLora(self.model).classes) & (names | unnamed)
        reused = [name for name in examples.classes if name in known]
        require(
            not reused,
            f"this task's labels are numbers, and an earlier task used the same numbers for {shortlist(reused, 4)}. "
            "Say which classes they mean, with NHLoraCallback(trainer, class_names=[...]): a new name makes a new "
            "class, and a known name adds to that class",
        )

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Labels are numbered as the logits are, so that `compute_metrics` can compare them."""
        given = self.data_collator, self.args.remove_unused_columns
        collate: Any = default_collate
        if not isinstance(dataset, TrainingItems):
            numbering = self._label_names(dataset), NHLora(self.model).classes
            if self._is_plain(dataset):
                collate = partial(collate_plain, self._plain_processor(), *numbering)
            else:
                collate = partial(with_renumbered_labels, self._collator(dataset), *numbering)
        self.data_collator, self.args.remove_unused_columns = collate, False
        try:
            return super()._get_dataloader(dataset, *args, **kwargs)
        finally:
            self.data_collator, self.args.remove_unused_columns = given

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, **kwargs: Any) -> Any:
        """The adapter's head is fitted when the task ends. Until then, evaluation reads the one that trains."""
        if "indices" in inputs or self._open_task is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        logits = training_logits(NHLora(self.model), self._open_task, inputs["pixel_values"])
        loss = F.cross_entropy(logits, inputs["labels"])
        return (loss, {"logits": logits}) if return_outputs else loss

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._open_task is None:
            return super().save_model(output_dir, _internal_call)
        require(_internal_call and output_dir, BETWEEN_TASKS)
        self._save_trainable(Path(str(output_dir)))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)


def _first_item(dataset: Any) -> Any:
    return next(iter(dataset), None)
