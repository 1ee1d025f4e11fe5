"""Where an L2P run on cifar50 loses accuracy: class means of three tokens, on task 1's validation images."""

import argparse
import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf import Classifier, class_incremental
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.data.sources import load_splits


def readouts(classifier: Classifier, examples: Examples) -> tuple[Tensor, Tensor]:
    """[images, 3, d], and the labels."""
    model: Any = classifier.model
    cache, found = FeatureCache(model, examples, classifier.processor, 32, 0), []
    for batch in cache.batches():
        inputs = model.unpack(batch.hidden)
        prompts = model.prompts[model.choose(inputs.query)[1]].flatten(1, 2)
        tokens = model.backbone.through(torch.cat([prompts, inputs.tokens], dim=1), 0, model.depth)
        tokens, count = model.backbone.final_norm(tokens), prompts.shape[1]
        found.append(torch.stack([inputs.query, tokens[:, count], tokens[:, :count].mean(dim=1)], dim=1))
    return torch.cat(found), cache.labels


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--dataset", required=True)
    options = parser.parse_args()
    classifier, data = Classifier.load(options.run), load_splits(options.dataset)
    limits: dict[str, Any] = {"max_train_per_class": 20, "max_eval_per_class": 30}
    task = class_incremental(data, 10, label_column="fine_label", eval_split="validation", **limits)[0]
    assert task.test is not None
    (taught, labels), (tested, truth) = readouts(classifier, task.train), readouts(classifier, task.test)
    means = F.normalize(torch.einsum("ic,ikd->ckd", F.one_hot(labels).float(), taught), dim=2)
    right = torch.einsum("ikd,ckd->ikc", tested, means).argmax(dim=2) == truth[:, None]
    names = ("frozen class token", "class token beside the prompts", "mean of the prompts' outputs")
    print(json.dumps(dict(zip(names, right.float().mean(dim=0).tolist(), strict=True)), indent=1))


if __name__ == "__main__":
    main()
