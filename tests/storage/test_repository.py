"""A push respects what the repository holds, and the Hub's refusals are explained."""

import json
import time

import pytest
from huggingface_hub import ModelCard, constants

from nhlora_hf import Classifier, NHLoraError, push
from nhlora_hf.storage.card import model_card
from tests.support import tiny

REPO, CARD, CONFIG = "user/signs", "README.md", "adapter_config.json"


def published(hub, revision="main"):
    return hub.repos[REPO].files(revision)[CARD].decode()


def test_an_untouched_card_becomes_that_of_each_task(hub, run):
    for tag in push(run, REPO):
        card = (run / tag / CARD).read_text(encoding="utf-8")
        assert published(hub, tag) == card.replace("path/to/this/folder", f"{REPO}@{tag}")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_owners_text_and_metadata_survive_while_the_figures_follow(hub, run, newline):
    def edited(card):
        card = card.replace("---\n", "---\n# agreed with legal\nlicense: cc-by-4.0\n", 1)
        card = card.replace("It holds no training image", "Made for our greenhouse. It holds no image")
        return card.replace("## Classes", "## Limits\n\nNot for use at night.\n\n## Classes") + "\nWrite to us.\n"

    push(run / "task-001", REPO)
    hub.upload(REPO, {CARD: edited(published(hub)).replace("\n", newline).encode()})
    push(run, REPO)
    expected = edited((run / "task-003" / CARD).read_text(encoding="utf-8"))
    assert published(hub) == expected.replace("path/to/this/folder", f"{REPO}@task-003")


def test_text_added_in_the_adapters_folder_joins_text_added_on_the_hub(hub, run, adapter_copy):
    push(run / "task-002", REPO)
    hub.upload(REPO, {CARD: published(hub).encode() + b"\nWritten on the Hub.\n"})
    card = (adapter_copy / CARD).read_text(encoding="utf-8")
    (adapter_copy / CARD).write_text(card + "\nWritten here.\n", encoding="utf-8")
    push(adapter_copy, REPO)
    expected = card.replace("path/to/this/folder", f"{REPO}@task-003") + "\nWritten on the Hub.\n\nWritten here.\n"
    assert published(hub) == expected


def test_a_card_written_before_the_first_push_is_kept(hub, run):
    hub.upload(REPO, {CARD: b"---\nlicense: mit\ntags: [plants]\n---\n# Our signs\n", ".gitattributes": b""})
    push(run, REPO)
    card = ModelCard(published(hub))
    assert (card.data.license, card.data.tags) == ("mit", ["plants", "nhlora", "continual-learning"])
    assert card.text.startswith("# Our signs\n") and card.text.count("# NH-LoRA classifier") == 1
    assert "with 12 classes" in card.text


def test_the_licence_is_the_bases_until_the_owner_sets_one(hub, cli, adapter_copy):
    hub.upload("maker/vit", {CARD: b"---\nlicense: apache-2.0\n---\n"})
    config = json.loads((adapter_copy / CONFIG).read_bytes())
    (adapter_copy / CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": "maker/vit"}))
    push(adapter_copy, REPO)
    assert ModelCard(published(hub)).data.license == "apache-2.0"
    assert cli("push", adapter_copy, REPO, "--license", "mit").status == 0
    assert [ModelCard(published(hub, ref)).data.license for ref in ("task-003", "main")] == ["apache-2.0", "mit"]


@pytest.mark.parametrize("other", ["lora", "model", "nhlora"])
def test_a_repository_with_another_model_is_refused_untouched(hub, run, tmp_path, other):
    files = {CONFIG: b'{"peft_type": "LORA"}'} if other == "lora" else {"model.safetensors": b""}
    if other == "nhlora":
        tiny.trainer(tiny.adapted(), tmp_path).train_task(tiny.task(tiny.names("green", 2), 4))
        files = {path.name: path.read_bytes() for path in (tmp_path / "task-001").iterdir()}
    commit = hub.upload(REPO, files | {CARD: b"Mine"})
    with pytest.raises(NHLoraError, match="holds another"):
        push(run, REPO, license="mit")
    assert (hub.repos[REPO].branches, hub.repos[REPO].tags) == ({"main": commit}, {})


def test_an_edit_during_the_push_is_not_overwritten(hub, run):
    push(run / "task-001", REPO)
    edited = published(hub).encode() + b"\nA late remark.\n"
    hub.refuse = lambda request: "/commit/" in request and not hub.upload(REPO, {CARD: edited})
    with pytest.raises(NHLoraError, match="A commit has happened since"):
        push(run, REPO)
    hub.refuse = lambda request: False
    assert push(run, REPO) == ["task-002", "task-003"] and "A late remark." in published(hub)


def test_no_config_has_a_null_task_type(hub, adapter_copy, tmp_path):
    config = json.loads((adapter_copy / CONFIG).read_bytes())
    Classifier.load(adapter_copy).model.save_pretrained(tmp_path / "by peft")
    (adapter_copy / CONFIG).write_text(json.dumps(config | {"task_type": None}))  # as format 1 has it
    push(adapter_copy, REPO)
    others = [(tmp_path / "by peft" / CONFIG).read_bytes(), hub.repos[REPO].files("main")[CONFIG]]
    assert not any("task_type" in fields for fields in [config, *map(json.loads, others)])


@pytest.mark.parametrize(("dataset", "datasets"), [("maker/signs", ["maker/signs"]), ("my photos", None)])
def test_the_card_gives_the_data_set_and_the_results_as_the_hub_reads_them(run, dataset, datasets):
    results, classifier = json.loads((run / "results.json").read_bytes()), Classifier.load(run)
    results["config"] |= {"dataset": dataset, "eval_split": "test"}
    data = ModelCard(model_card(classifier.model.active_peft_config, classifier.inspect()["tasks"], results)).data
    (accuracy,) = [result for result in data.eval_results if result.metric_type == "accuracy"]
    assert (data.datasets, accuracy.dataset_name, accuracy.dataset_split) == (datasets, dataset, "test")
    assert accuracy.metric_value == results["final_accuracy"]


@pytest.mark.parametrize(("status", "advice"), [(401, "hf auth login"), (403, "no permission"), (429, "wait")])
@pytest.mark.parametrize("what", ["push", "adapter", "base", "data"])
def test_a_refusal_by_the_hub_is_explained(hub, cli, run, monkeypatch, what, status, advice):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits and retries on 429
    hub.refuse = lambda request: status
    commands = {
        "push": ["push", run, REPO],
        "adapter": ["inspect", REPO],
        "base": ["inspect", run, "--base_model", REPO],
        "data": ["evaluate", run, REPO],
    }
    outcome = cli(*commands[what])
    message = outcome.err.splitlines()[-1]
    assert outcome.status == 1 and f"answered {status}" in message and advice in message and "Root=" not in message


def test_offline_inspect_shows_what_prediction_has_fetched(hub, cli, run, monkeypatch):
    push(run, REPO)
    Classifier.load(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    status, out, err = cli("inspect", REPO)
    assert status == 0 and "blue 3" in out and "the tasks are left out" in err and "HF_HUB_OFFLINE" in err

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    online = cli("inspect", REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("inspect", REPO)[:2] == online[:2] and "Planner decisions" in online.out
