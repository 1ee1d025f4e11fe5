"""timm and CLIP checkpoints. timm_vit/ holds a ViT with random weights that timm built, and what timm computed."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.backbones.loading import load_backbone, whole_image_processor
from tests.support import tiny

TIMM = Path(__file__).with_name("timm_vit")


def test_a_timm_checkpoint_gives_timms_tokens_and_normalisation():
    model, expected = load_backbone(str(TIMM)), load_file(TIMM / "expected.safetensors")
    torch.testing.assert_close(model(expected["pixels"]).last_hidden_state, expected["tokens"], atol=1e-5, rtol=0)
    processor = whole_image_processor(model, None)
    assert (list(processor.image_std), processor.size["height"]) == ([0.1, 0.2, 0.3], 8)


@pytest.mark.parametrize("fault", ["layer scale", "architecture"])
def test_a_timm_model_that_is_no_plain_vit_is_refused(tmp_path, fault):
    folder = Path(shutil.copytree(TIMM, tmp_path / "timm"))
    if fault == "architecture":  # the same tensors, under another activation
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"architecture": "vit_base_patch16_clip_quickgelu_224"})
        )
    else:
        weights = load_file(TIMM / "model.safetensors") | {"blocks.0.ls1.gamma": torch.ones(8)}
        save_file(weights, folder / "model.safetensors")
    with pytest.raises(NHLoraError, match="only plain ViTs"):
        load_backbone(str(folder))


def whole_clip(folder):
    text = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=tiny.SHAPE | {"intermediate_size": 64})).eval()
    model.save_pretrained(folder)
    CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16).save_pretrained(folder)
    return model


def test_a_whole_clip_checkpoint_gives_its_vision_tower(tmp_path):
    expected = whole_clip(tmp_path).vision_model(tiny.pixels()).pooler_output
    torch.testing.assert_close(load_backbone(str(tmp_path))(tiny.pixels()).pooler_output, expected)


@pytest.mark.parametrize("kind", ["timm", "clip"])
def test_an_adapter_on_either_learns_and_loads(tmp_path, kind):
    if kind == "clip":
        whole_clip(tmp_path / "clip")
    config = NHLoraConfig(**tiny.OPTIONS | {"layers_to_transform": [1]})
    classifier = Classifier.create(TIMM if kind == "timm" else tmp_path / "clip", image_size=16, config=config)
    classes = ["red 0", "blue 0", "green 0"]
    entry = classifier.learn(tiny.dataset(classes), tmp_path / "v1", **tiny.TRAINING)
    loaded = Classifier.load(tmp_path / "v1")
    assert tiny.actions(entry) == ["bootstrap"]
    assert torch.equal(tiny.logits(loaded.model), tiny.logits(classifier.model))
    assert loaded.evaluate(tiny.dataset(classes, split="test"))["accuracy"] > 0.9
    stock = loaded.model(pixel_values=tiny.pixels(), output_hidden_states=True).logits
    torch.testing.assert_close(stock, tiny.logits(loaded.model), atol=1e-3, rtol=1e-3)
