"""`ViewMethod`: adapters and projection heads that train on two views of each image, and have no classifier.

As it stands it is self-supervised fine-tuning. Each other method overrides a few of the hooks at the top.
"""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from peft import get_peft_model
from torch import Tensor, nn

from nhlora_hf.bench.baselines.lora import lora_weights, reset_lora
from nhlora_hf.bench.method import Method
from nhlora_hf.bench.method_task import MethodTask, admit_task, unfreeze
from nhlora_hf.bench.representation import losses
from nhlora_hf.bench.representation.losses import per_view
from nhlora_hf.bench.representation.views import Views
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import check_range, require
from nhlora_hf.learning import steps as nhlora_steps
from nhlora_hf.learning.losses import gather
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.objective import RATES, NHLoraTask
from nhlora_hf.learning.open_task import Rate, TaskSettings
from nhlora_hf.storage.method_format import STATE_PREFIX
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.layer import HeadLayer
from nhlora_hf.tuner.state import ContinualState, StateSource

# The heads start at random, and the adapters at a good backbone. The dot keeps `nhlora_parts` from matching.
VIEW_RATES = {"memory.": Rate(5.0), ".lora_": Rate(1.0, decays=True), "columns.": Rate(1.0)} | RATES


def fresh_adapter(base: Any, layers: list[int]) -> NHLora:
    """For `adapters: nhlora`: an adapter that knows no class, and is kept among the method's saved tensors."""
    if not isinstance(getattr(base, "classifier", None), HeadLayer):
        get_peft_model(base, NHLoraConfig(layers_to_transform=layers, prefix_features=False, train_tasks="all"))
    adapter = NHLora(base)
    adapter.rebuild(dataclasses.replace(adapter.config, slot_ranks={str(index): [] for index in layers}, task_index=0))
    return adapter


def take_shape(adapter: NHLora, log: list[Any], tensors: dict[str, Tensor]) -> None:
    ranks = {str(slots["block"]): slots["ranks"] for slots in log[-1]["slots"]}
    ranks = {block: ranks.get(block, []) for block in adapter.config.slot_ranks}
    adapter.rebuild(dataclasses.replace(adapter.config, slot_ranks=ranks))
    adapter.config.task_index, adapter.config.fingerprint = len(log), log[-1]["fingerprint"]
    state = {key.removeprefix(STATE_PREFIX): t.clone() for key, t in tensors.items() if key.startswith(STATE_PREFIX)}
    adapter.config.state_source = StateSource(ContinualState(state, log))


def buffers_and_state(adapter: NHLora) -> dict[str, Tensor]:
    routing = {f"base.{name}": value for name, value in adapter.model.named_buffers() if ".router." in name}
    return routing | {STATE_PREFIX + key: value for key, value in adapter.state.tensors.items()}


@dataclass(kw_only=True, repr=False)
class ViewTask(MethodTask):
    seed: int
    views: Views
    teacher: Any = None  # the method as it stood before the task
    planned: NHLoraTask | None = None  # on NH-LoRA's adapters
    buffer: Any = None  # a `Reservoir`, for methods that replay
    average: dict[str, Tensor] = field(default_factory=dict)  # the moving average of the weights, for BYOL and MoCo
    scratch: dict[str, Tensor] = field(default_factory=dict)  # a method's own, which a resumed task rebuilds


class ViewMethod(Method):
    @dataclass
    class Options(Method.Options):
        r: int = 12
        projector_width: int = 2048
        projector_warmup: int = 8
        least_area: float = 0.2
        flip: bool = True

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r", 1, 256)
            check_range(self, "projector_width", 4, 8192)
            check_range(self, "projector_warmup", 0)
            check_range(self, "least_area", 0.01, 1)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-4}
    has_classifier = False
    nhlora: NHLora | None = None

    @property
    def base_loss(self) -> str:
        return getattr(self.options, "base_loss", "simsiam")

    def make_heads(self) -> dict[str, nn.Module]:
        """A `projector`, and any others."""
        return losses.make_heads(self.base_loss, self.width, self.options.projector_width)

    def build_adapters(self) -> None:
        if getattr(self.options, "adapters", "lora") == "nhlora":
            self.nhlora = fresh_adapter(self.base, self.layers)
        else:
            reset_lora(self.backbone, self.layers, self.options.r)

    def distils(self) -> bool:
        """Whether this task needs the model as it stood before."""
        return False

    def heads_to_train(self) -> list[nn.Module]:
        return list(self.memory.values())

    def has_new_head(self) -> bool:
        return not self.log

    def after_step(self, current: ViewTask) -> None:
        """After each step that moved the weights."""
        current.step_state["steps"] += 1
        for name, value in current.average.items():
            value.lerp_(self.get_parameter(name), 1 - losses.MOMENTUM)

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weighted terms. The batch's `pixel_values` are what `Views` gave."""
        hidden = self.hidden_views(current, batch["pixel_values"][:, :2])
        return self.projection_losses(current, hidden, self.project(self.view_tokens(current, model, hidden)))

    def projection_losses(self, current: ViewTask, hidden: Tensor, projected: Tensor) -> dict[str, Tensor]:
        targets = self._averaged(current.average, hidden) if current.average else None
        queue = current.step_state.get("queue")
        with self.exact():
            return {self.base_loss: losses.self_supervised_loss(self.base_loss, self.memory, projected, targets, queue)}

    def hidden_views(self, current: ViewTask, images: Tensor) -> Tensor:
        """[B, views, H, W, 3] -> the frozen blocks' output for each view, an image's views side by side."""
        return self.frozen_blocks(current.views.pixels(images.flatten(0, 1).to(self.device)))

    def view_tokens(self, current: ViewTask, model: Any, hidden: Tensor) -> Tensor:
        """[B x views, d]. The gradient of a random head would only harm the adapters, so at first they get none."""
        tokens = model(prefix=hidden).float()
        warming = self.has_new_head() and current.step_state["steps"] < self.options.projector_warmup
        return tokens.detach() + 0 * tokens if warming else tokens  # DDP needs a gradient for every weight

    def project(self, tokens: Tensor, projector: Any = None) -> Tensor:
        """[2 B, d] -> [images of all processes, 2, features]."""
        with self.exact():
            return per_view(projector or self.memory.projector, gather(tokens.float()).unflatten(0, (-1, 2)))

    @torch.no_grad()
    def taught(self, current: ViewTask, hidden: Tensor) -> Tensor:
        """The teacher's projections."""
        return current.teacher.project(current.teacher(prefix=hidden))

    def exact(self) -> torch.autocast:
        """Heads and losses run in float32."""
        return torch.autocast(self.device.type, enabled=False)

    @torch.no_grad()
    def _averaged(self, average: dict[str, Tensor], hidden: Tensor) -> Tensor:
        tokens, projector = torch.func.functional_call(self, average, (), {"prefix": hidden}), self.memory.projector
        own = {name: average[f"memory.projector.{name}"] for name, _ in projector.named_parameters()}
        return self.project(tokens, partial(torch.func.functional_call, projector, own))

    def build(self) -> None:
        self.build_adapters()
        self.memory: Any = nn.ModuleDict(self.make_heads())

    def trainable(self) -> Iterable[nn.Parameter]:
        """The adapters' weights. With NH-LoRA, its planner chooses them."""
        return lora_weights(self.backbone)

    def active_rank(self) -> int:
        return self.nhlora.active_rank if self.nhlora else self.options.r * len(self.layers)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | (buffers_and_state(self.nhlora) if self.nhlora else {})

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        if self.nhlora and log:
            take_shape(self.nhlora, log, tensors)
            self.requires_grad_(False)

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        require(settings.transform is None, "this method makes its own two views; leave out augmentation")
        views = Views(settings.processor, self.options.least_area, self.options.flip)
        admitted = admit_task(self, task, dataclasses.replace(settings, transform=views))
        current = ViewTask(**vars(admitted), seed=settings.seed, views=views)
        if self.distils():
            shared = [self.replay, self.calibrated, *self.frozen_weights()]
            current.teacher = copy.deepcopy(self, {id(part): part for part in shared})
        if self.nhlora:
            current.planned = nhlora_steps.begin_task(self.nhlora, Task(task.train, unlabeled=True), settings)
            current.objective, current.optimizer_hooks = current.planned.objective, current.planned.optimizer_hooks
        unfreeze(current, [*self.trainable(), *(w for head in self.heads_to_train() for w in head.parameters())])
        for name, weight in self.named_parameters() if self.base_loss in losses.AVERAGED else []:
            if weight.requires_grad and name.startswith(("base.", "memory.projector.")):
                current.average[name] = weight.detach().clone()
        current.rates = VIEW_RATES
        current.step_state = {"steps": torch.tensor(0)} | {f"average.{n}": v for n, v in current.average.items()}
        if self.base_loss == "moco":
            features = losses.projection_width(self.base_loss, self.options.projector_width)
            current.step_state["queue"] = losses.new_queue(len(current.cache), features).to(self.device)

        @torch.no_grad()
        def stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            # Under fp16, a fused optimizer runs its hooks even on a step that it skips as the gradients overflowed.
            if not getattr(optimizer, "found_inf", False):
                self.after_step(current)

        current.optimizer_hooks.append(lambda optimizer: optimizer.register_step_post_hook(stepped))
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        terms = current.planned.structure.step() if self.nhlora else {}
        weighted = {name: current.planned.loss_weights[name] * term for name, term in terms.items()}
        return self.view_losses(current, model, batch) | weighted

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        if self.nhlora:
            self.nhlora.end_task(current.planned, dict(entry))
            entry |= {key: self.nhlora.log[-1][key] for key in ("decisions", "consolidation", "slots")}
        super().end_task(current, entry)
