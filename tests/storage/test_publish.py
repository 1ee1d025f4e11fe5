"""The real `huggingface_hub` client, against the stand-in server."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from peft import AutoPeftModel, PeftModel

from nhlora_hf import Classifier, NHLoraError, push
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.storage.folder import FILES
from tests.support import tiny

REPO = "user/signs"
TAGS = ["task-001", "task-002", "task-003"]


def logits(location):
    return tiny.logits(Classifier.load(location).model)


def newest_task(hub):
    return json.loads(hub.repos[REPO].files("main")["adapter_config.json"])["task_index"]


def test_learn_push_load_by_tag_learn_and_push_again(hub, cli, base, tmp_path):
    recorded, start = {}, ["--base_model", base]
    for tag, classes in zip(TAGS, tiny.STREAM, strict=True):
        photos = tiny.write_folder(tmp_path / "photos", classes)
        assert cli("learn", photos, "--output_dir", tmp_path / "adapter", *start).status == 0
        recorded[tag] = logits(tmp_path / "adapter")
        assert cli("push", tmp_path / "adapter", REPO).out == f"published {tag} to {REPO}\n"
        for folder in (photos, tmp_path / "adapter", hub.cache):
            shutil.rmtree(folder, ignore_errors=True)
        start = ["--adapter", f"{REPO}@{tag}"]
    assert not tiny.differing({tag: logits(f"{REPO}@{tag}") for tag in TAGS}, recorded)
    assert torch.equal(logits(REPO), recorded["task-003"])
    assert [scores.shape[1] for scores in recorded.values()] == [4, 8, 12]


@pytest.mark.parametrize(("flags", "private"), [([], True), (["--public"], False)])
def test_a_run_becomes_one_commit_a_task_and_is_private_by_default(hub, cli, run, flags, private):
    assert cli("push", run, REPO, *flags).status == 0
    repo = hub.repos[REPO]
    assert (repo.private, list(repo.tags), len(set(repo.tags.values()))) == (private, TAGS, 3)
    assert set(repo.files("main")) == (set(FILES) if private else {*FILES, "image_counts.json"} - {STATE_NAME})
    assert "already has every task" in cli("push", run, REPO, *flags).out
    assert len(repo.commits) == 1 + 3


def test_pefts_loaders_take_a_tag_and_can_learn_on(hub, run, tmp_path):
    push(run, REPO)
    assert torch.equal(tiny.logits(AutoPeftModel.from_pretrained(REPO, revision="task-002")), logits(run / "task-002"))
    model = PeftModel.from_pretrained(tiny.backbone(), REPO, revision="task-002")
    tiny.trainer(model, tmp_path).train_task(tiny.stream()[2])
    assert torch.equal(tiny.logits(model), logits(run / "task-003"))


def test_prediction_skips_the_state_and_then_works_offline(hub, run, monkeypatch):
    push(run, REPO)
    online = logits(f"{REPO}@task-002")
    assert not [request for request in hub.requests if "continual_state" in request]
    hub.reset()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits(f"{REPO}@task-002"), online)
    assert not hub.requests


@pytest.mark.parametrize("route", ["/api/repos/create", "/commit/", "/tag/"])
def test_training_goes_on_when_uploads_fail_and_a_second_push_completes_them(hub, tmp_path, caplog, route):
    hub.refuse = lambda request: route in request and (route.startswith("/api") or bool(hub.repos[REPO].tags))
    with pytest.raises(NHLoraError, match=r"training has finished and is saved in .* Nothing is lost"):
        tiny.trainer(tiny.adapted(), tmp_path, push_to_hub=True, hub_model_id=REPO).train_stream(tiny.stream())
    assert json.loads((tmp_path / "results.json").read_bytes())["status"] == "finished"
    assert "Nothing is lost" in caplog.text
    hub.refuse = lambda request: False
    assert push(tmp_path, REPO) == (TAGS if route.startswith("/api") else TAGS[1:])
    for tag in TAGS:
        weights = "adapter_model.safetensors"
        assert hub.repos[REPO].files(tag)[weights] == (tmp_path / tag / weights).read_bytes()
    assert hub.repos[REPO].private


def test_a_published_tag_never_moves(hub, run, tmp_path):
    push(run / "task-001", REPO)
    tags = dict(hub.repos[REPO].tags)
    tiny.trainer(tiny.adapted(), tmp_path, seed=1).train_stream(tiny.stream()[:2])
    for other in (tmp_path, tmp_path / "task-002"):
        with pytest.raises(NHLoraError, match="a published tag never moves"):
            push(other, REPO)
    assert hub.repos[REPO].tags == tags


def test_earlier_tasks_pushed_late_leave_main_at_the_newest(hub, run):
    push(run / "task-003", REPO)
    assert push(run, REPO) == TAGS[:2]
    assert newest_task(hub) == 3
    assert torch.equal(logits(f"{REPO}@task-001"), logits(run / "task-001"))


def test_an_unknown_repository_or_tag_gets_one_line(hub, cli, run):
    push(run, REPO)
    for location in ("user/nothing", f"{REPO}@task-009"):
        status, _, err = cli("inspect", location)
        assert status == 1 and err.count("\n") == 1 and location in err


def test_the_card_describes_the_adapter_and_its_snippet_runs(hub, run, tmp_path, monkeypatch, capsys):
    push(run, REPO)
    card = ModelCard(hub.repos[REPO].files("task-002")["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("peft", "image-classification")
    matrix = json.loads((run / "results.json").read_text())["accuracy_matrix"]
    assert f"| final accuracy | {50 * sum(matrix[1]):.1f} |" in card.text
    assert "open new slot: 1, 2" in card.text and "red 0; red 1" in card.text
    monkeypatch.chdir(tmp_path)
    tiny.images("blue 2", 1, "probe")[0].save("photo.jpg", quality=100)
    (snippet,) = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert f"{REPO}@task-002" in snippet
    exec(snippet, {})
    assert "label='blue 2'" in capsys.readouterr().out


def test_class_names_stay_text_in_the_card_and_the_terminal(cli, run, tmp_path):
    names = ["<b>x</b> | *y*", "[a](b) `c`\n# d", "[red]e[/red] \x1b[2J", '{{ 7*7 }} "path/to/this/folder"']
    classifier = Classifier.load(run)
    classifier.edit(rename=dict(zip(classifier.classes, names, strict=False)))
    classifier.save(tmp_path / "odd")
    tokens = MarkdownIt().parse((tmp_path / "odd/README.md").read_text())
    (listed,) = [token for token in tokens if token.type == "inline" and "blue 0" in token.content]
    assert [child.type for child in listed.children] == ["text"]
    assert all(name in listed.children[0].content for name in names if "\x1b" not in name)
    out = cli("inspect", tmp_path / "odd").out
    assert "\x1b" not in out and r"[red]e[/red] \x1b[2J" in out
