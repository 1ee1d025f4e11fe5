"""A project's versions, and how its photos differ from what one has learnt. It reads adapters without torch."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nhlora_hf.data.images import label_key
from nhlora_hf.defaults import CONFIG_NAME, STATE_NAME
from nhlora_hf.errors import shortlist
from nhlora_hf.storage.download import locate_adapter
from nhlora_hf.studio.project import Photo, Project
from nhlora_hf.text import counted

Held = dict[int, dict[int, int]]  # by an image's key and a label's: 1 if the image shows it, and 0 if not


@dataclass(eq=False)
class Version:
    name: str
    folder: Path
    time: float
    config: dict[str, Any]
    log: list[dict[str, Any]]

    @property
    def fingerprint(self) -> str:
        return self.config["fingerprint"]

    @property
    def classes(self) -> list[str]:
        return self.config["classes"]

    @property
    def kind(self) -> str:
        return (
            "multi_label"
            if self.config.get("multi_label")
            else "normal"
            if self.config.get("normal_class")
            else "single"
        )

    def _index(self) -> list[tuple[int, int, int, int]]:
        """The image, the label, the task and the value of each live entry."""
        if not self.log:
            return []
        with safe_open(self.folder / STATE_NAME, "np") as file:
            if "index.gone" not in file.keys():  # noqa: SIM118
                return []
            live = file.get_tensor("index.gone") < 0
            columns = [
                file.get_tensor(f"index.{name}")[live].tolist() for name in ("digests", "labels", "tasks", "slots")
            ]
        return [
            (key, label, task, slots if self.kind == "multi_label" else 1)
            for key, label, task, slots in zip(*columns, strict=True)
        ]

    @cached_property
    def held(self) -> Held:
        held: Held = defaultdict(dict)
        for key, label, _, value in self._index():
            held[key][label] = value
        return dict(held)

    def own_tasks(self, versions: list["Version"]) -> range:
        """The positions in its log since the last that another of `versions` ends with."""
        others = {version.fingerprint for version in versions} - {self.fingerprint}
        ends = [position for position, entry in enumerate(self.log) if entry["fingerprint"] in others]
        return range(max(ends, default=-1) + 1, len(self.log))

    def added_images(self, versions: list["Version"]) -> set[int]:
        tasks = self.own_tasks(versions)
        return {key for key, _, task, _ in self._index() if task in tasks}

    def changes(self, versions: list["Version"]) -> list[str]:
        """In plain words."""
        return [line for position in self.own_tasks(versions) for line in _in_words(self.log[position])]


def counted_photos(count: int) -> str:
    return counted(count, "photo", "photos", ",")


def _in_words(entry: dict[str, Any]) -> list[str]:
    if "calibrated" in entry:
        return ["Adjusted its confidence to new photos"]
    if edit := entry.get("edit"):
        lines = [f"Renamed {old} to {new}" for old, new in edit["rename"].items()]
        lines += [f"Merged {old} into {new}" for old, new in edit["merge"].items()]
        return lines + [f"Retired {name}" for name in edit["retire"]]
    if parents := entry.get("combined"):
        return [f"Combined {shortlist([parent['name'] for parent in parents], 4)}"]
    if not entry["classes"] and "removed" in entry:
        return [f"Forgot photos of {shortlist(entry['removed'], 6)}"]
    photos = counted_photos(entry["images"])
    return [f"Learnt {photos} of {shortlist(entry['classes'], 6)}" if entry["classes"] else f"Adapted to {photos}"]


def read_versions(project: Project) -> list[Version]:
    """The NH-LoRA adapters in `versions/`, oldest first. Any other folder is passed over."""
    found = []
    for path in (project.root / "versions").glob("[!.]*"):
        try:
            if path.is_dir() and not path.is_symlink():
                folder = locate_adapter(path).folder
                found.append(_read(path.name, folder, (folder / CONFIG_NAME).stat().st_mtime))
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            continue
    return sorted(found, key=lambda version: (version.time, version.name))


@lru_cache(maxsize=1024)
def _read(name: str, folder: Path, time: float) -> Version:
    config, log = json.loads((folder / CONFIG_NAME).read_bytes()), []
    if config["peft_type"] != "NHLORA" or not (config["classes"] and config["fingerprint"]):
        raise ValueError("it is no NH-LoRA adapter")
    if (folder / STATE_NAME).exists():
        with safe_open(folder / STATE_NAME, "np") as file:
            log = json.loads((file.metadata() or {}).get("log") or file.get_tensor("log").tobytes())
    return Version(name, folder, time, config, log)


@dataclass
class Changes:
    """What a round must do for a version to agree with the project."""

    new: list[Photo] = field(default_factory=list)
    relabelled: list[Photo] = field(default_factory=list)
    removed: list[Photo] = field(default_factory=list)  # learnt, and now in the bin, the inbox or the checks
    missing: int = 0  # learnt, and nowhere in the project, so they cannot be taken out
    rename: dict[str, str] = field(default_factory=dict)
    merge: dict[str, str] = field(default_factory=dict)
    retire: list[str] = field(default_factory=list)
    kept: int = 0  # how many learnt images stay

    def counts(self) -> dict[str, int]:
        edits = len(self.rename) + len(self.merge) + len(self.retire)
        return {
            "new": len(self.new),
            "relabelled": len(self.relabelled),
            "removed": len(self.removed),
            "classes": edits,
        }


def changes_since(project: Project, version: Version | None) -> Changes:
    """Photos that are not yet decoded count as new. One that is in two classes is left out until that is settled."""
    changes = _class_changes(project, version) if version else Changes()
    photos = [photo for photo in project.photos.values() if project.place_of(photo) == "images" and not photo.problem]
    stated = {
        photo.path: project.cells[photo.path]
        if project.is_multi_label
        else dict.fromkeys(project.labels_of(photo) or [], 1)
        for photo in photos
    }
    # A label that no photo shows yet cannot be learnt.
    usable = {name for cells in stated.values() for name, value in cells.items() if value} | set(
        version.classes if version else ()
    )
    keys = {name: label_key(name) for name in usable}
    became = {label_key(old): label_key(new) for old, new in (changes.rename | changes.merge).items()}
    retired = set(map(label_key, changes.retire))
    held = {
        key: {became.get(label, label): value for label, value in own.items() if label not in retired}
        for key, own in (version.held if version else {}).items()
    }
    copies: dict[int | None, list[Photo]] = defaultdict(list)
    for photo in photos:
        copies[photo.key].append(photo)
    changes.new += copies.pop(None, [])
    for key, (photo, *others) in copies.items():
        said = {keys[name]: value for name, value in stated[photo.path].items() if name in keys}
        known = held.get(key or 0, {})
        if all(stated[other.path] == stated[photo.path] for other in others) and not said.items() <= known.items():
            (changes.relabelled if known else changes.new).append(photo)
    elsewhere = {photo.key: photo for photo in project.photos.values() if photo.key not in copies}
    gone = [key for key, own in held.items() if own and key not in copies]
    changes.removed = [elsewhere[key] for key in gone if key in elsewhere]
    changes.missing = len(gone) - len(changes.removed)
    changes.kept = sum(map(bool, held.values())) - len(changes.removed)
    return changes


def _class_changes(project: Project, version: Version) -> Changes:
    changes, present = Changes(), set(project.classes)
    for name in version.classes:
        new = project.settings["renamed"].get(name, name)
        if name in present:
            continue
        if new in project.settings["retired"] and new not in present:
            changes.retire.append(name)
        elif new in present and new not in {*version.classes, *changes.rename.values()}:
            changes.rename[name] = new
        elif new in present and project.is_multi_label:  # its photos bring the other label
            changes.retire.append(name)
        elif new in present:
            changes.merge[name] = new
    return changes
