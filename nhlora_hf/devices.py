"""Ways around the limits of particular hardware: Apple's GPUs, and glibc's allocator on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

# Parameters of `mallopt`, and the values that glibc reaches by itself in a process that frees large blocks.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}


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


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Within it, the process reuses what it frees. Afterwards that memory goes back to the system.

    glibc would return large blocks at once, and each training step would spend a quarter of its time on page faults.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for parameter, value in USUAL.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
