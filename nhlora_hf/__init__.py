"""NH-LoRA for Hugging Face. Importing the package registers the tuner with PEFT."""

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.data.same_classes import data_incremental, rotated
from nhlora_hf.data.streams import Task, by_task_column, class_incremental
from nhlora_hf.errors import NHLoraError, TrainingInterruptedError
from nhlora_hf.methods import baselines as _baselines  # noqa: F401
from nhlora_hf.methods import representation as _representation  # noqa: F401
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.open_task import begin_task, end_task
from nhlora_hf.methods.registry import get_method, register_method
from nhlora_hf.storage.publish import push
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.trainer.callback import ContinualCallback, NHLoraCallback
from nhlora_hf.trainer.trainer import ContinualTrainer
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.model import register as _register

_register()

__all__ = [
    "Classifier",
    "ContinualArguments",
    "ContinualCallback",
    "ContinualTrainer",
    "Method",
    "NHLoraCallback",
    "NHLoraConfig",
    "NHLoraError",
    "Task",
    "TrainingInterruptedError",
    "begin_task",
    "by_task_column",
    "class_incremental",
    "data_incremental",
    "end_task",
    "get_method",
    "push",
    "register_method",
    "rotated",
]
