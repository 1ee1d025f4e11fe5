"""The fields of a task's log entry that cards and `inspect` rely on. A stranger's file is checked against them."""

from typing import NotRequired, TypedDict


class DecisionRecord(TypedDict):
    block: int
    action: str
    slot: int | None
    novelty: float
    conflict: float
    rank_budget: int
    consolidation: float
    gate: float


class ConsolidationRecord(TypedDict):
    block: int
    kind: str
    kept: bool


class SlotsRecord(TypedDict):
    block: int
    ranks: list[int]
    usage: list[float]
    dead: list[int]


class HeldBackRecord(TypedDict):
    accuracy: float


class TaskRecord(TypedDict):
    task: int
    classes: list[str]
    images: int
    fingerprint: str
    data_fingerprint: str | None
    head_only: str | None
    decisions: list[DecisionRecord]
    consolidation: list[ConsolidationRecord]
    slots: list[SlotsRecord]
    unlabeled: NotRequired[bool]
    held_back: NotRequired[HeldBackRecord | None]
