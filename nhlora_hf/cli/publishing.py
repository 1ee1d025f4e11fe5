"""`nhlora export` and `nhlora push`."""

import argparse
from pathlib import Path

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli.output import percent, say
from nhlora_hf.data.sources import list_images
from nhlora_hf.errors import require
from nhlora_hf.storage import publish
from nhlora_hf.storage.delivery import require_writable


def export(options: argparse.Namespace) -> None:
    require_writable(Path(options.output_dir))
    images = list_images(options.check_on or [])
    require(images or not options.check_on, "no images in --check_on")
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    report = classifier.export(
        options.output_dir,
        reject_rate=options.reject_rate,
        precision=options.precision,
        check_on=(source for _, source in images) if images else None,
        force=options.force,
    )
    if images:
        same = f"{round(report['agreement'] * report['images'])} of {report['images']} labels as in float32"
        change = f"no probability moved by more than {percent(report['largest_change'])} points"
        say(f"agreement: {percent(report['agreement'])}% ({same}); {change}")
    say(f"exported {len(classifier.classes)} classes to {options.output_dir} ({report['bytes'] / 1e6:.1f} MB)")


def push(options: argparse.Namespace) -> None:
    tags = publish.push(
        options.source,
        options.repo,
        private=not options.public,
        license=options.license,
        learnable=options.learnable,
        force=options.force,
    )
    if publish.is_export(Path(options.source)):
        say(f"published the export to {options.repo}")
    elif tags:
        say(f"published {', '.join(tags)} to {options.repo}")
    else:
        say(f"{options.repo} already has every task")
    if tags and options.public and not options.learnable:
        say("the continual state was left out, so the public copy can only predict; keep your folder to learn on")
