"""One model behind a threaded server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import pipeline

from nhlora_hf import Classifier
from tests.support import tiny

THREADS = 8
IMAGES = [tiny.images(name, 1, "probe")[0] for classes in tiny.STREAM for name in classes]


def scorer(kind, run):
    """The model, and a function from images to their scores."""
    if kind == "pipeline":
        pipe = pipeline("image-classification", str(run / "task-003"))
        return pipe.model, lambda images: [[answer["score"] for answer in own] for own in pipe(images)]
    classifier = Classifier.load(run)
    return classifier.model, lambda images: [[s for _, s in own.top] for own in classifier.predict(images, top_k=5)]


@pytest.mark.parametrize("kind", ["classifier", "pipeline"])
def test_eight_threads_inside_one_block_get_the_serial_scores(run, kind):
    model, score = scorer(kind, run)
    requests = [IMAGES[start : start + 1 + start % 3 * (kind == "classifier")] for start in range(THREADS)]
    serial = list(map(score, requests))
    # Every thread has routed before any applies its routing. Behind a lock they would never all arrive.
    barrier = threading.Barrier(THREADS, timeout=30)
    layer = next(module for name, module in model.named_modules() if name.endswith("1.attention.q_proj"))

    def meet(*_):
        barrier.wait()

    layer.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(score, requests)) == serial


@pytest.mark.parametrize("name", ["cl_lora", "l2p", "coda_prompt", "cassle+nhlora"])
def test_other_methods_answer_alike_from_threads(tmp_path, name):
    model = tiny.method(name, head="calibrated")
    tiny.trainer(model, tmp_path, num_train_epochs=1).train_stream(tiny.stream()[:2])
    classifier = Classifier(model, tiny.processor())

    def score(image):
        return classifier.predict([image])[0].score

    serial = torch.tensor(list(map(score, IMAGES)))
    with ThreadPoolExecutor(THREADS) as pool:
        assert torch.equal(torch.tensor(list(pool.map(score, IMAGES * 8))), serial.repeat(8))
