"""A running studio: the job that the user has started, and the work that goes on by itself in the background."""

import json
import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from nhlora_hf.data.threads import in_threads
from nhlora_hf.defaults import MIN_GOOD_IMAGES
from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.studio.editing import editing
from nhlora_hf.studio.project import Photo, Project
from nhlora_hf.studio.versions import Changes, Version, changes_since, read_versions
from nhlora_hf.studio.workers import StoppedError, Worker

AT_ONCE = 16  # photos that are scored before the page hears of them
MAX_GROUPED = 2000  # photos of the inbox
RETRY_SECONDS = 2.0  # after a fault in the background
logger = logging.getLogger(__name__)


@dataclass
class Job:
    kind: str  # learn, review or export
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    status: str = "running"  # then done, failed or cancelled
    stage: str = "starting"
    done: int = 0
    total: int = 0
    began: float = field(default_factory=time.monotonic)  # the stage
    outcome: Any = None  # or why it failed

    def report(self, stage: str, done: int, total: int) -> None:
        if self.status == "cancelled":
            raise StoppedError("cancelled")
        if stage != self.stage or done < self.done:
            self.began = time.monotonic()
        self.stage, self.done, self.total = stage, done, total

    def view(self) -> dict[str, Any]:
        left = (time.monotonic() - self.began) * (self.total - self.done) / self.done if self.done else None
        return {key: own for key, own in vars(self).items() if key != "began"} | {"seconds_left": left}


class Studio:
    """Hold `project.lock` around its methods. `start` has the `base_model` and the `image_size` of a new model."""

    def __init__(self, project: Project, start: dict[str, Any]) -> None:
        self.project, self.start = project, start
        self.job: Job | None = None
        self.versions: list[Version] = []
        self.problem: str | None = None  # of the work in the background
        self.learner, self.analyst, self.viewer = Worker(niceness=5), Worker(niceness=10), Worker()
        self.work = project.root / ".studio/work"
        shutil.rmtree(self.work, ignore_errors=True)  # what a studio that was killed has left
        self.work.mkdir()
        self._answers: dict[str, dict[int, Any]] = {}
        self._memo: dict[str, tuple[object, Any]] = {}
        self._failed: set[str] = set()  # versions that could not be loaded
        self._found = 0  # how often answers or findings have arrived
        self._wake = threading.Event()
        self.refresh()

    def refresh(self, max_age: float = 0.0) -> None:
        self.project.refresh(max_age)
        if (versions := read_versions(self.project)) != self.versions:
            self.versions, self.problem = versions, None
            self._failed.clear()
            self.project.revision += 1
        self._wake.set()

    @property
    def revision(self) -> int:
        """It rises whenever a screen may have changed."""
        return self.project.revision + self._found

    def memo(self, name: str, compute: Callable[[], Any], uses_answers: bool = False) -> Any:
        """Worked out once for each state of the project, and if it `uses_answers` or findings, of those too."""
        revision = self.revision if uses_answers else self.project.revision
        if self._memo.get(name, (None,))[0] != revision:
            self._memo[name] = revision, compute()
        return self._memo[name][1]

    @property
    def in_use(self) -> Version | None:
        """The one that was chosen, or else the newest."""
        chosen = [version for version in self.versions if version.name == self.project.settings["in_use"]]
        return next(iter(chosen or self.versions[-1:]), None)

    def version(self, name: str | None) -> Version:
        found = self.in_use if name is None else next((own for own in self.versions if own.name == name), None)
        if found is None:
            raise NHLoraError(
                "There is no model yet. Add photos, and press Learn" if name is None else "That version is gone"
            )
        return found

    @property
    def kind(self) -> str:
        if self.project.is_multi_label:
            return "multi_label"
        return self.project.settings["kind"] or (self.in_use.kind if self.in_use else "single")

    @property
    def normal(self) -> str | None:
        if self.kind != "normal":
            return None
        return self.project.settings["normal"] or (self.in_use.config.get("normal_class") if self.in_use else None)

    @property
    def changes(self) -> Changes:
        return self.memo("changes", lambda: changes_since(self.project, self.in_use))

    def present_name(self, name: str) -> str | None:
        """Of a class that a version knows. None if it has been retired since."""
        return self.memo("names", self.project.present_names).get(name, name)

    def photos_in(self, place: str) -> list[Photo]:
        return self.memo(
            place, lambda: [own for own in self.project.photos.values() if self.project.place_of(own) == place]
        )

    def counts(self, place: str) -> Counter[str]:
        """How many readable photos show each class."""
        labels = (self.project.labels_of(own) or () for own in self.photos_in(place) if not own.problem)
        return self.memo(f"counts of {place}", lambda: Counter(name for own in labels for name in own))

    def answers(self, version: Version) -> dict[int, Any]:
        """By a photo's key: those that are known so far."""
        if version.fingerprint not in self._answers:
            rows = self.project.db.execute(
                "SELECT image, answer FROM answers WHERE version = ?", (version.fingerprint,)
            )
            self._answers[version.fingerprint] = {key: json.loads(answer) for key, answer in rows}
        return self._answers[version.fingerprint]

    def findings(self, kind: str) -> dict[str, Any]:
        row = self.project.db.execute("SELECT content FROM findings WHERE kind = ?", (kind,)).fetchone()
        return json.loads(row[0]) if row else {}

    def _keep_findings(self, kind: str, content: dict[str, Any]) -> None:
        with self.project.lock:
            self.project.db.execute("INSERT OR REPLACE INTO findings VALUES (?, ?)", (kind, json.dumps(content)))
            self._found += 1

    def _items(self, photos: list[Photo], labelled: bool = True) -> list[tuple[str, Any, Any]]:
        def stated(photo: Photo) -> Any:
            labels = self.project.labels_of(photo) or []
            return self.project.cells[photo.path] if self.project.is_multi_label else next(iter(labels), None)

        return [(str(self.project.root / own.path), own.digest, stated(own) if labelled else None) for own in photos]

    def obstacle(self) -> str | None:
        """Why a first model cannot be learnt yet."""
        shown = self.counts("images")
        if self.kind == "normal":
            return (
                None if shown[str(self.normal)] >= MIN_GOOD_IMAGES else f"Add at least {MIN_GOOD_IMAGES} good photos."
            )
        if self.kind == "multi_label":
            is_varied = shown and max(shown.values()) < len(self.photos_in("images"))
            return None if is_varied else "Add photos with each label, and photos without it."
        return None if len(shown) > 1 else "Add photos to at least two classes."

    def _begin(self, kind: str, work: Callable[[Job], Any]) -> None:
        require(not self.job or self.job.status != "running", "Wait for the work that is running, or cancel it")
        self.job = job = Job(kind)

        def run() -> None:
            try:
                job.outcome = work(job)
                job.status = "done"
            except Exception as error:
                if not isinstance(error, NHLoraError | OSError):
                    logger.exception("%s failed", kind)
                if job.status != "cancelled":
                    job.outcome, job.status = first_line(error), "failed"
            self._wake.set()

        threading.Thread(target=run, daemon=True).start()

    def cancel(self) -> None:
        if self.job and self.job.status == "running":
            self.job.status = "cancelled"
            self.learner.stop()

    def learn(self, afresh: bool = False) -> None:
        """Start a round that brings the version in use up to date with the photos, or learns them all `afresh`."""
        require(not self.project.problem, str(self.project.problem))
        self._begin("learn", lambda job: self._round(job, afresh))

    def _round(self, job: Job, afresh: bool) -> dict[str, Any]:
        project = self.project
        while self._decode_some(job):
            pass
        with project.lock:
            source, changes = self.in_use, self.changes
            # If nothing that a version has learnt is to stay, there is nothing to build on.
            if afresh or not source or (source.held and not changes.kept):
                require(not self.obstacle(), str(self.obstacle()))
                source, changes = None, changes_since(project, None)
            require(any(changes.counts().values()), "There is nothing new to learn")
            kind = {"multi_label": self.kind == "multi_label", "normal": self.normal}
            start = self.start | {"kind": kind, "like": self.in_use and self.in_use.folder}
            edits = {key: getattr(changes, key) for key in ("rename", "merge", "retire")}
            items = self._items(changes.removed, labelled=False), self._items(changes.new + changes.relabelled)
        staged = self.work / job.id
        outcome = self.learner.call(
            "learn", source and source.folder, start, edits, *items, staged, progress=job.report
        )
        with project.lock:
            job.report("saving", 0, 0)
            name = next(
                f"v{n}" for n in count(len(self.versions) + 1) if not (project.root / f"versions/v{n}").exists()
            )
            staged.rename(project.root / "versions" / name)
            if self.in_use:  # so that undoing leads back to it
                project.settings["in_use"] = self.in_use.name
            with editing(project, f"Put {name} to use") as edit:
                edit.set("in_use", name)
            self.refresh()
            job.status, job.outcome = "done", outcome | {"version": name}  # within the lock, so no cancel comes between
        return job.outcome

    def review_labels(self) -> None:
        """Start looking for wrong labels and near-duplicates."""
        version, photos = self.version(None), [own for own in self.photos_in("images") if own.digest]
        require(photos, "There are no photos to check")
        items = self._items(photos)
        ids = {path: photo.id for (path, *_), photo in zip(items, photos, strict=True)}

        def work(job: Job) -> None:
            found = self.learner.call("review", version.folder, items, progress=job.report)
            doubted = found["errors"] if self.kind == "multi_label" else found["suspects"]
            suspects = {ids.get(own["path"]): own.get("suggestion") or own["predicted"] for own in doubted}
            copies = [[ids.get(path) for path in own["paths"]] for own in found["duplicates"]]
            self._keep_findings("labels", {"version": version.name, "suspects": suspects, "duplicates": copies})

        self._begin("review", work)

    def export(self, version: Version) -> None:
        def work(job: Job) -> dict[str, str]:
            self.learner.call("export", version.folder, self.export_path(version), progress=job.report)
            return {"version": version.name}

        self._begin("export", work)

    def export_path(self, version: Version) -> Path:
        return self.work / f"{version.name}-{version.time}.zip"

    # The work in the background: decode new files, score the inbox and the checks, and group unknown photos.

    def work_in_background(self) -> None:
        while True:
            self._wake.wait()
            self._wake.clear()
            try:
                while self._decode_some() or self._score_some() or self._group_inbox():
                    pass
            except Exception:
                logger.exception("the work in the background failed")
                time.sleep(RETRY_SECONDS)

    def _decode_some(self, job: Job | None = None) -> bool:
        with self.project.lock:
            waiting = [own for own in self.project.photos.values() if not (own.digest or own.problem)]
        for done, _ in enumerate(in_threads(self.project.decode, (own for own in waiting if not own.digest))):
            if job:
                job.report("opening", done, len(waiting))
        return bool(waiting)

    def _score_some(self) -> bool:
        with self.project.lock:
            if self.job and self.job.status == "running" and self.job.kind == "learn":
                return False
            wanted = [
                (self.in_use, "inbox"),
                (self.in_use, "checks"),
                *((own, "checks") for own in reversed(self.versions)),
            ]
            for version, place in wanted:
                known = self.answers(version) if version and version.name not in self._failed else None
                if (
                    version
                    and known is not None
                    and (photos := [own for own in self.photos_in(place) if own.key and own.key not in known][:AT_ONCE])
                ):
                    break
            else:
                return False
        paths = [self.project.root / own.path for own in photos]
        found = self._analyse(version, "answers", list(map(str, paths)))
        with self.project.lock:
            for photo, path, answer in zip(photos, paths, found or (), strict=False):
                if photo.key and (answer or path.exists()):
                    self.answers(version)[photo.key] = answer
                    self.project.db.execute(
                        "INSERT OR REPLACE INTO answers VALUES (?, ?, ?)",
                        (version.fingerprint, photo.key, json.dumps(answer)),
                    )
            self._found += 1
            if not (found and all(found)):  # a photo may have moved
                self.project.refresh()
        return True

    def _group_inbox(self) -> bool:
        with self.project.lock:
            version, done = self.in_use, self.findings("groups")
            if not version or version.name in self._failed or self.kind == "multi_label":
                return False
            photos = [own for own in self.photos_in("inbox") if own.key and self.answers(version).get(own.key)][
                :MAX_GROUPED
            ]
            ids = [photo.id for photo in photos]
            if len(photos) < 3 or (done.get("version") == version.fingerprint and set(ids) <= set(done["photos"])):
                return False
            items = self._items(photos, labelled=False)
        try:
            groups = self.analyst.call("review", version.folder, items)["groups"]
        except NHLoraError:  # a photo has moved meanwhile, or the model has too few photos to tell what is new
            groups = []
        by_path = {path: own for (path, *_), own in zip(items, ids, strict=True)}
        grouped = [[by_path.get(path) for path in group["paths"]] for group in groups]
        self._keep_findings("groups", {"version": version.fingerprint, "photos": ids, "groups": grouped})
        return True

    def _analyse(self, version: Version, job: str, *args: Any) -> Any:
        try:
            return self.analyst.call(job, version.folder, *args)
        except NHLoraError as error:
            self._failed.add(version.name)
            self.problem = f"{version.name} cannot be used: {error}"
            return None

    def warm_up(self) -> None:
        """Importing torch takes seconds, which can pass while the user adds photos."""
        with suppress(NHLoraError):
            self.viewer.call("ready")

    def close(self) -> None:
        for worker in (self.learner, self.analyst, self.viewer):
            worker.stop()
