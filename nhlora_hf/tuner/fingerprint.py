"""The hash that ties an adapter's weights to its classes."""

import hashlib
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from nhlora_hf.errors import require
from nhlora_hf.tuner.config import NHLoraConfig


def fingerprint(task_index: int, classes: list[str], tensors: dict[str, Tensor], rows: Sequence[int] = ()) -> str:
    digest = hashlib.sha256(json.dumps([task_index, classes, *rows]).encode())
    for key, tensor in sorted(tensors.items()):
        require(tensor.isfinite().all(), f"{key} is not finite, so nothing was saved; lower learning_rate")
        digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def require_own_weights(config: NHLoraConfig, tensors: dict[str, Tensor]) -> None:
    """Weights of the right shape may still be another adapter's, and would answer under the wrong names."""
    found = fingerprint(config.task_index, config.classes, tensors, config.row_classes)
    require(
        config.fingerprint in (None, found) or _were_rounded(tensors),
        "these weights do not belong to this adapter's config and classes. Load a whole copy under an adapter name "
        "that is not in use; to rename a class, use `nhlora edit`",
    )


def _were_rounded(tensors: dict[str, Tensor]) -> bool:
    """A cast to half precision leaves no hash to compare."""
    return any(
        all(torch.equal(tensor.to(kind).to(tensor.dtype), tensor) for tensor in tensors.values())
        for kind in (torch.bfloat16, torch.float16)
    )
