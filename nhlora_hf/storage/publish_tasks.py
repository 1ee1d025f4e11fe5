"""Publishing adapters: one commit and one tag for each task. A tag never moves, and a push can always be repeated."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from peft.utils import CONFIG_NAME

from nhlora_hf.data.preprocessing import PROCESSOR_NAME
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import matches, require
from nhlora_hf.locations import is_hub_id, public_name, remember_base
from nhlora_hf.storage.card import LOCATION
from nhlora_hf.storage.card_update import license_of, updated_card, with_license, without_path, without_state
from nhlora_hf.storage.folder import CARD_NAME, FILES, read_json, task_name
from nhlora_hf.storage.privacy import (
    COUNTS_NAME,
    ImageCounts,
    read_image_counts,
    require_no_small_change,
    require_no_small_class,
    require_no_small_mean,
)
from nhlora_hf.storage.repository import Commit, read_commit, with_retries
from nhlora_hf.tuner.config import NHLoraConfig

BACKFILL_BRANCH = "earlier-tasks"
logger = logging.getLogger(__name__)


@dataclass
class LocalTask:
    folder: Path
    config: NHLoraConfig

    @property
    def number(self) -> int:
        return self.config.task_index

    @cached_property
    def counts(self) -> ImageCounts:
        return read_image_counts(self.config, self.folder / STATE_NAME)

    @property
    def lineage(self) -> list[str]:
        """The fingerprints of this adapter and of all that it grew from."""
        return list(self.counts["tasks"])


def require_no_single_images(tasks: Sequence[LocalTask], with_state: bool) -> None:
    """The part of the check before a public push that needs no repository."""
    for position, task in enumerate(tasks):
        require_no_small_class(task.config.classes, task.counts)
        if with_state:
            require_no_small_mean(task.config, task.folder / STATE_NAME)
        # While images are only added, a version is nearest to the one before it.
        for before in tasks[:position] if "near" in task.counts else tasks[:position][-1:]:
            require_no_small_change(task.config.classes, task.counts, before.counts, task_name(before.number))


@dataclass
class TaskPublisher:
    """The arguments are those of `push`."""

    api: HfApi
    repo: str
    private: bool
    license: str | None
    learnable: bool
    force: bool
    _tagged: set[int] = field(default_factory=set)  # the numbers of the tasks that have a tag

    @property
    def _with_state(self) -> bool:
        return self.private or self.learnable

    def publish(self, tasks: list[LocalTask]) -> list[str]:
        """Returns the new tags. The number of requests depends only on how many tasks are new."""
        if not self.private and not self.force and not with_retries(partial(self.api.repo_exists, self.repo)):
            require_no_single_images(tasks, self.learnable)  # so that a refusal leaves no empty repository behind
        missing = with_retries(partial(self._prepare, tasks))
        for task in missing:
            with_retries(partial(self._commit, task))
        base = public_name(tasks[-1].config.base_model_name_or_path or "")
        if missing and base and not is_hub_id(base):
            logger.warning(
                "the base model is a local folder, which %s names only as %r; other machines need a copy of it, "
                "and --base_model",
                self.repo,
                base,
            )
        return [task_name(task.number) for task in missing]

    def _prepare(self, tasks: list[LocalTask]) -> list[LocalTask]:
        """Make every check before the first upload. Returns the tasks that the repository lacks."""
        self.repo = self.api.create_repo(self.repo, private=self.private, exist_ok=True).repo_id
        main = read_commit(self.api, self.repo)
        main.require_visibility(self.private)
        names = [tag.name for tag in self.api.list_repo_refs(self.repo).tags]
        self._tagged = {int(name[5:]) for name in names if name.startswith("task-") and name[5:].isdecimal()}
        missing = [task for task in tasks if task.number not in self._tagged]
        self._require_same_tags(tasks, missing)
        if missing or self.license or self.learnable:
            self._require_related(main, tasks[-1])
        if not self.private and not self.force:
            require_no_single_images(missing, self.learnable)
            if self.learnable and not missing:
                require_no_small_mean(tasks[-1].config, tasks[-1].folder / STATE_NAME)
            self._require_no_small_steps(main, missing)
        if not self._with_state and STATE_NAME in main.files and missing:
            logger.warning("earlier commits of %s hold the continual state, and they stay public", self.repo)
        self._update_main(main, tasks[-1], is_tagged=tasks[-1].number in self._tagged)
        return missing

    def _require_same_tags(self, tasks: list[LocalTask], missing: list[LocalTask]) -> None:
        """Each tag was checked against the one before it when it was made, so the newest speaks for the rest."""
        for task in [task for task in tasks if task.number in self._tagged][-1:]:
            self._require_same(task.number, [task.config.fingerprint])
        for task in missing:
            if task.number - 1 in self._tagged:  # a combination has several tasks of that number
                self._require_same(task.number - 1, task.lineage)

    def _require_same(self, number: int, fingerprints: Sequence[str | None]) -> None:
        tag = task_name(number)
        require(
            read_commit(self.api, self.repo, tag).json(CONFIG_NAME).get("fingerprint") in fingerprints,
            f"{self.repo}@{tag} is another adapter than this one's task {number}, and a published tag never moves; "
            "push to another repository",
        )

    def _require_related(self, main: Commit, task: LocalTask) -> None:
        """Main must hold no model, or this adapter at an earlier or a later task."""
        config = main.json(CONFIG_NAME)
        if not config:
            main.require_no_model()
        elif config.get("fingerprint") not in task.lineage:
            counts = _published_counts(main)
            require(
                counts and task.config.fingerprint in counts["tasks"],
                f"{self.repo} holds another adapter, which this one did not grow from; push to another repository",
            )

    def _require_no_small_steps(self, main: Commit, missing: list[LocalTask]) -> None:
        """Compare each new task with the published versions next to it."""
        revisions = {number: task_name(number) for number in self._tagged}
        if CONFIG_NAME in main.files:
            revisions.setdefault(main.json(CONFIG_NAME).get("task_index", 0), "main")
        for task in missing:
            before = max((number for number in revisions if number < task.number), default=None)
            after = min((number for number in revisions if number > task.number), default=None)
            # A correction can lead back to any earlier version.
            numbers = [*revisions] if "near" in task.counts else [own for own in (before, after) if own is not None]
            for revision in map(revisions.__getitem__, numbers):
                counts = _published_counts(read_commit(self.api, self.repo, revision))
                require_no_small_change(task.config.classes, task.counts, counts, f"{self.repo}@{revision}")

    def _update_main(self, main: Commit, task: LocalTask, is_tagged: bool) -> None:
        """What can change without a new task: the licence, and whether main has the state."""
        if CONFIG_NAME not in main.files:
            return
        files: dict[str, Path | bytes | None] = {}
        card = published = main.card()
        if self.learnable and is_tagged and STATE_NAME not in main.files:
            require(
                main.json(CONFIG_NAME).get("fingerprint") == task.config.fingerprint,
                f"{self.repo}@{task_name(task.number)} was published without the continual state, and a published "
                "tag never moves; push the newest task with --learnable",
            )
            files[STATE_NAME] = task.folder / STATE_NAME
            card = self._card(main, task)
        card = with_license(card, self.license)
        if files or card != published:
            main.followed_by(files | {CARD_NAME: card.encode()}, "Add the state" if files else "Set the licence")
        if files:
            logger.warning("the main branch of %s now has the continual state; its tags stay as they were", self.repo)

    def _commit(self, task: LocalTask) -> None:
        tag, branch = task_name(task.number), None
        main = head = read_commit(self.api, self.repo)
        if max([main.json(CONFIG_NAME).get("task_index", 0), *self._tagged]) > task.number:
            branch = BACKFILL_BRANCH  # main stays at the newest task
            self.api.create_branch(self.repo, branch=branch, exist_ok=True)
            head = read_commit(self.api, self.repo, branch)
        files: dict[str, Path | bytes | None] = {name: task.folder / name for name in FILES}
        files[CARD_NAME] = self._card(main, task).encode()
        files[CONFIG_NAME] = _public_config(task.folder)
        files[PROCESSOR_NAME] = _public_processor(task.folder)
        files[COUNTS_NAME] = None if self.private else json.dumps(task.counts).encode()
        if not self._with_state:
            files[STATE_NAME] = None
        # An attempt that failed between the commit and its tag has left only the tag to be made.
        is_committed = (
            all((name in head.files) == (content is not None) for name, content in files.items())
            and head.download(CONFIG_NAME).read_bytes() == files[CONFIG_NAME]
            and head.card().encode() == files[CARD_NAME]
        )
        sha = head.sha if is_committed else head.followed_by(files, f"Task {task.number}", branch)
        self.api.create_tag(self.repo, tag=tag, revision=sha, exist_ok=True)
        self._require_same(task.number, [task.config.fingerprint])  # another push may have made the tag first
        self._tagged.add(task.number)

    def _card(self, main: Commit, task: LocalTask) -> str:
        published = main.json(CONFIG_NAME)
        card = (task.folder / CARD_NAME).read_text(encoding="utf-8-sig")
        card = card.replace(LOCATION, f'"{self.repo}@{task_name(task.number)}"')
        card = without_path(card, read_json(task.folder / CONFIG_NAME).get("base_model_name_or_path") or "")
        card = card if self._with_state else without_state(card)
        card = updated_card(main.card(), published.get("classes", []), card, task.config.classes)
        is_first = not published and license_of(card) is None
        return with_license(card, self.license or (self._base_license(task.config) if is_first else None))

    def _base_license(self, config: NHLoraConfig) -> str | None:
        """As transformers' Trainer does it."""
        if is_hub_id(base := config.base_model_name_or_path or ""):
            with suppress(RepositoryNotFoundError):
                card = self.api.model_info(base).card_data
                return card.license if card and card.license != "other" else None  # `other` needs the base's own file
        return None


def _published_counts(commit: Commit) -> ImageCounts | None:
    fields = commit.json(CONFIG_NAME)
    if fields.get("peft_type") != "NHLORA":
        return None
    counts = commit.json(COUNTS_NAME)
    if matches(counts, ImageCounts) and fields.get("fingerprint") in list(counts["tasks"])[-1:]:
        return ImageCounts(tasks=counts["tasks"], classes=counts["classes"], near=counts.get("near", []))
    if STATE_NAME in commit.files:
        state = commit.download(STATE_NAME)
        return read_image_counts(NHLoraConfig.from_fields(fields, state.parent), state)
    return None


def _public_processor(folder: Path) -> Path | bytes:
    """A processor keeps every key that it was loaded with, and some checkpoints name their own path in one."""
    fields = read_json(folder / PROCESSOR_NAME)
    public = {key: value for key, value in fields.items() if "name_or_path" not in key}
    return folder / PROCESSOR_NAME if public == fields else json.dumps(public, indent=2).encode()


def _public_config(folder: Path) -> bytes:
    """On disk a local base has its whole path, as transformers' `pipeline` needs it. No one else is told."""
    fields = read_json(folder / CONFIG_NAME)
    fields.pop("task_type", None)  # format 1 has a null one
    if base := fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = remember_base(base, fields.get("base_fingerprint"))
    return json.dumps(fields, indent=2).encode()
