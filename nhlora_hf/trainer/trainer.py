"""`ContinualTrainer`: one task after another, each evaluated, saved and, if asked, published."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset
from transformers import ProgressCallback, TrainerCallback, TrainingArguments, set_seed

from nhlora_hf.data.decoding import require_bit_depth
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import as_on_main_host, on_main_process
from nhlora_hf.errors import NHLoraError, TrainingInterruptedError, require, shortlist
from nhlora_hf.evaluation.evaluator import HeadEvaluator, slot_changes
from nhlora_hf.evaluation.probes import ProbeEvaluator
from nhlora_hf.learning.boundaries import default_processor, method_of, task_seed
from nhlora_hf.learning.feature_cache import showing_passes, slow_pass_bar
from nhlora_hf.learning.interface import NO_EFFORT, PROBE, is_nhlora, last_task
from nhlora_hf.learning.open_task import OpenTask
from nhlora_hf.learning.training_items import Transform
from nhlora_hf.results import SECOND_HEAD, TASK_IL
from nhlora_hf.storage.folder import require_storable, save_model
from nhlora_hf.storage.migrate import released_defaults
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.trainer.callback import ContinualCallback, NHLoraCallback
from nhlora_hf.trainer.checkpoints import CheckpointingTrainer, Interruption
from nhlora_hf.trainer.progress import Forecast, TaskProgress
from nhlora_hf.trainer.publishing import Publisher
from nhlora_hf.trainer.run_folder import RunFolder

logger = logging.getLogger(__name__)


class ContinualTrainer(CheckpointingTrainer):
    """Learns one task after another, and evaluates, saves and, if asked, publishes each.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        args: `ContinualArguments`, or any `TrainingArguments`. Epochs and schedules apply to each task.
        processing_class: The image processor, which must give every image one size. By default it is the one that the
            model has learnt with, or for a new model that of `learn`: the whole image, without a crop.
        callbacks: `TrainerCallback`s. A `ContinualCallback` also hears of each task's two ends.
        train_transform: Augments each training image.
        run_config: Recorded in `results.json`, and compared on resume. Tokens and passwords are left out.
        **kwargs: For `Trainer`.
    """

    def __init__(
        self,
        model: Any,
        args: TrainingArguments,
        *,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        train_transform: Transform | None = None,
        run_config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._method = method = method_of(model)
        if not is_nhlora(model):
            name = method.run_settings()["method"]
            for key in ("push_to_hub", "activation_checkpointing"):
                require(not getattr(args, key), f"{key} works only with NH-LoRA, not with {name}")
            require(getattr(args, "effort", "auto") == "auto", NO_EFFORT)
        processing_class = processing_class or default_processor(model)
        own = next((item for item in callbacks or [] if isinstance(item, NHLoraCallback)), NHLoraCallback())
        others = [item for item in callbacks or [] if item is not own and item is not NHLoraCallback]
        self._interruption, self._forecast = Interruption(), Forecast()
        super().__init__(
            model,
            ContinualArguments.adopt(args),
            processing_class=processing_class,
            callbacks=[own, self._interruption, *others],
            **kwargs,
        )
        if self.pop_callback(ProgressCallback):
            self.add_callback(TaskProgress(self._forecast))
        self.train_transform, self._run_config = train_transform, run_config or {}
        self._run = RunFolder(self.args.output_dir)
        self._publisher = Publisher.of(self.args)
        self.args.hub_token = None  # callbacks may save or upload the arguments, and only the publisher needs it
        tested = model, method, processing_class, self.args.per_device_eval_batch_size, self.args.prefix_cache_gb
        self._tests = HeadEvaluator(*tested)
        self._probes = ProbeEvaluator(*tested, self.args.probes or [], self.args.task_il)
        self._given_eval_dataset = self.eval_dataset
        self._position = 0  # in the run's tasks; below their number while a resumed run passes over them

    def train(self, *args: Any, **kwargs: Any) -> Any:
        raise NHLoraError("no task has begun: call train_task(task) or train_stream(stream), not train()")

    def train_stream(self, stream: Iterable[Task]) -> dict[str, Any]:
        """Learn each task in turn. Returns what `results.json` holds.

        Args:
            stream: The tasks. A resumed run passes over those that it has learnt.
        """
        stream = self._method.arrange(stream)
        self._require_publishable(stream if isinstance(stream, Sequence) else [])
        if self._probes.wanted:  # forward transfer is measured on tasks that are yet to come
            stream = list(stream)
            for position, task in enumerate(stream, self._position):
                self._probes.put(position, task)
        try:
            with self._running() as results:
                self._forecast.expect(stream, self._run.tasks)
                for task in stream:
                    if self._already_learnt(task, may_skip_ahead=False):
                        self._forecast.pass_over()
                    else:
                        with self._run.caching_features(task.train.fingerprint):
                            self._learn(task)
                        self._publish_so_far()
        finally:
            self._probes.release()
            self._forecast.images.clear()
        return results

    def train_task(self, task: Task) -> dict[str, Any]:
        """Learn one more task. Returns what `results.json` holds.

        Args:
            task: Its training images, and any to test on.
        """
        self._require_publishable([task])
        with self._running() as results:
            if not self._already_learnt(task, may_skip_ahead=True):
                with self._run.caching_features(task.train.fingerprint):
                    self._learn(task)
        return results

    @contextmanager
    def _running(self) -> Iterator[dict[str, Any]]:
        """Hold the run folder. What it yields is filled with the results on leaving."""
        run, results = self._run, dict[str, Any]()
        with (
            run.locked(),
            self._interruption.listening(),
            showing_passes(None if self.args.disable_tqdm else slow_pass_bar),
        ):
            if not run.is_open:
                self._open_run()
            yield results
            if run.tasks and all(score is None for score in run.tasks[-1]["accuracies"]):
                self._score(run.tasks, due=True)
            finished = self._position >= len(run.tasks) and not run.pending
            if finished:
                run.clear_checkpoints()
                run.clear_feature_cache()
                run.write("finished")
                if self.args.push_to_hub:
                    self._publisher.push_saved(run.path)
            results |= run.results("finished" if finished else "running")

    def _open_run(self) -> None:
        run, method = self._run, self._method
        if self.args.resume and not method.log and (stored := run.stored_config()):
            method.default_to(released_defaults(stored))
        preprocessing = self.processing_class.to_dict() | {"augmented": self.train_transform is not None}
        resolved = self._run_config | self.args.result_settings() | method.run_settings()
        start = method.log[-1]["fingerprint"] if method.log else None
        run.open(resolved | {"preprocessing": preprocessing}, start, self.args.resume)
        if run.tasks:
            method.read_files(as_on_main_host(run.task_folder(run.tasks[-1]["task"])))
        if method.keeps_images():
            logger.warning("this method is not rehearsal-free: it keeps up to %d images", method.keeps_images())
            if run.tasks:
                method.replay.update(run.read_replay(run.tasks[-1]["task"]))

    def _already_learnt(self, task: Task, may_skip_ahead: bool) -> bool:
        """On resume, pass over the tasks that are done. `train_task` may also start with the first that is not."""
        run, data = self._run, task.train.fingerprint
        done = [entry["data_fingerprint"] for entry in run.tasks]
        if may_skip_ahead:
            self._position = next((i for i in range(self._position, len(done)) if done[i] == data), len(done))
        expected = [*done, run.pending["data_fingerprint"] if run.pending else data][self._position]
        require(
            data == expected,
            f"cannot resume {run.path}: the data of task {self._position + 1} had fingerprint {expected}, and now has "
            f"{data}. Restore that, or choose another output_dir",
        )
        if self._position == len(done):
            return False
        tested = task.test.fingerprint if task.test else None
        require(
            tested in (None, run.tasks[self._position]["test_fingerprint"]),
            f"cannot resume {run.path}: the test data of task {self._position + 1} has changed",
        )
        self._tests.put(self._position, task.test)
        self._probes.put(self._position, task)
        self._position += 1
        return True

    def _learn(self, task: Task) -> None:
        """Begin the task, take its steps, then end, score and save it. A failure undoes it."""
        run, method = self._run, self._method
        number, opened, sizes = last_task(method) + 1, None, method.stored_sizes()
        untaught = sorted(set(task.test.classes if task.test else []) - {*method.classes, *task.classes})
        require(not untaught, f"the test set has classes that no task has taught: {shortlist(untaught)}")
        require_storable(list(dict.fromkeys([*method.classes, *task.classes])), self.processing_class)
        if not run.is_resumed:  # a run keeps the preprocessing that it began with
            require_bit_depth(self.processing_class, task.train)
        run.pending = {"task": number, "data_fingerprint": task.train.fingerprint}
        run.write("running")
        self._forecast.begin()
        self._tests.put(self._position, task.test)
        self._probes.put(self._position, task)
        try:
            self._interruption.stop_if_requested(self.args)
            started = time.perf_counter()
            self._fire("on_task_begin", task)
            opened, self._checkpoints = self._open_task, run.checkpoints(number)
            self._set_eval_dataset()
            if opened.trains:
                with self._stepping(), self._scheduled(opened):
                    set_seed(task_seed(self.args.seed, number))
                    self._take_remaining_steps()
                self._interruption.stop_if_requested(self.args)
            self._fire("on_task_end", task)
            self._record(task, sizes, time.perf_counter() - started)
        except BaseException as error:
            if opened := opened or self._open_task:
                opened.abandon()
            self._tests.put(self._position, None)
            del run.tasks[self._position :]
            self._note_failure(error)
            raise
        self._position += 1
        run.pending = None
        run.write("running")
        run.clear_checkpoints()
        self.model.eval()
        self._forecast.end(number, len(task.train))

    @contextmanager
    def _scheduled(self, current: OpenTask) -> Iterator[None]:
        args = self.args
        with args.defaulting_to(current.training_defaults):
            self._train_batch_size = args.train_batch_size
            current.epochs = None if args.max_steps > 0 else float(args.num_train_epochs)
            yield

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, NHLoraError | TrainingInterruptedError):  # these reach every process alike
            if not on_main_process((self._run.path / "checkpoints").exists):
                self._run.pending = None
            self._run.write("failed" if isinstance(error, NHLoraError) else "interrupted")

    def _fire(self, event: str, task: Task) -> None:
        extras = {"processing_class": self.processing_class, "train_transform": self.train_transform}
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ContinualCallback):
                getattr(callback, event)(self.args, self.state, self.control, model=self.model, task=task, **extras)

    def _set_eval_dataset(self) -> None:
        """`evaluate()` and `eval_strategy` then see the test sets of all tasks so far."""
        if self._given_eval_dataset is None and (parts := self._tests.datasets()):
            self.eval_dataset = ConcatDataset(parts)

    def _validate_args(self) -> None:
        given = self.eval_dataset
        self.eval_dataset = () if given is None else given  # each task brings its own
        super()._validate_args()
        self.eval_dataset = given

    def _record(self, task: Task, sizes_before: list[dict[str, int]], seconds: float) -> None:
        run, entry = self._run, self._method.log[-1]
        count = len(run.tasks) + 1
        own, *other = (
            {"parameters_added": now["parameters_stored"] - before["parameters_stored"] * (entry["task"] > 1), **now}
            for now, before in zip(self._method.stored_sizes(), sizes_before, strict=True)
        )
        times = {
            "training_seconds": round(seconds, 2),
            "inference_time_ratio": self._tests.inference_time_ratio(count - 1),
        }
        record = entry | {
            "test_images": len(task.test) if task.test else 0,
            "test_fingerprint": task.test.fingerprint if task.test else None,
            "scored_by": "knn" if PROBE in self._method.scorers() else "head",
            "images_kept": self._method.keeps_images() + len(task.rehearse or ()),
            "efficiency": own | slot_changes(entry) | times,
        }
        if other:
            record[SECOND_HEAD] = {"efficiency": other[0]}
        self._score([*run.tasks, record], due=count % self.args.eval_every_tasks == 0)
        if self._method.keeps_images():
            run.write_replay(entry["task"], self._method.replay)
        run.tasks.append(record)
        run.write("running")
        on_main_process(lambda: self._save_adapter(run.task_folder(entry["task"])))

    def _score(self, records: list[dict[str, Any]], due: bool) -> None:
        """Fill in the last record."""
        record, method, absent = records[-1], self._method, [None] * len(records)
        classes = [entry["classes"] for entry in records]
        *heads, given_task = self._tests.accuracies(classes) if due and self._tests.heads else [absent] * 3
        if PROBE in method.scorers():
            heads, given_task = [absent, *heads], absent
        record |= {"accuracies": heads[0]} | ({TASK_IL: given_task} if self.args.task_il else {})
        if SECOND_HEAD in record:
            record[SECOND_HEAD]["accuracies"] = heads[1]
        if due:
            record |= self._probes.measure(len(records))

    def _save_adapter(self, folder: Path) -> None:
        save_model(self._method, self.processing_class, folder, self._run.results("running"))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the adapter. Each task's is already in the run folder.

        Args:
            output_dir: A new or empty folder.
        """
        if not _internal_call and output_dir is not None:
            on_main_process(lambda: self._save_adapter(Path(output_dir)))

    def init_hf_repo(self, token: str | None = None) -> None:
        """The first push makes the repository, so that a Hub that is down cannot stop training."""

    def push_to_hub(
        self, *args: Any, token: str | None = None, learnable: bool = False, force: bool = False, **kwargs: Any
    ) -> list[str]:
        """Publish every task of the run that the Hub does not have yet. Returns their tags.

        Args:
            *args: Refused, as each task has its own commit message, branch and card.
            token: The Hub token; by default `hub_token`.
            learnable: As for `push`.
            force: As for `push`.
            **kwargs: Likewise refused.
        """
        unfollowed = [*map(repr, args), *kwargs]
        require(not unfollowed, f"push_to_hub takes token, learnable and force; leave out {shortlist(unfollowed)}")
        return self._publisher.push(self._run.path, token=token, learnable=learnable, force=force)

    def _require_publishable(self, tasks: Sequence[Task]) -> None:
        if self.args.push_to_hub:
            self._publisher.check(tasks)

    def _publish_so_far(self) -> None:
        """A failure does not stop the stream: the push at its end tries again, and raises if that fails too."""
        if self.args.push_to_hub:
            try:
                self.push_to_hub()
            except NHLoraError as error:
                logger.warning("%s", error)
