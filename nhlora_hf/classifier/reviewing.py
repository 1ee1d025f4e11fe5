"""`review`: read the images once, ask `review/` what stands out, and write the page, the sheet and the JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from nhlora_hf.classifier.findings import announce, findings
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb, jpeg_side, preprocess
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions, NoLabelsError
from nhlora_hf.errors import require, shortlist
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.removal import make_positive
from nhlora_hf.learning.state import read_index
from nhlora_hf.review.duplicates import SKETCH_SIDE, Copies, sketch
from nhlora_hf.review.groups import candidate_classes, worth_labelling
from nhlora_hf.review.heat import heat_map
from nhlora_hf.review.page import PAGE_NAME, Block, Section, fitted, page_text, pictures
from nhlora_hf.review.reading import read_known, scored_batches
from nhlora_hf.review.sheet import SHEET_NAME, sheet_files, sheet_text, write_copies
from nhlora_hf.review.suspects import cross_validate, has_learnt, suspects
from nhlora_hf.review.whitening import chunks
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.storage.delivery import atomic_directory, require_writable
from nhlora_hf.tuner.adapter import Adapter

JSON_NAME = "review.json"
TOP_K = 3
MAX_IMAGES = 200_000  # whose features are all held in memory
SECTIONS = {
    "errors": (
        "Errors",
        "The adapter's answer is not the label. The pair of classes with the most errors comes first.",
    ),
    "suspects": (
        "Probably wrong labels",
        "Judged by the other images, each looks like another class. The most doubtful come first.",
    ),
    "duplicates": ("Near-duplicates", "Each set shows copies of one picture. Keep one, and leave out the others."),
    "groups": (
        "Candidate classes",
        "These images resemble each other and no known class. Each group runs from its most typical image to its "
        "least typical. A name applies to the whole group, shown or not. Several groups may get the same name, or that "
        "of a known class.",
    ),
    "unlike": ("Other unlike images", "Unlike every class, and in no group. The most novel come first."),
    "uncertain": ("Worth labelling", "They look known, but the adapter wavers between two classes."),
}
LEARNT = (
    "The adapter has learnt some of these images, so it makes few errors on them. Their labels are judged as if it "
    "had not. Learn the corrected sheet: an image with a new label moves to that class, and none counts twice."
)
UNINDEXED = (
    "The adapter seems to have learnt these images before it kept digests, so learning them again would count them "
    "twice. Learn the whole corrected sheet with --adapter set to the version from before these images, or without "
    "--adapter if they were the first round. Then repeat any later rounds."
)


def review(
    adapter: Adapter, processor: Any, data: Any, splits: list[str], reading: LoadOptions, folder: Path, max_images: int
) -> dict[str, Any]:
    """What `Classifier.review` returns. Data that turns out to have no labels is read again without."""
    require(max_images >= 1, f"max_images must be at least 1, not {max_images}")
    require_writable(folder)
    data = list(data) if isinstance(data, Iterator) else data
    reading = replace(reading, max_images=MAX_IMAGES)
    try:
        examples = Splits(data, reading).first(splits)
    except NoLabelsError:
        if reading.label_column:
            raise
        reading = replace(reading, unlabeled=True)
        examples = Splits(data, reading).first(splits)
    require(  # tables and data in memory, which are not decoded until now
        len(examples) <= MAX_IMAGES,
        f"the data has {len(examples):,} images, and review takes at most {MAX_IMAGES:,}; split it into several parts",
    )
    examples = examples.canonical(reading.skip_unreadable)
    require(examples, "nothing to review, as no image is readable")
    announce(findings(examples, adapter.config.classes, reading.unlabeled))
    return Review(adapter, processor, examples, not reading.unlabeled, folder).write(max_images)


class Review:
    """All that is known of each image, by its index in `examples`."""

    def __init__(self, adapter: Adapter, processor: Any, examples: Examples, labelled: bool, folder: Path) -> None:
        self.adapter, self.processor, self.examples, self.folder = adapter, processor, examples, folder
        self.labelled, self.classes = labelled, adapter.config.classes
        require(self.classes, "this classifier has learnt no class yet")
        self.known, rejection = read_known(adapter), Rejection(adapter)
        require(labelled or rejection.scores, "what is new cannot be told until a class has two images; learn more")
        self.paths, self.copies = sheet_files(examples, folder)
        count, top_k = len(examples), min(TOP_K, len(self.classes))
        # Filled in place: joining the batches afterwards would need twice the memory.
        self.sketches = torch.empty(count if labelled else 0, SKETCH_SIDE**2)
        self.features = torch.empty(count, self.known.settings.features)
        self.scores = torch.empty(count, top_k)
        self.top = torch.empty(count, top_k, dtype=torch.long)
        self.novelty = torch.empty(count)
        self.rejected = torch.empty(count, dtype=torch.bool)
        self._read(rejection)
        self.answers = [self.classes[number] for number in self.top[:, 0].tolist()]
        self.suggestions = [""] * len(examples) if labelled else list(self.answers)
        self.note: str | None = None
        if labelled:
            self._take_out_learnt()

    def _take_out_learnt(self) -> None:
        """Make `known` free of these images, which would otherwise vouch for their own labels."""
        index, statistics = read_index(self.adapter), self.known.statistics
        entries, firsts = np.unique(index.find(image_keys(self.examples)).numpy(), return_index=True)
        images, rows = torch.from_numpy(firsts[entries >= 0]), index.rows[entries[entries >= 0]].long()
        has_others = index.live.sum() < statistics.counts.sum() - 0.5
        if has_others and not len(images) and has_learnt(self.known, self.features, self.examples.labels):
            self.note, self.known = UNINDEXED, self.known.emptied()
        elif len(images):
            for part in chunks(len(images)):
                statistics.remove(self.features[images[part]], rows[part])
            make_positive(statistics, self.adapter.backbone.width)
            self.note = LEARNT

    def _read(self, rejection: Rejection) -> None:
        part = slice(0, 0)
        with self.adapter.eval_no_grad():
            for output in scored_batches(self.adapter, self.processor, self._images()):
                part = slice(part.stop, part.stop + len(output.logits))
                self.features[part] = output.features
                self.scores[part], self.top[part] = output.logits.softmax(dim=1).topk(self.top.shape[1])
                judged = rejection(output)
                self.novelty[part], self.rejected[part] = judged["novelty"], judged["rejected"]

    def _images(self) -> Iterator[Image.Image]:
        for index in range(len(self.examples)):
            image = self.examples.image(index, jpeg_side(self.processor))
            if self.labelled:
                self.sketches[index] = sketch(as_rgb(self.processor, image))
            yield image

    def write(self, max_images: int) -> dict[str, Any]:
        """Write the folder. Returns what review.json holds."""
        found, blocks = self._of_labels() if self.labelled else self._of_novelty()
        sections = fitted([Section(key, *SECTIONS[key], own) for key, own in blocks.items()], max_images)
        facts = {"images": len(self.examples), "labelled": self.labelled, "split": self.examples.split}
        unknown = [name for name in self.examples.classes if name not in self.classes] if self.labelled else []
        report = facts | {"unknown_classes": unknown, "already_learnt": self.note is not None, "advice": self.note}
        report |= {key: found.get(key, []) for key in SECTIONS} | {"not_shown": sum(own.left_out for own in sections)}
        labels = self.examples.labels if self.labelled else [""] * len(self.examples)
        rows = list(map(list, zip(self.paths, labels, self.suggestions, strict=True)))
        notes = [self.note] if self.note else []
        if unknown:
            notes.append(f"The adapter does not know {shortlist(unknown)}, so no errors are listed for them.")
        names = [*self.classes, *unknown]
        page = page_text(sections, rows, names, self._card, labelled=self.labelled, notes=notes)
        with atomic_directory(self.folder) as partial:
            for name, text in [(PAGE_NAME, page), (SHEET_NAME, sheet_text(rows)), (JSON_NAME, json.dumps(report))]:
                (partial / name).write_bytes(text.encode(errors="backslashreplace"))
            write_copies(self.examples, self.copies, partial)
        return report

    def _of_labels(self) -> tuple[dict[str, Any], dict[str, list[Block]]]:
        labels, known = self.examples.labels, set(self.classes)
        surest = self.scores[:, 0].argsort(descending=True, stable=True).tolist()
        errors = [index for index in surest if labels[index] in known and labels[index] != self.answers[index]]
        pairs = defaultdict(list)
        for index in errors:
            pairs[labels[index], self.answers[index]].append(index)
        placed, rows = self.known.placed(self.features, labels)
        copies = Copies(placed, self.features, rows).near_duplicates(self.sketches)
        doubted = suspects(cross_validate(self.known, self.features, labels, self.sketches))
        for each in doubted:
            self.suggestions[each.index] = each.suggestion
        named = [(sorted({labels[index] for index in own}), own) for own in copies]
        named.sort(key=lambda each: (-len(each[0]), -len(each[1])))  # those whose labels differ come first
        found = {
            "errors": list(map(self._record, errors)),
            "suspects": [self._record(each.index) | each.record() for each in doubted],
            "duplicates": [{"labels": names, "paths": [self.paths[i] for i in own]} for names, own in named],
        }
        largest = sorted(pairs.items(), key=lambda item: -len(item[1]))
        return found, {
            "suspects": _untitled([each.index for each in doubted]),
            "errors": [Block(f"{label}, taken for {answer}", own) for (label, answer), own in largest],
            "duplicates": [Block(" and ".join(names), own) for names, own in named],
        }

    def _of_novelty(self) -> tuple[dict[str, Any], dict[str, list[Block]]]:
        groups = {
            f"group {number}": own
            for number, own in enumerate(candidate_classes(self.known, self.features, self.novelty), 1)
        }
        free = torch.ones_like(self.rejected)
        for name, own in groups.items():
            free[own] = False
            for index in own:
                self.suggestions[index] = name
        newest = self.novelty.argsort(descending=True, stable=True)
        unlike = newest[(free & self.rejected)[newest]].tolist()
        for index in unlike:
            self.suggestions[index] = ""
        uncertain = worth_labelling(self.scores, self.top, free & ~self.rejected)
        found = {
            "groups": [
                {"name": name, "novelty": float(self.novelty[own].mean()), "paths": [self.paths[i] for i in own]}
                for name, own in groups.items()
            ],
            "unlike": list(map(self._record, unlike)),
            "uncertain": list(map(self._record, uncertain)),
        }
        return found, {
            "groups": [Block(name, own, is_group=True) for name, own in groups.items()],
            "unlike": _untitled(unlike),
            "uncertain": _untitled(uncertain),
        }

    def _record(self, index: int) -> dict[str, Any]:
        label = {"label": self.examples.labels[index]} if self.labelled else {}
        source = {"source": self._name(index)} if index in self.copies else {}
        answer = {"predicted": self.answers[index], "score": float(self.scores[index, 0])}
        return {"path": self.paths[index], **source, **label, **answer, "novelty": self._novelty(index)}

    def _name(self, index: int) -> str:
        return self.examples.name(index).removesuffix(f", of class {self.examples.labels[index]}")

    def _novelty(self, index: int) -> float | None:
        return None if self.novelty[index].isnan() else float(self.novelty[index])

    def _card(self, index: int) -> dict[str, Any]:
        image = as_rgb(self.processor, self.examples.image(index))
        heat = heat_map(self.adapter, preprocess(self.processor, image))
        seen = image
        if getattr(self.processor, "do_center_crop", False):  # the map covers only what the model saw
            pixels = self.processor([image], do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"]
            seen = Image.fromarray(np.moveaxis(pixels[0], 0, -1).astype(np.uint8))
        return pictures(image, seen, heat) | {
            "name": self._name(index),
            "top": [(self.classes[n], s) for n, s in zip(self.top[index], self.scores[index].tolist(), strict=True)],
            "novelty": self._novelty(index),
            "suspect": self.labelled and bool(self.suggestions[index]),
        }


def _untitled(rows: list[int]) -> list[Block]:
    return [Block("", rows)] if rows else []
