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
from torch import Tensor

from nhlora_hf.classifier.label_checks import announce, findings
from nhlora_hf.data.annotations import UNKNOWN
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb, jpeg_side
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions, NoLabelsError
from nhlora_hf.errors import require, shortlist
from nhlora_hf.heads.multi_label import Regressions
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.multi_label import held_annotations
from nhlora_hf.learning.removal import make_positive
from nhlora_hf.learning.state import read_index, read_state
from nhlora_hf.learning.views import view_differences
from nhlora_hf.review.duplicates import SKETCH_SIDE, Copies, sketch
from nhlora_hf.review.groups import candidate_classes, worth_labelling
from nhlora_hf.review.heat import heated
from nhlora_hf.review.page import HEAT_SIDE, PAGE_NAME, Block, Section, fitted, page_text, pictures
from nhlora_hf.review.sheet import SHEET_NAME, list_cell, sheet_files, sheet_text, write_copies
from nhlora_hf.review.suspects import cross_validate, has_learnt, suspects
from nhlora_hf.review.whitening import chunks, read_known, scored_batches
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.storage.delivery import atomic_directory, require_writable
from nhlora_hf.tuner.adapter import Adapter

JSON_NAME = "review.json"
TOP_K = 3
CLOSE_CALL = 1.5  # the distance of a label's logit from its threshold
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
VIEWS_AT_ONCE = 16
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
    return (LabelsReview if adapter.config.multi_label else Review)(
        adapter, processor, examples, not reading.unlabeled, folder
    ).write(max_images)


class Review:
    """All that is known of each image, by its index in `examples`."""

    def __init__(self, adapter: Adapter, processor: Any, examples: Examples, labelled: bool, folder: Path) -> None:
        self.adapter, self.processor, self.examples, self.folder = adapter, processor, examples, folder
        self.labelled, self.classes = labelled, adapter.config.classes
        require(self.classes, "this classifier has learnt no class yet")
        self.paths, self.copies = sheet_files(examples, folder)
        self.labels = examples.labels if labelled else [""] * len(examples)  # as the sheet has them
        self.note: str | None = None
        self._measure()

    def _measure(self) -> None:
        examples, labelled = self.examples, self.labelled
        self.known, rejection = read_known(self.adapter), Rejection(self.adapter)
        require(labelled or rejection.scores, "what is new cannot be told until a class has two images; learn more")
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
            self._take_out_views(images, index.views[entries[entries >= 0]])
            make_positive(statistics, self.adapter.backbone.width)
            self.note = LEARNT

    def _take_out_views(self, images: Tensor, views: Tensor) -> None:
        images, views = images[views != 0], views[views != 0]
        if len(images):
            adapter = self.adapter
            with adapter.eval_no_grad():
                cache = FeatureCache(adapter, self.examples, self.processor, VIEWS_AT_ONCE, budget=0)
                features = self.features[images].to(adapter.device)
                _, variation = view_differences(cache, images, views, features, adapter.features)
            self.known.statistics.add_variation(variation.cpu(), times=-1)

    def _read(self, rejection: Rejection) -> None:
        part = slice(0, 0)
        with self.adapter.eval_no_grad():
            for output in scored_batches(self.adapter, self.processor, self._images()):
                part = slice(part.stop, part.stop + len(output.logits))
                self.features[part] = output.features
                self.scores[part], self.top[part] = output.logits.softmax(dim=1).topk(self.top.shape[1])
                judged = rejection(output)
                self.novelty[part], self.rejected[part] = judged.get("anomaly", judged["novelty"]), judged["rejected"]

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
        unknown = [name for name in self.examples.label_names if name not in self.classes] if self.labelled else []
        report = facts | {"unknown_classes": unknown, "already_learnt": self.note is not None, "advice": self.note}
        report |= {key: found.get(key, []) for key in SECTIONS} | {"not_shown": sum(own.left_out for own in sections)}
        rows = list(map(list, zip(self.paths, self.labels, self.suggestions, strict=True)))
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
        label = {"label": self.labels[index]} if self.labelled else {}
        source = {"source": self._name(index)} if index in self.copies else {}
        answer = {"predicted": self.answers[index], "score": float(self.scores[index, 0])}
        return {"path": self.paths[index], **source, **label, **answer, "novelty": self._novelty(index)}

    def _name(self, index: int) -> str:
        return self.examples.name(index).removesuffix(f", of class {self.examples.labels[index]}")

    def _novelty(self, index: int) -> float | None:
        return None if self.novelty[index].isnan() else float(self.novelty[index])

    def _card(self, index: int) -> dict[str, Any]:
        image = as_rgb(self.processor, self.examples.image(index))
        return pictures(image, heated(self.adapter, self.processor, self.examples.image(index), HEAT_SIDE)) | {
            "name": self._name(index),
            "top": [(self.classes[n], s) for n, s in zip(self.top[index], self.scores[index].tolist(), strict=True)],
            "novelty": self._novelty(index),
            "suspect": self.labelled and bool(self.suggestions[index]),
        }


class LabelsReview(Review):
    """For several labels. The sheet lists all of an image's labels in one cell."""

    def _measure(self) -> None:
        head: Any = self.adapter.head
        images = (self.examples.image(index, jpeg_side(self.processor)) for index in range(len(self.examples)))
        with self.adapter.eval_no_grad():
            batches = scored_batches(self.adapter, self.processor, images)
            features = torch.cat([head.reduce(output.features).cpu() for output in batches])
        logits = torch.nn.functional.linear(features, head.weight.cpu(), head.bias.cpu())
        self.truth = torch.full(logits.shape, UNKNOWN, dtype=torch.int8)
        if self.labelled:
            given = self.examples.annotated()
            self.truth = torch.from_numpy(given.of_labels(self.classes))
            # A list would say that the labels which were not annotated are absent.
            self.labels = [list_cell(given.shown(n)) if (own >= 0).all() else "" for n, own in enumerate(given.values)]
            logits += self._own_influence(features)
        self.margins = logits - head.thresholds.cpu().logit()
        self.scores, self.top = logits.sigmoid().topk(min(TOP_K, len(self.classes)))
        self.novelty = torch.full((len(logits),), torch.nan)
        self.answers = [list_cell(self._names(own >= 0)) for own in self.margins]
        self.suggestions = [""] * len(logits) if self.labelled else list(self.answers)

    def _own_influence(self, features: torch.Tensor) -> torch.Tensor:
        """[images, labels]: how each logit would change had its image not been learnt."""
        state = read_state(self.adapter)
        held, _ = held_annotations(state.index, image_keys(self.examples), self.classes)
        assert state.labels is not None
        self.note = LEARNT if (held >= 0).any() else None
        fitted = Regressions(state.labels, self.adapter.backbone.width, features)
        slopes = self.adapter.head.weight.cpu().norm(dim=1) / fitted.weight.norm(dim=1)
        return ((fitted.left_out(features, held.float()) - fitted.scores(features)) * slopes).nan_to_num(0.0) * (
            held >= 0
        )

    def _names(self, mask: torch.Tensor) -> list[str]:
        return [self.classes[column] for column in mask.nonzero().flatten().tolist()]

    def _of_labels(self) -> tuple[dict[str, Any], dict[str, list[Block]]]:
        doubts = torch.where(self.truth > 0, -self.margins, self.margins) * (self.truth >= 0)
        worst, columns = doubts.max(dim=1)
        errors = [index for index in worst.argsort(descending=True, stable=True).tolist() if worst[index] > 0]
        blocks = defaultdict(list)
        for index in errors:
            self.suggestions[index] = self.answers[index]
            verdict = "labelled, and not seen" if self.truth[index, columns[index]] else "seen, and not labelled"
            blocks[f"{self.classes[columns[index]]}: {verdict}"].append(index)
        largest = sorted(blocks.items(), key=lambda item: -len(item[1]))
        return {"errors": list(map(self._record, errors))}, {"errors": [Block(*pair) for pair in largest]}

    def _of_novelty(self) -> tuple[dict[str, Any], dict[str, list[Block]]]:
        closeness = self.margins.abs().amin(dim=1)
        uncertain = [index for index in closeness.argsort(stable=True).tolist() if closeness[index] < CLOSE_CALL]
        return {"uncertain": list(map(self._record, uncertain))}, {"uncertain": _untitled(uncertain)}

    def _card(self, index: int) -> dict[str, Any]:
        """Pressing a label adds it to those of the image, or takes it away."""
        card = super()._card(index)
        shown = set(self.examples.annotations.shown(self.examples.rows[index]) if self.examples.annotations else ())
        return card | {"toggled": {name: list_cell(sorted(shown ^ {name})) for name, _ in card["top"]}}


def _untitled(rows: list[int]) -> list[Block]:
    return [Block("", rows)] if rows else []
