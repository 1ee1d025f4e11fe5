"""The instance router of one block (equations 35 to 38), with the block's gate and rank masks."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.layer import AdapterPart, Mix, NHLoraLayer, fresh_down

QUERY_WIDTH = 64


def pool(tokens: Tensor) -> Tensor:
    return tokens.float().mean(dim=1)


class Routes(AdapterPart):
    gate: Tensor
    variance: Tensor

    def __init__(self, width: int, config: NHLoraConfig, slot_ranks: list[int]) -> None:
        super().__init__()
        self.learnt = config.router == "learnt"
        self.uniform = config.router == "none"
        self.top_k, self.temperature = config.max_slots if self.uniform else config.top_k, config.router_temperature
        self.shared_rank = config.core_rank
        self.ranks = list(slot_ranks)
        self.keys = nn.ParameterList(torch.zeros(QUERY_WIDTH if self.learnt else width) for _ in slot_ranks)
        self.register_buffer("gate", torch.tensor(0.5))
        if self.learnt:
            self.query = nn.Parameter(fresh_down(QUERY_WIDTH, width))
        else:
            self.register_buffer("variance", torch.ones(width))
        self.steer(None, {})
        self.set_trainable(set())

    def steer(self, gate: Tensor | None, masks: dict[int, Tensor]) -> None:
        """A training step's gate for the core and rank masks by slot, which carry gradients to what made them.

        They are no arguments of the forward pass, as activation checkpointing repeats that during the backward one.
        """
        self.live_gate, self.live_masks = gate, masks

    def weights(self, pooled: Tensor) -> Tensor:
        """[B, d] -> [B, slots]: a softmax over each image's top k slots, and zero elsewhere."""
        if len(self.keys) <= 1 or self.uniform:
            return pooled.new_ones(pooled.shape[0], len(self.keys)) / max(len(self.keys), 1)
        with torch.autocast(pooled.device.type, enabled=False):
            keys = torch.stack(list(self.keys)).float()
            if self.learnt:
                scores = F.normalize(F.linear(pooled, self.query.float()), dim=1) @ F.normalize(keys, dim=1).T
            else:
                scores = -((pooled.detach().unsqueeze(1) - keys).square() / self.variance.float()).mean(dim=2)
            best, slots = scores.topk(min(self.top_k, len(self.keys)), dim=1)
            return torch.zeros_like(scores).scatter(1, slots, (best / self.temperature).softmax(dim=1))

    def mix(self, tokens: Tensor) -> Mix:
        """From the block's input [B, T, d]."""
        images = tokens.shape[0]
        gate = self.gate if self.live_gate is None else self.live_gate
        core = gate.float().expand(images, self.shared_rank)
        weights = self.weights(pool(tokens)) if len(self.keys) > 1 else core.new_ones(images, 1)
        routed = [weights[:, slot, None].expand(-1, rank) for slot, rank in enumerate(self.ranks)]
        masked = [part * self.live_masks[slot] if slot in self.live_masks else part for slot, part in enumerate(routed)]
        coefficients = torch.cat([core, *masked], dim=1)
        if len(self.ranks) <= self.top_k:
            return Mix(coefficients)
        if _lone_prediction_on_cpu(tokens):
            slots = weights[0].nonzero().flatten().tolist()
            return Mix(torch.cat([core, *(masked[slot] for slot in slots)], dim=1), slots=slots)
        # By routing and not by coefficient, since a masked rank still owes its gate a gradient.
        priority = torch.cat([torch.ones_like(core), *routed], dim=1).detach()
        return Mix(coefficients, priority.topk(self.shared_rank + sum(sorted(self.ranks)[-self.top_k :])).indices)


def _lone_prediction_on_cpu(tokens: Tensor) -> bool:
    """Then reading the routing costs nothing, and copying the whole bank would cost as much as applying it."""
    recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not recorded and tokens.is_cpu and len(tokens) == 1


class _Passing(threading.local):
    """The routing of the batch that this thread has in the block. A copy of the model starts with none."""

    mix: Mix | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Passing, ()


class Router(NHLoraLayer):
    """Routes once as its block starts, for all of the block's adapted layers, and forgets as it ends."""

    def __init__(self, first: nn.Module, last: nn.Module) -> None:
        super().__init__(None, first)
        self._passing = _Passing()
        self.hooks = [
            first.register_forward_pre_hook(self._route),
            last.register_forward_hook(self._forget, always_call=True),
        ]

    def mix(self) -> Mix:
        if (mix := self._passing.mix) is None:
            raise RuntimeError("an NH-LoRA layer can only run inside its block, where the router sees the input")
        return mix

    def _route(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if (routes := self.part) is not None:
            self._passing.mix = routes.mix(inputs[0])

    def _forget(self, module: nn.Module, inputs: object, outputs: object) -> None:
        self._passing.mix = None
