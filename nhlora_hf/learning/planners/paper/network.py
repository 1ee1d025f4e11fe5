"""The paper's task-state encoder, history bank and Horizon Planner, and how they learn from a task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.devices import adaptive_average
from nhlora_hf.learning import losses
from nhlora_hf.learning.growth import BOOTSTRAP, OPEN, Growth
from nhlora_hf.learning.plan import Structure
from nhlora_hf.learning.state import BlockState, LearningState, require_shapes
from nhlora_hf.tuner.config import NHLoraConfig

POOLED = 32
HORIZON = 32  # older tasks drop out, so that planning does not slow down
SIGNALS = ("novelty", "conflict", "rank", "consolidation", "gate")
WIDTH = 16
HINDSIGHT_STEPS = 20
HINDSIGHT_RATE = 2e-3

HARMFUL_DRIFT = 0.25  # unexplained drift, over the variance within classes, that hindsight calls a conflict
OPEN_LOGIT = 0.25


def state_width(blocks: int) -> int:
    return 2 * POOLED + blocks + 2


@dataclass(frozen=True)
class History:
    """A summary of each planned task, with what hindsight says of its plan (equations 10 and 11)."""

    states: Tensor  # [tasks, state]: equation 6
    outcomes: Tensor  # [tasks, 2 * blocks]: slot usage and rank
    priors: Tensor  # [tasks, blocks, signals], in logits
    hindsight: Tensor  # the same shape: what each signal should have been, or -1 where the task could not tell

    @classmethod
    def empty(cls, blocks: int) -> Self:
        signals = blocks, len(SIGNALS)
        return cls(*(torch.zeros(0, *shape) for shape in [(state_width(blocks),), (2 * blocks,), signals, signals]))

    def extended(self, *entry: Tensor) -> Self:
        pairs = zip((self.states, self.outcomes, self.priors, self.hindsight), entry, strict=True)
        return type(self)(*(torch.cat([stored, new[None].to(stored)])[-HORIZON:] for stored, new in pairs))

    def task_state(self, mean: Tensor, variance: Tensor, gradient_norms: Tensor, entropy: float) -> Tensor:
        """Equation 6, each group standardised. Equation 4 compares means through the same pooling."""
        groups = [adaptive_average(group[None, None], POOLED)[0, 0] for group in (mean, variance)]
        groups = [(g - g.mean()) / (g.std(correction=0) + 1e-12) for g in (*groups, (gradient_norms + 1e-12).log())]
        similarity = max(F.cosine_similarity(self.states[:, :POOLED], groups[0][None]).tolist(), default=0.0)
        return torch.cat([*groups, mean.new_tensor([similarity, entropy])])


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, outputs))


class HorizonPlanner(nn.Module):
    """Equations 7 and 13 to 24."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        state = state_width(blocks)
        self.encoder = nn.Sequential(nn.LayerNorm(state), _mlp(state, WIDTH))
        self.summariser = _mlp(state + 2 * blocks, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.block_embeddings = nn.Parameter(torch.randn(blocks, WIDTH))
        self.heads = nn.ModuleList(_mlp(5 * WIDTH, len(SIGNALS)) for _ in range(blocks))
        for name, parameter in self.heads.named_parameters():
            if name.split(".")[1] == "2":  # the last layer: a new planner follows its priors
                nn.init.zeros_(parameter)

    def forward(self, states: Tensor, priors: Tensor, history: History, visible: Tensor) -> Tensor:
        """[n, state] -> [n, blocks, signals] in (0, 1). `visible` [n, tasks] marks the history each may read."""
        task = self.encoder(states)
        past = self.summariser(torch.cat([history.states, history.outcomes], dim=1))
        scores = self.query(task) @ self.key(past).T / WIDTH**0.5
        recalled = (scores.masked_fill(~visible, -1e4).softmax(dim=1) * visible) @ self.value(past)
        shared = torch.cat([task, recalled, (task - recalled).abs(), task * recalled], dim=1)
        corrections = [
            head(torch.cat([shared, embedding.expand(len(shared), -1)], dim=1))
            for head, embedding in zip(self.heads, self.block_embeddings, strict=True)
        ]
        return (priors + torch.stack(corrections, dim=1).tanh()).sigmoid()

    def signals(self, state: Tensor, priors: Tensor, history: History) -> Tensor:
        """[blocks, signals] for the task that follows `history`."""
        visible = state.new_ones(1, len(history.states), dtype=torch.bool)
        return self(state[None], priors[None], history, visible)[0]

    @torch.enable_grad()
    def learn_from(self, history: History) -> None:
        """Regress on hindsight. Each task sees only the history that it had."""
        tasks = len(history.states)
        visible = history.states.new_ones(tasks, tasks, dtype=torch.bool).tril(-1)
        optimizer = torch.optim.Adam(self.parameters(), lr=HINDSIGHT_RATE)
        for _ in range(HINDSIGHT_STEPS):
            errors = self(history.states, history.priors, history, visible) - history.hindsight
            optimizer.zero_grad()
            errors[history.hindsight >= 0].square().mean().backward()
            optimizer.step()
        optimizer.zero_grad()


@dataclass
class Memory:
    """What the planner keeps from task to task."""

    network: HorizonPlanner
    history: History

    @classmethod
    def read(cls, stored: dict[str, Tensor], blocks: int, device: torch.device) -> Self:
        """From what `tensors` gave. With nothing stored, a new planner."""
        with torch.device(device):
            history = History.empty(blocks)
        memory = cls(HorizonPlanner(blocks).to(device), history)
        if stored:
            tasks = min(stored.get("history.states", torch.zeros(0)).shape[:1], (HORIZON,))
            shapes = {key: tuple(tensor.shape) for key, tensor in memory.tensors().items()}
            shapes |= {key: (*tasks, *shape[1:]) for key, shape in shapes.items() if key.startswith("history.")}
            require_shapes(stored, shapes)
            memory.network.load_state_dict({name: stored[f"planner.{name}"] for name in memory.network.state_dict()})
            memory.history = History(**{name: stored[f"history.{name}"] for name in vars(history)})
        return memory

    def tensors(self) -> dict[str, Tensor]:
        history = {f"history.{name}": tensor for name, tensor in vars(self.history).items()}
        return history | {f"planner.{name}": tensor for name, tensor in self.network.state_dict().items()}

    def signals(self, description: Tensor, priors: Tensor) -> Tensor:
        """[blocks, signals] for the next task, with a gradient to the network."""
        return self.network.signals(description, priors, self.history)


def rank_share(rank: float, config: NHLoraConfig) -> float:
    """The inverse of equation 21."""
    return min(max((rank - config.r_min) / max(config.r_max - config.r_min, 1), 0.0), 1.0)


def sharing(block: BlockState, known: Tensor) -> float:
    """The share of the stored classes' routing that goes to the most used slot."""
    return float(block.routing[known].mean(dim=0).max()) if block.slots and known.any() else 1.0


class LearntStructure(Structure):
    """The network sets each core's gate, and a gate on each new rank decides whether that rank is kept.

    Args:
        config: The adapter's.
        state: It gets the planner's tensors when the task ends.
        memory: The network and its history.
        description: The task state of equation 6.
        priors: [blocks, signals], in logits.
        growths: The plan as it was carried out.
    """

    def __init__(
        self,
        config: NHLoraConfig,
        state: LearningState,
        memory: Memory,
        description: Tensor,
        priors: Tensor,
        growths: list[Growth],
    ) -> None:
        super().__init__(growths)
        self.config = config
        self.state = state
        self.memory = memory
        self.description = description
        self.priors = priors
        self.gates = RankGates(growths).to(priors.device)
        self.gates.requires_grad_(len(self.gates.logits) > 0 and config.dynamic_rank)
        self.hindsight = torch.full_like(priors, -1.0)  # what each signal should have been; -1 if the task cannot tell
        self.outcome = priors.new_zeros(len(growths), 2)  # slot usage and rank

    def modules(self) -> dict[str, nn.Module]:
        return {"gates": self.gates, "planner": self.memory.network}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        self.gates.guard(optimizer)

    def step(self) -> dict[str, Tensor]:
        with torch.autocast(self.priors.device.type, enabled=False):
            signals = self.memory.signals(self.description, self.priors)
            masks = self.gates.masks()
            overlap = signals.new_zeros(())
            for growth, gate, mask in zip(self.growths, signals[:, SIGNALS.index("gate")], masks, strict=True):
                slot = growth.decision.slot
                growth.bank.routes.steer(
                    gate if growth.decision.trains_core else None, {} if slot is None else {slot: mask}
                )
                if len(growth.bank.ranks) > 1 and slot is not None:
                    overlap = overlap + sum(self._overlaps(growth, slot, mask.detach()))
        growth_loss = losses.growth(signals[:, SIGNALS.index("novelty")], signals[:, SIGNALS.index("conflict")])
        if self.growths[0].decision.action == BOOTSTRAP:
            growth_loss = 0 * growth_loss  # not left out, because DDP needs a gradient for every weight of the network
        return {"orthogonality": overlap, "rank": losses.rank(masks), "growth": growth_loss}

    def _overlaps(self, growth: Growth, slot: int, mask: Tensor) -> Iterator[Tensor]:
        for layer, (start, _) in zip(growth.bank.layers, growth.start.slots[slot], strict=True):
            down = layer.slot_A[slot]
            if self.config.copy_nearest_slot:  # a copy overlaps its source on purpose: count only what is added
                down = torch.cat([(down - start)[: growth.old_ranks], down[growth.old_ranks :]])
            others = torch.cat([other for index, other in enumerate(layer.slot_A) if index != slot])
            yield losses.orthogonality(down * mask[:, None], others)

    def final(self) -> list[tuple[Tensor, Tensor]]:
        for growth in self.growths:
            growth.bank.routes.steer(None, {})
        gates = self.memory.signals(self.description, self.priors)[:, SIGNALS.index("gate")]
        return list(zip(gates, self.gates.masks(), strict=True))

    def observe_usage(self, usage: list[Tensor]) -> None:
        config, known = self.config, self.state.statistics.counts > 0
        for row, outcome, growth, used in zip(self.hindsight, self.outcome, self.growths, usage, strict=True):
            slot = growth.decision.slot
            row[SIGNALS.index("consolidation")] = sharing(growth.block, known)
            if growth.learnt_rank is not None:
                row[SIGNALS.index("rank")] = rank_share(growth.learnt_rank, config)
            if growth.decision.action == OPEN and known.any():
                told_apart = used[slot] - growth.block.routing[known, slot].mean()
                row[SIGNALS.index("novelty")] = told_apart.clamp_min(0)
            outcome[0] = used.max()
            outcome[1] = sum(growth.bank.ranks) / (config.max_slots * config.r_max)

    def observe_drift(self, unexplained: float | None) -> None:
        if unexplained is not None:  # it speaks for the blocks that trained an old slot
            shared = [growth.decision.slot is not None and not growth.opened for growth in self.growths]
            self.hindsight[shared, SIGNALS.index("conflict")] = unexplained / (unexplained + HARMFUL_DRIFT)
        memory = self.memory
        memory.history = memory.history.extended(self.description, self.outcome.flatten(), self.priors, self.hindsight)
        memory.network.learn_from(memory.history)
        self.state.planner = memory.tensors()


class RankGates(nn.Module):
    """Straight-through gates on a slot's new ranks, which give the rank penalty a gradient."""

    def __init__(self, growths: list[Growth]) -> None:
        super().__init__()
        self.growths = growths
        self.logits = nn.Parameter(torch.full((sum(growth.decision.new_ranks for growth in growths),), OPEN_LOGIT))
        self._held: list[tuple[Tensor, Tensor, Tensor]] = []

    def masks(self) -> list[Tensor]:
        """For each block, the training slot's mask: exactly 0 or 1, with a sigmoid's gradient."""
        soft = self.logits.sigmoid()
        gates = ((self.logits > 0) + (soft - soft.detach())).split([g.decision.new_ranks for g in self.growths])
        return [torch.cat([new.new_ones(g.old_ranks), new]) for g, new in zip(self.growths, gates, strict=True)]

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """A masked rank has no gradient, but momentum and weight decay would still move it."""
        optimizer.register_step_pre_hook(lambda *_: self._hold())
        optimizer.register_step_post_hook(lambda *_: self._put_back())

    @torch.no_grad()
    def _hold(self) -> None:
        self._held = []
        for growth, mask in zip(self.growths, self.masks(), strict=True):
            if growth.decision.slot is not None and growth.decision.new_ranks:
                for a, b in growth.bank.slot(growth.decision.slot):
                    self._held += [(a, a.clone(), mask[:, None] > 0), (b, b.clone(), mask > 0)]

    @torch.no_grad()
    def _put_back(self) -> None:
        for factor, before, active in self._held:
            factor.copy_(torch.where(active, factor, before))
