"""`Classifier`: an adapter with its backbone and preprocessing. Its methods import what prediction does not need."""

import dataclasses
import logging
import math
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from peft import get_peft_model
from PIL import Image

from nhlora_hf.backbones.loading import load_backbone, whole_image_processor
from nhlora_hf.backbones.precision import Precision, chosen_precision
from nhlora_hf.classifier.label_checks import name_mapping, renamed, require_clear_names, require_labels_exist
from nhlora_hf.classifier.loading import Scorer
from nhlora_hf.classifier.predicting import FilePath, Images, Prediction, count_of, named, pixel_batches, predictions
from nhlora_hf.classifier.routes import check_request, choose_model, load_stored
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import Source, open_image
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.preprocessing import require_rgb
from nhlora_hf.data.sources import Splits, load_examples
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.data.streams import EVALUATED
from nhlora_hf.data.tree import IMAGE_SUFFIXES
from nhlora_hf.defaults import DEFAULT_BASE, MAX_REVIEWED
from nhlora_hf.errors import require
from nhlora_hf.learning.boundaries import keep_processor, method_of
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.serving.cache import Stored
from nhlora_hf.serving.runtimes import Route, RoutedModel
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.storage.folder import require_current, save_model
from nhlora_hf.text import expand_home
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig

Data: TypeAlias = "str | Path | datasets.Dataset | Iterable[Any]"
_choosing = threading.Lock()
logger = logging.getLogger(__name__)


class Classifier:
    """The commands for your own images, in Python. Get one from `create` or `load`.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        processor: Its image processor.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model.eval(), processor
        keep_processor(model, processor)
        self._lowered: Precision | None = None
        self._request = Route("auto", "auto")
        self._stored: tuple[object, Stored | None] = (None, None)  # each with the `_condition` for which it holds
        self._chosen: tuple[object, RoutedModel | None] = (None, None)
        self._size_is_open = False  # whether the first round may choose a larger image size
        self._locations: list[str] = []  # where it was loaded or saved, beside which earlier versions may be

    @classmethod
    def create(
        cls, base_model: str = DEFAULT_BASE, *, image_size: int | None = None, config: NHLoraConfig | None = None
    ) -> Self:
        """One that knows no class yet.

        Args:
            base_model: The backbone, as a folder or a Hub id.
            image_size: The side that images are resized to. By default the backbone's, or a multiple of it if the first
                round shows that large images lose their detail.
            config: NH-LoRA's options.
        """
        backbone = load_backbone(expand_home(base_model), announce_head=True)
        require_rgb(backbone)
        processor = whole_image_processor(backbone, image_size)
        classifier = cls(get_peft_model(backbone, config or NHLoraConfig()), processor)
        classifier._size_is_open = image_size is None
        return classifier

    @classmethod
    def load(cls, adapter: str | Path, *, base_model: str | None = None, backend: str = "auto") -> Self:
        """Load an adapter with its backbone and preprocessing.

        Args:
            adapter: A folder, `user/repo` or `user/repo@task-003`.
            base_model: Where the backbone is now, if it has moved.
            backend: The runtime of `predict` and `evaluate`: `torch`, `onnxruntime`, `openvino`, or `auto` for the
                fastest. `torch` runs in float32, and the others in the fastest precision that keeps the scores.
        """
        request = Route.requested(backend)
        check_request(request)
        model, processor, stored = load_stored(adapter, base_model and expand_home(base_model))
        classifier = cls(model, processor)
        classifier._request, classifier._stored = request, (classifier._condition(), stored)
        classifier._locations.append(expand_home(adapter))
        return classifier

    @classmethod
    def from_pretrained(cls, adapter: str | Path, *, base_model: str | None = None, backend: str = "auto") -> Self:
        """`load`, under the name that Hugging Face's libraries use.

        Args:
            adapter: A folder, `user/repo` or `user/repo@task-003`.
            base_model: Where the backbone is now, if it has moved.
            backend: As for `load`.
        """
        return cls.load(adapter, base_model=base_model, backend=backend)

    @classmethod
    def combine(
        cls,
        adapters: Sequence[str | Path],
        output_dir: str | Path,
        *,
        parent: str | Path | Sequence[str | Path] | None = None,
        images: "Data | None" = None,
        format: str | None = None,
        image_column: str | None = None,
        skip_unreadable: bool = False,
        base_model: str | None = None,
        force: bool = False,
    ) -> Self:
        """Make one adapter from several, and save it. Classes that look like one are logged as warnings.

        Args:
            adapters: Two or more, each as for `load`. They are not changed, and their order does not matter.
            output_dir: A new or empty folder.
            parent: A common ancestor, or several. Needed only if one is not found.
            images: Images of any of the adapters' classes, which show how the features move. They must include any
                that several adapters have learnt since their common ancestor. No label is read, and none is stored.
            format: One of the formats of docs/data.md. Needed only if `images` can be read in several ways.
            image_column: Needed when more than one column fits.
            skip_unreadable: Name damaged images and go on.
            base_model: Where the backbone is now, if it has moved.
            force: Go on although class means would be out of date, a round would count twice, or two classes are
                spelt almost alike.
        """
        from nhlora_hf.classifier.combining import combine

        parents = [parent] if isinstance(parent, str | Path) else parent or []
        folder, base = Path(expand_home(output_dir)), base_model and expand_home(base_model)
        reading = LoadOptions(image_column, skip_unreadable=skip_unreadable, unlabeled=True, format=format)
        return cls(*combine(adapters, folder, parents, images, reading, base, force))

    @property
    def classes(self) -> list[str]:
        """The names, in the order of the logits."""
        return list(method_of(self.model).classes)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have several labels."""
        return is_nhlora(self.model) and Adapter(self.model).config.multi_label

    @property
    def normal_class(self) -> str | None:
        """The class of good images, if it has one."""
        return Adapter(self.model).config.normal_class if is_nhlora(self.model) else None

    def _adapter(self, purpose: str) -> Adapter:
        require(is_nhlora(self.model), f"`{purpose}` needs an NH-LoRA adapter, and this is another method")
        return Adapter(self.model)

    @property
    def _precision(self) -> Precision:
        self._lowered = self._lowered or Precision(method_of(self.model).backbone)
        return self._lowered

    @property
    def backend(self) -> str:
        """The runtime in which it predicts. `auto` chooses at the first use, and keeps its choice."""
        return self._routed().route.backend

    @property
    def precision(self) -> str:
        """The precision of the backbone in that runtime."""
        return self._routed().route.precision

    def to(self, device: str | torch.device, *, precision: str = "float32") -> Self:
        """Move the model, and choose the precision of `predict` and `evaluate` there.

        Args:
            device: As for torch.
            precision: `float32`, `bfloat16`, or `auto` for the fastest that keeps the scores. Going back to `float32`
                loses nothing.
        """
        request = Route(self._request.backend, precision)
        check_request(request)
        self._precision.set("float32")
        self.model.to(device)
        if precision != "auto" or not is_nhlora(self.model):
            self._precision.set(chosen_precision(precision, self.model.device, self._precision.backbone.width))
        self._request = request
        return self

    def _condition(self) -> object:
        """Changes with whatever makes a copy of the model out of date."""
        if not is_nhlora(self.model):
            return None
        adapter = Adapter(self.model)
        return adapter.name, adapter.config.fingerprint, adapter.model.dtype, self.processor.to_dict()

    def _scorer(self) -> Scorer:
        """The model itself, in torch."""
        return Scorer(self.model, self.processor, self._precision.name)

    def _current(self) -> Stored | None:
        """The files that it was loaded from, unless it has changed since."""
        return self._stored[1] if self._stored[0] == self._condition() else None

    def _routed(self, images: float = 1) -> RoutedModel:
        """What answers. It stays the same until the classifier changes, so that no score depends on its batch."""
        key = self._condition(), self._request, self.model.device, self._precision.name
        with _choosing:
            if self._chosen[0] != key:
                live = self._scorer()
                chosen = choose_model(live, self._request, self._current(), images)
                self._chosen = key, None if chosen is live else chosen
            return self._chosen[1] or self._scorer()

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

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        token: str | None = None,
        license: str | None = None,
        learnable: bool = False,
        force: bool = False,
    ) -> list[str]:
        """Publish the adapter as `nhlora push` does. Returns the new tags.

        Args:
            repo_id: `user/repo`.
            private: False publishes to a public repository.
            token: By default the one from `hf auth login`.
            license: For the card. A first card takes the base model's.
            learnable: Include the continual state in a public push.
            force: Publish classes or additions of fewer than five images.
        """
        from nhlora_hf.storage.publish import push

        self._adapter("push_to_hub").state  # noqa: B018  # its error names the adapter, not the temporary copy
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "adapter")
            self.save(folder)
            return push(
                folder, repo_id, private=private, token=token, license=license, learnable=learnable, force=force
            )

    def export(
        self,
        output_dir: str | Path,
        *,
        reject_rate: float | None = None,
        precision: str = "float32",
        check_on: "Images | None" = None,
        force: bool = False,
    ) -> dict[str, Any]:
        """Write one ONNX model, with the class names, the preprocessing and a `handler.py` that runs it.

        Args:
            output_dir: A new or empty folder.
            reject_rate: The share of known images that its output `rejected` marks. By default the adapter's.
            precision: `float32` or `int8`.
            check_on: Images, as for `predict`, on which to compare the exported model with this one in float32.
                `int8` needs them, and an export that changes over 1% of their labels is refused.
            force: Keep an export that fails this check, or an `int8` one that was not checked.

        Returns:
            The model's size in `bytes`. With `check_on`, also the number of `images`, the share with the same label
            as `agreement`, and the `largest_change` of any probability.
        """
        from nhlora_hf.serving.export import export

        adapter, folder = self._adapter("export"), Path(expand_home(output_dir))
        scorer = self._scorer()
        check = None if check_on is None else (scorer, pixel_batches(scorer, named(check_on, None)))
        with self._precision.using("float32"):
            return export(adapter, self.processor, folder, reject_rate, precision, check, force)

    def learn(
        self,
        data: Data,
        output_dir: str | Path,
        *,
        multi_label: bool = False,
        normal: str | None = None,
        replace: bool = False,
        unlabeled: bool = False,
        hold_back: bool = True,
        drop_suspects: bool = False,
        trust_labels: bool = False,
        rehearse: "Data | None" = None,
        rename: dict[str, str] | None = None,
        force: bool = False,
        format: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
        bit_depth: int | None = None,
        precision: str | None = None,
        dry_run: bool = False,
        progress: Callable[[str, int, int], object] | None = None,
        **training: Any,
    ) -> dict[str, Any]:
        """Learn one round and save the adapter. After any error, the classifier is as it was before.

        An image that was learnt before counts once, and moves if it comes under another class. If none is new or
        relabelled, the adapter is saved as it is.

        What was found in the data is logged first, to the `nhlora_hf` logger: the classes as info, doubts as warnings.

        Args:
            data: Labelled images, in any of the forms of docs/data.md.
            output_dir: A new or empty folder.
            multi_label: An image may have any number of labels. The first round decides this, and later ones follow.
            normal: The class of good images, against which `anomaly` is measured. The first round decides this too.
            replace: Classes that return first forget what they were taught.
            unlabeled: Adapt the known classes to these images, and read no label.
            hold_back: Score a few images of each class before they are learnt.
            drop_suspects: Leave out the images whose labels are probably wrong.
            trust_labels: Learn a batch although the adapter takes most of its images for another known class.
            rehearse: Old images that you still have, of some or all known classes, in any form that `data` may take.
                They let the adapter train without harm to those classes. None is stored.
            rename: From a label of the data to the class that it means.
            force: Go on although a label is spelt almost like a class or is a former name of one, or `replace` shrinks
                a class. Also learn images again that were forgotten, relabelled or retired.
            format: One of the formats of docs/data.md. Needed only if the data can be read in several ways.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.
            bit_depth: The bits that 16-bit files use. By default it is found from the first round's images.
            precision: `float32`, `bfloat16` or `auto`. By default `auto`, but `float32` for an adapter of format 1.
            dry_run: Stop before training, and write nothing.
            progress: In place of the bars, it is called with the stage (`reading`, `training` or `fitting`), how many
                of its steps are done, and how many it has, or 0 if that is not known.
            **training: Any of `ContinualArguments`.

        Returns:
            The round's entry in the log, with its `suspects` and the old classes `at_risk`. From a dry run, the
            `split` and each class's `images` and whether it is `new`. Both have `sorted`: how many images are `new`,
            `known`, `relabelled`, `repeated` in the data, or left out because they were `removed` earlier.
        """
        from nhlora_hf.classifier.learning import RoundOptions, learn

        arguments = locals()
        options = RoundOptions(**{option.name: arguments[option.name] for option in dataclasses.fields(RoundOptions)})
        return learn(self, data, Path(expand_home(output_dir)), options, training)

    def forget(
        self,
        data: "Data | None" = None,
        output_dir: str | Path | None = None,
        *,
        version: str | Path | None = None,
        parent: str | Path | None = None,
        format: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
    ) -> dict[str, Any]:
        """Take images out of the class statistics. It counts as a task. After any error, nothing has changed.

        Args:
            data: One image file, or images in any of the forms of docs/data.md. No label is read.
            output_dir: A new or empty folder in which to save the result. Without it, `save` it afterwards.
            version: An earlier version, as for `load`: take out all that it added. It needs `data` too only if some of
                those images were corrected since.
            parent: The version before that one. Needed only if it is not found.
            format: One of the formats of docs/data.md. Needed only if the data can be read in several ways.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.

        Returns:
            The images `removed` from each class, and whether the result is `exact`. If it is not, the `trained_tasks`
            whose weights keep the images' influence, and the commands that `relearn` from the last clean version.
        """
        from nhlora_hf.classifier.forgetting import forget

        require(data is not None or version, "give the images to forget, or the version that added them")
        require(version or not parent, "parent is for version; leave it out")
        with self._changing("forget", output_dir) as adapter:
            examples = None
            if isinstance(data, str | Path) and Path(data).suffix.lower() in IMAGE_SUFFIXES:
                data = [expand_home(data)]
            if data is not None:
                examples = load_examples(data, ["train"], image_column, None, skip_unreadable, True, format=format)
            # The features are to be those that were learnt, so they are computed in the same precision.
            rounds = [entry for entry in adapter.state.log if entry.get("indexed")]
            precision = "bfloat16" if rounds and rounds[-1].get("bfloat16") else "float32"
            version, parent = (None if own is None else expand_home(own) for own in (version, parent))
            with self._precision.using(precision):
                return forget(adapter, self.processor, examples, version, parent, self._locations)

    def calibrate(
        self,
        data: Data,
        output_dir: str | Path | None = None,
        *,
        rename: dict[str, str] | None = None,
        split: str | None = None,
        format: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Fit the scores and the rejection thresholds to images from where the classifier is used. It counts as a task.

        Args:
            data: Labelled images that were never learnt, at least 40, in any of the forms of docs/data.md.
            output_dir: A new or empty folder in which to save the result. Without it, `save` it afterwards.
            rename: From a label of the data to the class that it means.
            split: By default validation, else train.
            format: One of the formats of docs/data.md. Needed only if the data can be read in several ways.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.

        Returns:
            The number of `images` used, those `left_out` as `learnt` or `unknown`, and the expected calibration error
            on them as `error_before` and `error_after`.
        """
        from nhlora_hf.classifier.calibrating import calibrate_on

        with self._changing("calibrate", output_dir) as adapter, self._precision.using("float32"):
            reading = LoadOptions(image_column, label_column, skip_unreadable, format=format)
            examples = self._labelled(data, [split] if split else ["validation", "train"], reading, rename)
            return calibrate_on(adapter, self.processor, examples)

    def _labelled(self, data: Data, splits: list[str], reading: LoadOptions, rename: dict[str, str] | None) -> Examples:
        """Images to score against this classifier's classes."""
        rename = name_mapping(rename, "rename")
        examples = Splits(data, self._reading(reading)).first(splits).canonical(reading.skip_unreadable)
        require_labels_exist(rename, [examples])
        return renamed(examples, rename)

    def _reading(self, reading: LoadOptions) -> LoadOptions:
        return dataclasses.replace(reading, scored_as=self.classes, multi_label=self.multi_label)

    @contextmanager
    def _changing(self, purpose: str, output_dir: str | Path | None) -> Iterator[Adapter]:
        """Around a change without training, which is then saved if there is an `output_dir`, or undone if it fails."""
        adapter = self._adapter(purpose)
        require(self.classes, "this classifier has learnt no class yet")
        require_current(adapter.config.state_source)
        if output_dir is not None:
            require_writable(Path(expand_home(output_dir)))
        before = adapter.take_snapshot()
        try:
            with adapter.eval_no_grad():
                yield adapter
            if output_dir is not None:
                self.save(output_dir)
        except BaseException:
            adapter.restore_snapshot(before)
            raise

    def diff(
        self, other: "Classifier", images: "Images | None" = None, *, image_column: str | None = None
    ) -> dict[str, Any]:
        """What changed from this version to another. docs/corrections.md lists the keys.

        Args:
            other: The second version.
            images: As for `predict`. `changed_answers` then lists those that get another answer.
            image_column: Needed when more than one column of a data set fits.
        """
        from nhlora_hf.classifier.inspection import differences

        require(isinstance(other, Classifier), "other must be a Classifier; use Classifier.load")
        for classifier in (self, other):
            classifier._adapter("diff")
        return differences(self, other, images, image_column)

    def predict(
        self,
        images: Images,
        *,
        top_k: int = 1,
        reject: bool = False,
        reject_rate: float | None = None,
        only: Sequence[str] | None = None,
        image_column: str | None = None,
    ) -> list[Prediction]:
        """Classify images, and return a list even for one. Several threads may call this at once.

        Args:
            images: One or several of: a path to an image, a folder or a zip; a file's bytes; a PIL image; an array or
                tensor. Or a batch as one array or tensor, or a data set.
            top_k: How many classes to give for each.
            reject: Give no label to an image unlike every class, at the adapter's own rate.
            reject_rate: Reject so that this share of known images goes too: where `novelty` is above 1 less this.
                With a normal class, it is the false-alarm rate.
            only: The classes that can occur. No other is answered, and their scores add up to 1.
            image_column: Needed when more than one column of a data set fits.
        """
        paths: list[str | None] = []

        def noting_paths() -> Iterator[tuple[str, Source]]:
            for name, source in named(images, image_column):
                paths.append(str(name) if isinstance(name, FilePath) else None)
                yield name, source

        model = self._routed(count_of(images))
        answers = predictions(model, noting_paths(), top_k=top_k, reject=reject, reject_rate=reject_rate, only=only)
        return [dataclasses.replace(answer, path=paths[index]) for index, answer in enumerate(answers)]

    def heat_map(self, image: "Source") -> Image.Image:
        """A photo under a map of where it is unlike the good images, or else of what its likeliest class rests on.

        Args:
            image: One image, as for `predict`.
        """
        from nhlora_hf.review.heat import heated

        adapter = self._adapter("heat_map")
        require(self.classes, "this classifier has learnt no class yet")
        return heated(
            adapter, self.processor, open_image(expand_home(image) if isinstance(image, str | Path) else image)
        )

    def embed(self, images: Images, *, image_column: str | None = None) -> np.ndarray:
        """The adapted model's features [images, width], in float32 and of length 1. A round that trains moves them.

        Args:
            images: As for `predict`.
            image_column: Needed when more than one column of a data set fits.
        """
        scorer = self._scorer()
        parts = list(map(scorer.embed, pixel_batches(scorer, named(images, image_column))))
        return np.concatenate(parts or [np.zeros((0, self._precision.backbone.width), np.float32)])

    def evaluate(
        self,
        data: Data,
        *,
        against: "Classifier | None" = None,
        tolerance: float | None = None,
        min_recall: float | None = None,
        reject: bool = False,
        reject_rate: float | None = None,
        rename: dict[str, str] | None = None,
        force: bool = False,
        split: str | None = None,
        format: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Accuracy, figures by class, the `errors`, and the `split` that was scored. docs/release.md lists the keys.

        Args:
            data: Labelled images, in any of the forms of docs/data.md.
            against: An earlier classifier. `worse` then lists the classes whose recall has fallen, and `passed` is the
                verdict of the release gate.
            tolerance: With `against`, fail any larger drop of a recall, instead of the significant ones.
            min_recall: `below_min_recall` lists the classes that fall short: with `against`, only the new ones.
            reject: Score `rejection` too, with the images of unknown classes as those to reject.
            reject_rate: Likewise, at this rate.
            rename: From a label of the data to the class that it means.
            force: Treat a label that is spelt almost like a class as another class.
            split: By default test, else validation, else train.
            format: One of the formats of docs/data.md. Needed only if the data can be read in several ways.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.
        """
        from nhlora_hf.classifier.evaluating import evaluation

        require(min_recall is None or 0 <= min_recall <= 1, "min_recall is a fraction between 0 and 1, such as 0.8")
        require(tolerance is None or 0 <= tolerance <= 1, "tolerance is a fraction between 0 and 1: 0.05 is 5 points")
        require(tolerance is None or against, "tolerance needs against, the earlier version to compare with")
        require(isinstance(against, Classifier | None), "against must be a Classifier; use Classifier.load")
        require(
            not against or against.multi_label == self.multi_label,
            "against must be multi-label if this is, and only then",
        )
        reading = LoadOptions(image_column, label_column, skip_unreadable, format=format)
        examples = self._labelled(data, [split] if split else EVALUATED, reading, rename)
        if not force:
            require_clear_names(examples.label_names, [*self.classes, *(against.classes if against else [])], {})
        if len(self.classes) == 1 and not (self.multi_label or self.normal_class):
            logger.warning("the adapter knows one class, which is its answer to every image, so no score can be wrong")
        models, learners = [], [own.model for own in (self, against) if own]
        with against._precision.using(self._precision.name) if against else nullcontext():
            models.append(self._routed(len(examples)) if all(map(is_nhlora, learners)) else self._scorer())
            if against:  # by the same route, so that rounding cannot fail the gate
                models.append(choose_model(against._scorer(), models[0].route, against._current(), math.inf))
            return evaluation(models, learners, examples, tolerance, min_recall, reject, reject_rate)

    def review(
        self,
        data: Data,
        output_dir: str | Path,
        *,
        unlabeled: bool = False,
        max_images: int = MAX_REVIEWED,
        split: str | None = None,
        format: str | None = None,
        skip_unreadable: bool = False,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> dict[str, Any]:
        """Write a page on which to correct labels or name new classes. Returns what its review.json holds.

        Args:
            data: Images with labels or without, in any of the forms of docs/data.md.
            output_dir: A new or empty folder.
            unlabeled: Read no label, even if the data seems to have some.
            max_images: The most that the page shows.
            split: By default test, else validation, else train.
            format: One of the formats of docs/data.md. Needed only if the data can be read in several ways.
            skip_unreadable: Name damaged images and go on.
            image_column: Needed when more than one column fits.
            label_column: Likewise.
        """
        from nhlora_hf.classifier.reviewing import review

        reading = self._reading(LoadOptions(image_column, label_column, skip_unreadable, unlabeled, format=format))
        splits, folder = [split] if split else EVALUATED, Path(expand_home(output_dir))
        with self._precision.using("float32"):
            return review(self._adapter("review"), self.processor, data, splits, reading, folder, max_images)

    def edit(
        self,
        *,
        rename: dict[str, str] | None = None,
        merge: dict[str, str] | None = None,
        retire: str | list[str] | None = None,
    ) -> None:
        """Change the list of classes. An edit counts as a task; `save` it afterwards.

        Args:
            rename: From a present name to its new one.
            merge: From a class to the one that takes it in.
            retire: A class, or several, that are never to be answered again.
        """
        from nhlora_hf.learning.editing import edit_classes

        retired = [retire] if isinstance(retire, str) else list(retire or [])
        with self._changing("edit", None) as adapter:
            edit_classes(adapter, name_mapping(rename, "rename"), name_mapping(merge, "merge"), retired)

    def inspect(self) -> dict[str, Any]:
        """The base model, the classes and their image counts, the slots' ranks, and each task's entry in the log."""
        from nhlora_hf.classifier.inspection import inspection

        return inspection(self._adapter("inspect"))
