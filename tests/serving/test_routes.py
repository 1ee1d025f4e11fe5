"""The runtimes give torch's answers, and the cache of compiled models never gives a wrong one."""

import json
import shutil
import sys

import numpy as np
import pytest
from huggingface_hub import constants

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier import routes
from tests.support import processes, tiny

IMAGES = [image for name in ("red 0", "blue 1", "red 5", "green 0") for image in tiny.images(name, 2, "probe")]
WITHOUT_TORCH = """
import sys
from nhlora_hf.cli.main import main
assert main(sys.argv[1:]) == 0
loaded = {"torch", "peft", "transformers", "openvino_telemetry"} & set(sys.modules)
assert not loaded, loaded
"""


def scores(classifier, images=IMAGES):
    answers = classifier.predict(images, top_k=99)
    return np.array([[*(dict(own.top)[name] for name in classifier.classes), own.novelty] for own in answers])


@pytest.fixture(scope="module")
def warm(run, tmp_path_factory):
    """A cache that holds the run's last adapter, compiled for OpenVINO."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(folder))
        assert Classifier.load(run / "task-003", backend="openvino").backend == "openvino"
    return folder


@pytest.fixture
def cache(warm, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(shutil.copytree(warm, tmp_path / "cache")))
    return tmp_path / "cache"


@pytest.fixture
def compiling(monkeypatch):
    """Turns a cache miss into an error, which is quicker than compiling."""

    def refuse(*_):
        raise LookupError

    monkeypatch.setattr(routes, "_compile", refuse)
    return pytest.raises(LookupError)


def test_openvino_gives_torchs_scores_whatever_the_batch(run, cache, compiling):
    classifier = Classifier.load(run / "task-003", backend="openvino")
    together = scores(classifier)
    np.testing.assert_allclose(together, scores(Classifier.load(run / "task-003", backend="torch")), atol=1e-3)
    np.testing.assert_array_equal(together, np.concatenate([scores(classifier, [image]) for image in IMAGES]))
    assert (classifier.backend, classifier.precision) == ("openvino", "float32")  # it is under 192 wide


def test_onnxruntime_answers_although_the_cache_cannot_be_written(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file/cache"))
    classifier = Classifier.load(run / "task-003", backend="onnxruntime")
    np.testing.assert_allclose(
        scores(classifier), scores(Classifier.load(run / "task-003", backend="torch")), atol=1e-3
    )
    assert classifier.backend == "onnxruntime"


def test_a_warm_cache_needs_no_torch_and_loads_no_telemetry(run, cache, cli, tmp_path):
    words = ["predict", run / "task-003", *tiny.save_all(tmp_path / "photos", IMAGES), "--json", "--backend"]
    printed = processes.succeed(sys.executable, "-c", WITHOUT_TORCH, *words, "openvino", HF_ASSETS_CACHE=str(cache))
    exact = cli(*words, "torch")
    assert "backend: torch in float32" in cli(*words, "auto").err
    for ours, theirs in zip(*(map(json.loads, text.splitlines()) for text in (printed, exact.out)), strict=True):
        assert ours["label"] == theirs["label"] and ours["score"] == pytest.approx(theirs["score"], abs=1e-3)


@pytest.mark.parametrize("place", [0, 40, -1000, "cut"])
def test_a_damaged_entry_counts_as_missing(run, cache, compiling, place):
    (entry,) = cache.rglob("*.model")
    content = bytearray(entry.read_bytes())
    if place == "cut":
        del content[len(content) // 2 :]
    else:
        content[place] ^= 1
    entry.write_bytes(content)
    with compiling:
        Classifier.load(run / "task-003", backend="openvino").predict(IMAGES)


def test_the_key_is_the_content_and_not_the_path(run, adapter_copy, cache, compiling):
    assert Classifier.load(adapter_copy, backend="openvino").backend == "openvino"
    shutil.copytree(run / "task-002", adapter_copy, dirs_exist_ok=True)
    with compiling:
        Classifier.load(adapter_copy, backend="openvino").predict(IMAGES)


def test_another_runtime_version_misses(run, cache, compiling, monkeypatch):
    monkeypatch.setattr("nhlora_hf.serving.cache.version", lambda library: "0.1")
    with compiling:
        Classifier.load(run / "task-003", backend="openvino").predict(IMAGES)


def test_a_classifier_that_has_changed_leaves_its_compiled_model(run, cache, compiling):
    classifier = Classifier.load(run / "task-003", backend="openvino")
    classifier.predict(IMAGES)
    classifier.edit(retire=["red 0"])
    with compiling:
        classifier.predict(IMAGES)


def test_auto_lets_a_small_job_answer_at_once_and_a_large_one_wait(run, cache, compiling, monkeypatch):
    started = []
    monkeypatch.setattr(routes, "is_wide", lambda width: True)
    monkeypatch.setattr(routes.subprocess, "Popen", lambda words, **_: started.append(words))
    classifier = Classifier.load(run / "task-003")
    classifier.predict(IMAGES)
    assert classifier.backend == "torch" and len(started) == 1
    with compiling:
        Classifier.load(run / "task-003").predict(IMAGES * 20)


def test_auto_passes_over_a_runtime_whose_scores_are_off(run, cache, monkeypatch):
    monkeypatch.setattr(routes, "is_wide", lambda width: True)
    monkeypatch.setattr(routes, "TORCH_HANDICAP", 1e9)
    monkeypatch.setitem(routes.TOLERANCE, "float32", -1)
    classifier = Classifier.load(run / "task-003")
    classifier.predict(IMAGES * 20)
    assert classifier.backend == "torch"


def test_only_restricts_the_answer_and_its_scores_add_up(run):
    classifier, only = Classifier.load(run / "task-003"), ["blue 1", "red 5"]
    every = scores(classifier)[:, [classifier.classes.index(name) for name in only]]
    for answer, own in zip(classifier.predict(IMAGES, top_k=5, only=only), every, strict=True):
        assert dict(answer.top) == pytest.approx(dict(zip(only, own / own.sum(), strict=True)), abs=1e-4)
    with pytest.raises(NHLoraError, match="purple"):
        classifier.predict(IMAGES, only=["purple"])


def test_a_route_that_cannot_be_had_is_refused(run):
    with pytest.raises(NHLoraError, match="openvino"):
        Classifier.load(run / "task-003", backend="tensorrt")
    with pytest.raises(NHLoraError, match="does not run in bfloat16"):
        Classifier.load(run / "task-003", backend="onnxruntime").to("cpu", precision="bfloat16")
