"""`ContinualArguments`: `TrainingArguments` with NH-LoRA's defaults. Epochs and schedules apply to each task."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from transformers import TrainingArguments

from nhlora_hf.errors import require, require_known
from nhlora_hf.evaluation.probes import PROBES
from nhlora_hf.fields import check_range

# What a resumed run must share with the run that it continues.
RESULT_SETTINGS = (
    "seed data_seed num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps "
    "optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 dataloader_drop_last "
    "train_sampling_strategy"
)


@dataclass
class ContinualArguments(TrainingArguments):
    learning_rate: float = 2e-3
    lr_scheduler_type: str = "cosine"
    per_device_train_batch_size: int = 32
    per_device_eval_batch_size: int = 32
    max_grad_norm: float = 0.0
    logging_steps: float = 10
    save_strategy: str = "epoch"

    resume: bool = False
    prefix_cache_gb: float = 2.0
    eval_every_tasks: int = 1
    task_il: bool = False
    probes: list[str] | None = None

    def __post_init__(self) -> None:
        check_range(self, "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps", 1)
        check_range(self, "learning_rate num_train_epochs", 1e-12)
        check_range(self, "prefix_cache_gb", 0)
        check_range(self, "eval_every_tasks", 1)
        check_range(self, "seed", 0, 2**32 - 1)
        require_known(self.probes or [], PROBES, "probe")
        super().__post_init__()

    @classmethod
    def adopt(cls, given: TrainingArguments) -> Self:
        """A copy of any `TrainingArguments`, set up as the trainer needs it."""
        args: Any = copy.copy(given)
        if not isinstance(args, cls):
            args.__class__ = cls  # the fields of our own fall back on their defaults
        require(args.n_gpu <= 1, "DataParallel would mix up the routing; start several GPUs with accelerate launch")
        require(not (args.fsdp or args.deepspeed), "FSDP and DeepSpeed are not supported; use DDP")
        require(
            not args.load_best_model_at_end, "load_best_model_at_end is not supported: a task ends on its last step"
        )
        reentrant = (args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        require(not reentrant, "reentrant checkpointing drops the adapter's gradients; set use_reentrant to false")
        args.remove_unused_columns, args.label_names = False, ["labels"]
        args.ddp_find_unused_parameters = args.ddp_broadcast_buffers = False
        args.logging_nan_inf_filter = args.save_only_model = args.dataloader_persistent_workers = False
        args.dataloader_pin_memory &= args.device.type == "cuda"
        args.save_total_limit = None  # only a checkpoint that is whole may push out the one before
        return args

    def result_settings(self) -> dict[str, Any]:
        batch = self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size
        return {name: getattr(self, name) for name in RESULT_SETTINGS.split()} | {"global_batch_size": batch}
