"""An adapter as combining sees it: its weights, its statistics, and how often it counts."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.learning.combine.classes import CORRECTED, TAUGHT, Ledger
from nhlora_hf.learning.removal import make_positive, subtract
from nhlora_hf.learning.sensing import Sample
from nhlora_hf.learning.state import LearningState, read_scatter, read_state
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.bank import BankValues

CHANGES = (TAUGHT, CORRECTED)  # the claims that change a row's images


@dataclass(eq=False)
class Source:
    """One with a positive `count` is a side. The others are ancestors, which take out what the sides hold twice."""

    fingerprint: str  # before any last edits
    count: int
    snapshot: Snapshot
    state: LearningState  # without the scatter, which is nearly all of its size
    gain: Tensor  # as `ClassStatistics` has them
    variance: Tensor
    banks: list[BankValues]
    variances: list[Tensor]  # of each block's router
    rows: Tensor  # where each of its rows goes in the combination; -1 if it is retired
    lessons: list[Hashable]  # for each row: the same in two sources if the same images made it
    queries: list[Tensor]  # of its query slots
    corrected: Tensor | None = None  # its scatter, if images were taken out of it

    @classmethod
    def read(cls, adapter: Adapter, fingerprint: str, count: int, own: Ledger, combined: Ledger) -> Self:
        """The adapter's state must not have been read yet, so that `scatter` can read it again."""
        places = {origin: place for place, row in enumerate(combined.rows) for origin in row.origins}
        lessons: list[Hashable] = [
            (row.origins, frozenset(c.by for origin in row.origins for c in own.claims[origin] if c.kind in CHANGES))
            for row in own.rows
        ]
        snapshot = adapter.take_snapshot()
        adapter.config.state_source = copy.copy(snapshot.config.state_source)
        state = read_state(adapter)
        gain = state.statistics.gain(adapter.backbone.width)
        variance = state.statistics.variance()
        state.statistics.scatter = variance.new_zeros(0, 0)
        for block in state.blocks:
            block.routing = with_a_slot(block.routing)
        return cls(
            fingerprint,
            count,
            snapshot,
            state,
            gain,
            variance,
            [bank.read() for bank in adapter.banks],
            [bank.routes.variance.clone() for bank in adapter.banks],
            torch.tensor([places.get(min(row.origins), -1) for row in own.rows], device=adapter.device),
            lessons,
            [slot.query.clone() for slot in adapter.head.query_slots],
        )

    @property
    def row_names(self) -> list[str]:
        return self.snapshot.config.row_names

    def take_out(self, parts: Iterable[tuple[Tensor, Sample]], width: int) -> None:
        """Remove entries of its index, which come in `parts` with their images."""
        index, statistics = self.state.index, self.state.statistics
        statistics.scatter = self.scatter().clone()
        for entries, sample in parts:
            subtract(self.state, entries, sample)
            for row in index.rows[entries].unique().tolist():
                self.lessons[row] = (self.fingerprint, row)
            index.mark_gone(entries, len(self.state.log))
        make_positive(statistics, width)
        self.corrected, statistics.scatter = statistics.scatter, statistics.scatter.new_zeros(0, 0)

    def scatter(self) -> Tensor:
        """Read anew at each call, so that only one source's is in memory at a time."""
        if self.corrected is not None:
            return self.corrected
        saved = copy.copy(self.snapshot.config.state_source).get()
        assert saved is not None
        return read_scatter(saved, len(self.gain)).to(self.gain.device)

    @property
    def is_side(self) -> bool:
        return self.count > 0


def with_a_slot(routing: Tensor) -> Tensor:
    """Under the planner, an adapter has no slot until it trains. All its images then count as going one way."""
    return routing if routing.shape[1] else routing.new_ones(len(routing), 1)
