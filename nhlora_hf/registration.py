"""Plugs NH-LoRA into PEFT and transformers as each is imported, so that importing this package imports neither.

They have no entry points for plug-ins, so this takes an import hook, which removes itself when its work is done. A few
of their methods would leak a token or a local path and offer no hook either. Those are wrapped, and run unchanged for
any model that has no NH-LoRA adapter.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _register_tuner() -> None:
    from peft import PeftModel

    from nhlora_hf.tuner.model import register

    register()
    _override(PeftModel, "push_to_hub", "push_model")
    _override(PeftModel, "create_or_update_model_card", "write_card")


def _register_pipeline() -> None:
    from nhlora_hf.pipeline import register

    register()


def _override_models() -> None:
    _override(sys.modules["transformers.modeling_utils"].PreTrainedModel, "push_to_hub", "push_model")


def _override_trainer() -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    _override(trainer, "init_hf_repo", "postpone_repository")
    _override(trainer, "push_to_hub", "push_from_trainer")
    _override(trainer, "_save", "save_from_trainer")


def _override(owner: type, method: str, replacement: str) -> None:
    """For NH-LoRA, answer a method of a model or a trainer with a function of `trainer/publishing.py`."""
    original = getattr(owner, method)

    @wraps(original)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = getattr(self, "peft_config", None) or getattr(getattr(self, "model", None), "peft_config", None)
        if isinstance(configs, dict) and any(getattr(own, "peft_type", None) == "NHLORA" for own in configs.values()):
            return getattr(import_module("nhlora_hf.trainer.publishing"), replacement)(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(owner, method, dispatch)


class _ImportWatcher:
    """Also follows our own imports: the tuner cannot be imported while a module that it needs is half loaded."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self.waiting = waiting
        self.unfinished = 0

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting and not name.startswith("nhlora_hf."):
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self.unfinished += 1
        try:
            execute(module)
        finally:
            self.unfinished -= 1
        if not self.unfinished:
            self.register_imported()

    def register_imported(self) -> None:
        self.unfinished += 1  # registering imports more
        try:
            while name := next((name for name in self.waiting if name in sys.modules), None):
                self.waiting.pop(name)()
        finally:
            self.unfinished -= 1
        if not self.waiting and self in sys.meta_path:
            sys.meta_path.remove(self)


_WATCHER = _ImportWatcher(
    {
        "peft": _register_tuner,
        "transformers.modeling_utils": _override_models,
        "transformers.pipelines": _register_pipeline,
        "transformers.trainer": _override_trainer,
    }
)
sys.meta_path.insert(0, _WATCHER)
_WATCHER.register_imported()
