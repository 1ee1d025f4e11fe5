"""NH-LoRA for Hugging Face. Importing the package registers the tuner with PEFT; each name loads when first used."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nhlora_hf import registration  # noqa: F401

# ONNX Runtime sends telemetry unless this is set before it is loaded, perhaps by another library.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"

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

if TYPE_CHECKING:
    from nhlora_hf.bench.method import Method
    from nhlora_hf.bench.registry import get_method, register_method
    from nhlora_hf.classifier.classifier import Classifier
    from nhlora_hf.data.streams import Task, by_task_column, class_incremental, data_incremental, rotated
    from nhlora_hf.errors import NHLoraError, TrainingInterruptedError
    from nhlora_hf.learning.boundaries import begin_task, end_task
    from nhlora_hf.storage.publish import push
    from nhlora_hf.trainer.arguments import ContinualArguments
    from nhlora_hf.trainer.callback import ContinualCallback, NHLoraCallback
    from nhlora_hf.trainer.trainer import ContinualTrainer
    from nhlora_hf.tuner.config import NHLoraConfig
else:
    _EXPORTS = {
        "classifier.classifier": ["Classifier"],
        "data.streams": ["data_incremental", "rotated", "Task", "by_task_column", "class_incremental"],
        "errors": ["NHLoraError", "TrainingInterruptedError"],
        "bench.method": ["Method"],
        "learning.boundaries": ["begin_task", "end_task"],
        "bench.registry": ["get_method", "register_method"],
        "storage.publish": ["push"],
        "trainer.arguments": ["ContinualArguments"],
        "trainer.callback": ["ContinualCallback", "NHLoraCallback"],
        "trainer.trainer": ["ContinualTrainer"],
        "tuner.config": ["NHLoraConfig"],
    }

    def __getattr__(name: str) -> Any:
        if name == "evaluation":
            return import_module(f"{__name__}.evaluation")
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
