"""Time NH-LoRA against the bare backbone and against LoRA. docs/performance.md explains each row."""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
from speed import inference, scale, training
from speed.setting import Setting

GROUPS = {
    group.__name__: group
    for group in (
        inference.inference,
        training.steps,
        training.stream,
        training.boundary,
        training.memory,
        inference.onnx,
        inference.loader,
        scale.many_images,
        scale.many_tasks,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="uoft-cs/cifar100")
    parser.add_argument("--label_column", default="fine_label")
    parser.add_argument("--rows", nargs="+", choices=GROUPS, help="by default all; onnx only with --adapter")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("speed.json"), help="rows that were not run are kept")
    parser.add_argument("--adapter", help="the one to export for the onnx rows")
    structure = Path(__file__).parents[1] / "results/plankton-nhlora.json"
    parser.add_argument("--structure", default=str(structure), help="a results.json, whose last slots are timed")
    parser.add_argument("--large_model", default="google/vit-base-patch16-224-in21k")
    parser.add_argument("--small_model", default="facebook/dinov2-small")
    parser.add_argument("--small_image_size", type=int, default=84)
    parser.add_argument("--step_batch", type=int, default=16, help="for steps and memory: a multiple of 4, from 16")
    options = vars(parser.parse_args())
    output = options.pop("output")
    names = options.pop("rows") or [name for name in GROUPS if name != "onnx" or options["adapter"]]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    device = torch.cuda.get_device_name() if options["device"] == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    results = json.loads(output.read_bytes()) if output.exists() else {}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            rows = GROUPS[name](Setting(**options, scratch=scratch))
        for key, row in rows.items():
            print(key, json.dumps(row))
        results.setdefault(device, {}).update(rows)
        output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
