"""Every method on a pretend Apple GPU, with a grid of 5 by 5 patches, which no pooling divides."""

import pytest
import torch
import torch.nn.functional as F
from transformers import ViTImageProcessorPil

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, NHLoraConfig
from nhlora_hf.devices import adaptive_average, solve_positive_definite
from tests.support import tiny
from tests.support.pretend_device import pretend_mps

SHAPE = {"image_size": 20, "hidden_size": 24}  # the history bank pools the width to 32
TRAINING = tiny.TRAINING | {"use_cpu": False, "max_steps": 2}

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="Trainer would take the real device")


def processor():
    return ViTImageProcessorPil(size={"height": 20, "width": 20})


def assert_faultless(device):
    assert device.calls > 1000
    assert sorted(device.faults) == []


@pytest.mark.parametrize("preset", ["nhlora", "nhlora_paper"])
def test_the_life_of_a_classifier(tmp_path, preset):
    tiny.backbone(**SHAPE).save_pretrained(tmp_path / "base")
    processor().save_pretrained(tmp_path / "base")
    config = NHLoraConfig.preset(
        preset, **tiny.PAPER_OPTIONS | {"max_slots": 2, "merge_usage": 0.3, "merge_stability": 0}
    )
    pictures = tiny.images("red 0", 2, "test") + tiny.images("blue 1", 2, "test")
    with pretend_mps() as device:
        classifier = Classifier.create(str(tmp_path / "base"), config=config)
        for number, domain in enumerate(["red", "blue", "green"]):
            classifier.learn(tiny.dataset(tiny.names(domain, 3), 10), tmp_path / f"v{number}", **TRAINING)
        classifier.learn(tiny.dataset(tiny.names("red", 3), 6, "new"), tmp_path / "v3", unlabeled=True, **TRAINING)
        classifier.edit(rename={"red 1": "other"}, merge={"green 0": "green 1"}, retire=["red 2"])
        classifier.save(tmp_path / "edited")
        loaded = Classifier.load(tmp_path / "edited").to("mps")
        assert classifier.model.device.type == loaded.model.device.type == "mps"
        there = loaded.predict(pictures, reject=preset == "nhlora")
        loaded.evaluate(tiny.dataset(["red 0", "blue 1"], 2, "test"))
    assert_faultless(device)
    here = Classifier.load(tmp_path / "edited").predict(pictures)
    assert [answer.score for answer in there] == pytest.approx([answer.score for answer in here], abs=1e-4)


@pytest.mark.parametrize("name", [*tiny.METHODS, "cassle+nhlora"])
def test_a_stream_with_every_other_method(tmp_path, name):
    # The calibrated head and the probes are the same for all, so one method of each family takes them.
    thorough = name in ("lora", "co2l")
    model = tiny.method(name, tiny.backbone(**SHAPE), **{"head": "both", "prefix_grid": 2} if thorough else {})
    scores = {"probes": ["knn", "linear"], "task_il": True} if thorough else {}
    stream = [tiny.task(tiny.names(domain, 2), count=8, tested=2) for domain in ("red", "blue")]
    with pretend_mps() as device:
        args = ContinualArguments(str(tmp_path), **TRAINING | scores)
        results = ContinualTrainer(model, args, processing_class=processor()).train_stream(stream)
        assert model.device.type == "mps"
    assert_faultless(device)
    assert results["status"] == "finished"


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda x: x + torch.ones(5), "mixed devices"),
        (lambda x: torch.ones(5)[x[0].long()], "mixed devices"),
        (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), "mixed devices"),
        (lambda x: x.cpu().add_(x.sum()), "mixed devices"),
        (lambda x: x.double(), "float64"),
        (lambda x: torch.ones(1, dtype=torch.float64).to(x.device), "float64"),
        (lambda x: torch.linalg.svdvals(x), "no kernel"),
        (lambda x: torch.linalg.eigh(x @ x.T), "no kernel"),
        (lambda x: F.adaptive_avg_pool2d(x[None], 2), "uneven pooling"),
        (lambda x: x.numpy(), "needs the CPU"),
        (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "needs the CPU"),
    ],
)
def test_the_pretend_device_finds_mistakes(mistake, kind):
    with pretend_mps() as device:
        there = torch.eye(5).to("mps")
        mistake(there)
    assert {fault[0] for fault in device.faults} == {kind}


@pytest.mark.parametrize(("shape", "size"), [((5, 7), 2), ((4, 4), 2), ((3, 3), 4), ((24,), 32), ((100,), 32)])
def test_pooling_on_the_device_is_torchs(shape, size):
    values = torch.randn(2, 3, *shape)
    with pretend_mps() as device:
        pooled = adaptive_average(values.to("mps"), size).cpu()
    assert not device.faults
    expected = (F.adaptive_avg_pool2d if len(shape) == 2 else F.adaptive_avg_pool1d)(values, size)
    torch.testing.assert_close(pooled, expected)


def test_a_solution_comes_back_to_the_device():
    matrix, targets = torch.tensor([[4.0, 1.0], [1.0, 3.0]]), torch.tensor([[6.0], [7.0]])
    with pretend_mps() as device:
        solution = solve_positive_definite(matrix.to("mps"), targets.to("mps"))
        assert solution.device.type == "mps"
    assert not device.faults and solution.flatten().tolist() == pytest.approx([1, 2])
