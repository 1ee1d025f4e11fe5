"""`OpenTask`: the one object of a running task, which methods fill and training loops take steps on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import sum_over_processes, world_size
from nhlora_hf.errors import require
from nhlora_hf.learning.feature_cache import DiskCache, FeatureCache, FrozenBlocks
from nhlora_hf.learning.training_items import Schedule, TrainingItems, Transform, hidden_states

if TYPE_CHECKING:
    from nhlora_hf.learning.interface import Learner

SPOOLED_CACHE_GB = 0.03  # of memory, for a task whose images are kept on disk. The rest goes there too
# The attributes that remain when a task has ended. None holds an image of it.
OUTLIVING = {"trains", "head_only", "new_classes", "epochs", "dataset", "_model", "_learner", "_before", "_tally"}


class Rate(NamedTuple):
    """The learning rate and weight decay of a group of parameters."""

    factor: float  # times the learning rate
    decays: bool = False


@dataclass(frozen=True)
class TaskSettings:
    """How the trainer wants a task's images to be read and learnt.

    Args:
        processor: The image processor.
        seed: The run's seed.
        batch_size: For passes without training.
        cache_gb: The memory for cached hidden states, in GB.
        transform: The user's augmentation, if any.
        effort: As in `ContinualArguments`.
        disk: Where a larger cache may go.
    """

    processor: Any
    seed: int
    batch_size: int
    cache_gb: float
    transform: Transform | None
    effort: str
    disk: DiskCache | None = None

    def cache(self, frozen: FrozenBlocks, examples: Examples) -> FeatureCache:
        """The cache for `examples`. It stores nothing under augmentation, as the images then differ at every step."""
        budget = 0 if self.transform else self.cache_gb
        if examples.is_spooled:
            budget = min(budget, SPOOLED_CACHE_GB)
        disk = self.disk if budget and self.effort != "head" else None  # the head alone takes one pass
        return FeatureCache(frozen, examples, self.processor, self.batch_size, budget, disk)


@dataclass(kw_only=True, repr=False)
class OpenTask:
    """Everything that lives from `begin_task` to `end_task`. If it `trains`, take steps on `dataset` with `loss`.

    When the task ends, `task`, `cache`, `rows` and all else that a method has derived from the images are deleted.
    """

    task: Task
    """The task that is being learnt."""
    cache: FeatureCache
    """The task's images. `labels` [images] counts from 0 within the task, and is on the CPU. `balanced_sample(n)` gives
    up to n indices, the same in every process. `hidden(indices)` gives those images' hidden states, and
    `pixels(indices.tolist())` their pixel values."""
    rows: Tensor
    """[task classes]: their rows in the head, on the model's device."""
    dataset: TrainingItems
    """The task's images, for a `DataLoader`."""
    trains: bool = False
    """Whether the optimizer takes steps. It is false when the task only updates the head."""
    head_only: str | None = None
    """Why the adapters do not train on this task, if they do not."""
    training_defaults: dict[str, float] = field(default_factory=dict)
    """Training arguments, for those that the user did not set."""
    new_classes: int = 0
    """How many of the task's classes were unknown before it."""
    epochs: float | None = None
    """How many epochs were run, if the trainer reports it."""
    objective: Any = None
    """A module that trains beside the adapters and is not saved, such as the temporary head."""
    rates: dict[str, Rate] = field(default_factory=lambda: {"": Rate(1.0, decays=True)})
    """The rate of the parameters whose names contain each key."""
    loss_weights: dict[str, float] = field(default_factory=dict)
    """The weight of each loss term, by default 1."""
    step_state: dict[str, Tensor] = field(default_factory=dict)
    """Tensors other than weights that change from step to step. A checkpoint saves and restores them in place."""
    optimizer_hooks: list[Callable[[torch.optim.Optimizer], object]] = field(default_factory=list)
    """Each is called once with the task's optimizer."""
    separate_step: Callable[[Tensor], dict[nn.Parameter, Tensor]] | None = None
    """Gives the gradients for an extra optimizer step before each usual one."""
    is_open: bool = field(default=False, init=False)
    _model: Any = field(init=False)
    _learner: "Learner" = field(init=False)
    _before: Any = field(init=False)
    _optimizer: Any = field(default=None, init=False)
    # The terms' names; their sums, then the number of steps.
    _tally: tuple[list[str], Tensor] | None = field(default=None, init=False)

    @property
    def schedule(self) -> Schedule:
        """The epochs, batch size and learning rate that the plan asks for."""
        self._require_steps()
        return replace(Schedule(), **cast(Any, self.training_defaults))

    def parameter_groups(self, learning_rate: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
        """What trains, as an optimizer takes it.

        Args:
            learning_rate: Each group has its own multiple of it.
            weight_decay: For the groups that decay.
        """
        rates = self.rates if self.is_open else {}
        groups = defaultdict(list)
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                part = next((part for part in rates if part in name), None)
                require(part is not None, f"{name} is trainable, but the method needs the backbone frozen")
                groups[part].append(parameter)
        return [
            {"params": groups[part], "lr": learning_rate * factor, "weight_decay": weight_decay * decays}
            for part, (factor, decays) in rates.items()
            if part in groups
        ]

    def optimizer(
        self,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        kind: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        **options: Any,
    ) -> torch.optim.Optimizer:
        """One that gives each part its rate and leaves masked ranks untouched.

        Args:
            learning_rate: The slots' rate, by default that of `schedule`. The other parts have multiples of it.
            weight_decay: For the adapters' factors.
            kind: The optimizer's class.
            **options: For its constructor.
        """
        self._require_steps()
        rate = self.schedule.learning_rate if learning_rate is None else learning_rate
        self._optimizer = kind(self.parameter_groups(rate, weight_decay), **options)
        for hook in self.optimizer_hooks:
            hook(self._optimizer)
        return self._optimizer

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        """The weighted sum of the method's terms.

        Args:
            model: As `accelerator.prepare` returned it.
            batch: Items of `dataset`, collated.
        """
        self._require_steps()
        batch = dict(batch)
        if self.separate_step:
            with torch.autocast(self._learner.device.type, enabled=False):
                self._step_on(self.separate_step(hidden_states(self._learner, batch)))
        terms = self._learner.task_losses(self, model, batch)
        values = F.pad(torch.stack(list(terms.values())).detach().float(), (0, 1), value=1.0)
        self._tally = list(terms), values if self._tally is None else self._tally[1] + values
        return torch.stack([self.loss_weights.get(name, 1.0) * term for name, term in terms.items()]).sum()

    def _step_on(self, gradients: dict[nn.Parameter, Tensor]) -> None:
        """Leaves the accumulated gradients as they are."""
        if gradients:
            require(self._optimizer, "this method takes steps of its own, so make its optimizer with `optimizer()`")
            sum_over_processes(*gradients.values())
            accumulated = {weight: weight.grad for group in self._optimizer.param_groups for weight in group["params"]}
            for weight in accumulated:
                weight.grad = gradients[weight] / world_size() if weight in gradients else None
            self._optimizer.step()
            for weight, gradient in accumulated.items():
                weight.grad = gradient

    def mean_losses(self, reset: bool = True) -> dict[str, float]:
        """Each term's mean since the last reset. Raises if one is not finite. Call it in every process.

        Args:
            reset: Whether to start the means afresh.
        """
        if self._tally is None:
            return {}
        names, sums = self._tally[0], self._tally[1].clone()
        sum_over_processes(sums)
        require(sums.isfinite().all(), "the loss is not finite, so the task was not saved; lower learning_rate")
        if reset:
            self._tally = None
        return {f"loss_{name}": float(total / sums[-1]) for name, total in zip(names, sums[:-1], strict=True)}

    def abandon(self) -> None:
        """Return the model to what it was before the task, even if that has ended."""
        self.release()
        self._learner.restore_snapshot(self._before)

    def attach(self, model: Any, learner: "Learner", before: Any) -> None:
        """Make this the model's open task. `before` is the learner's snapshot, to which `abandon` returns."""
        self._model, self._learner, self._before = model, learner, before
        model.objective = self.objective  # a child of the model, so that DDP averages its gradients too
        model.open_task = self
        self.is_open = True

    def release(self) -> None:
        """Let go of the images, and of all that a method has derived from them. A user's loop may keep this object."""
        if self.is_open:
            self.dataset.release()
            self.cache.release()
            del self._model.objective, self._model.open_task
            for name in vars(self).keys() - OUTLIVING:
                delattr(self, name)

    def _require_steps(self) -> None:
        require(self.is_open and self.trains, "this task has ended, or only updates the head: check its `trains`")
