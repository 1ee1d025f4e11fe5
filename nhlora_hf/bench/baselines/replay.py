"""Images kept from earlier tasks: how they are chosen, stored in a method's `replay`, and drawn in training.

They are stored as the image processor left them, in bytes [H, W, 3], each with its class's row in the head.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nhlora_hf.bench.baselines.lora import AllClasses, AllClassesTask, Lora
from nhlora_hf.bench.heads import TokenHead, TrainedTask
from nhlora_hf.bench.method import Method
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank, world_size
from nhlora_hf.errors import check_range, require
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.losses import distillation
from nhlora_hf.learning.open_task import OpenTask, TaskSettings

MAX_BUFFER = 20_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scale:
    """Between bytes and pixel values. An image processor resizes in bytes, so nothing is lost."""

    black: Tensor
    white: Tensor

    def pixels(self, image: Tensor) -> Tensor:
        return self.black.lerp(self.white, image.movedim(-1, -3) / 255)

    def image(self, pixels: Tensor) -> Tensor:
        return (255 * (pixels - self.black) / (self.white - self.black)).round().clamp(0, 255).byte().movedim(-3, -1)


class _Kept(Examples):
    """Its sources are the images, and the `_Scale` that finishes them."""

    def image(self, index: int, least_side: int | None = None) -> Any:
        images, scale = self.sources
        return scale.pixels(images[index])


class Replay:
    """A method's kept images during one task. They change only when it ends, so their hidden states can be cached."""

    def __init__(self, method: Method, current: OpenTask, settings: TaskSettings) -> None:
        self.method, self.store, self.settings = method, method.replay, settings
        self.task_cache, self.task_rows = current.cache, current.rows.cpu()[current.cache.labels]
        self.scale = _Scale(*(preprocess(settings.processor, Image.new("RGB", (8, 8), c)) for c in ("black", "white")))
        self.draws = current.step_state["draws"] = torch.tensor(0)
        self.rows = self.store.get("rows", torch.arange(0))
        self.cache: FeatureCache | None = None
        if len(self):
            kept = _Kept((self.store["images"], self.scale), [*range(len(self))], [""] * len(self), [""])
            budget = 0 if settings.transform else settings.cache_gb - current.cache.gigabytes
            self.cache = FeatureCache(method, kept, None, settings.batch_size, budget)
        elif method.log:
            logger.warning("a task's folder holds no kept images, so none is replayed; resume the run to have them")

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, count: int) -> Tensor:
        """`count` places for this process, or as many as there are. The same after a resume."""
        chance = np.random.default_rng([self.settings.seed, len(self.method.log), int(self.draws)])
        self.draws += 1
        count = min(count, -(-len(self) // world_size()))
        return torch.from_numpy(np.resize(chance.permutation(len(self)), (world_size(), count))[rank()])

    def joined(self, hidden: Tensor, rows: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's hidden states and rows, followed by those of the images at `places`, augmented as the batch is."""
        if self.cache is None:
            return hidden, rows
        if transform := self.settings.transform:
            views = (transform(Image.fromarray(image.numpy())) for image in self.store["images"][places])
            old = self.method.frozen_blocks(torch.stack([preprocess(self.settings.processor, view) for view in views]))
        else:
            old = self.cache.hidden(places)
        return torch.cat([hidden, old]), torch.cat([rows, self.rows[places].to(rows.device)])

    # Candidates are numbered through the kept images, and then through the task's.

    def candidate_rows(self) -> Tensor:
        return torch.cat([self.rows, self.task_rows])

    def tokens(self, candidates: Tensor) -> Tensor:
        """[candidates, d] under the model as it is, on the CPU. Every process computes all."""
        tokens = torch.zeros(len(candidates), self.method.width)
        old = candidates < len(self)
        for cache, among, first in [(self.cache, old, 0), (self.task_cache, ~old, len(self))]:
            if cache is None or not among.any():
                continue
            for positions in among.nonzero()[:, 0].split(self.settings.batch_size):
                tokens[positions] = self.method(prefix=cache.hidden(candidates[positions] - first)).float().cpu()
        return tokens

    def keep(self, candidates: Tensor) -> None:
        """These become the method's kept images, in this order."""

        def image(number: int) -> Tensor:
            if number < len(self):
                return self.store["images"][number]
            return self.scale.image(self.task_cache.pixels([number - len(self)])[0])

        images = torch.stack(list(map(image, candidates.tolist())))
        self.store |= {"images": images.contiguous(), "rows": self.candidate_rows()[candidates]}

    def keep_at_random(self, size: int, per_class: int | None) -> Tensor:
        """Keep `size` of all images so far, or `per_class` of each class's, each with the same chance. Returns them.

        Every image draws a ticket when its task ends, and the lowest tickets stay.
        """
        drawn = np.random.default_rng([self.settings.seed, len(self.method.log)]).random(len(self.task_rows))
        tickets = torch.cat([self.store.get("tickets", torch.zeros(0)), torch.from_numpy(drawn).float()])
        order = tickets.argsort(stable=True)
        rows = self.candidate_rows()[order]
        chosen = torch.cat([order[rows == row][:per_class] for row in rows.unique()]) if per_class else order[:size]
        self.keep(chosen)
        self.store["tickets"] = tickets[chosen]
        return chosen


def capacity(method: Method) -> int:
    """For a method whose options have `buffer_size` and `images_per_class`."""
    per_class = method.options.images_per_class
    return per_class * len(method.classes) if per_class else method.options.buffer_size


def check_capacity(method: Method, task_classes: list[str]) -> None:
    """Before a task. The trainer cannot say how many images a limit for each class will come to, so this does."""
    if per_class := method.options.images_per_class:
        total = per_class * len({*method.classes, *task_classes})
        require(total <= MAX_BUFFER, f"images_per_class would keep {total} images, and at most {MAX_BUFFER} can be")
        if not method.log:
            logger.warning("this method is not rehearsal-free: it keeps up to %d images of each class", per_class)


class ER(AllClasses):
    """Experience replay (Chaudhry et al., 2019): each batch is joined by as many kept images. Not rehearsal-free."""

    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden, rows = self.read(current, batch)
        hidden, rows = current.replayed.joined(hidden, rows, current.replayed.draw(len(rows)))
        return {"classification": F.cross_entropy(self.task_logits(model(prefix=hidden)), rows)}

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        current.replayed.keep_at_random(self.options.buffer_size, self.options.images_per_class)
        super().end_task(current, entry)


def logit_error(logits: Tensor, stored: Tensor, classes: Tensor) -> Tensor:
    """The mean squared error. Image i has logits for only the first `classes[i]`, which are all that there were."""
    had = torch.arange(stored.shape[1], device=stored.device) < classes[:, None]
    return ((logits[:, : stored.shape[1]] - stored).square() * had).sum() / had.sum()


class DERPP(AllClasses):
    """DER++ (Buzzega et al., 2020): kept images must keep their labels, and the logits that they were stored with.

    It is not rehearsal-free.
    """

    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size
        alpha: float = 0.1
        beta: float = 0.5

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)
            check_range(self, "alpha beta", 0)

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """One draw is held to its logits, and another to its labels."""
        hidden, rows = self.read(current, batch)
        count, replayed = len(rows), current.replayed
        first, second = replayed.draw(count), replayed.draw(count)
        hidden, rows = replayed.joined(hidden, rows, torch.cat([first, second]))
        new, by_logits, by_labels = self.task_logits(model(prefix=hidden)).split([count, len(first), len(second)])
        terms = {"classification": F.cross_entropy(new, rows[:count])}
        if len(replayed):
            stored, classes = (self.replay[name][first].to(self.device) for name in ("logits", "classes"))
            terms["logits"] = self.options.alpha * logit_error(by_logits, stored, classes)
            terms["replay"] = self.options.beta * F.cross_entropy(by_labels, rows[-len(second) :])
        return terms

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        replayed, store = current.replayed, self.replay
        chosen = replayed.keep_at_random(self.options.buffer_size, self.options.images_per_class)
        old = chosen < len(replayed)
        logits, classes = torch.zeros(len(chosen), len(self.classes)), torch.full_like(chosen, len(self.classes))
        logits[~old] = self.task_logits(replayed.tokens(chosen[~old]).to(self.device)).cpu()
        if old.any():
            logits[old, : store["logits"].shape[1]] = store["logits"][chosen[old]]
            classes[old] = store["classes"][chosen[old]]
        store |= {"logits": logits, "classes": classes}
        super().end_task(current, entry)


def herd(features: Tensor, count: int) -> Tensor:
    """Up to `count` rows of `features`. Each is the one that brings the mean of those chosen nearest to that of all."""
    mean, total = features.mean(dim=0), torch.zeros_like(features[0])
    chosen: list[int] = []
    for size in range(1, min(count, len(features)) + 1):
        distances = ((total + features) / size - mean).norm(dim=1)
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        total = total + features[chosen[-1]]
    return torch.tensor(chosen)


class ExemplarMeans(TokenHead):
    """Between unit vectors, the nearest has the largest cosine."""

    reads_tokens = False

    def learn(self, trained: TrainedTask) -> None:
        """The method has set the means, from its exemplars."""


class ICaRL(AllClasses):
    """iCaRL (Rebuffi et al., 2017): exemplars by herding, distillation, and the nearest mean of exemplars.

    It is not rehearsal-free.
    """

    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size
        kd_weight: float = 1.0
        kd_temperature: float = 2.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)
            check_range(self, "kd_weight", 0)
            check_range(self, "kd_temperature", 1e-6)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def make_head(self) -> TokenHead:
        return ExemplarMeans(self.width)

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        classes = len({*self.classes, *task.classes})
        require(
            self.options.images_per_class or classes <= self.options.buffer_size,
            f"icarl needs an exemplar of each of {classes} classes; raise buffer_size, or set images_per_class",
        )
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """An epoch sees each exemplar about once, as if it were one of the task's images."""
        (hidden, rows), replayed, options = self.read(current, batch), current.replayed, self.options
        places = replayed.draw(math.ceil(len(rows) * len(replayed) / len(current.cache)))
        hidden, rows = replayed.joined(hidden, rows, places)
        logits = self.task_logits(model(prefix=hidden))
        terms = {"classification": F.cross_entropy(logits, rows)}
        if current.old_classes:
            old = logits[:, : current.old_classes], self.old_logits(current, hidden)
            terms["distillation"] = options.kd_weight * distillation(*old, options.kd_temperature)
        return terms

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """The task's classes are herded. The others keep their first exemplars, which herding put in order."""
        replayed, each = current.replayed, capacity(self) // len(self.classes)
        rows, taught, kept = replayed.candidate_rows(), set(current.rows.tolist()), []
        features = F.normalize(replayed.tokens(torch.arange(len(rows))), dim=1)
        for row in rows.unique().tolist():
            members = (rows == row).nonzero()[:, 0]
            kept.append(members[herd(features[members], each)] if row in taught else members[:each])
            if self.head is not None:
                self.head.weight[row] = features[kept[-1]].mean(dim=0).to(self.device)
        replayed.keep(torch.cat(kept))
        super().end_task(current, entry)
