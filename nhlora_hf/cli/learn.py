"""`nhlora learn`: one task from the user's images."""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from accelerate import PartialState

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli.output import how_it_trained, percent, say, show_classes
from nhlora_hf.cli.parser import pairs
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, Settings
from nhlora_hf.distributed import is_launched
from nhlora_hf.errors import require, shortlist
from nhlora_hf.storage.download import for_every_host
from nhlora_hf.text import counted
from nhlora_hf.trainer.arguments import ContinualArguments


@dataclass
class LearnKeys(DryRun):
    adapter: str | None = None
    multi_label: bool = False
    normal: str | None = None
    replace: bool = False
    unlabeled: bool = False
    hold_back: bool = True
    drop_suspects: bool = False
    trust_labels: bool = False
    rehearse: str | None = None
    precision: str | None = None


def learn(options: argparse.Namespace) -> None:
    settings = Settings.read([], options.flags)
    settings.require_only(LearnKeys, ModelKeys, ColumnKeys, ContinualArguments)
    keys, model, training = LearnKeys(**settings.given(LearnKeys)), settings.given(ModelKeys), settings.training()
    require("output_dir" in training or keys.dry_run, "pass --output_dir, the folder for the new adapter")
    require(keys.adapter or not keys.unlabeled, "--unlabeled adapts the classes of an adapter; pass --adapter")
    if keys.adapter is None:
        fresh = ModelKeys(**model)
        classifier = Classifier.create(fresh.base_model, image_size=fresh.image_size, config=fresh.config())
    else:
        fixed = sorted(set(model) - {"base_model"})
        require(not fixed, f"an adapter keeps its own {shortlist(fixed)}; leave that out, or start without --adapter")
        if is_launched():
            PartialState(cpu=bool(training.get("use_cpu")))  # joins the processes, as the trainer would later
        classifier = Classifier.load(for_every_host(keys.adapter), base_model=model.get("base_model"))
    columns = settings.given(ColumnKeys)
    columns["rename"] = pairs(options.rename, "--rename")
    kind = {key: value for key, value in vars(keys).items() if key not in ("adapter", "dry_run")}
    if keys.dry_run:
        with tempfile.TemporaryDirectory() as stand_in:
            output_dir = training.pop("output_dir", stand_in)
            classifier.learn(options.data, output_dir, **kind, **columns, dry_run=True, **training)
        say("dry run: nothing was trained or written")
        return

    entry = classifier.learn(options.data, **kind, **columns, **training)
    if not entry["images"]:
        say(f"saved {training['output_dir']}, the same as {keys.adapter}: {entry['head_only']}")
        return
    if entry.get("held_back"):
        show_classes("On images held back from training, which were learnt afterwards", entry["held_back"])
    checked = (entry.get("held_back") or {}).get("classes", {})
    if precisions := entry.get("average_precisions"):
        listed = shortlist([f"{name} {percent(own)}%" for name, own in precisions.items()])
        say(f"average precision, with each image left out in turn: {listed}")
    elif unchecked := [name for name in entry["classes"] if name not in (*checked, classifier.normal_class)]:
        say(f"not checked, as no image was held back: {shortlist(unchecked)}")
    if keys.unlabeled:
        say("nothing could be checked without labels: use `evaluate --against` on a few labelled images")
    elif not classifier.multi_label and (untested := len(set(classifier.classes) - set(entry["classes"]))):
        gate = f"nhlora evaluate {training['output_dir']} CHECKS --against {keys.adapter}"
        why = "rehearsed images are no fair test" if keys.rehearse else "no image of them is kept"
        say(f"old classes were not tested ({untested}), as {why}. To test them: {gate}")
    for name, count in Counter(entry.get("parts", [])).items():
        say(f"the images of {name} have several looks, so the class gets {count} more means")
    if entry["head_only"] and entry.get("query_slot"):
        say(f"trained a query slot, and left the adapters as they were: {entry['head_only']}")
    elif entry["head_only"]:
        say(f"only the head was fitted: {entry['head_only']}")
    else:
        say(how_it_trained(entry))
    if "base_model" in model and Path(model["base_model"]).expanduser().is_dir():
        say("adapter_config.json names the base model by its whole path, which `nhlora push` leaves out")
    classes = counted(len(classifier.classes), "class", "classes")
    say(f"saved {training['output_dir']}: {classes}, {entry['new_classes']} of them new")
