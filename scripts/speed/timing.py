"""Timing in turn, so that a machine that speeds up or slows down treats both sides alike."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import torch
from transformers import TrainerCallback

Row = dict[str, Any]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    started = now()
    work()
    return now() - started


def in_turn(works: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Every other round runs backwards, so that none always goes first."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for repeat in range(repeats):
        for name in reversed(works) if repeat % 2 else works:
            times[name].append(seconds(works[name]))
    return times


def compare(ours: list[float], reference: list[float], unit: str = "s") -> Row:
    ratios = [mine / theirs for mine, theirs in zip(ours, reference, strict=True)]
    figures = {"ratio": median(ratios), "low": min(ratios), "high": max(ratios)}
    figures |= {"ours": median(ours), "reference": median(reference)}
    return {name: round(value, 4) for name, value in figures.items()} | {"unit": unit, "pairs": len(ratios)}


class StepTimes(TrainerCallback):
    """Forward, backward and optimizer, without the loader."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self._started)


def peak_gigabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """A process's peak memory cannot be reset. A spawned one would inherit ours; one from a fork server does not."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()
