"""A base model loads with every weight from its checkpoint, at the commit that was pinned, or is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.backbones.loading import load_backbone
from tests.support import tiny

TIMM = Path(__file__).with_name("timm_vit")
WEIGHTS, BASE = "model.safetensors", "maker/vit"


@pytest.fixture(params=["transformers", "timm"])
def copy(request, base, tmp_path):
    return Path(shutil.copytree(TIMM if request.param == "timm" else base, tmp_path / "copy"))


def rewrite(folder, change):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(weights), folder / WEIGHTS, {"format": "pt"})


def weights_of(name):
    return {key: tensor.clone() for key, tensor in load_backbone(str(name)).state_dict().items()}


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def one_task(base, folder, method="nhlora"):
    model = tiny.method(method, load_backbone(str(base)))
    results = tiny.trainer(model, folder, num_train_epochs=1).train_task(tiny.task(["red 0", "blue 0"], 8, 2))
    return model, results


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_weights_saved_from_a_compiled_or_distributed_model_load(copy, prefix):
    expected = weights_of(copy)
    rewrite(copy, lambda weights: {prefix + key: tensor for key, tensor in weights.items()})
    assert not tiny.differing(weights_of(copy), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {f"student.{key}": tensor for key, tensor in weights.items()}, "lacks"),
        (lambda weights: {key: tensor for key, tensor in weights.items() if ".1." not in key}, "lacks"),
        (lambda weights: {key: tensor for key, tensor in weights.items() if "cls_token" not in key}, "lacks 1 of"),
        (lambda weights: {key: t[..., :2].clone() if "cls_token" in key else t for key, t in weights.items()}, "shape"),
    ],
    ids=["unknown prefix", "no second block", "no class token", "misshapen"],
)
def test_a_backbone_that_would_be_partly_random_is_refused(copy, change, message):
    rewrite(copy, change)
    with pytest.raises(NHLoraError, match=message):
        load_backbone(str(copy))


def test_a_sharded_checkpoint_loads(base, tmp_path):
    tiny.backbone().save_pretrained(tmp_path, max_shard_size=40_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert not tiny.differing(weights_of(tmp_path), weights_of(base))


def test_pickled_weights_are_named_as_the_cause(copy):
    torch.save(load_file(copy / WEIGHTS), copy / "pytorch_model.bin")
    (copy / WEIGHTS).unlink()
    with pytest.raises(NHLoraError, match=r"\.bin weights are not read.*save_pretrained"):
        load_backbone(str(copy))


@pytest.mark.parametrize("key", ["reg_token", "dist_token", "embeddings.register_tokens"])
def test_special_tokens_that_the_model_has_no_place_for_are_refused(copy, key):
    rewrite(copy, lambda weights: weights | {key: torch.zeros(1, 1, 8)})
    with pytest.raises(NHLoraError, match="register or distillation tokens"):
        load_backbone(str(copy))


@pytest.mark.parametrize("method", ["nhlora", "simplecil"])
def test_a_local_base_is_found_without_its_path_and_a_moved_one_is_asked_for(hub, base, cli, tmp_path, method):
    own = Path(shutil.copytree(base, tmp_path / f"alice/models/{method}-vit"))
    run = tmp_path / "work/run"
    expected = tiny.logits(one_task(own, run, method)[0])
    telling = [path.name for path in run.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]
    assert telling == ["adapter_config.json"] * (method == "nhlora")  # for `pipeline`
    if method == "nhlora":
        assert "--base_model" in cli("push", run, "user/signs").err
        for name, content in hub.repos["user/signs"].files("main").items():
            assert b"alice" not in content
            (run / "task-001" / name).write_bytes(content)
    assert torch.equal(tiny.logits(Classifier.load(run).model), expected)

    moved = own.rename(tmp_path / "alice/elsewhere")
    status, _, err = cli("predict", run, tiny.write_folder(tmp_path / "photos", ["red 0"], 1))
    assert status == 1 and "--base_model" in err and err.count("\n") == 1
    assert torch.equal(tiny.logits(Classifier.load(run, base_model=str(moved)).model), expected)
    moved.rename(tmp_path / "work" / own.name)  # as when both are copied to another machine
    assert torch.equal(tiny.logits(Classifier.load(run).model), expected)


def test_learn_says_that_it_stores_a_path_and_a_base_that_left_it_is_asked_for(base, cli, tmp_path):
    own = Path(shutil.copytree(base, tmp_path / "vit"))
    photos = tiny.write_folder(tmp_path / "photos", ["red 0", "blue 0"], 2)
    assert "whole path" in cli("learn", photos, "--base_model", own, "--output_dir", tmp_path / "v1").out
    own.rename(tmp_path / "moved")
    status, _, err = cli("predict", tmp_path / "v1", photos)
    assert status == 1 and str(own) in err and "--base_model" in err


@pytest.mark.parametrize("method", ["nhlora", "simplecil"])
def test_a_hub_base_is_pinned_to_its_commit(hub, base, tmp_path, monkeypatch, method):
    commit = hub.upload(BASE, files_of(base))
    model, results = one_task(BASE, tmp_path / "run", method)
    assert results["config"]["base_revision"] == commit

    tiny.backbone(seed=1).save_pretrained(tmp_path / "retrained")
    hub.upload(BASE, files_of(tmp_path / "retrained"))
    shutil.rmtree(hub.cache)
    assert torch.equal(tiny.logits(Classifier.load(tmp_path / "run").model), tiny.logits(model))
    assert tiny.differing(weights_of(BASE), weights_of(base))
    assert not tiny.differing(weights_of(f"{BASE}@{commit}"), weights_of(base))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(tiny.logits(Classifier.load(tmp_path / "run").model), tiny.logits(model))


def test_a_run_that_recorded_no_commit_resumes_and_a_mirror_of_the_base_serves(hub, base, tmp_path):
    hub.upload(BASE, files_of(base))
    model, results = one_task(BASE, tmp_path)
    hub.upload("mirror/vit", files_of(base) | {"README.md": b"A mirror"})
    assert torch.equal(tiny.logits(Classifier.load(tmp_path, base_model="mirror/vit").model), tiny.logits(model))

    results["config"]["base_revision"] = None
    (tmp_path / "results.json").write_text(json.dumps(results))
    trainer = tiny.trainer(tiny.adapted(load_backbone(BASE)), tmp_path, num_train_epochs=1, resume=True)
    assert len(trainer.train_task(tiny.task(["green 0"], 4, 2))["tasks"]) == 2
