"""The check that ends `learn`: a few images stay out of training, are scored, and then join the head."""

from typing import Any

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.evaluation.class_report import class_report
from nhlora_hf.methods.nhlora.sensing import encode_sample
from nhlora_hf.methods.nhlora.task import absorb
from nhlora_hf.trainer.callback import ContinualCallback
from nhlora_hf.tuner.adapter import Adapter

FRACTION = 0.2
MAX_PER_CLASS = 10


class HeldBackCheck(ContinualCallback):
    def __init__(self, held: Examples, round_fingerprint: str) -> None:
        """The log's own fingerprint leaves `held` out, so that of the whole round is recorded with the scores."""
        self.held, self.round_fingerprint = held, round_fingerprint

    def on_task_end(self, args: Any, state: Any, control: Any, *, model: Any, task: Any, **kwargs: Any) -> None:
        adapter, batch_size = Adapter(model), args.per_device_eval_batch_size
        with adapter.measuring():
            cache = FeatureCache(adapter, self.held, kwargs["processing_class"], batch_size, args.prefix_cache_gb)
            sample = encode_sample(adapter, cache, cache.balanced_sample(len(cache)))
            labels = [cache.classes[label] for label in sample.labels.tolist()]
            predicted = [adapter.config.classes[row] for row in adapter.head(sample.features).argmax(dim=1).tolist()]
            report = class_report(labels, predicted) | {"round_fingerprint": self.round_fingerprint}
            absorb(adapter, cache, {"held_back": report})
