import json
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from nhlora_hf import Classifier
from tests.support import tiny
from tests.support.processes import launch_two, succeed
from tests.trainer.two_processes import (
    BASELINES,
    TWO_VIEWS,
    VARIANTS,
    WITHOUT_CHANCE,
    gathered_gradient,
    stream,
    with_query_slots,
)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    launch_two("-m", "tests.trainer.two_processes", folder)
    return folder


def plan(results):
    keys = ("action", "slot", "new_ranks", "trains_core")
    return [[[decision[key] for key in keys] for decision in task["decisions"]] for task in results["tasks"]]


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    @cache
    def learnt(method):
        model = tiny.adapted(method=method, top_k=1)
        return model, tiny.trainer(model, tmp_path_factory.mktemp(method)).train_stream(stream())

    return learnt


@pytest.mark.parametrize("name", VARIANTS)
def test_two_processes_agree_with_each_other_and_with_one(launched, in_one_process, name):
    first, second = (json.loads((launched / f"{name}-{rank}.json").read_text()) for rank in (0, 1))
    assert (first["world_size"], second["world_size"], first["config"]["global_batch_size"]) == (2, 2, 16)
    ours, theirs = (load_file(launched / f"{name}-{rank}.safetensors") for rank in (0, 1))
    assert not tiny.differing(ours, theirs)
    assert ours["moments.counts"].tolist() == [16] * 9

    model, alone = in_one_process(VARIANTS[name][0])
    assert plan(first) == plan(second) == plan(alone)
    assert first["accuracy_matrix"] == second["accuracy_matrix"] == alone["accuracy_matrix"]
    expected = tiny.tensors(model)
    basis = "classifier.nhlora_parts.basis"
    for tensors in (ours, expected):
        tensors[basis] = tensors[basis].T @ tensors[basis]  # an eigenvector's sign is arbitrary
    torch.testing.assert_close({key: ours[key] for key in expected}, expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_in_two_processes_equals_one(launched, tmp_path, name):
    ours, theirs = (load_file(launched / f"{name}-{rank}.safetensors") for rank in (0, 1))
    assert not tiny.differing(ours, theirs)
    model = tiny.method(name, head="both", **WITHOUT_CHANCE.get(name, {}))
    tiny.trainer(model, tmp_path, optim="sgd").train_stream(stream()[:2])
    for key, expected in model.tensors().items():
        if not key.endswith("basis"):  # an eigenvector's sign is arbitrary
            assert (ours[key] - expected).float().norm() <= 2e-3 * expected.float().norm() + 1e-6, key


@pytest.mark.parametrize("name", TWO_VIEWS)
def test_two_processes_end_with_the_same_weights_buffer_and_probe(launched, name):
    ours, theirs = (load_file(launched / f"{name}-{rank}.safetensors") for rank in (0, 1))
    assert not tiny.differing(ours, theirs)
    assert any(tensor.any() for key, tensor in ours.items() if "lora_B" in key or "slot_B" in key)


def test_query_slots_and_a_relabelled_image_are_the_same_in_two_processes_as_in_one(launched, tmp_path):
    ours, theirs = (load_file(launched / f"queries-{rank}.safetensors") for rank in (0, 1))
    assert not tiny.differing(ours, theirs)
    expected = with_query_slots(tmp_path)
    assert ours["moments.counts"].tolist() == [15, 16, 16, 17, 16, 16] and ours["query.1.counts"].sum() == 49
    for key in expected:
        if key.startswith(("query.", "index.")) or ".queries." in key:
            torch.testing.assert_close(ours[key], expected[key], atol=0.02, rtol=0.02)


def test_a_gathered_loss_has_the_gradient_of_one_large_batch(launched):
    for rank in (0, 1):
        found = load_file(launched / f"gathered-{rank}.safetensors")["gradient"]
        torch.testing.assert_close(found, gathered_gradient(slice(None)))


def test_a_slot_went_unselected(launched):
    slots = json.loads((launched / "plain-0.json").read_text())["tasks"][2]["slots"]
    assert [block["usage"] for block in slots] == [[1, 0], [1, 0]]


def test_learn_runs_in_two_processes_and_one_speaks(run, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", tiny.names("green", 3), 11)
    out = launch_two(
        "-m", "nhlora_hf", "learn", photos, "--adapter", run, "--output_dir", tmp_path / "new", "--use_cpu"
    )
    assert out.count("15 classes, 3 of them new") == 1
    assert Classifier.load(tmp_path / "new").evaluate(photos)["accuracy"] == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(config, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        "configs/accelerate/multi_gpu.yaml",
    ]
    succeed(*launcher, "-m", "nhlora_hf", "train", config, "--use_cpu", "false", "--fp16")
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["config"]["global_batch_size"] == 32 and results["final_accuracy"] > 0.9
