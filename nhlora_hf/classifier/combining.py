"""`combine`: read the adapters, refuse those that do not fit, find their ancestors, and say what looks doubtful."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from nhlora_hf.classifier.label_checks import MAX_PAIRS_SHOWN, near_names
from nhlora_hf.classifier.loading import load_model
from nhlora_hf.data.decoding import DECODING_KEYS, shared_decoding
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.heads.lda import HEADS
from nhlora_hf.learning.combine.classes import Ledger, join_ledgers, read_ledger
from nhlora_hf.learning.combine.combination import become_combination, combined_config, require_counted_once
from nhlora_hf.learning.combine.corrections import count_once, require_agreed_labels
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.combine.sources import Source
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.state import read_state
from nhlora_hf.locations import public_name
from nhlora_hf.review.suspects import alike_classes
from nhlora_hf.review.whitening import read_known
from nhlora_hf.storage.ancestors import find_ancestor
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.storage.folder import (
    METHOD_CONFIG_NAME,
    fetch_adapter,
    read_snapshot,
    require_current,
    require_storable,
    save_model,
    saved_processor,
)
from nhlora_hf.text import expand_home
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.state import ParentRecord

MAX_ADAPTERS = 64
MAX_IMAGES = 512
BATCH_SIZE, CACHE_GB = 32, 2.0
MISSPELT = range(5, 100)  # the lengths of names in which one letter more is taken for a slip
# What decides an image's features, and so must agree.
STRUCTURE = {
    "kind": "multi_label normal_class",
    "base model": "base_fingerprint",
    "head": "head head_pooling",
    "adapted layers": "layers_to_transform target_modules shared_rank",
    "routing": "top_k router_temperature",
}
OPTION_NAMES = {"head_pooling": "pooling or prefix_grid"}
logger = logging.getLogger(__name__)


@dataclass
class Stored:
    location: str
    snapshot: Snapshot
    processor: Any
    log: list[dict[str, Any]]

    @property
    def config(self) -> NHLoraConfig:
        return self.snapshot.config

    @property
    def fingerprint(self) -> str:
        return str(self.config.fingerprint)


def combine(
    adapters: Sequence[str | Path],
    output_dir: Path,
    parents: Sequence[str | Path],
    images: Any,
    reading: LoadOptions,
    base_model: str | None,
    force: bool,
) -> tuple[PeftModel, Any]:
    """The combination, once it is saved, and its image processor."""
    require(not isinstance(adapters, str | Path), "pass a list of the adapters to combine")
    require(2 <= len(adapters) <= MAX_ADAPTERS, f"give from 2 to {MAX_ADAPTERS} adapters, not {len(adapters)}")
    locations, hints = ([expand_home(location) for location in own] for own in (adapters, parents))
    for location in filter(lambda own: Path(own).exists(), [*locations, *hints]):
        inside = output_dir.resolve().is_relative_to(Path(location).resolve())
        require(not inside, f"{output_dir} is within {location}, which is never changed; choose another output_dir")
    require_writable(output_dir)

    # Everything that needs no backbone comes first, so that a refusal is quick.
    given, offered = list(map(_read, locations)), list(map(_read, hints))
    for other in given[1:]:
        _require_alike(given[0], other)
    inputs = sorted({own.fingerprint: own for own in given}.values(), key=lambda own: own.fingerprint)
    processor = shared_decoding({own.location: own.processor for own in inputs})
    lineage = Lineage(own.log for own in inputs)
    ledgers = [_ledger(lineage, own) for own in inputs]
    joined = join_ledgers(lineage, ledgers, [own.location for own in inputs])
    require_storable(list(dict.fromkeys(row.name for row in joined.rows)), processor)
    needed = _find_sources(lineage, inputs, offered)
    if not force:
        _require_distinct_rounds(given, lineage)
        _require_clear_names(ledgers)
    examples = None if images is None else Splits(images, reading).first(["train"]).canonical(reading.skip_unreadable)

    with _naming(locations[0]):
        model: Any = load_model(locations[0], base_model)[0].eval()
    adapter = NHLora(model)
    base = adapter.config.base_model_name_or_path
    with adapter.eval_no_grad(), torch.random.fork_rng(devices=[]):
        for own in inputs:
            _load(adapter, own)  # also those that bring only an edit, as any may be damaged
        sources = []
        for own, count in needed:
            _load(adapter, own)
            sources.append(
                Source.read(adapter, lineage.unedited(own.fingerprint), count, _ledger(lineage, own), joined)
            )
        sources.sort(key=lambda own: (not own.is_side, -float(own.state.statistics.counts.sum()), own.fingerprint))
        if adapter.config.multi_label:
            require_counted_once(sources)
        else:
            require_agreed_labels(sources, [row.name for row in joined.rows])
            count_once(
                adapter,
                sources,
                examples,
                partial(FeatureCache, adapter, processor=processor, batch_size=BATCH_SIZE, budget=0),
            )
        pairs = [(own.config, ledger) for own, ledger in zip(inputs, ledgers, strict=True)]
        config = combined_config(sources[0].snapshot.config, pairs, joined)
        config.base_model_name_or_path = base
        sample = examples.select(range(min(len(examples), MAX_IMAGES))) if examples else None
        cache = FeatureCache(adapter, sample, processor, BATCH_SIZE, CACHE_GB) if sample else None
        note = {"parents": [own.fingerprint for own in inputs], "combined": list(map(_record, inputs))}
        blind = become_combination(adapter, config, sources, lineage, cache, note)

    require(
        force or not blind,
        f"these adapters trained on the same domain, so their slots are averaged, and the stored means of "
        f"{shortlist(blind, MAX_PAIRS_SHOWN)} would be out of date. Give --images, a few hundred images of those "
        "classes without labels, or add --force and lose accuracy on them",
    )
    _warn_of_inputs(given, lineage, config)
    joined.follow(adapter.state.log[-1])
    if not config.multi_label:
        _warn_of_classes(adapter, ledgers, joined)
    save_model(adapter, processor, output_dir)
    return model, processor


@contextmanager
def _naming(location: str) -> Iterator[None]:
    """With several adapters, an error must say which."""
    try:
        yield
    except NHLoraError as error:
        if location in str(error):
            raise
        raise NHLoraError(f"{location}: {error}") from error


def _read(location: str) -> Stored:
    with _naming(location):
        folder, source = fetch_adapter(location)
        require_current(source)
        require(not (folder / METHOD_CONFIG_NAME).exists(), "`combine` needs NH-LoRA adapters; this is another method")
        snapshot = read_snapshot(folder)
        config, config.state_source = snapshot.config, source
        require(config.task_index and config.classes, "it has learnt no class")
        require(
            config.router == "centroid" and not HEADS[config.head].trains_rows,
            f"its head is {config.head!r} and its router {config.router!r}. Only a head that is fitted from class "
            "statistics, under the `centroid` router, can be combined; teach its classes to such an adapter",
        )
        state = copy.copy(source).get()  # the copy keeps the tensors, and is dropped
        if state is None:
            raise NHLoraError(f"it came without its {STATE_NAME}, which holds the class statistics; get a whole copy")
        require(
            state.log
            and (state.log[-1]["fingerprint"], state.log[-1]["task"]) == (config.fingerprint, config.task_index),
            f"its {STATE_NAME} belongs to another adapter; restore the file that was saved with this one",
        )
        return Stored(location, snapshot, saved_processor(folder), state.log)


def _load(adapter: Adapter, stored: Stored) -> None:
    with _naming(stored.location):
        adapter.load(stored.snapshot)
        adapter.config.state_source = copy.copy(stored.config.state_source)
        read_state(adapter)
        adapter.config.state_source = stored.config.state_source


def _ledger(lineage: Lineage, stored: Stored) -> Ledger:
    return read_ledger(lineage, stored.fingerprint, stored.config.row_names, stored.location)


def _require_alike(first: Stored, other: Stored, is_ancestor: bool = False) -> None:
    def facts(own: Stored) -> dict[tuple[str, str], Any]:
        found = {(part, key): getattr(own.config, key) for part, keys in STRUCTURE.items() for key in keys.split()}
        found["adapted layers", "target_modules"] = sorted(own.config.target_modules)
        fields = own.processor.to_dict().items()
        return found | {("preprocessing", key): value for key, value in fields if key not in DECODING_KEYS}

    ours, theirs = facts(first), facts(other)
    for part, key in ours | theirs:
        if is_ancestor and key == "normal_class":  # it may have been renamed since
            continue
        values = ours.get((part, key)), theirs.get((part, key))
        require(
            values[0] == values[1],
            f"{first.location} and {other.location} differ in their {part}: {OPTION_NAMES.get(key, key)} is "
            f"{values[0]!r:.80} in one and {values[1]!r:.80} in the other. Their features cannot be compared, so "
            "teach the classes of one to the other, with `nhlora learn --adapter`",
        )


def _find_sources(lineage: Lineage, inputs: list[Stored], offered: list[Stored]) -> list[tuple[Stored, int]]:
    """Each adapter that the sum needs, with its count."""
    found, places = [], [own.location for own in offered + inputs]
    at_hand = [own for own in inputs + offered if own.fingerprint in lineage.entries]
    for wanted, count in lineage.counts().items():
        tasks = {own: entry["task"] for own, entry in lineage.entries.items() if lineage.unedited(own) == wanted}
        stored = next((own for own in at_hand if own.fingerprint in tasks), None)
        if stored is None:
            location = find_ancestor(tasks, places)
            if location is None:
                heirs = shortlist([own.location for own in inputs if lineage.descends(own.fingerprint, wanted)])
                wrong = f", and {shortlist([own.location for own in offered])} is not it" if offered else ""
                raise NHLoraError(
                    f"{heirs} share an ancestor, whose classes must count once: task {tasks[wanted]}, with fingerprint "
                    f"{wanted}. It was not found{wrong}; give its folder or Hub tag with --parent"
                )
            stored = _read(location)
        _require_alike(inputs[0], stored, is_ancestor=True)
        found.append((stored, count))
    for own in offered:
        # A run or a repository stands for its last task, which may be later than the ancestor that it holds.
        related = any(entry["fingerprint"] in lineage.entries for entry in own.log)
        require(related, f"{own.location} is no ancestor of these adapters; leave out that --parent")
    return found


def _record(stored: Stored) -> ParentRecord:
    name = public_name(stored.location) if Path(stored.location).exists() else stored.location
    return ParentRecord(name=name, task=stored.config.task_index, fingerprint=stored.fingerprint)


def _warn_of_inputs(given: list[Stored], lineage: Lineage, config: NHLoraConfig) -> None:
    for place, own in enumerate(given):
        others = (other for n, other in enumerate(given) if n < place or other.fingerprint != own.fingerprint)
        if heir := next((other for other in others if lineage.descends(other.fingerprint, own.fingerprint)), None):
            logger.warning("%s adds nothing, as %s holds all that it learnt", own.location, heir.location)
    chosen = config.options()
    if differing := sorted(
        {key for own in given for key, value in own.config.options().items() if value != chosen[key]}
    ):
        taken = shortlist([f"{key}={chosen[key]}" for key in differing])
        logger.warning("the adapters' options differ, and the combination has %s", taken)


def _require_distinct_rounds(given: list[Stored], lineage: Lineage) -> None:
    """For tasks whose images are in no index."""
    lessons = defaultdict(list)
    for task, entry in lineage.entries.items():
        if entry["data_fingerprint"] and not (entry.get("unlabeled") or entry.get("replace") or entry.get("indexed")):
            lessons[(entry.get("held_back") or {}).get("round_fingerprint") or entry["data_fingerprint"]].append(task)
    for first, *later in lessons.values():
        if any(not any(_holds(lineage, own, first, again) for own in given) for again in later):
            names = shortlist(lineage.entries[first]["classes"], MAX_PAIRS_SHOWN)
            raise NHLoraError(
                f"two adapters learnt the same images of {names}, which would count twice. Use a version from before "
                "that round for one of them, or add --force"
            )


def _require_clear_names(ledgers: list[Ledger]) -> None:
    """Names that one adapter holds together are known to be different classes."""
    sides = [{row.name for row in ledger.rows} for ledger in ledgers]
    near = near_names(sorted(set().union(*sides)), ())
    pairs = [f"{a!r} and {b!r}" for a, b in near.items() if not any({a, b} <= side for side in sides)]
    require(
        not pairs,
        f"these classes of different adapters are spelt almost alike: {shortlist(pairs, MAX_PAIRS_SHOWN)}. If they are "
        "the same class, first give them one name with `nhlora edit --rename`. If they are different, add --force",
    )


def _holds(lineage: Lineage, stored: Stored, *tasks: str) -> bool:
    return all(lineage.descends(stored.fingerprint, task) for task in tasks)


def _warn_of_classes(adapter: Adapter, ledgers: list[Ledger], joined: Ledger) -> None:
    held = [{origin for row in ledger.rows for origin in row.origins} for ledger in ledgers]
    holders = torch.tensor([[not row.origins.isdisjoint(own) for own in held] for row in joined.rows])
    sides: dict[str, set[int]] = defaultdict(set)
    for row, side in holders.nonzero().tolist():
        sides[joined.rows[row].name].add(side)
    advice = "If they are one class, join them with `nhlora edit --merge`"
    doubts = {
        "these names differ by one letter": [(a, b) for a, b in _misspelt(sides) if sides[a].isdisjoint(sides[b])],
        "these classes have different names, and nearly the same statistics": alike_classes(
            read_known(adapter), holders
        ),
    }
    for doubt, pairs in doubts.items():
        if pairs:
            logger.warning("%s: %s. %s", doubt, shortlist([f"{a!r} and {b!r}" for a, b in pairs]), advice)


def _misspelt(names: Iterable[str]) -> list[tuple[str, str]]:
    """Such as yogurt and yoghurt, or a plural. A digit more is another product."""
    folded = {name.casefold(): name for name in names}
    shortened = (
        (own[:place] + own[place + 1 :], name)
        for own, name in folded.items()
        if len(own) in MISSPELT
        for place, letter in enumerate(own)
        if letter.isalpha()
    )
    return list(dict.fromkeys((folded[short], name) for short, name in shortened if short in folded))
