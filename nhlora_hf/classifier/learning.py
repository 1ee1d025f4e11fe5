"""One round of `learn`: a run of a single task, in a hidden folder, whose adapter is then moved into place."""

import copy
import dataclasses
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PrinterCallback

from nhlora_hf.classifier.delivery import Delivery, require_plausible_labels, sort_annotations, sort_delivery
from nhlora_hf.classifier.label_checks import (
    announce,
    announce_precision,
    announce_sorting,
    findings,
    name_mapping,
    renamed,
    require_labels_exist,
)
from nhlora_hf.classifier.loading import Scorer
from nhlora_hf.classifier.round_checks import FRACTION, HeldBackCheck, RoundCheck, check_round, require_same_round
from nhlora_hf.classifier.round_settings import (
    begun_with,
    finished_round,
    hold_back_split,
    in_order_begun,
    round_arguments,
    round_precision,
    round_processor,
    round_size,
)
from nhlora_hf.data.columns import class_name
from nhlora_hf.data.sources import load_examples
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import as_on_main_host, on_each_host, on_main_process
from nhlora_hf.errors import NHLoraError, first_line, require, require_known, shortlist
from nhlora_hf.learning.feature_cache import showing_passes
from nhlora_hf.learning.interface import log_entry
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.state import read_index
from nhlora_hf.storage.delivery import atomic_move, require_writable
from nhlora_hf.storage.folder import require_current, save_model, saved_processor, task_name
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.trainer.progress import ProgressReport
from nhlora_hf.trainer.publishing import Publisher
from nhlora_hf.trainer.run_folder import LOCK_NAME, RunFolder
from nhlora_hf.trainer.trainer import ContinualTrainer
from nhlora_hf.tuner.adapter import Adapter, Snapshot

NOTHING_NEW = "no image is new or relabelled"
logger = logging.getLogger(__name__)


@dataclasses.dataclass
class RoundOptions:
    """`Classifier.learn` explains each."""

    multi_label: bool
    normal: str | None
    replace: bool
    unlabeled: bool
    hold_back: bool
    drop_suspects: bool
    trust_labels: bool
    rehearse: Any
    rename: Any
    force: bool
    format: str | None
    skip_unreadable: bool
    image_column: str | None
    label_column: str | None
    bit_depth: int | None
    precision: str | None
    dry_run: bool
    progress: Callable[[str, int, int], object] | None


def learn(classifier: Any, data: Any, folder: Path, options: RoundOptions, training: dict[str, Any]) -> dict[str, Any]:
    """What `Classifier.learn` does."""
    adapter = classifier._adapter("learn")
    require_current(adapter.config.state_source)
    adapter.state  # noqa: B018  # an adapter without its state is refused before any image is read
    args = round_arguments(folder, training | ({"disable_tqdm": True} if options.progress else {}))
    with _of_kind(adapter, options), showing_passes(options.progress and ProgressReport(options.progress).passing):
        return _learn(classifier, adapter, data, folder, options, args)


@contextmanager
def _of_kind(adapter: Adapter, options: RoundOptions) -> Iterator[None]:
    """A first round decides whether there are several labels or a normal class. If it learns nothing, it has not."""
    config, normal = adapter.config, options.normal and class_name(options.normal)
    require(not ((options.multi_label or config.multi_label) and normal), "choose one of multi_label and normal")
    if (options.multi_label <= config.multi_label) and normal in (None, config.normal_class):
        yield
        return
    kind = "several labels" if options.multi_label else f"the normal class {normal!r}"
    require(not config.classes, f"only a first round can give an adapter {kind}; learn a new one, without --adapter")
    require(config.planner == "default" and config.head == "calibrated", f"{kind} needs the default planner and head")
    before = adapter.take_snapshot()
    config.multi_label, config.normal_class = options.multi_label, normal
    adapter.rebuild(config)
    try:
        yield
    finally:
        if not adapter.config.classes:
            adapter.restore_snapshot(before)


def _read_task(adapter: Adapter, data: Any, options: RoundOptions, first: bool, args: ContinualArguments) -> Task:
    config, rename = adapter.config, name_mapping(options.rename, "rename")
    require(not (options.unlabeled and rename), "rename needs labels; leave out one of it and unlabeled")
    others = [name for name in ("replace", "unlabeled", "drop_suspects", "rehearse") if getattr(options, name)]
    require(
        not (config.multi_label and others), f"a multi-label adapter has no use for {shortlist(others)}; leave that out"
    )
    reading = ["train"], options.image_column, options.label_column, options.skip_unreadable
    known = [*config.classes, *filter(None, [config.normal_class])]
    examples = load_examples(
        data,
        *reading,
        options.unlabeled,
        first_round=first,
        format=options.format,
        known=known,
        multi_label=config.multi_label,
    )
    examples = in_order_begun(examples, args.output_dir) if args.resume else examples
    old = None if options.rehearse is None else load_examples(options.rehearse, *reading, known=config.classes)
    require_labels_exist(rename, [examples, old] if old else [examples])
    examples = renamed(examples, rename)
    if first and config.normal_class is not None:
        require_known([config.normal_class], examples.classes, "normal class")
    return Task(examples, replace=options.replace, unlabeled=options.unlabeled, rehearse=old and renamed(old, rename))


def _learn(
    classifier: Any, adapter: Adapter, data: Any, folder: Path, options: RoundOptions, args: ContinualArguments
) -> dict[str, Any]:
    model, precision = classifier.model, round_precision(adapter, options.precision, args)
    finished = finished_round(folder) if args.resume else None
    if finished is None:
        on_main_process(lambda: require_writable(folder))
    first = not classifier.classes if finished is None else finished.config.task_index == 1
    delivery = sorted_round(adapter, _read_task(adapter, data, options, first, args), finished, options.force, args)
    found = findings(delivery.examples, classifier.classes, options.unlabeled) | {"sorted": delivery.counts}
    if finished is None:
        announce(found)
        announce_sorting(delivery.counts)
    if delivery.task is None and options.dry_run:
        return found
    if delivery.task is None:
        return keep_unchanged(adapter, classifier.processor, folder, args) | {"sorted": delivery.counts}

    task, chooses_size = delivery.task, classifier._size_is_open and first
    if finished is not None:
        processor = saved_processor(as_on_main_host(folder))
    else:
        check_round(model, task, args.seed, options.force)
        parts = [task.train, *filter(None, [task.rehearse])]
        processor = round_processor(classifier.processor, parts, options.bit_depth, first, args)
        model.to(args.device)
        with classifier._precision.using(precision):
            if not (options.trust_labels or task.unlabeled or task.train.annotations or begun_with(args)):
                on_main_process(lambda: require_plausible_labels(Scorer(model, processor), delivery))
            if chooses_size and not options.dry_run:
                processor = round_size(adapter, processor, task, args)
    check = RoundCheck(adapter, processor, task, delivery.relabelled)
    with classifier._precision.using("float32"):
        task = check.drop_suspects() if options.drop_suspects else task
    if finished is not None:
        own = processor if chooses_size else classifier.processor
        require_same_round(model, own, task, finished, folder, args.seed, options.bit_depth)
    if options.dry_run:
        return found | ({"suspects": check.dropped} if options.drop_suspects else {})
    if finished is not None:
        load_finished_round(model, finished, folder, args)
    else:
        announce_precision(precision)
        with classifier._precision.using(precision):
            train_round(model, check, folder, options, precision, args)
    classifier.processor = processor
    classifier._locations.append(str(folder))
    warn_of_calibration(adapter.state.log)
    return adapter.state.log[-1] | check.findings() | {"sorted": delivery.counts}


def sorted_round(
    adapter: Adapter, task: Task, finished: Snapshot | None, force: bool, args: ContinualArguments
) -> Delivery:
    """The round's images, sorted by what the adapter knows of them.

    Args:
        adapter: Before the round, or after it if that is `finished`.
        task: The round, with all its images.
        finished: From `finished_round`.
        force: Learn images again that were taken out of their class.
        args: A round that they resume goes on with the images that it began with.
    """
    if task.unlabeled:
        return Delivery.unsorted(task)
    index = read_index(adapter)
    if adapter.config.classes and not len(index):
        logger.warning(
            "this adapter has no digests of the images that it has learnt so far. If some of them are in this data or "
            "in a later round, they count twice, and they cannot be relabelled or forgotten"
        )
    if finished is not None and finished.config.fingerprint == adapter.config.fingerprint:
        index = index.before(len(adapter.state.log) - 1)
    if task.train.annotations:
        return sort_annotations(task.train, index, adapter.config.classes, force)
    if not len(index) and (begun_with(args) or {}).get("data_fingerprint") == task.train.fingerprint:
        return Delivery.unsorted(task)
    return sort_delivery(task, index, force)


def keep_unchanged(adapter: Adapter, processor: Any, output_dir: Path, args: ContinualArguments) -> dict[str, Any]:
    """End a round that has nothing to learn, by saving the adapter as it is. Returns an entry like those of the log."""
    on_main_process(lambda: save_model(NHLora(adapter.model), processor, output_dir))
    _finish(output_dir, args)
    entry = log_entry(adapter.config.task_index, NOTHING_NEW)
    return entry | {"fingerprint": adapter.config.fingerprint, "held_back": None, "suspects": [], "at_risk": []}


def warn_of_calibration(log: list[dict[str, Any]]) -> None:
    """After a round that trains or adds classes, say that an earlier `calibrate` no longer fits."""
    if any("calibrated" in entry for entry in log) and (log[-1]["new_classes"] or not log[-1]["head_only"]):
        logger.warning("the scores were calibrated before this round; run `nhlora calibrate` on the new version again")


def train_round(
    model: PeftModel,
    check: RoundCheck,
    output_dir: Path,
    options: RoundOptions,
    precision: str,
    args: ContinualArguments,
) -> None:
    """Train a round, then deliver its adapter. If either fails, the model is as it was.

    Args:
        model: The adapter, which learns in place.
        check: Holds the round, with all its images, and the preprocessing.
        output_dir: Where the adapter is to go.
        options: Those of the round.
        precision: The one that the backbone is in, for the record of the run.
        args: From `round_arguments`.
    """
    adapter, work, task = Adapter(model), Path(args.output_dir), check.task
    hold_back = options.hold_back and check.has_classes
    checkable = len({*adapter.config.classes, *task.classes}) > 1  # a lone class cannot be answered wrongly
    seen = check.relabelled | set(task.rehearse.digests() if task.rehearse else ())  # these are no fair test
    fraction = FRACTION if hold_back and checkable else 0.0
    kept, held = hold_back_split(task.train, fraction, args.seed, adapter.config.min_train_images, seen)
    if args.push_to_hub:
        Publisher.of(args).check([task])
    if not args.resume:
        with RunFolder(work).locked():
            on_main_process(lambda: _empty(work))
    training = copy.copy(args)
    training.push_to_hub = False  # the adapter is delivered first, so that a failed upload cannot strand it
    trainer = ContinualTrainer(
        model,
        training,
        processing_class=check.processor,
        callbacks=[check, HeldBackCheck(held, check)] if held else [check],
        run_config={"data_fingerprint": task.train.fingerprint, "replace": task.replace, "hold_back": hold_back}
        | ({"rehearse": task.rehearse.fingerprint} if task.rehearse else {})
        | ({} if precision == "float32" else {"precision": precision}),
    )
    if options.progress:
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(ProgressReport(options.progress))
    before = adapter.take_snapshot()
    try:
        trainer.train_task(dataclasses.replace(task, train=kept))
        adapter.state  # noqa: B018  # a resumed round reads it lazily, from the folder that is about to move
        with RunFolder(work).locked():
            on_main_process(lambda: _deliver(work / task_name(adapter.config.task_index), output_dir))
        _finish(output_dir, args)
    except BaseException:
        adapter.restore_snapshot(before)
        raise
    finally:
        model.eval()


def load_finished_round(model: PeftModel, finished: Snapshot, output_dir: Path, args: ContinualArguments) -> None:
    """Make the model what it would be had it trained a finished round itself.

    Args:
        model: The adapter before the round.
        finished: From `finished_round`.
        output_dir: The folder that holds it.
        args: From `round_arguments`.
    """
    adapter = Adapter(model)
    before = adapter.take_snapshot()
    finished.config.base_model_name_or_path = adapter.config.base_model_name_or_path
    try:
        adapter.load(finished)
        _finish(output_dir, args)  # a crash or a failed upload may have followed the delivery
    except BaseException:
        adapter.restore_snapshot(before)
        raise
    finally:
        model.eval()


def _deliver(trained: Path, output_dir: Path) -> None:
    try:
        atomic_move(trained, output_dir)
    except (NHLoraError, OSError) as error:
        raise NHLoraError(
            f"the round was trained, but not delivered ({first_line(error)}). Its adapter is in {trained}: copy that, "
            f"or put {output_dir} right and repeat the round with --resume true, which trains nothing"
        ) from error


def _finish(output_dir: Path, args: ContinualArguments) -> None:
    """After delivery: keep the logs, remove the hidden folder, and push if asked."""
    for path in on_main_process(lambda: RunFolder(args.output_dir).move_logs(output_dir)):
        logger.warning("the training logs are in %s", path)
    on_each_host(lambda: shutil.rmtree(args.output_dir, ignore_errors=True))
    if args.push_to_hub:
        Publisher.of(args).push_saved(output_dir)


def _empty(work: Path) -> None:
    """Drop what a round that crashed has left."""
    for entry in work.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != LOCK_NAME:
            entry.unlink()
