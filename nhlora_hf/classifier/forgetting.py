"""`forget`: find the versions that it needs, take the images out, and say what could not be taken back."""

import logging
import shlex
from functools import partial
from typing import Any

from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.forgetting import Forgotten, Version, forget_images, forget_version
from nhlora_hf.learning.state import read_state
from nhlora_hf.storage.ancestors import find_ancestor
from nhlora_hf.storage.folder import fetch_adapter, read_snapshot
from nhlora_hf.tuner.adapter import Adapter

BATCH_SIZE = 8
logger = logging.getLogger(__name__)


def forget(
    adapter: Adapter,
    processor: Any,
    examples: Examples | None,
    version: str | None,
    parent: str | None,
    near: list[str],
) -> dict[str, Any]:
    """What `Classifier.forget` returns. `near` are the locations beside which earlier versions are looked for."""
    read = partial(FeatureCache, adapter, processor=processor, batch_size=BATCH_SIZE, budget=0)
    if version is None:
        assert examples is not None
        outcome = forget_images(adapter, examples, read)
    else:
        near = [version, *near]
        added = _read_version(adapter, version)
        before = None if examples else _read_parent(adapter, added, parent, near)
        outcome = forget_version(adapter, added, before, examples, read)
    commands = _relearning(adapter.state.log, outcome, near) if outcome.trained else []
    if outcome.trained:
        logger.warning(
            "the images are out of the class statistics, but training cannot be taken back: task %s trained on them, "
            "or after them. For an adapter without their influence, learn again from the last clean version:",
            shortlist([str(task) for task in outcome.trained]),
        )
        for command in commands:
            logger.warning("  %s", command)
    return {
        "removed": outcome.removed,
        "exact": not outcome.trained,
        "trained_tasks": outcome.trained,
        "relearn": commands,
    }


def _read_version(adapter: Adapter, location: str) -> Version:
    folder, source = fetch_adapter(location)
    stored = read_snapshot(folder)
    stored.config.state_source = source
    require(
        any(entry["fingerprint"] == stored.config.fingerprint for entry in adapter.state.log),
        f"{location} is no earlier version of this adapter; `nhlora inspect` lists its tasks",
    )
    current = adapter.take_snapshot()
    try:
        adapter.load(stored)
        queries = [slot.query.clone() for slot in adapter.head.query_slots]
        return Version(location, read_state(adapter), queries, list(adapter.config.class_ids))
    finally:
        adapter.restore_snapshot(current)


def _read_parent(adapter: Adapter, version: Version, given: str | None, near: list[str]) -> Version | None:
    """None for a first task."""
    *earlier, entry = version.state.log
    require("combined" not in entry, f"{version.name} is a combination; give the version that learnt the images")
    if not earlier:
        require(given is None, f"{version.name} is a first task and has no parent; leave out --parent")
        return None
    wanted = earlier[-1]
    location = given or find_ancestor({wanted["fingerprint"]: wanted["task"]}, near)
    if location is None:
        raise NHLoraError(
            f"the version before {version.name} was not found: task {wanted['task']}, with fingerprint "
            f"{wanted['fingerprint']}. Give its folder or Hub tag with --parent, or give the images to forget"
        )
    parent = _read_version(adapter, location)
    require(
        parent.state.log[-1]["fingerprint"] == wanted["fingerprint"],
        f"{location} is not the version from which {version.name} was learnt, which is task {wanted['task']}",
    )
    return parent


def _relearning(log: list[dict[str, Any]], outcome: Forgotten, near: list[str]) -> list[str]:
    """The commands that repeat each task since the last clean version. Capitals stand for what only the user knows."""
    lineage, tainted = Lineage([log]), [log[position]["fingerprint"] for position in outcome.positions]
    emptied = {log[position]["fingerprint"] for position in outcome.emptied}
    clean = next(iter(lineage.entries[tainted[0]]["parents"]), None)
    source = None
    if clean:
        task = lineage.entries[clean]["task"]
        source = find_ancestor({clean: task}, near) or f"VERSION_OF_TASK_{task}"
    commands: list[str] = []
    for entry in log[:-1]:
        if entry["fingerprint"] in emptied or (clean and lineage.descends(clean, entry["fingerprint"])):
            continue
        data = f"DATA_OF_TASK_{entry['task']}_WITHOUT_THESE_IMAGES"  # a folder that grows has them in every later task
        if "calibrated" in entry:
            words = ["calibrate", str(source), data]
        elif edit := entry.get("edit"):
            words = ["edit", str(source)]
            words += [
                word for kind in ("rename", "merge") for pair in edit[kind].items() for word in (f"--{kind}", *pair)
            ]
            words += ["--retire", *edit["retire"]] if edit["retire"] else []
        elif "combined" in entry:
            continue  # the tasks of every side are repeated, one after another
        elif not entry["classes"] and not entry.get("unlabeled"):
            words = ["forget", str(source), data]
        else:
            words = ["learn", data, *(["--adapter", source] if source else [])]
            words += [f"--{flag}" for flag in ("replace", "unlabeled") if entry.get(flag)]
            words += ["--rehearse", "OLD_DATA_WITHOUT_THESE_IMAGES"] if "rehearsed" in entry else []
        source = f"relearnt-{len(commands) + 1}"
        commands.append(shlex.join(["nhlora", *words, "--output_dir", source]))
    return commands if commands or not source else [shlex.join(["cp", "-r", source, "relearnt-1"])]
