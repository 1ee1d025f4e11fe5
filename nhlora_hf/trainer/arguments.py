"""`ContinualArguments`: `TrainingArguments` with NH-LoRA's defaults. Epochs and schedules apply to each task."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import TrainingArguments

from nhlora_hf.data.threads import workers
from nhlora_hf.errors import check_range, require, require_known
from nhlora_hf.evaluation.probes import PROBES
from nhlora_hf.learning.interface import EFFORTS
from nhlora_hf.learning.training_items import Schedule

logger = logging.getLogger(__name__)

# What a resumed run must share with the run that it continues.
RESULT_SETTINGS = (
    "seed data_seed num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps "
    "optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 dataloader_drop_last "
    "train_sampling_strategy"
)

# Keys that cannot be followed, each with the values that ask for nothing, and the reason.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "train_sampling_strategy": (["random", "sequential"], "images have no lengths; use random or sequential"),
    "hub_revision": ([None, "main"], "tasks go to the main branch, each with a tag"),
}
# Likewise, for `ContinualTrainer` alone. It runs with the first of the values.
FIXED: dict[str, tuple[list[Any], str]] = {
    "label_smoothing_factor": ([0.0], "each method has its own loss"),
    "neftune_noise_alpha": ([None], "the embeddings are frozen and cached; use augmentation"),
    "label_names": ([["labels"], None], "the labels come from the task; use label_column"),
    "bf16_full_eval": ([False], "it would round the adapter for good; use bf16"),
    "fp16_full_eval": ([False], "it would round the adapter for good; use fp16"),
    "resume_from_checkpoint": ([None], "set resume to true, which finds the checkpoint itself"),
    # Only a checkpoint that is whole may push out the one before, so Trainer must not rotate them.
    "save_total_limit": ([None, 1], "the last checkpoint is kept, and the folder of every task"),
    "save_only_model": ([False], "resuming needs the optimizer's state"),
    "save_on_each_node": ([False], "the first process writes, and sends the other hosts what they need"),
    "enable_jit_checkpoint": ([False], "SIGTERM always saves a checkpoint"),
    "dataloader_persistent_workers": ([False], "workers would keep a task's images after it has ended"),
    "ddp_find_unused_parameters": ([False, None], "every trainable weight has a gradient at every step"),
    "ddp_broadcast_buffers": ([False, None], "the buffers are the same in all processes"),
    "hub_strategy": (["every_save"], "each finished task is pushed, and no checkpoint"),
    "hub_always_push": ([False], "each finished task is pushed, and no checkpoint"),
}
# These build parameter groups of their own, or step during the backward pass.
UNSUPPORTED_OPTIMIZERS = ("galore", "apollo", "lomo", "adalomo")


class DefaultFloat(float):
    """A default, told by its type from the same number given by the user."""


class DefaultInt(int):
    """Likewise."""


@dataclass
class ContinualArguments(TrainingArguments):
    """`TrainingArguments` with other defaults and more keys. Epochs and schedules apply to each task.

    A task that trains hard chooses its own epochs, learning rate, batch size, warm-up and clipping, wherever you leave
    them out. docs/configuration.md lists those choices, and the few inherited keys that are refused.

    Args:
        num_train_epochs: Passes over a task's images.
        warmup_steps: Steps in which the rate rises; below 1, their share.
        learning_rate: Of the slots. The core takes a fifth of it, and the head and a learnt router half.
        lr_scheduler_type: It starts afresh with each task.
        per_device_train_batch_size: Images in a step, in each process.
        per_device_eval_batch_size: Images in a batch that is scored. On a GPU, the default grows with its memory.
        dataloader_num_workers: By default none on a CPU, and on a GPU this process's share of the cores.
        max_grad_norm: 0 leaves gradients unclipped.
        logging_steps: Each term of the loss goes to `report_to` by name, and to the terminal under `disable_tqdm`.
        save_strategy: When to save a checkpoint within a task. Every finished task is saved in any case.
        effort: Under `head`, the head alone learns, from one pass over the images. Under `auto`, the images decide
            whether the adapters train, and how. Under `full`, they always train hard. Only NH-LoRA takes it.
        resume: Continue the run in `output_dir`, or start it if there is none.
        prefix_cache_gb: Memory for the frozen blocks' output on one task, and as much again for the test sets. A task
            that needs more goes to disk. 0 turns both caches off, as augmentation does.
        prefix_disk_gb: The most that one task's cache may take in the run folder, until that task ends. A task that
            needs more, or would leave under 1 GB of the disk free, computes the output at each step. 0 writes none.
        eval_every_tasks: Evaluate after every n-th task and the last. Metrics that need a missing row are null.
        probes: Further scores of the features themselves, which docs/representation.md describes.
        task_il: Also score each test image among the classes of its own task alone.
    """

    num_train_epochs: float = DefaultFloat(Schedule.num_train_epochs)
    warmup_steps: float = DefaultInt(Schedule.warmup_steps)
    learning_rate: float = DefaultFloat(Schedule.learning_rate)
    lr_scheduler_type: str = "cosine"
    per_device_train_batch_size: int = DefaultInt(Schedule.per_device_train_batch_size)
    per_device_eval_batch_size: int = DefaultInt(32)
    dataloader_num_workers: int = DefaultInt(0)
    max_grad_norm: float = DefaultFloat(Schedule.max_grad_norm)
    logging_steps: float = 10
    save_strategy: str = "epoch"

    resume: bool = False
    prefix_cache_gb: float = 2.0
    eval_every_tasks: int = 1
    task_il: bool = False
    probes: list[str] | None = None
    effort: str = "auto"
    prefix_disk_gb: float = 20.0

    def __post_init__(self) -> None:
        check_range(self, "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps", 1)
        check_range(self, "learning_rate num_train_epochs", 1e-12)
        check_range(self, "prefix_cache_gb prefix_disk_gb", 0)
        check_range(self, "eval_every_tasks", 1)
        check_range(self, "seed", 0, 2**32 - 1)
        require_known([self.effort], EFFORTS, "effort")
        require_known(self.probes or [], PROBES, "probe")
        super().__post_init__()

    @classmethod
    def adopt(cls, given: TrainingArguments) -> Self:
        """A copy, set up as the trainer needs it. Refuses each key that it cannot follow.

        Args:
            given: Any `TrainingArguments`. They are left as they are.
        """
        args: Any = copy.copy(given)
        if not isinstance(args, cls):
            args.__class__ = cls  # the fields of our own fall back on their defaults
            args._replace_stock_defaults()
        refuse_unsupported(args)
        require(
            not args.load_best_model_at_end, "load_best_model_at_end is not supported: a task ends on its last step"
        )
        args._fix_keys()
        use_one_gpu(args)
        args.remove_unused_columns = args.logging_nan_inf_filter = False
        args.dataloader_pin_memory &= args.device.type == "cuda"
        if args.device.type == "cuda":
            args._fit_to_gpu(torch.cuda.get_device_properties(args.device).total_memory / 2**30)
        return args

    def _fit_to_gpu(self, gigabytes: float) -> None:
        """Keep the GPU fed. The training batch stays, as it changes the result."""
        if isinstance(self.dataloader_num_workers, DefaultInt):
            self.dataloader_num_workers = workers()
        if isinstance(self.per_device_eval_batch_size, DefaultInt):
            self.per_device_eval_batch_size = min(max(32 * int(gigabytes // 16), 32), 128)

    def _replace_stock_defaults(self) -> None:
        """`TrainingArguments`' own suit full fine-tuning. A value is untouched if it is the class's very object."""
        keys = ("learning_rate", "num_train_epochs", "max_grad_norm")
        untouched = [key for key in keys if getattr(self, key) is getattr(TrainingArguments, key)]
        for key in untouched:
            setattr(self, key, getattr(ContinualArguments, key))
        if untouched and self.process_index == 0:
            logger.warning("using ContinualArguments' defaults for %s, which you did not set", ", ".join(untouched))

    def _fix_keys(self) -> None:
        for key, (neutral, reason) in FIXED.items():
            value = getattr(self, key)
            require(value in neutral, f"{key} cannot be {getattr(value, 'value', value)}, so leave it out: {reason}")
            setattr(self, key, neutral[0])

    @contextmanager
    def defaulting_to(self, values: dict[str, float]) -> Iterator[None]:
        """For a while, these values stand in for the defaults.

        Args:
            values: By key. One that the user set is passed over.
        """
        defaults = {key: value for key in values if isinstance(value := getattr(self, key), DefaultFloat | DefaultInt)}
        for key in defaults:
            setattr(self, key, values[key])
        try:
            yield
        finally:
            for key, value in defaults.items():
                setattr(self, key, value)

    def result_settings(self) -> dict[str, Any]:
        batch = self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size
        effort = {} if self.effort == "auto" else {"effort": self.effort}  # format 1 recorded none
        return {name: getattr(self, name) for name in RESULT_SETTINGS.split()} | {"global_batch_size": batch} | effort


def refuse_unsupported(args: TrainingArguments) -> None:
    for key, (neutral, reason) in REFUSED.items():
        require(getattr(args, key) in neutral, f"{key} cannot be {getattr(args, key)}: {reason}")
    require(not (args.fsdp or args.deepspeed), "FSDP and DeepSpeed are not supported; use DDP")
    reentrant = (args.activation_checkpointing_kwargs or {}).get("use_reentrant")
    require(not reentrant, "reentrant checkpointing drops the adapter's gradients; set use_reentrant to false")
    require(
        not args.optim.startswith(UNSUPPORTED_OPTIMIZERS),
        "GaLore, APOLLO and LOMO are not supported: each part of an adapter has its own rate. Choose another optim",
    )


def use_one_gpu(args: TrainingArguments) -> None:
    if args.n_gpu > 1:  # Trainer would take DataParallel, whose replicas lose the routing and the losses' state
        logger.warning("using one of %d GPUs; to use all, start with accelerate launch", args.n_gpu)
        args._n_gpu = 1


def task_options(args: TrainingArguments) -> dict[str, Any]:
    """The keywords of `begin_task` that a trainer's arguments decide."""
    batch_size = args.per_device_eval_batch_size
    if not isinstance(args.per_device_train_batch_size, DefaultInt):  # the paper's sensing takes gradients
        batch_size = min(args.per_device_train_batch_size, batch_size)
    options = {"seed": args.seed, "batch_size": batch_size, "prefix_cache_gb": getattr(args, "prefix_cache_gb", 0)}
    effort = getattr(args, "effort", "auto")
    return options if effort == "auto" else options | {"effort": effort}  # a callback's own `begin` may not take it
