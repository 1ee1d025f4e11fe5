"""A classifier, in the form in which the server takes an exported folder's `EndpointHandler`."""

import numpy as np
import torch

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.classifier.predicting import Scorer
from nhlora_hf.data.preprocessing import jpeg_side, preprocess
from nhlora_hf.handler import Scored, decode, require_not_thin


class ServedClassifier:
    def __init__(self, classifier: Classifier) -> None:
        self.classes, self._processor = classifier.classes, classifier.processor
        self._scorer, self._side = Scorer(classifier.model), jpeg_side(classifier.processor)

    def pixels(self, image: bytes, max_pixels: int) -> np.ndarray:
        decoded = decode(image, self._side, max_pixels)
        require_not_thin(self._processor.size.get("shortest_edge"), decoded, max_pixels)
        return preprocess(self._processor, decoded).numpy()

    def score(self, pixels: np.ndarray) -> list[Scored]:
        logits, rejected, novelties = self._scorer.outputs(torch.from_numpy(pixels))
        return list(map(Scored, logits.numpy(force=True), rejected.tolist(), novelties.tolist()))
