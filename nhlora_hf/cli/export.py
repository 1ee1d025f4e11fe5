"""`nhlora export`: one ONNX model with its handler."""

import argparse
from pathlib import Path

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli.output import percent, say
from nhlora_hf.data.sources import list_images
from nhlora_hf.errors import require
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
