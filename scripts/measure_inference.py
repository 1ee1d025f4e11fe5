"""Each adapter's forward pass against its bare backbone's, in counted operations and in time. It prints JSON."""

import argparse
import json
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from speed.timing import compare, in_turn
from torch.utils.flop_counter import FlopCounterMode

from nhlora_hf import Classifier
from nhlora_hf.backbones.loading import load_backbone
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.tuner.adapter import Adapter

BATCH, PAIRS = 4, 15


def _product(_: object, left: torch.Size, right: torch.Size, *args: object, **kwargs: object) -> int:
    return 2 * prod(left) * right[-1]


def _attention(queries: torch.Size, keys: torch.Size, *args: object, **kwargs: object) -> int:
    return 4 * prod(queries) * keys[-2]


def operations(model: Any, pixels: torch.Tensor) -> int:
    """Of one forward pass. torch's counter overlooks products that add in place, and attention on a CPU."""
    aten = torch.ops.aten
    more = {
        aten.addmm_: _product,
        aten.baddbmm_: _product,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=more) as counter:
        model(pixel_values=pixels)
    return counter.get_total_flops()


@torch.no_grad()
def compare_inference(classifier: Classifier, reference: Any) -> dict[str, Any]:
    models = {"ours": classifier.model, "reference": reference}
    pixels = preprocess(classifier.processor, Image.effect_noise((64, 64), 60)).repeat(BATCH, 1, 1, 1)
    ours, theirs = (operations(model, pixels) for model in models.values())
    times = in_turn({name: partial(model, pixel_values=pixels) for name, model in models.items()}, PAIRS)
    return {"operations": round(ours / theirs, 4), "time": compare(times["ours"], times["reference"])}


def against_backbone(folder: Path) -> dict[str, Any]:
    classifier = Classifier.load(folder)
    return compare_inference(classifier, load_backbone(str(Adapter(classifier.model).config.base_model_name_or_path)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+", type=Path)
    print(json.dumps({folder.name: against_backbone(folder) for folder in parser.parse_args().adapters}, indent=1))


if __name__ == "__main__":
    main()
