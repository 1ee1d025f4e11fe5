"""`datasets`, imported when first used. It brings pandas with it, and predicting on files needs neither."""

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
