"""The task-state encoder and Horizon Planner (equations 7 and 13 to 24), as a bounded correction to priors."""

import torch
from torch import Tensor, nn

from nhlora_hf.methods.nhlora.history import SIGNALS, History, state_width

WIDTH = 16
HINDSIGHT_STEPS = 20
HINDSIGHT_RATE = 2e-3


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Linear(WIDTH, outputs))


class Planner(nn.Module):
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
