"""What the studio asks of `Classifier`. Each function runs in a worker, and reports to its `progress`."""

import base64
import dataclasses
import io
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import nhlora_hf.classifier.learning
import nhlora_hf.classifier.reviewing  # noqa: F401  # imported once, before the workers are forked
from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.data.annotations import Annotations, Statement
from nhlora_hf.data.examples import UNLABELED, Examples, Listed
from nhlora_hf.defaults import CONFIG_NAME
from nhlora_hf.errors import NHLoraError

TOP_K = 5
Progress = Callable[[str, int, int], object]
Item = tuple[str, bytes, Any]  # a photo's path, its digest, and its class, its cells or None
_loaded: dict[bytes, Classifier] = {}  # the last that was used, by its config


def ready(progress: Progress) -> None:
    """Nothing: a worker has imported this module by the time that it answers."""


def quieten() -> None:
    """The page shows what matters."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("nhlora_hf.classifier").setLevel(logging.ERROR)


def _classifier(folder: Path) -> Classifier:
    key = (folder / CONFIG_NAME).read_bytes()
    if key not in _loaded:
        _loaded.clear()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        _loaded[key] = Classifier.load(folder, backend="torch").to(device, precision="auto")
    return _loaded[key]


def _examples(items: list[Item]) -> Examples:
    """With their digests, so that no file is decoded just to be recognised."""
    paths, digests, stated = zip(*items, strict=True)
    labels = [own if isinstance(own, str) else UNLABELED for own in stated]
    examples = Examples(
        Listed(paths), list(range(len(paths))), labels, sorted(set(labels)), known_digests=dict(enumerate(digests))
    )
    if not isinstance(stated[0], dict):
        return examples
    statements = [Statement([n for n in own if own[n]], [n for n in own if not own[n]]) for own in stated]
    return examples.with_annotations(Annotations.of(statements))


def _new_classifier(start: dict[str, Any]) -> Classifier:
    """With the backbone and the image size of the version that it is to be `like`, if there is one."""
    if not start["like"]:
        return Classifier.create(start["base_model"], image_size=start["image_size"])
    old = _classifier(start["like"])
    size = old.processor.crop_size if old.processor.do_center_crop else old.processor.size
    return Classifier.create(old.model.name_or_path, image_size=size["height"])


def learn(
    progress: Progress,
    source: Path | None,
    start: dict[str, Any],
    edits: dict[str, Any],
    removed: list[Item],
    added: list[Item],
    target: Path,
) -> dict[str, Any]:
    """One round, from `source` or from nothing, into `target`. `start` describes a new model."""
    if source:
        classifier, kind = _classifier(source), {}
        _loaded.clear()  # it is about to change
    else:
        classifier, kind = _new_classifier(start), start["kind"]
    # A merge names its target as it is called now.
    for step in ({"rename": edits["rename"], "retire": edits["retire"]}, {"merge": edits["merge"]}):
        if any(step.values()):
            classifier.edit(**step)
    outcome = {"exact": True, "suspects": 0}
    if removed:
        progress("forgetting", 0, 0)
        outcome["exact"] = classifier.forget(_examples(removed))["exact"]
    if added:
        # The folders are the user's word, so a photo that returns to a class is learnt there again.
        entry = classifier.learn(
            _examples(added),
            target,
            force=True,
            trust_labels=True,
            hold_back=False,
            progress=progress,
            per_device_eval_batch_size=8,
            **kind,
        )
        outcome["suspects"] = len(entry["suspects"])
    else:
        classifier.save(target)
    _loaded[(target / CONFIG_NAME).read_bytes()] = classifier
    return outcome


def answers(progress: Progress, folder: Path, paths: list[str]) -> list[dict[str, Any] | None]:
    """None for a file that this version cannot read."""
    classifier = _classifier(folder)
    try:
        return [_answer(own) for own in classifier.predict(paths, top_k=TOP_K, reject=not classifier.multi_label)]
    except NHLoraError:
        return [own for path in paths for own in answers(progress, folder, [path])] if len(paths) > 1 else [None]


def _answer(prediction: Any) -> dict[str, Any]:
    return {key: own for key, own in dataclasses.asdict(prediction).items() if key != "path"}


def look(progress: Progress, folder: Path, image: bytes | str) -> dict[str, Any]:
    """One photo's answer, with its heat map as an address."""
    classifier, file = _classifier(folder), io.BytesIO()
    (prediction,) = classifier.predict([image], top_k=TOP_K, reject=not classifier.multi_label)
    classifier.heat_map(image).save(file, "jpeg", quality=85, comment=b"")
    return _answer(prediction) | {"heat": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}


def review(progress: Progress, folder: Path, items: list[Item]) -> dict[str, Any]:
    """What `review.json` holds."""
    progress("checking", 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        return _classifier(folder).review(
            _examples(items), Path(scratch, "review"), unlabeled=items[0][2] is None, max_images=1
        )


def export(progress: Progress, folder: Path, archive: Path) -> None:
    progress("exporting", 0, 0)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        _classifier(folder).export(Path(scratch, "model"))
        Path(shutil.make_archive(f"{scratch}/export", "zip", Path(scratch, "model"))).replace(archive)
