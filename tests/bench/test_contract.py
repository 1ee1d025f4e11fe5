"""What every method must do, NH-LoRA included."""

import gc
import json
import weakref

import pytest
import torch
from transformers import TrainerCallback, ViTModel

from nhlora_hf import Classifier, Method, NHLoraError, get_method
from nhlora_hf.bench.method import METHODS
from nhlora_hf.learning.boundaries import method_of
from tests.support import tiny
from tests.support.processes import stored_tensors

NAMES = ["nhlora", "nhlora_paper", *tiny.METHODS, "co2l+nhlora", "lump+nhlora", "cassle+nhlora"]
NAMES += ["cassle:moco", "cassle:swav"]
TRAINING = {"learning_rate": 0.01, "num_train_epochs": 3}


def make(name, base, **options):
    """`name:loss` takes another base loss."""
    name, _, loss = name.partition(":")
    options |= {"base_loss": loss} if loss else {}
    options = {"head": "both"} | options if name.partition("+")[0] in tiny.METHODS else {}
    return tiny.method(name, ViTModel.from_pretrained(base, add_pooling_layer=False), **options)


def stream():
    """Classes that even a tiny random backbone tells apart."""
    return [tiny.task(classes, noise=5) for classes in (["red 0", "blue 0"], ["green 0", "grey 0"])]


@pytest.fixture(scope="module", params=NAMES)
def trained(request, base, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("contract")
    model = make(name, base)
    return name, model, folder, tiny.trainer(model, folder, **TRAINING).train_stream(stream())


def test_every_shipped_method_is_under_contract():
    assert {name for name, kind in METHODS.items() if kind.__module__.startswith("nhlora_hf")} == set(tiny.METHODS)


def test_it_learns_and_leaves_the_backbone_alone(trained, base):
    name, model, _, results = trained
    assert results["accuracy_matrix"][0][0] >= 0.9 and results["final_accuracy"] >= 0.5
    assert results.get("calibrated_head", results)["final_accuracy"] >= 0.5
    assert len(results["tasks"]) == (1 if name in ("joint", "retrain") else 2)
    held = {weight.detach().numpy().tobytes() for weight in model.parameters()}
    frozen = ViTModel.from_pretrained(base, add_pooling_layer=False).parameters()
    assert all(weight.detach().numpy().tobytes() in held for weight in frozen)


def test_it_loads_and_predicts_what_the_run_reported(trained, cli, tmp_path):
    _, model, folder, results = trained
    torch.manual_seed(1)
    loaded = Classifier.load(folder)
    assert torch.equal(tiny.logits(loaded.model), tiny.logits(model))
    reported = results["calibrated_head"] if results["tasks"][-1]["scored_by"] == "knn" else results
    assert loaded.evaluate(tiny.dataset(loaded.classes, 5, "test", 5))["accuracy"] == reported["final_accuracy"]
    tiny.images("red 0", 1)[0].save(tmp_path / "a.png")
    printed = json.loads(cli("predict", folder, tmp_path / "a.png", "--json").out)
    assert printed["label"] == loaded.predict([tmp_path / "a.png"])[0].label
    assert {path.suffix for path in folder.glob("task-*/*")} <= {".json", ".safetensors", ".md"}


def test_logits_do_not_depend_on_the_batch(trained):
    model, pixels = trained[1].eval(), tiny.pixels()
    with torch.no_grad():
        alone = torch.cat([model(pixel_values=image[None]).logits for image in pixels])
        mixed = model(pixel_values=pixels.flip(0), labels=torch.arange(8) % 4).logits.flip(0)
    torch.testing.assert_close(mixed, alone, atol=2e-4, rtol=1e-4)


class Crash(TrainerCallback):
    """In the last epoch of the last task that trains."""

    def __init__(self, epochs):
        self.epochs = epochs

    def on_epoch_begin(self, *args, **kwargs):
        self.epochs -= 1
        if not self.epochs:
            raise KeyboardInterrupt


def test_it_resumes_to_the_same_result(trained, base, tmp_path):
    name, _, folder, results = trained
    model = make(name, base)
    crash = Crash(3 if name in ("joint", "retrain", "ranpac") else 6)
    trainer = tiny.trainer(model, tmp_path, [crash], **TRAINING)
    if name in ("simplecil", "linear_probe"):  # it takes no step, so it can only stop between tasks
        trainer.train_task(stream()[0])
    else:
        with pytest.raises(KeyboardInterrupt):
            trainer.train_stream(stream())
        assert list(tmp_path.glob("checkpoints/*/checkpoint-*"))
        assert len(method_of(model).classes) == (0 if name in ("joint", "retrain", "ranpac") else 2)
    torch.manual_seed(5)
    resumed = tiny.trainer(make(name, base), tmp_path, resume=True, **TRAINING).train_stream(stream())
    assert not tiny.differing(stored_tensors(tmp_path), stored_tensors(folder))
    assert resumed["accuracy_matrix"] == results["accuracy_matrix"]


@pytest.mark.parametrize("name", [*(name for name in tiny.BASELINES if name != "retrain"), "derpp"])
def test_the_calibrated_head_alone_scores_as_it_does_beside_the_own(name, base, tmp_path):
    def final(head, **arguments):
        model = make(name, base, head=head)
        return tiny.trainer(model, tmp_path / head, num_train_epochs=1, **arguments).train_stream(tasks)

    tasks = [tiny.task(classes, 6, tested=15, noise=60) for classes in tiny.STREAM[:2]]  # so that heads do not tie
    both, alone = final("both", eval_every_tasks=5), final("calibrated", prefix_cache_gb=0)
    assert both["calibrated_head"]["accuracy_matrix"][-1] == alone["accuracy_matrix"][-1] != both["accuracy_matrix"][-1]
    assert both["tasks"][-1]["calibrated_head"]["efficiency"].items() <= alone["tasks"][-1]["efficiency"].items()


@pytest.mark.parametrize("name", [*tiny.BASELINES, "ssl_finetune", "si", "pnn", "cassle+nhlora", "cassle:moco"])
def test_nothing_of_single_images_outlives_a_stream(name, base, tmp_path):
    trainer = tiny.trainer(make(name, base), tmp_path, num_train_epochs=1)
    tasks = [tiny.task(tiny.names(tint, 1) + tiny.names("grey", 1), 19, tested=0) for tint in ("red", "blue")]
    sources = [weakref.ref(task.train.sources) for task in tasks]
    trainer.train_stream(tasks)
    del tasks
    gc.collect()
    assert [source() for source in sources] == [None, None]
    assert not [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape[:1] in [(38,), (76,)]]
    assert Classifier.load(tmp_path).classes == ["grey 0", "red 0", "blue 0"]  # a class that returns has one row


def test_simplecil_with_our_head_is_nhlora_untrained(tmp_path):
    grid = {"prefix_grid": 2}  # by default, NH-LoRA also reads patches of the adapted blocks
    models = {"a": tiny.method("simplecil", head="calibrated", **grid), "b": tiny.adapted(train_tasks="none", **grid)}
    for name, model in models.items():
        tiny.trainer(model, tmp_path / name).train_stream(tiny.stream())
    ours, theirs = (torch.nn.functional.normalize(tiny.logits(model)) for model in models.values())
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_a_method_that_trains_nothing_starts_its_head_from_class_means(tmp_path):
    class Linear(Method):
        cosine = False

    assert tiny.trainer(Method(tiny.backbone()), tmp_path / "a").train_stream(stream())["final_accuracy"] == 1
    with pytest.raises(NHLoraError, match="a linear head learns only by steps"):
        tiny.trainer(Linear(tiny.backbone()), tmp_path / "b").train_stream(stream())


def test_what_a_baseline_cannot_do_is_refused(base, tmp_path, cli):
    with pytest.raises(NHLoraError, match="push_to_hub works only with NH-LoRA"):
        tiny.trainer(make("lora", base), tmp_path / "a", push_to_hub=True)
    with pytest.raises(NHLoraError, match="did you mean 'pool_size'"):
        get_method("l2p")(tiny.backbone(), pool_sise=3)
    run = tmp_path / "run"
    tiny.trainer(make("simplecil", base), run).train_stream(stream())
    assert "`inspect` needs an NH-LoRA adapter" in cli("inspect", run).err
    assert "not NH-LoRA" in cli("push", run, "user/repo").err
    assert "use `nhlora train`" in cli("learn", run, "--output_dir", tmp_path / "b", "--method", "l2p").err
    tiny.backbone(seed=1).save_pretrained(tmp_path / "other")
    with pytest.raises(NHLoraError, match="wrong base model"):
        Classifier.load(run, base_model=tmp_path / "other")
    (run / "task-001/method_model.safetensors").replace(run / "task-002/method_model.safetensors")
    with pytest.raises(NHLoraError, match="damaged at"):
        Classifier.load(run)
