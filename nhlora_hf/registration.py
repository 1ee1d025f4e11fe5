"""Registers the tuner as soon as PEFT is imported, so that importing this package need not import PEFT and torch.

PEFT has no entry points for plug-ins, so this takes an import hook. The hook removes itself once it has fired.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _PeftWatcher:
    """Also follows our own imports: the tuner cannot be imported while a module that it needs is half loaded."""

    unfinished = 0

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "peft" and not name.startswith("nhlora_hf."):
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
        if not self.unfinished and "peft" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            _register()


def _register() -> None:
    from nhlora_hf.tuner.model import register

    register()


if "peft" in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _PeftWatcher())
