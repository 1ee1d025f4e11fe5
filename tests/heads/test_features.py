"""The pooled patches, against transformers' own hidden states; and the effort that trains only the head."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import get_peft_model
from scipy.special import softmax
from scipy.stats import zscore
from transformers import ViTModel

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.heads.features import Batch
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (5, 3), (8, 8), (1, 2)])
@torch.no_grad()
def test_the_head_reads_the_whole_and_the_middle_after_each_quarter_of_the_blocks(rows, columns):
    bare, pixels = tiny.backbone(num_hidden_layers=8), torch.randn(2, 3, 4 * rows, 4 * columns)
    states, expected = bare(pixels, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states, []
    for depth in (6, 4, 2):
        patches = F.layer_norm(states[depth][:, 1:], (32,)).unflatten(1, (rows, columns))
        eighths = patches.repeat_interleave(8, dim=1).repeat_interleave(8, dim=2)
        middle = eighths[:, 3 * rows : 5 * rows, 3 * columns : 5 * columns]
        expected += [patches.mean(dim=(1, 2)), middle.mean(dim=(1, 2))]
    adapter = Adapter(tiny.adapted(bare, layers_to_transform=[3, 7], pooling="centre"))
    hidden = adapter.frozen_blocks(pixels)
    found = adapter.features(Batch(None, None, hidden, adapter.patch_features(hidden, 4 * rows), 4 * rows))[:, 32:]
    assert adapter.adapted_features == 32 * 5  # the token, and the two depths past block 3
    torch.testing.assert_close(found, torch.cat(expected, dim=1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (5, 3), (1, 3)])
@torch.no_grad()
def test_salient_pooling_follows_its_formula_image_by_image(rows, columns):
    bare, pixels = tiny.backbone(num_hidden_layers=8), torch.randn(2, 3, 4 * rows, 4 * columns)
    states, expected = bare(pixels, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states, []
    places = np.array([((r + 0.5) / rows, (c + 0.5) / columns) for r in range(rows) for c in range(columns)])
    off_centre = ((places - 0.5) ** 2).sum(axis=1)
    for image in range(2):
        deep, middle, shallow = (zscore(states[depth][image, 1:].double().numpy(), axis=1) for depth in (6, 4, 2))
        distances = [((own - own.mean(axis=0)) ** 2).sum(axis=1) for own in (deep, middle, shallow)]
        salience = zscore(sum(map(zscore, distances)))
        centre, salient = softmax(-off_centre / (2 * 0.12**2)), softmax(3 * salience - off_centre / (2 * 0.3**2))
        vectors = [deep.mean(axis=0), centre @ deep, salient @ deep, centre @ middle, salient @ middle]
        expected.append(np.concatenate([*vectors, shallow.mean(axis=0), centre @ shallow]))
    adapter = Adapter(tiny.adapted(bare, layers_to_transform=[2, 7]))
    hidden = adapter.frozen_blocks(pixels)
    found = adapter.features(Batch(None, None, hidden, adapter.patch_features(hidden, 4 * rows), 4 * rows))[:, 32:]
    assert adapter.adapted_features == 32 * 6
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_salient_pooling_finds_a_small_mark_that_lies_anywhere(tmp_path):
    def marked(split, count):
        chance, data = np.random.default_rng(len(split)), {}
        for name, colour in {"dark": (20, 20, 20), "red": (230, 40, 40), "blue": (40, 40, 230)}.items():
            pixels = chance.normal(128, 12, (count, 48, 48, 3)) + chance.normal(0, 6, (count, 1, 1, 3))
            for own, (top, left) in zip(pixels, 4 * chance.integers(12, size=(count, 2)), strict=True):
                own[top : top + 4, left : left + 4] = colour
            data[name] = list(pixels.clip(0, 255).astype(np.uint8))
        return data

    tiny.backbone(image_size=48, initializer_range=0.03).save_pretrained(tmp_path / "base")
    tiny.processor().save_pretrained(tmp_path / "base")
    accuracy = {}
    for pooling in ("centre", "salient"):
        classifier = Classifier.create(str(tmp_path / "base"), image_size=48, config=NHLoraConfig(pooling=pooling))
        classifier.learn(marked("train", 12), tmp_path / pooling, effort="head", hold_back=False)
        accuracy[pooling] = classifier.evaluate(marked("test", 20))["accuracy"]
    assert accuracy["salient"] >= accuracy["centre"] + 0.25


def test_under_head_effort_nothing_trains_and_the_order_of_the_classes_changes_no_answer(base, tmp_path):
    names = [*tiny.names("red", 3), *tiny.names("blue", 3)]
    probes, rankings = [image for name in names for image in tiny.images(name, 10, "probe", 120)], []
    for order, rounds in enumerate([[names], [names[4:], names[:1], names[1:4]]]):
        classifier = Classifier.create(base)
        for number, classes in enumerate(rounds):
            entry = classifier.learn(tiny.dataset(classes, 20, noise=120), tmp_path / f"{order}{number}", effort="head")
            assert entry["head_only"] == "effort is head"
        assert not any(tensor.any() for key, tensor in tiny.tensors(classifier.model).items() if "_B" in key)
        rankings.append([[label for label, _ in answer.top] for answer in classifier.predict(probes, top_k=3)])
    assert rankings[0] == rankings[1]


def test_head_effort_takes_each_image_through_each_block_once(tmp_path):
    model, seen = tiny.adapted(), []
    for block in Adapter(model).backbone.blocks:
        block.mlp.register_forward_hook(lambda module, inputs, outputs: seen.append(len(outputs)))
    tiny.trainer(model, tmp_path, effort="head").train_task(tiny.task(tiny.names("red"), tested=0))
    assert sum(seen) == 3 * 48 + 1  # one image first shows how large the cache would be


def test_effort_is_chosen_for_each_round(run, cli, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", tiny.names("green"))
    outcome = cli("learn", photos, "--adapter", run, "--effort", "head", "--output_dir", tmp_path / "v2")
    assert outcome.status == 0 and "effort is head" in outcome.out
    before, after = (tiny.tensors(Classifier.load(folder).model) for folder in (run, tmp_path / "v2"))
    assert all(key.startswith("classifier.") for key in tiny.differing(before, after))
    assert "unknown effort 'most'" in cli("learn", photos, "--effort", "most", "--output_dir", tmp_path / "v3").err
    with pytest.raises(NHLoraError, match="effort is for NH-LoRA"):
        tiny.trainer(tiny.method("lora"), tmp_path / "lora", effort="head").train_task(tiny.stream()[0])
    assert not (tmp_path / "lora/results.json").exists()  # or the folder would resume only with the same mistake


def test_a_run_that_began_with_format_1s_defaults_resumes_under_them(tmp_path):
    def model(**options):
        return get_peft_model(tiny.backbone(num_hidden_layers=12), NHLoraConfig(**options))

    released, tasks = (
        {"train_tasks": "all", "prefix_grid": 2},
        [tiny.task(tiny.names(t, 2), 8) for t in ("red", "blue")],
    )
    whole, resumed = model(**released), model()
    tiny.trainer(whole, tmp_path / "run", max_steps=1).train_task(tasks[0])
    tiny.trainer(whole, tmp_path / "whole", max_steps=1).train_task(tasks[1])
    results = json.loads((tmp_path / "run/results.json").read_bytes())
    del results["config"]["method_args"]["augment"]
    (tmp_path / "run/results.json").write_text(json.dumps(results))
    assert resumed.active_peft_config.layers_to_transform[0] == 3
    tiny.trainer(resumed, tmp_path / "run", max_steps=1, resume=True).train_stream(tasks)
    assert not tiny.differing(tiny.tensors(resumed), tiny.tensors(whole))
    assert torch.equal(tiny.logits(resumed), tiny.logits(whole))


@pytest.mark.parametrize("name", ["nhlora", "simplecil"])
def test_a_run_that_began_with_format_1s_grid_goes_on_with_it(base, tmp_path, name):
    def model(**options):
        options |= {} if name == "nhlora" else {"head": "calibrated"}
        return tiny.method(name, ViTModel.from_pretrained(base, add_pooling_layer=False), **options)

    whole, resumed, tasks = model(prefix_grid=2), model(), tiny.stream()[:2]
    tiny.trainer(whole, tmp_path / "whole").train_stream(tasks)
    tiny.trainer(model(prefix_grid=2), tmp_path / "run").train_task(tasks[0])
    results = json.loads((tmp_path / "run/results.json").read_bytes())
    del results["config"]["method_args"]["prefix_grid" if name == "simplecil" else "augment"]  # format 1 had none
    (tmp_path / "run/results.json").write_text(json.dumps(results))
    tiny.trainer(resumed, tmp_path / "run", resume=True).train_stream(tasks)
    assert torch.equal(tiny.logits(resumed), tiny.logits(whole))
    assert torch.equal(tiny.logits(Classifier.load(tmp_path / "run").model), tiny.logits(whole))
