"""`datasets` and torch, without importing them. They take seconds, and a compiled model predicts on files without."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Datasets:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that look through a module ask for these
            raise AttributeError(name)
        return getattr(import_module("datasets"), name)


if TYPE_CHECKING:
    import datasets
else:
    datasets = _Datasets()


def is_dataset(data: object) -> bool:
    return "datasets" in sys.modules and isinstance(data, datasets.Dataset | datasets.IterableDataset)


def is_tensor(data: object) -> bool:
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)
