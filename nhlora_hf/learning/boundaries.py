"""The two ends of a task of any method, and the image processor that it learns with. Every training loop comes here."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from PIL import Image

from nhlora_hf.backbones.loading import whole_image_processor
from nhlora_hf.data.collated import CollatedExamples
from nhlora_hf.data.decoding import round_decoding
from nhlora_hf.data.preprocessing import PROCESSOR_NAME, preprocess, require_one_size
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require, require_known
from nhlora_hf.learning.feature_cache import DiskCache
from nhlora_hf.learning.interface import EFFORTS, ContinualMethod, is_nhlora, last_task, log_entry
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.learning.training_items import Transform
from nhlora_hf.storage.folder import require_current, saved_processor
from nhlora_hf.tuner.adapter import Adapter, eval_no_grad

FILTER_TOLERANCE = 0.04  # of the range of pixel values: above what a resampling filter changes, below what a crop does


def default_processor(model: Any, image_size: int | None = None) -> Any:
    """The preprocessing that a model has learnt with, or for a new model the one that `learn` would use.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        image_size: For a new model, the side of its images. By default the backbone's.
    """
    if kept := kept_processor(model):
        return kept
    require(
        not _holder(model).classes,
        f"this model came without its {PROCESSOR_NAME}; pass the image processor that it learnt with",
    )
    return round_decoding(whole_image_processor(base_of(model), image_size), [], None, first_round=True)


def base_of(model: Any) -> Any:
    """The transformers model under a `PeftModel` or a `Method`."""
    return Adapter(model).model if is_nhlora(model) else model.base


def kept_processor(model: Any) -> Any:
    """The processor that a model was loaded or last taught with, or None."""
    content = getattr(_holder(model), "preprocessing", None)
    if content is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, PROCESSOR_NAME).write_bytes(content)
        return saved_processor(Path(folder))


def keep_processor(model: Any, processor: Any) -> None:
    """Make `processor` the one that the model is saved with."""
    if hasattr(processor, "to_json_string"):  # a loop of one's own may pass any callable
        _holder(model).preprocessing = processor.to_json_string().encode()


def require_same_view(model: Any, processor: Any) -> None:
    """Refuse a processor that crops, sizes or normalises otherwise than the one that the known classes came through."""
    kept = kept_processor(model) if _holder(model).classes else None
    require(
        kept is None or same_view(kept, processor),
        "this image processor crops, resizes or normalises images differently from the one that the model learnt "
        "with, so its classes would be answered wrongly. Leave the processor out to use the model's own, or load it "
        "from the adapter's folder",
    )


def same_view(first: Any, second: Any) -> bool:
    """Whether two processors give the same pixel values for a smooth oblong image."""
    down, across = np.mgrid[0:255:64j, 0:255:96j]
    probe = Image.fromarray(np.stack([across, down, 255 - across], axis=2).astype(np.uint8))
    ours, theirs = preprocess(first, probe), preprocess(second, probe)
    if ours.shape != theirs.shape:
        return False
    return bool((ours - theirs).abs().max() <= FILTER_TOLERANCE * (ours.max() - ours.min()))


def _holder(model: Any) -> Any:
    return Adapter(model).config if is_nhlora(model) else model


def method_of(model: Any) -> ContinualMethod:
    return NHLora(model) if is_nhlora(model) else model


def task_seed(seed: int, task_index: int) -> int:
    return (seed * 1009 + task_index) % 2**32


def begin_task(
    model: Any,
    task: Task,
    processor: Any = None,
    *,
    seed: int = 42,
    batch_size: int = 32,
    prefix_cache_gb: float = 2.0,
    transform: Transform | None = None,
    effort: str = "auto",
    disk_cache: DiskCache | None = None,
) -> OpenTask:
    """Open a task: NH-LoRA senses, plans and grows. Call it in every process, before the model is wrapped for DDP.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        task: What to learn.
        processor: The image processor, which must give every image one size. By default the one that the model has
            learnt with, or for a new model that of `learn`: the whole image, without a crop.
        seed: With the task's number, it decides how new weights start.
        batch_size: For the passes that measure the task.
        prefix_cache_gb: The frozen blocks' output is computed once if it fits in this many gigabytes.
        transform: Augments each training image, which turns that cache off.
        effort: As in `ContinualArguments`.
        disk_cache: For `ContinualTrainer` alone: the place in its run folder for a cache past `prefix_cache_gb`.
    """
    require(
        isinstance(model, PeftModel) or not is_nhlora(model),
        "learning needs a PeftModel, from get_peft_model or from_pretrained",
    )
    require(not hasattr(model, "open_task"), "a task is still open on this model; call end_task first")
    require_known([effort], EFFORTS, "effort")
    method = method_of(model)
    is_preprocessed = isinstance(task.train, CollatedExamples)  # then the processor is only kept, for prediction
    if processor is None and not is_preprocessed:
        processor = default_processor(model)
    if processor is not None:
        require_one_size(processor)
        require_same_view(model, processor)
    if isinstance(method, NHLora):
        require_current(method.config.state_source)
    reader = None if is_preprocessed else processor
    before = method.take_snapshot()
    known = set(method.classes)
    try:
        with eval_no_grad(model), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task_seed(seed, last_task(method)))
            current = method.begin_task(
                task, TaskSettings(reader, seed, batch_size, prefix_cache_gb, transform, effort, disk_cache)
            )
    except BaseException:
        method.restore_snapshot(before)
        raise
    keep_processor(model, processor)
    current.new_classes = len(set(method.classes) - known)
    current.dataset.seed = task_seed(seed, last_task(method))
    current.attach(model, method, before)
    return current


def end_task(lesson: OpenTask) -> None:
    """Close a task: NH-LoRA damps, consolidates and calibrates. If that fails, the model is as it was before the task.

    Args:
        lesson: What `begin_task` returned.
    """
    require(lesson.is_open, "this task has already ended")
    model, learner = lesson._model, lesson._learner
    try:
        lesson.mean_losses()
        entry = log_entry(last_task(learner) + 1, lesson.head_only, lesson.task, lesson.new_classes)
        with eval_no_grad(model):
            learner.end_task(lesson, entry)
    except BaseException:
        lesson.abandon()
        raise
    lesson.release()
