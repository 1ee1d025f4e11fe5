"""The commands, the other methods and PEFT's own calls, on checkpoints of the families that differ most from ViT."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from peft import PeftModel
from torch.testing import assert_close

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.loading import load_backbone, whole_image_processor
from tests.backbones.test_families import model_of
from tests.support import tiny

ROUNDS = [["red 0", "blue 0"], ["green 0", "grey 0"]]
TEXT = {"hidden_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 8}
VISION = tiny.SHAPE | {"intermediate_size": 64}
PROCESSORS = {
    "deit": "DeiTImageProcessor",
    "registers": "BitImageProcessor",
    "dinov3": "DINOv3ViTImageProcessorFast",
    "siglip": "SiglipImageProcessor",
}


def siglip(kind=transformers.SiglipModel, **vision):
    torch.manual_seed(0)
    return kind(transformers.SiglipConfig(text_config=TEXT, vision_config=VISION | vision)).eval()


def checkpoint(family, folder, model=None):
    """As on the Hub: SigLIP comes with its text tower, and each family names its own processor."""
    (model or (siglip() if family == "siglip" else model_of(family))).save_pretrained(folder)
    side = model.config.vision_config.image_size if model else tiny.SIZE
    size = {"height": side, "width": side}
    stored = {"image_processor_type": PROCESSORS[family], "size": size, "image_std": [0.4, 0.5, 0.6]}
    crop = {"crop_size": size} if family in ("deit", "registers") else {}
    (folder / "preprocessor_config.json").write_text(json.dumps(stored | crop))
    return folder


@pytest.mark.parametrize("family", PROCESSORS)
def test_two_rounds_are_learnt_scored_edited_and_exported(family, cli, tmp_path):
    def succeed(*words):
        outcome = cli(*words)
        assert outcome.status == 0, outcome.err
        return outcome.out

    start = ["--base_model", checkpoint(family, tmp_path / "base"), "--image_size", 20]
    for number, classes in enumerate(ROUNDS):
        photos = tiny.write_folder(tmp_path / f"photos{number}", classes, 8)
        succeed("learn", photos, *start, "--output_dir", tmp_path / f"v{number}", "--max_steps", 2)
        start = ["--adapter", tmp_path / f"v{number}"]
    checks = tiny.write_folder(tmp_path / "checks", ROUNDS[0] + ROUNDS[1], 4, "test")
    assert json.loads(succeed("evaluate", tmp_path / "v1", checks, "--json"))["accuracy"] > 0.8
    assert json.loads(succeed("predict", tmp_path / "v1", checks / "red 0/0.png", "--json"))["label"] == "red 0"
    succeed("edit", tmp_path / "v1", "--rename", "red 0", "crimson", "--output_dir", tmp_path / "v2")
    assert "crimson" in succeed("inspect", tmp_path / "v2")
    succeed("export", tmp_path / "v2", "--output_dir", tmp_path / "served")

    loaded, pixels = Classifier.load(tmp_path / "v2"), torch.randn(3, 3, 20, 20)
    assert list(loaded.processor.image_std) == [0.4, 0.5, 0.6]
    with torch.no_grad():
        expected = loaded.model(pixel_values=pixels).logits
        stock = loaded.model(pixel_values=pixels, output_hidden_states=True).logits
    assert_close(stock, expected, atol=2e-3, rtol=1e-3)
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    np.testing.assert_allclose(session.run(["logits"], {"pixel_values": pixels.numpy()})[0], expected, atol=2e-3)


@pytest.mark.parametrize("family", ["dinov3", "siglip"])
@pytest.mark.parametrize(
    "name", ["nhlora_paper", "lump+nhlora", "pnn", "l2p", "coda_prompt", "cl_lora", "ranpac", "lora"]
)
def test_a_method_learns_and_loads(family, name, tmp_path):
    base = load_backbone(str(checkpoint(family, tmp_path / "base")))
    model = tiny.method(name, base, **{} if name == "nhlora_paper" else {"head": "both"})
    tasks = [tiny.task(classes, 6, 3, noise=5) for classes in ROUNDS]
    results = tiny.trainer(model, tmp_path / "run", num_train_epochs=1).train_stream(tasks)
    assert results.get("calibrated_head", results)["final_accuracy"] >= 0.75
    assert torch.equal(tiny.logits(Classifier.load(tmp_path / "run").model), tiny.logits(model))


@pytest.mark.parametrize("family", ["dinov3", "siglip"])
@pytest.mark.parametrize("name", ["pnn", "cl_lora", "ranpac", "lora"])
def test_an_untrained_adapter_gives_the_backbones_own_features(family, name):
    expected = model_of(family)(tiny.pixels()).pooler_output
    method = tiny.method(name, model_of(family))
    method.admit(["a", "b"])
    assert_close(method.token(method.unpack(method.prefix(tiny.pixels()))), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["deit", "registers", "siglip"])
def test_an_adapter_of_the_classification_model_loads_on_the_bare_one(family, tmp_path):
    base = str(checkpoint(family, tmp_path / "base"))
    model = tiny.adapted(transformers.AutoModelForImageClassification.from_pretrained(base))
    tiny.trainer(model, tmp_path / "run", num_train_epochs=1).train_task(tiny.task(ROUNDS[0], 6, 2))
    loaded = PeftModel.from_pretrained(load_backbone(base), tmp_path / "run/task-001")
    assert_close(tiny.logits(loaded), tiny.logits(model))


def test_a_whole_siglip_checkpoint_gives_its_image_features_at_whole_patches(tmp_path):
    whole, pixels = siglip(image_size=18), torch.randn(2, 3, 18, 18)
    model = load_backbone(str(checkpoint("siglip", tmp_path, whole)))
    assert whole_image_processor(model, None).size["height"] == 16
    backbone, expected = backbone_of(model), whole.get_image_features(pixels).pooler_output
    assert_close(backbone.class_token(backbone.embed(pixels[..., :16, :16]), 0), expected)


def test_what_siglip_cannot_do_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(NHLoraError, match="load it as a SiglipVisionModel"):
        tiny.adapted(siglip())
    with pytest.raises(NHLoraError, match="no pooling head"):
        tiny.adapted(tiny.backbone(transformers.SiglipVisionModel, vision_use_head=False))
    transformers.Siglip2Config().save_pretrained(tmp_path)
    with pytest.raises(NHLoraError, match=r"NaFlex.*fixed resolution"):
        load_backbone(str(tmp_path))
