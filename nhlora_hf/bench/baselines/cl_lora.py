"""CL-LoRA (He et al., 2025): one adapter shared by the early blocks, and one for each task in the later ones."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.bench.heads import ClassMeans, TokenHead, TrainedTask
from nhlora_hf.bench.method import Inputs, Method
from nhlora_hf.errors import check_range, require
from nhlora_hf.tuner.layer import fresh_down

ROLES = "qv"


def orthonormal_down(rank: int, width: int) -> Tensor:
    return torch.linalg.qr(torch.rand(width, rank)).Q.T


class Adapters(nn.Module):
    """LoRA on q and v of consecutive blocks. A task's own has a weight for each, or if `simplified` for each block."""

    def __init__(self, blocks: range, rank: int, width: int, shared: bool, simplified: bool) -> None:
        super().__init__()
        self.blocks = blocks
        draw: Callable[[int, int], Tensor] = orthonormal_down
        if simplified:
            draw = (lambda *shape: nn.init.orthogonal_(torch.empty(shape))) if shared else fresh_down
        downs = [draw(rank, width) for _ in range(len(blocks) * len(ROLES))]
        self.down = nn.Parameter(torch.stack(downs).unflatten(0, (len(blocks), -1)))
        self.up = nn.Parameter(torch.zeros(len(blocks), len(ROLES), width, rank))
        shape = [len(blocks)] if simplified else [len(blocks), len(ROLES)]
        self.weights = None if shared else nn.Parameter(torch.empty(shape).uniform_(0.5, 1.5))

    def project(self, position: int, role: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        if role not in ROLES:
            return outputs
        place = position, ROLES.index(role)
        weight = 1 if self.weights is None else self.weights[place[: self.weights.ndim]]
        hidden = F.linear(inputs.float(), self.down[place]) * weight
        return outputs + F.linear(hidden, self.up[place]).to(outputs.dtype)


class Prototypes(ClassMeans):
    def learn(self, trained: TrainedTask) -> None:
        """A class that returns moves to the new task's adapter, under which its old mean does not hold."""
        self.memory.get_buffer("counts")[trained.rows] = 0
        super().learn(trained)


def importance(up: Tensor) -> Tensor:
    """[..., d, rank] -> [..., d, 1]: each row's norm over the mean of them."""
    norms = up.norm(dim=-1, keepdim=True) + 1e-12
    return norms / norms.mean(dim=-2, keepdim=True)


class CLLora(Method):
    @dataclass
    class Options(Method.Options):
        r: int = 8
        shared_blocks: int = 6
        kd_weight: float = 5.0
        kd_temperature: float = 2.0
        orthogonality_weight: float = 1e-4
        training_head: Literal["imprinted", "random"] = "imprinted"
        simplified: bool = False  # the model of version 0.1

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r shared_blocks", 1, 256)
            check_range(self, "kd_weight orthogonality_weight", 0)
            check_range(self, "kd_temperature", 1e-6)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}
    drifts = False  # a class keeps its task's adapter, and distillation holds the shared one
    owners: Tensor

    def build(self) -> None:
        options, self.first_block = self.options, 0
        require(options.shared_blocks < self.depth, f"shared_blocks must be below {self.depth}")
        require(options.r <= self.width, f"r must be at most {self.width}, for its rows to be orthonormal")
        self.imprinted = options.training_head == "imprinted"
        self.shared = Adapters(range(options.shared_blocks), options.r, self.width, True, options.simplified)
        self.specific: Any = nn.ModuleList()
        self.register_buffer("owners", torch.zeros(0, dtype=torch.long))  # each class's task

    def make_head(self) -> TokenHead:
        return Prototypes(self.width)

    def grow(self, rows: Tensor) -> None:
        self.owners = F.pad(self.owners, (0, len(self.classes) - len(self.owners))).index_fill(0, rows, len(self.log))
        blocks = range(self.options.shared_blocks, self.depth)
        self.specific.append(Adapters(blocks, self.options.r, self.width, False, self.options.simplified))
        self._teacher = (copy.deepcopy(self.shared),)  # in a tuple, so that it is not saved

    def trainable(self) -> Iterable[nn.Parameter]:
        return self.shared.up, *self.specific[-1].parameters()

    def _run(self, adapters: Adapters, tokens: Tensor, for_pooling: bool = True) -> Tensor:
        for position, index in enumerate(adapters.blocks):
            first = self.backbone.pooled_tokens if for_pooling and index == adapters.blocks[-1] else None
            tokens = self.backbone.altered_block(index, tokens, partial(adapters.project, position), first=first)
        return tokens

    def token(self, inputs: Inputs) -> Tensor:
        halfway = self._run(self.shared, inputs.tokens, for_pooling=False)
        return self.backbone.pool(self._run(self.specific[-1], halfway))

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        *earlier, own = (F.normalize(adapters.weights.flatten(), dim=0) for adapters in self.specific)
        overlap = sum(((own @ other).abs() for other in earlier), own.new_zeros(()))
        overlap = overlap if self.options.simplified else overlap / max(len(earlier), 1)
        return super().losses(inputs, labels) | {"orthogonality": self.options.orthogonality_weight * overlap}

    def separate_step(self, inputs: Inputs) -> dict[nn.Parameter, Tensor]:
        """Distil the class token that leaves the shared blocks, through the final norm and the task's head."""
        if not self.log or not self.options.kd_weight:
            return {}
        (teacher,), temperature = self._teacher, self.options.kd_temperature
        pool = self.backbone.summary if self.options.simplified else self.backbone.pool

        def softened(adapters: Adapters) -> Tensor:
            return self.task_logits(pool(self._run(adapters, inputs.tokens))) / temperature

        with torch.no_grad():
            targets = softened(teacher).softmax(dim=1)
        logits = softened(self.shared)
        (gradient,) = torch.autograd.grad(self.options.kd_weight * F.cross_entropy(logits, targets), self.shared.up)
        return {self.shared.up: gradient * importance(teacher.up)}

    def scores(self, inputs: Inputs, head: Callable[[Tensor], Tensor]) -> Tensor:
        """One pass through the later blocks for each task, which scores that task's classes."""
        halfway = self._run(self.shared, inputs.tokens, for_pooling=False)
        passes = (self.backbone.pool(self._run(adapters, halfway)) for adapters in self.specific)
        return torch.stack([head(token) * (self.owners == task) for task, token in enumerate(passes)]).sum(dim=0)

    def active_rank(self) -> int:
        return self.options.r * sum(len(adapters.blocks) for adapters in [self.shared, *self.specific])
