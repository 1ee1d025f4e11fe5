"""Methods that learn prompts for a frozen backbone: L2P, CODA-Prompt and DualPrompt."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.bench.method import Inputs, Method
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import check_range, require

START = 0.01  # prefixes and keys start between 0 and this


class L2P(Method):
    """Learning to Prompt (Wang et al., 2022). docs/results.md compares it with the PILOT toolbox's version.

    Each image picks its own prompts, because a vote over the batch would make a prediction depend on its batch.
    """

    @dataclass
    class Options(Method.Options):
        pool_size: int = 10
        prompt_length: int = 5
        top_k: int = 5
        key_weight: float = 0.1
        prompt_scale: float = 0.1  # PILOT's 1 learns much more slowly in short runs

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "pool_size prompt_length", 1, 256)
            check_range(self, "top_k", 1, self.pool_size)
            check_range(self, "key_weight prompt_scale", 0)

    # PILOT's rate. At ten times as much, the loss on DINOv2 rises above that of guessing.
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1.875e-3}
    cosine, reads_query = False, True

    def build(self) -> None:
        options = self.options
        self.first_block = 0
        prompts = torch.empty(options.pool_size, options.prompt_length, self.width).uniform_(-1, 1)
        self.prompts = nn.Parameter(options.prompt_scale * prompts)
        self.keys = nn.Parameter(torch.empty(options.pool_size, self.width).uniform_(-1, 1))

    def trainable(self) -> Iterable[nn.Parameter]:
        return self.prompts, self.keys

    def choose(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """[B, top_k] each: the chosen keys' cosines, and their places in the pool."""
        return (F.normalize(query, dim=1) @ F.normalize(self.keys, dim=1).T).topk(self.options.top_k, dim=1)

    def token(self, inputs: Inputs) -> Tensor:
        """[B, d]: the mean of the prompts' outputs. As in the authors' code, prompts have no position embedding."""
        _, chosen = self.choose(inputs.query)
        prompts = F.embedding(chosen, self.prompts.flatten(1)).view(len(chosen), -1, self.width)
        count = prompts.shape[1]
        last = self.depth - 1
        tokens = torch.cat([prompts.to(inputs.tokens.dtype), inputs.tokens], dim=1)
        tokens = self.backbone.through(tokens, 0, last, prompts=count)
        outputs = self.backbone.altered_block(last, tokens, first=count, prompts=count)
        return self.backbone.final_norm(outputs).mean(dim=1)

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        similarity = self.choose(inputs.query)[0].sum(dim=1).mean()
        return super().losses(inputs, labels) | {"keys": -self.options.key_weight * similarity}


def orthonormal(count: int, earlier: Tensor) -> Tensor:
    """`count` random rows of length 1, at right angles to each other and to the rows of `earlier`."""
    columns = torch.cat([earlier.cpu(), torch.randn(count, earlier.shape[1])]).T
    return torch.linalg.qr(columns).Q.T[len(earlier) :].contiguous()


class Components(nn.Module):
    """One block's pool, with one tensor of each kind for each task."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.width, self.length = width, length
        self.keys, self.attention, self.prompts = nn.ParameterList(), nn.ParameterList(), nn.ParameterList()

    def grow(self, count: int) -> None:
        for kind, size in [(self.keys, 1), (self.attention, 1), (self.prompts, 2 * self.length)]:
            kind.append(orthonormal(count, torch.cat(list(kind)) if len(kind) else torch.zeros(0, size * self.width)))

    def forward(self, query: Tensor) -> Tensor:
        """[B, d] -> [B, 2, length, d]: the prefixes of the keys and of the values."""
        keys, attention, prompts = (torch.cat(list(kind)) for kind in (self.keys, self.attention, self.prompts))
        weights = (F.normalize(query[:, None] * attention, dim=2) * F.normalize(keys, dim=1)).sum(dim=2)
        return (weights @ prompts).unflatten(1, (2, self.length, self.width))


def with_prefix(prefixes: Tensor, role: str, inputs: Tensor, outputs: Tensor) -> Tensor:
    return outputs if role == "q" else torch.cat([prefixes[:, "kv".index(role)].to(outputs.dtype), outputs], dim=1)


class CodaPrompt(Method):
    """CODA-Prompt (Smith et al., 2023): each image weights all prompt components, and each task trains its share."""

    @dataclass
    class Options(Method.Options):
        components: int = 100
        tasks: int | None = None  # by default, as many as the stream has
        prefix_length: int = 4
        prompted_blocks: int = 5

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "components prefix_length prompted_blocks", 1, 1024)
            check_range(self, "tasks", 1, self.components)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 6e-3}
    cosine, reads_query = False, True

    def build(self) -> None:
        options, self.first_block = self.options, 0
        require(
            options.components <= self.width, f"at most {self.width} components can be orthonormal on this backbone"
        )
        require(options.prompted_blocks < self.depth, f"prompted_blocks must be below {self.depth}")
        self.pools: Any = nn.ModuleList(
            Components(self.width, options.prefix_length) for _ in range(options.prompted_blocks)
        )

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        if self.options.tasks is None:
            stream = list(stream)
            require(len(stream) <= self.options.components, "the stream has more tasks than there are components")
            self.options.tasks = len(stream)
        return stream

    def grow(self, rows: Tensor) -> None:
        tasks = self.options.tasks
        require(tasks, "coda_prompt splits its components among the tasks: set its option `tasks`, or use train_stream")
        require(len(self.log) < tasks, f"coda_prompt has used up its components on {tasks} tasks; raise `tasks`")
        for pool in self.pools:
            pool.grow(self.options.components // tasks)

    def trainable(self) -> Iterable[nn.Parameter]:
        return [kind[-1] for pool in self.pools for kind in (pool.keys, pool.attention, pool.prompts)]

    def token(self, inputs: Inputs) -> Tensor:
        tokens = inputs.tokens
        for index, pool in enumerate(self.pools):
            tokens = self.backbone.altered_block(index, tokens, partial(with_prefix, pool(inputs.query)))
        return self.backbone.class_token(tokens, len(self.pools))


class DualPrompt(Method):
    """DualPrompt (Wang et al., 2022): a general prefix in the first blocks, then a task's, chosen by a key."""

    @dataclass
    class Options(Method.Options):
        general_blocks: int = 2
        general_length: int = 5
        expert_blocks: int = 3
        expert_length: int = 5
        key_weight: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "general_blocks general_length expert_blocks expert_length", 1, 256)
            check_range(self, "key_weight", 0)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.2}
    cosine, reads_query = False, True

    def build(self) -> None:
        options, self.first_block = self.options, 0
        prompted = options.general_blocks + options.expert_blocks
        require(prompted < self.depth, f"general_blocks and expert_blocks must add up to less than {self.depth}")
        self.general = nn.Parameter(START * torch.rand(options.general_blocks, 2, options.general_length, self.width))
        self.experts, self.keys = nn.ParameterList(), nn.ParameterList()

    def grow(self, rows: Tensor) -> None:
        """A task's prefix starts from the last task's."""
        shape = self.options.expert_blocks, 2, self.options.expert_length, self.width
        self.experts.append(self.experts[-1].detach().clone() if self.experts else START * torch.rand(shape))
        self.keys.append(START * torch.rand(self.width))

    def trainable(self) -> Iterable[nn.Parameter]:
        return self.general, self.experts[-1], self.keys[-1]

    def similarity(self, query: Tensor) -> Tensor:
        """[B, tasks]."""
        return F.normalize(query, dim=1) @ F.normalize(torch.stack(list(self.keys)), dim=1).T

    def prompted(self, tokens: Tensor, experts: Tensor) -> Tensor:
        """The class token under `experts` [B, blocks, 2, length, d]: each image's prefixes of keys and of values."""
        prefixes = [*self.general.expand(len(tokens), *self.general.shape).unbind(1), *experts.unbind(1)]
        for index, prefix in enumerate(prefixes):
            tokens = self.backbone.altered_block(index, tokens, partial(with_prefix, prefix))
        return self.backbone.class_token(tokens, len(prefixes))

    def token(self, inputs: Inputs) -> Tensor:
        """Each image takes the expert of its nearest key."""
        return self.prompted(
            inputs.tokens, torch.stack(list(self.experts))[self.similarity(inputs.query).argmax(dim=1)]
        )

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        """In training the task is known, so every image takes its expert, and pulls its key."""
        own = self.experts[-1]
        token = self.prompted(inputs.tokens, own.expand(len(labels), *own.shape))
        return {
            "classification": F.cross_entropy(self.task_logits(token), labels),
            "keys": self.options.key_weight * (1 - self.similarity(inputs.query)[:, -1].mean()),
        }
