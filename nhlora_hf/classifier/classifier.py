"""`Classifier`: a published adapter with its backbone and preprocessing, for people with folders of photos."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeAlias

import datasets
import numpy as np
import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from PIL import Image

from nhlora_hf.backbones.loading import load_backbone, whole_image_processor
from nhlora_hf.classifier.findings import announce, findings, warn_of_near_names
from nhlora_hf.classifier.learning import (
    began_without_bit_depth,
    finished_round,
    in_order_begun,
    learning_round,
    require_same_round,
    round_arguments,
    take_up,
    warn_of_doubts,
)
from nhlora_hf.data.bit_depth import bits_used, warn_of_misfit, with_bit_depth
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import CHANNELS, Source, open_image
from nhlora_hf.data.in_memory import examples_in_memory
from nhlora_hf.data.preprocessing import preprocess, require_rgb
from nhlora_hf.data.sources import load_examples
from nhlora_hf.data.splits import Reading
from nhlora_hf.data.streams import Task
from nhlora_hf.defaults import DEFAULT_BASE
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require, shortlist
from nhlora_hf.evaluation.class_report import class_report, got_worse
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.nhlora.editing import edit_classes
from nhlora_hf.methods.open_task import method_of
from nhlora_hf.methods.registry import get_method
from nhlora_hf.serving.export import export
from nhlora_hf.storage.adapter_format import read_snapshot
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.storage.download import fetch_adapter
from nhlora_hf.storage.folder import METHOD_CONFIG_NAME, save_model, saved_processor
from nhlora_hf.storage.method_format import read_method_config
from nhlora_hf.text import expand_home
from nhlora_hf.tuner.adapter import Adapter, measuring
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.state import StateUnreachableError

BATCH_SIZE = 32
DARK_BY_CHANCE = 2  # bits that the images of one call may leave unused without a warning
Data: TypeAlias = str | Path | datasets.Dataset | Iterable[Any]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Args:
        label: The likeliest class, or None if the image was rejected.
        score: The probability of the likeliest class.
        top: The `top_k` likeliest classes, each with its probability.
    """

    label: str | None
    score: float
    top: list[tuple[str, float]]


class Classifier:
    """The commands for your own images, in Python. Get one from `create` or `load`.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        processor: Its image processor.
    """

    def __init__(self, model: PeftModel | Method, processor: Any) -> None:
        self.model, self.processor = model.eval(), processor

    @classmethod
    def create(
        cls, base_model: str = DEFAULT_BASE, *, image_size: int | None = None, config: NHLoraConfig | None = None
    ) -> Self:
        """One that knows no class yet.

        Args:
            base_model: The backbone, as a folder or a Hub id.
            image_size: The side that images are resized to. By default the backbone's.
            config: NH-LoRA's options.
        """
        backbone = load_backbone(expand_home(base_model), announce_head=True)
        require_rgb(backbone)
        processor = whole_image_processor(backbone, image_size)
        return cls(get_peft_model(backbone, config or NHLoraConfig()), processor)

    @classmethod
    def load(cls, adapter: str | Path, *, base_model: str | None = None) -> Self:
        """Load an adapter with its backbone and preprocessing.

        Args:
            adapter: A folder, `user/repo` or `user/repo@task-003`.
            base_model: Where the backbone is now, if it has moved.
        """
        base_model = base_model and expand_home(base_model)
        folder, state = fetch_adapter(adapter)
        if (folder / METHOD_CONFIG_NAME).exists():
            return cls(_load_method(folder, base_model), saved_processor(folder))
        snapshot, processor = read_snapshot(folder), saved_processor(folder)
        config = snapshot.config
        require(config.task_index and config.classes, f"{adapter} has learnt no class")
        require(
            base_model or config.base_model_name_or_path, f"{adapter} does not name its base model; give base_model"
        )
        backbone = load_backbone(str(base_model or config.base_model_name_or_path), config.revision)
        config.state_source = state
        model = PeftModel(backbone, config)
        model.active_peft_config.base_model_name_or_path = backbone.name_or_path
        set_peft_model_state_dict(model, snapshot.tensors)
        return cls(model, processor)

    @classmethod
    def from_pretrained(cls, adapter: str | Path, *, base_model: str | None = None) -> Self:
        """`load`, under the name that Hugging Face's libraries use.

        Args:
            adapter: A folder, `user/repo` or `user/repo@task-003`.
            base_model: Where the backbone is now, if it has moved.
        """
        return cls.load(adapter, base_model=base_model)

    @property
    def classes(self) -> list[str]:
        """The names, in the order of the logits."""
        return list(method_of(self.model).classes)

    def _adapter(self, purpose: str) -> Adapter:
        require(not isinstance(self.model, Method), f"`{purpose}` needs an NH-LoRA adapter, and this is another method")
        return Adapter(self.model)

    def to(self, device: str | torch.device) -> Self:
        """Move the model.

        Args:
            device: As for torch.
        """
        self.model.to(device)
        return self

    def save(self, output_dir: str | Path) -> None:
        """Write the adapter, whole or not at all.

        Args:
            output_dir: A new or empty folder.
        """
        save_model(method_of(self.model), self.processor, Path(expand_home(output_dir)))

    def save_pretrained(self, save_directory: str | Path) -> None:
        """`save`, under the name that Hugging Face's libraries use.

        Args:
            save_directory: A new or empty folder.
        """
        self.save(save_directory)

    def export(self, output_dir: str | Path) -> None:
        """Write one ONNX model, with the class names and the preprocessing beside it.

        Args:
            output_dir: A new or empty folder.
        """
        export(self._adapter("export"), self.processor, Path(expand_home(output_dir)))

    def learn(
        self,
        data: Data,
        output_dir: str | Path,
        *,
        replace: bool = False,
        unlabeled: bool = False,
        hold_back: bool = True,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
        bit_depth: int | None = None,
        dry_run: bool = False,
        **training: Any,
    ) -> dict[str, Any]:
        """Learn one round and save the adapter. After any error, the classifier is as it was before.

        What was found in the data is logged first, to the `nhlora_hf` logger: the classes as info, doubts as warnings.

        Args:
            data: Labelled images, in any of the forms of docs/data.md.
            output_dir: A new or empty folder.
            replace: Classes that return first forget what they were taught.
            unlabeled: Adapt the known classes to these images, and read no label.
            hold_back: Score a few images of each class before they are learnt.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.
            bit_depth: The bits that 16-bit files use. By default it is found from the first round's images.
            dry_run: Stop before training, and write nothing.
            **training: Any of `ContinualArguments`.

        Returns:
            The round's entry in the log. From a dry run, the `split` and each class's `images` and whether it is `new`.
        """
        self._adapter("learn")
        folder = Path(expand_home(output_dir))
        args = round_arguments(folder, training)
        finished = finished_round(folder) if args.resume else None
        if finished is None:
            on_main_process(lambda: require_writable(folder))
        first = not self.classes if finished is None else finished.config.task_index == 1
        examples = load_examples(
            data, ["train"], image_column, label_column, skip_unreadable, unlabeled, first_round=first
        )
        examples = in_order_begun(examples, args.output_dir) if args.resume else examples
        task, found = Task(examples, replace=replace, unlabeled=unlabeled), findings(examples, self.classes, unlabeled)
        if finished is not None:
            processor = require_same_round(self.model, self.processor, task, finished, folder, args.seed, bit_depth)
        else:
            announce(found)
            warn_of_doubts(self.model, task, args.seed)
            began_without = args.resume and began_without_bit_depth(args.output_dir)
            processor = with_bit_depth(self.processor, [examples], bit_depth, first and not began_without)
        if dry_run:
            return found
        if finished is not None:
            take_up(self.model, finished, args)
        else:
            with learning_round(self.model, processor, task, folder, hold_back, args) as train:
                train()
        self.processor = processor
        return Adapter(self.model).state.log[-1]

    def predict(
        self,
        images: Iterable[Source] | np.ndarray | torch.Tensor | datasets.Dataset | datasets.IterableDataset,
        *,
        top_k: int = 1,
        reject: bool = False,
        image_column: str | None = None,
    ) -> list[Prediction]:
        """Classify images. Several threads may call this at once.

        Args:
            images: Paths, files' bytes, PIL images, arrays or tensors; a batch as one array or tensor; or a data set.
            top_k: How many classes to give for each.
            reject: Give no label to an image unlike every class.
            image_column: Needed when more than one column of a data set fits.
        """
        require(not isinstance(images, Mapping), "pass a list of images or one split of a data set, not a dict")
        if isinstance(images, datasets.Dataset | datasets.IterableDataset):
            rows = examples_in_memory(images, Reading(image_column, unlabeled=True))
            images = map(rows.source, range(len(rows)))
        require(not _is_one_image(images), "pass a list of images, or a batch [N, H, W, C] or [N, C, H, W]")
        require(top_k >= 1, f"top_k must be at least 1, not {top_k}")
        sources = (expand_home(image) if isinstance(image, str | Path) else image for image in images)
        opened = (open_image(source, f"image {index}") for index, source in enumerate(sources))
        return list(self._predictions(opened, top_k, reject, DARK_BY_CHANCE))

    def _predictions(self, images: Iterator[Image.Image], top_k: int, reject: bool, slack: int) -> Iterator[Prediction]:
        classes, head = self.classes, self._adapter("reject").head if reject else None
        require(classes, "this classifier has learnt no class yet")
        read = ((preprocess(self.processor, image), bits_used(self.processor, image)) for image in images)
        most_bits = 0
        while batch := list(islice(read, BATCH_SIZE)):
            pixels, bits = zip(*batch, strict=True)
            most_bits = max(most_bits, *bits)
            # Other threads share the model, so its mode is left alone unless someone has set it to train.
            with measuring(self.model) if self.model.training else torch.no_grad():
                logits = self.model(pixel_values=torch.stack(pixels).to(self.model.device)).logits
            scores, rows = logits.softmax(dim=1).topk(min(top_k, len(classes)), dim=1)
            unlike = [False] * len(logits) if head is None else head.rejects(logits).tolist()
            for own_scores, own_rows, rejected in zip(scores.tolist(), rows.tolist(), unlike, strict=True):
                top = [(classes[row], score) for row, score in zip(own_rows, own_scores, strict=True)]
                yield Prediction(None if rejected else top[0][0], top[0][1], top)
        warn_of_misfit(self.processor, most_bits, slack)

    def evaluate(
        self,
        data: Data,
        *,
        against: "Classifier | None" = None,
        split: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Accuracy, figures by class, and the `split` that was scored.

        Args:
            data: Labelled images, in any of the forms of docs/data.md.
            against: An earlier classifier. `worse` then lists the classes whose recall has fallen.
            split: By default test, else validation, else train.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.
        """
        splits = [split] if split else ["test", "validation", "train"]
        examples = load_examples(data, splits, image_column, label_column, skip_unreadable, scored_as=self.classes)
        warn_of_near_names(examples.classes, self.classes)
        if len(self.classes) == 1:
            logger.warning("the adapter knows one class, which is its answer to every image, so no score can be wrong")
        report = self._report(examples) | {"split": examples.split}
        if against is not None:
            old = against._report(examples)
            report |= {"old_accuracy": old["accuracy"], "worse": got_worse(report, old)}
        return report

    def _report(self, examples: Examples) -> dict[str, Any]:
        known = set(self.classes)
        scored = examples.of_classes([name for name in examples.classes if name in known])
        require(scored, f"the adapter knows none of the data's classes ({shortlist(examples.classes)})")
        predictions = self._predictions(map(scored.image, range(len(scored))), 1, False, 0)
        report = class_report(scored.labels, [prediction.top[0][0] for prediction in predictions])
        return report | {"unknown_classes": [name for name in examples.classes if name not in known]}

    def edit(
        self,
        *,
        rename: dict[str, str] | None = None,
        merge: dict[str, str] | None = None,
        retire: list[str] | None = None,
    ) -> None:
        """Change the list of classes. An edit counts as a task; `save` it afterwards.

        Args:
            rename: From a present name to its new one.
            merge: From a class to the one that takes it in.
            retire: Classes that are never to be answered again.
        """
        adapter = self._adapter("edit")
        with adapter.measuring():
            edit_classes(adapter, rename or {}, merge or {}, retire or [])

    def inspect(self) -> dict[str, Any]:
        """The base model, the classes, the slots' ranks, and each task's entry in the log."""
        adapter = self._adapter("inspect")
        config = adapter.config
        try:
            tasks = adapter.state.log
        except StateUnreachableError as error:
            logger.warning("the tasks are left out: %s", error)
            tasks = []
        return {
            "base_model": config.base_model_name_or_path,
            "fingerprint": config.fingerprint,
            "classes": dict(zip(config.classes, config.class_ids, strict=True)),
            "shared_rank": config.shared_rank,
            "slot_ranks": config.slot_ranks,
            "tasks": tasks,
        }


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray | torch.Tensor) and images.ndim in (2, 3):
        return images.ndim == 2 or images.shape[0] in CHANNELS or images.shape[-1] in CHANNELS
    return isinstance(images, str | bytes | Path | Image.Image)


def _load_method(folder: Path, base_model: str | None) -> Method:
    config = read_method_config(folder)
    kind, base = get_method(config["method"]), str(base_model or config["base_model"])
    require(base, f"{folder} does not name its base model; give base_model")
    method = kind(load_backbone(base, config.get("base_revision")), **config["method_args"])
    require(
        method.base_fingerprint == config["base_fingerprint"],
        f"wrong base model: {folder} was trained on {config['base_model']} with fingerprint "
        f"{config['base_fingerprint']}, but {base} has {method.base_fingerprint}; load the base it was trained on",
    )
    method.read_files(folder)
    return method
