"""`Method`: a continual-learning method other than NH-LoRA, as one model that `ContinualTrainer` takes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.loading import pin_commit
from nhlora_hf.backbones.signature import signature
from nhlora_hf.bench.heads import CalibratedHead, TaskHead, TokenHead, TrainedRows
from nhlora_hf.bench.method_task import admit_task, task_head, unfreeze, update_heads
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import NHLoraError, check_types, require, require_known, shortlist
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.features import Batch, Pooling, run_blocks
from nhlora_hf.learning.interface import PROBE, base_settings
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.learning.training_items import hidden_states
from nhlora_hf.locations import remember_base
from nhlora_hf.registry import Registry
from nhlora_hf.storage.method_format import MethodState, is_memory, read_method_state, write_method
from nhlora_hf.tuner.adapter import switched_off
from nhlora_hf.tuner.config import LAST_BLOCKS, NHLoraConfig
from nhlora_hf.tuner.record import fingerprint

DEFAULTS = NHLoraConfig()


@dataclass
class Inputs:
    """A batch after the frozen blocks. B is the batch size, T the number of tokens, and d the backbone's width.

    Args:
        tokens: [B, T, d], as they enter the method's `first_block`.
        query: [B, d]: the frozen class token, for a method that `reads_query`.
        layout: The pooled patch tokens that the calibrated head reads.
    """

    tokens: Tensor
    query: Tensor
    layout: Tensor


class Method(nn.Module):
    """A continual-learning method other than NH-LoRA. Subclass it, and override the hooks that you need.

    For each task, the trainer calls `begin_task`, then `task_losses` at every step, then `end_task`. By default they
    call `grow`, `trainable`, `token` and `losses`, which are enough for many methods. To start from LoRA, subclass
    `get_method("lora")`. examples/own_method.py does that for EWC.

    Parameters and buffers are saved and restored automatically. Those of a submodule called `memory` are stored with
    the continual state, which prediction does not need.

    Args:
        base: A backbone from transformers. It is frozen.
        **options: The fields of the class's `Options`.

    Attributes:
        training_defaults: Keys of `ContinualArguments` that the command line sets for this method.
        cosine: The head that trains is a cosine, started from class means. If false, it is linear.
        drifts: Training changes the tokens of old classes, so the calibrated head's statistics must follow.
        reads_query: Whether to compute `Inputs.query`, which takes a second pass.
        has_classifier: Without one, a probe scores the method, and only the calibrated head can predict.
        options: The instance of `Options`.
        backbone: The `Backbone`. `width` is its hidden size, `layers` the adapted blocks, and `first_block` the first.
        classes: The names of the classes so far. A class's position is its row in the head.
        log: An entry for each finished task.
        head: The method's own head, which maps tokens [B, d] to logits [B, classes]. It is updated when a task ends.
        replay: Tensors by name, for a method that keeps images. They are saved for resuming, and in no task's folder.
    """

    @dataclass
    class Options:
        """What every method takes under `method_args`. Subclass it to add your own.

        Args:
            head: Predict with the method's `own` head, or with NH-LoRA's `calibrated` one on its features. Under
                `both`, its own predicts and a run scores the two.
            layers_to_transform: The adapted blocks, counted from 0. By default the last six.
            prefix_gain: As in `NHLoraConfig`, for the calibrated head.
            shrinkage: Likewise.
            prefix_grid: Likewise.
        """

        head: Literal["own", "calibrated", "both"] = "own"
        layers_to_transform: list[int] | None = None
        prefix_gain: float | None = DEFAULTS.prefix_gain
        shrinkage: float = DEFAULTS.shrinkage
        prefix_grid: int | None = field(default=DEFAULTS.prefix_grid, kw_only=True)

        def __post_init__(self) -> None:
            check_types(self)
            self.head_config()

        def head_config(self) -> NHLoraConfig:
            return NHLoraConfig(prefix_gain=self.prefix_gain, shrinkage=self.shrinkage, prefix_grid=self.prefix_grid)

    training_defaults: ClassVar[dict[str, Any]] = {}
    cosine = True
    drifts = True
    reads_query = False
    has_classifier = True
    imprinted = True  # if false, a cosine head starts at random, and learns its scale from 1
    objective: TaskHead | None

    def __init__(self, base: Any, **options: Any) -> None:
        super().__init__()
        require_known(options, [item.name for item in fields(self.Options)], "method_args key")
        self.options: Any = self.Options(**options)
        self._given_options = set(options)
        self.backbone = backbone_of(base)
        self.base = self.backbone.encoder.requires_grad_(False)
        self.base_fingerprint, self._base_weights = self.backbone.fingerprint(), set(map(id, self.base.parameters()))
        self.base_signature = signature(self.backbone)
        pin_commit(self.base)
        self.width, self.depth = self.backbone.width, len(self.backbone.blocks)
        self.layers = self.checked_blocks(self.options.layers_to_transform or range(self.depth)[-LAST_BLOCKS:])
        self.first_block = self.layers[0]
        self.reset()

    def build(self) -> None:
        """Create the initial parameters and buffers. It is called again before the first task and before loading."""

    def make_head(self) -> TokenHead:
        """The method's own head, before it has any class."""
        return TrainedRows(self.width, self.cosine)

    def grow(self, rows: Tensor) -> None:
        """Add the tensors that a task needs. Loading calls it too, once for each task.

        Args:
            rows: The rows in the head of the task's classes.
        """

    def trainable(self) -> Iterable[nn.Parameter]:
        """The parameters that train on the current task, besides the head. If there are none, no step is taken."""
        return ()

    def token(self, inputs: Inputs) -> Tensor:
        """[B, d]: the features that the head reads. By default, the CLS token after the remaining blocks.

        Args:
            inputs: The batch, after the frozen blocks.
        """
        return self.backbone.class_token(inputs.tokens, self.first_block)

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        """The weighted loss terms of a step, which are summed, and logged by name. By default, cross-entropy.

        Args:
            inputs: The batch, after the frozen blocks.
            labels: [B], counted from 0 within the task.
        """
        return {"classification": F.cross_entropy(self.task_logits(self.token(inputs)), labels)}

    def separate_step(self, inputs: Inputs) -> dict[nn.Parameter, Tensor]:
        """Gradients for a step of the optimizer before each step on `losses`.

        Args:
            inputs: The batch, after the frozen blocks.
        """
        return {}

    def scores(self, inputs: Inputs, head: Callable[[Tensor], Tensor]) -> Tensor:
        """The logits of a prediction.

        Args:
            inputs: The batch, after the frozen blocks.
            head: Turns tokens into logits [..., B, classes].
        """
        return head(self.token(inputs))

    def features(self, inputs: Inputs) -> Tensor:
        """[B, features]: what the kNN and linear probes read.

        Args:
            inputs: The batch, after the frozen blocks.
        """
        return self.token(inputs)

    def keeps_images(self) -> int:
        """The most images that `replay` will hold. It must be above 0 for `replay` to be saved."""
        return 0

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        """Resize before loading, for a method whose shapes do not follow from its tasks' classes.

        Args:
            log: An entry for each task that was learnt.
            tensors: What is about to be loaded, by name.
        """

    def active_rank(self) -> int:
        """The sum of the adapters' ranks over the blocks."""
        return 0

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Disable the method, leaving the bare backbone. Override it if you add layers that are not PEFT's."""
        with switched_off(self.base):
            yield

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        """The tasks to learn, for a method that must see them all first.

        Args:
            stream: The tasks as given.
        """
        return stream

    @property
    def device(self) -> torch.device:
        return self.base.device

    def checked_blocks(self, blocks: Iterable[int]) -> list[int]:
        blocks = sorted(set(blocks))
        require(blocks and 0 <= blocks[0] <= blocks[-1] < self.depth, f"blocks must lie between 0 and {self.depth - 1}")
        return blocks

    def default_to(self, options: dict[str, Any]) -> None:
        """Before any task: take these values for the options that the user did not set."""
        for key in (options.keys() & vars(self.options)) - self._given_options:
            setattr(self.options, key, options[key])

    def task_logits(self, token: Tensor) -> Tensor:
        """[B, task classes]: the logits of the temporary head that trains on the current task.

        Args:
            token: [B, d], from `token`.
        """
        assert self.objective is not None
        return self.objective(token.float())

    def reset(self) -> None:
        self.classes: list[str] = []
        self.log: list[dict[str, Any]] = []
        self.replay: dict[str, Tensor] = {}
        self.build()
        self.head = self.make_head() if self.has_classifier and self.options.head != "calibrated" else None
        self.calibrated = None if self.options.head == "own" else CalibratedHead(self._head_settings())
        self.to(self.device).requires_grad_(False)

    def _head_settings(self) -> HeadSettings:
        settings = self.options.head_config().head_settings(self.width)
        return replace(settings, pooled=self._pooling().frozen_count, groups=())

    def _pooling(self) -> Pooling:
        """The calibrated head reads the blocks before `layers_to_transform`, though the method may act on those."""
        if self.options.head == "own":
            return Pooling.of_frozen_blocks(0, self.first_block)
        return Pooling.of_frozen_blocks(self.options.prefix_grid, max(self.first_block, self.layers[0]))

    def admit(self, classes: list[str]) -> Tensor:
        """Make room for a task. Returns the rows of its `classes`."""
        held = len(self.classes)
        self.classes = list(dict.fromkeys([*self.classes, *classes]))
        for head in (self.head, self.calibrated):
            if head is not None:
                head.add_classes(len(self.classes) - held)
        row = {name: position for position, name in enumerate(self.classes)}
        rows = torch.tensor([row[name] for name in classes], device=self.device)
        self.grow(rows)
        self.to(self.device).requires_grad_(False)
        return rows

    def frozen_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if id(weight) in self._base_weights]

    def tensors(self) -> dict[str, Tensor]:
        """All but the backbone's own."""
        weights = {name: w.detach() for name, w in self.named_parameters() if id(w) not in self._base_weights}
        weights = {name: w for name, w in weights.items() if not name.startswith("objective.")}
        return weights | {name: buffer for name, buffer in self.named_buffers() if not name.startswith("base.")}

    @torch.no_grad()
    def prefix(self, pixel_values: Tensor) -> Tensor:
        """Run the frozen blocks. Returns the hidden states: `Inputs` packed into one tensor, which can be cached.

        Args:
            pixel_values: [B, 3, height, width].
        """
        backbone, pooling = self.backbone, self._pooling()
        states = run_blocks(backbone, pixel_values.to(self.device), [self.first_block, *pooling.frozen])
        tokens, depth = states[self.first_block], max(states)
        layout = pooling.pool_frozen(backbone, [states[read] for read in pooling.frozen], pixel_values.shape[2])
        query = backbone.class_token(states[depth], depth) if self.reads_query else tokens[:, 0]
        return torch.cat([query[:, None].float(), *layout, tokens], dim=1)

    def unpack(self, prefix: Tensor) -> Inputs:
        """The `Inputs` that `token` and `losses` take.

        Args:
            prefix: Hidden states, from `prefix` or from a task's cache.
        """
        start = 1 + self._pooling().frozen_count
        return Inputs(
            prefix[:, start:].to(self.base.dtype), prefix[:, 0].float(), prefix[:, 1:start].flatten(1).float()
        )

    def logits(self, prefix: Tensor, height: int, heads: int) -> Tensor:
        """[heads, B, classes]: the own head first, if there is one. `height` is the images', in pixels."""
        inputs = self.unpack(prefix)

        def head(token: Tensor) -> Tensor:
            logits = [] if self.head is None else [self.head(token.float())]
            if self.calibrated is not None and len(logits) < heads:
                logits.append(self.calibrated(token.float(), inputs.layout))
            return torch.stack(logits)

        return self.scores(inputs, head)

    def forward(
        self, pixel_values: Tensor | None = None, labels: Tensor | None = None, prefix: Tensor | None = None
    ) -> Any:
        """Classify `pixel_values`. Training passes `prefix` instead, and gets the losses, or with no labels tokens."""
        if prefix is not None:
            return self.token(self.unpack(prefix)) if labels is None else self.losses(self.unpack(prefix), labels)
        require(
            self.head or self.calibrated, "this method has no classifier; train it with method_args.head calibrated"
        )
        if pixel_values is None or not self.classes:
            raise NHLoraError("pass pixel_values" if self.classes else "this model has learnt no class yet")
        logits = self.logits(self.prefix(pixel_values), pixel_values.shape[2], heads=1)[0]
        return ImageClassifierOutput(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)

    # The rest makes it a `ContinualMethod`.

    def begin_task(self, task: Task, settings: TaskSettings) -> OpenTask:
        """Add the task's classes, call `grow`, and unfreeze `trainable`. It runs in eval mode, without gradients.

        An override calls this first and returns its result, on which it may set attributes of its own.

        Args:
            task: The task's images and class names.
            settings: The run's seed, image processor and batch size.
        """
        current = admit_task(self, task, settings)
        weights = list(self.trainable())
        if weights or isinstance(self.head, TrainedRows):  # without steps, its rows stay as they start
            require(weights or self.cosine, "a linear head learns only by steps: train something, or set cosine = True")
            current.objective = task_head(self, current)
        unfreeze(current, weights)
        current.separate_step = lambda hidden: self.separate_step(self.unpack(hidden))
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The loss terms of a step. Override it instead of `losses` to change the batch, as replay does.

        For replay, join the batch's hidden states with `prefix` of the kept pixels. Logits over all classes are then
        `self.head(tokens).index_copy(1, current.rows, self.task_logits(tokens))`, and `current.rows[labels]` gives the
        batch's labels among them.

        Args:
            current: The `OpenTask` from `begin_task`.
            model: This method, perhaps wrapped for DDP, so compute gradients through it. `model(prefix=hidden)` gives
                the tokens, and `model(prefix=hidden, labels=labels)` gives `losses`.
            batch: `labels` [B], counted from 0 within the task; `indices` [B] into the task's cache; and either cached
                `hidden` states or, if there are none, `pixel_values`.
        """
        return model(prefix=hidden_states(self, batch), labels=batch["labels"].to(self.device))

    def _update_heads(self, current: Any) -> None:
        update_heads(self, current)

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """Update the heads, freeze all parameters, and log the task. It runs in eval mode, without gradients.

        An override does its work first, such as estimating Fisher information under `torch.enable_grad()` or filling
        `replay`, and calls this last. Every process runs it, and must reach the same state.

        Args:
            current: The `OpenTask` from `begin_task`. Its cache still has the task's images.
            entry: The task's entry for `log`.
        """
        self._update_heads(current)
        self.requires_grad_(False).zero_grad()
        self.log = [*self.log, entry | {"fingerprint": fingerprint(entry["task"], self.classes, self.tensors())}]

    def frozen_blocks(self, pixel_values: Tensor) -> Tensor:
        return self.prefix(pixel_values)

    def patch_features(self, hidden: Tensor, height: int) -> Tensor:
        return self.unpack(hidden).layout

    def scorers(self) -> list[str]:
        probed = not self.has_classifier and self.options.head != "calibrated"
        return [PROBE] * probed + [name for name in ("head", "calibrated") if getattr(self, name) is not None]

    def head_logits(self, batch: Batch) -> Tensor:
        return self.logits(batch.hidden, batch.height, heads=2)

    def probe_features(self, hidden: Tensor) -> Tensor:
        return self.features(self.unpack(hidden))

    def stored_sizes(self) -> list[dict[str, int]]:
        counts = dict.fromkeys([*self.scorers(), ""], 0)
        for key, tensor in self.tensors().items():
            owner = key.partition(".")[0]
            counts[owner if owner in counts else ""] += tensor.numel() * (not is_memory(key))
        shared, rank = counts.pop(""), self.active_rank()
        return [{"parameters_stored": shared + n, "head_parameters": n, "active_rank": rank} for n in counts.values()]

    def run_settings(self) -> dict[str, Any]:
        name = next((name for name, known in METHODS.items() if known is type(self)), type(self).__name__)
        base = base_settings(self.base.name_or_path, self.backbone, self.base_fingerprint)
        return base | {"method": name, "method_args": asdict(self.options)}

    def take_snapshot(self) -> MethodState:
        tensors, replay = ({key: t.clone() for key, t in own.items()} for own in (self.tensors(), self.replay))
        return MethodState(self.log, tensors, replay)

    @torch.no_grad()
    def restore_snapshot(self, snapshot: MethodState) -> None:
        with torch.random.fork_rng(devices=[]):
            self.reset()
            for entry in snapshot.log:
                self.admit(entry["classes"])
                self.log = [*self.log, entry]
            self.take_shape(snapshot.log, snapshot.tensors)
        self.replay = dict(snapshot.replay)
        live, stored = self.tensors(), snapshot.tensors
        sound = {key for key in live.keys() & stored if live[key].shape == stored[key].shape}
        wrong = sorted(key for key in {*live, *stored} if key not in sound or not stored[key].isfinite().all())
        require(not wrong, f"the saved model is damaged at {shortlist(wrong, 3)}; copy the folder again")
        for key, tensor in live.items():
            tensor.copy_(stored[key])

    def write_files(self, folder: Path, results: dict[str, Any] | None) -> None:
        base = {"base_model": remember_base(self.base.name_or_path, self.base_fingerprint)}
        settings = self.run_settings() | base | {"base_signature": self.base_signature}
        write_method(folder, settings, MethodState(self.log, self.tensors()))

    def read_files(self, folder: Path) -> None:
        self.restore_snapshot(read_method_state(folder))


METHODS: Registry[Method] = Registry("method", Method)
