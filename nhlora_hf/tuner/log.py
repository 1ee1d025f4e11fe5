"""A task's entry in the log. Cards and `inspect` rely on these fields, and a stranger's file is checked for them."""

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


class EffortRecord(TypedDict):
    reason: str
    epochs: float | None
    augmentation: str | None


class EditRecord(TypedDict):
    rename: dict[str, str]
    merge: dict[str, str]
    retire: list[str]


class ParentRecord(TypedDict):
    name: str
    task: int
    fingerprint: str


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
    effort: NotRequired[EffortRecord]
    rehearsed: NotRequired[int]
    indexed: NotRequired[bool]  # whether its images are in the index
    bfloat16: NotRequired[bool]  # whether the backbone ran in that precision
    query_slot: NotRequired[bool]  # whether the task added one
    parts: NotRequired[list[str]]  # the class of each row that was added for a further look
    removed: NotRequired[dict[str, int]]  # how many images left each class
    dropped_rows: NotRequired[list[int]]  # those that this left empty, as they were numbered before
    calibrated: NotRequired[int]  # on how many images
    edit: NotRequired[EditRecord]
    parents: NotRequired[list[str]]  # fingerprints; by default, that of the entry before
    combined: NotRequired[list[ParentRecord]]
    pooled: NotRequired[bool]  # of a merge in format 1, which gave the class one row
