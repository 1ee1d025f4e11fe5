"""What Apple's GPUs (`mps`) lack: float64, most matrix decompositions, and pooling of sizes that do not divide."""

import torch
import torch.nn.functional as F
from torch import Tensor


def off_mps(tensor: Tensor) -> Tensor:
    """Move a tensor to the CPU for a decomposition or for float64, if its device is `mps`.

    Args:
        tensor: On any device. The caller moves its results back.
    """
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def solve_positive_definite(matrix: Tensor, targets: Tensor) -> Tensor:
    """The `x` for which `matrix @ x` is `targets`, on the targets' device.

    Args:
        matrix: [n, n], symmetric and positive definite.
        targets: [n, k].
    """
    return torch.cholesky_solve(off_mps(targets), torch.linalg.cholesky(off_mps(matrix))).to(targets.device)


def adaptive_average(values: Tensor, size: int) -> Tensor:
    """torch's adaptive average pooling, for any sizes on any device.

    Args:
        values: [batch, channels, length] or [batch, channels, rows, columns].
        size: What each dimension after the channels becomes.
    """
    if values.device.type != "mps":
        return (F.adaptive_avg_pool1d if values.ndim == 3 else F.adaptive_avg_pool2d)(values, size)
    for dim, length in enumerate(values.shape[2:], 2):
        bounds = [(cell * length // size, -(-(cell + 1) * length // size)) for cell in range(size)]
        values = torch.stack([values.narrow(dim, start, end - start).mean(dim) for start, end in bounds], dim)
    return values
