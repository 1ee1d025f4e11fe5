"""Nothing leaves without being asked: the state, small classes, local paths, tokens and usage reports."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModel
from transformers import TrainerCallback

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, NHLoraConfig, NHLoraError, push
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.storage.privacy import require_no_small_change
from tests.support import tiny

REPO, CARD = "user/signs", "README.md"
QUICK = {"effort": "head", "hold_back": False, "disable_tqdm": True, "use_cpu": True}


def learnt(parent, folder, counts, **options):
    """The next version of `parent`, from this many new images of each class."""
    images = {name: tiny.images(name, count, folder.name) for name, count in counts.items()}
    Classifier.load(parent).learn(images, folder, **QUICK | options)
    return folder


def edited(parent, folder, **edits):
    classifier = Classifier.load(parent)
    classifier.edit(**edits)
    classifier.save(folder)
    return folder


def everything(hub):
    return b"".join(content for files in hub.repos[REPO].commits.values() for content in files.values())


@pytest.fixture(scope="module")
def first(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions") / "first"
    Classifier.create(base, config=NHLoraConfig(min_train_images=2)).learn(
        {name: tiny.images(name, 8) for name in ("ant", "bee", "cow")}, folder, **QUICK
    )
    return folder


@pytest.mark.parametrize(("is_private", "flags", "said"), [(False, [], "--public"), (True, ["--public"], "is private")])
def test_a_repository_of_the_other_visibility_is_refused_untouched(hub, cli, first, is_private, flags, said):
    hub.upload(REPO, {CARD: b"Mine"}, private=is_private)
    status, _, err = cli("push", first, REPO, *flags)
    assert status == 1 and said in err and everything(hub) == b"Mine"


@pytest.mark.parametrize("repo", [REPO, "signs"])
def test_push_to_hub_refuses_a_public_repository_before_training(hub, tmp_path, repo):
    hub.upload(REPO, {}, private=False)
    with pytest.raises(NHLoraError, match="is public"):
        tiny.trainer(tiny.adapted(), tmp_path, push_to_hub=True, hub_model_id=repo).train_stream(tiny.stream())
    assert not list(tmp_path.iterdir())


def test_push_to_hub_refuses_a_small_class_in_any_task_before_training(hub, tmp_path):
    trainer = tiny.trainer(tiny.adapted(), tmp_path, push_to_hub=True, hub_model_id=REPO, hub_private_repo=False)
    with pytest.raises(NHLoraError, match=r"'elk' \(4\)"):
        trainer.train_stream([tiny.task(["ant", "bee"]), tiny.task(["elk"], 4)])
    assert not list(tmp_path.iterdir()) and not hub.repos


def test_a_public_adapter_predicts_alike_and_says_why_it_cannot_learn(hub, cli, run, tmp_path):
    push(run, REPO, private=False)
    assert not any(STATE_NAME in files for files in hub.repos[REPO].commits.values())
    images = tiny.images("red 1", 2, "probe") + tiny.images("green 0", 2, "probe")
    expected = Classifier.load(run).predict(images, top_k=3, reject_rate=0.1)
    assert Classifier.load(REPO).predict(images, top_k=3, reject_rate=0.1) == expected
    assert torch.equal(tiny.logits(AutoPeftModel.from_pretrained(REPO)), tiny.logits(Classifier.load(run).model))
    assert "can only predict" in hub.repos[REPO].files("main")[CARD].decode()

    photos = tiny.write_folder(tmp_path / "photos", ["elk"], 5)
    status, _, err = cli("learn", photos, "--adapter", REPO, "--output_dir", tmp_path / "next")
    assert status == 1 and STATE_NAME in err and err.count("\n") == 1


def test_a_public_push_names_no_path_and_no_data_fingerprint(hub, run, base):
    push(run, REPO, private=False)
    fingerprints = [task["data_fingerprint"] for task in json.loads((run / "results.json").read_bytes())["tasks"]]
    secrets = [*fingerprints, os.path.dirname(base), str(run)]  # noqa: PTH120
    assert [secret for secret in secrets if secret.encode() in everything(hub)] == []


def test_a_card_from_peft_and_a_processor_lose_the_path_of_the_base(hub, adapter_copy, base):
    card = f"---\nbase_model: {base}\ntags:\n- base_model:adapter:{base}\n- mine\n---\nFinetuned from {base}\n"
    (adapter_copy / CARD).write_text(card)
    processor = adapter_copy / "preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_bytes()) | {"_name_or_path": base}))
    push(adapter_copy, REPO)
    assert hub.repos[REPO].files("main")[CARD] == b"---\ntags:\n- mine\n---\nFinetuned from tiny-vit\n"
    assert base.encode() not in everything(hub)


def test_the_state_is_there_exactly_while_it_is_asked_for(hub, run, caplog):
    def has_state(revision):
        files = hub.repos[REPO].files(revision)
        assert ("can learn more classes" in files[CARD].decode()) == (STATE_NAME in files)
        return STATE_NAME in files

    push(run / "task-002", REPO, private=False, learnable=True)
    push(run, REPO, private=False)
    assert [has_state(revision) for revision in ("task-001", "task-002", "task-003")] == [False, True, False]
    assert "earlier commits of user/signs hold the continual state" in caplog.text
    with pytest.raises(NHLoraError, match="never moves"):
        push(run / "task-001", REPO, private=False, learnable=True)
    assert push(run, REPO, private=False, learnable=True) == []
    assert has_state("main") and not has_state("task-003")
    assert Classifier.load(REPO).inspect()["images"]["blue 0"] == 12


def test_a_small_class_is_public_only_by_force(hub, first, tmp_path):
    small = learnt(first, tmp_path / "small", {"dog": 5, "elk": 4})
    with pytest.raises(NHLoraError, match=r"under 5 images in 'elk' \(4\)\. .*--force"):
        push(small, REPO, private=False, learnable=True)
    with pytest.raises(NHLoraError, match=r"'ant' \(4\)"):  # a merged class keeps a row for each part
        push(edited(small, tmp_path / "merged", merge={"elk": "ant"}), REPO, private=False)
    assert not hub.repos
    assert push(small, "user/private") == push(small, REPO, private=False, force=True) == ["task-002"]


@pytest.mark.parametrize("learnable", [False, True])
def test_a_small_addition_is_refused_in_either_order_until_more_images_join_it(hub, first, tmp_path, learnable):
    second = learnt(first, tmp_path / "second", {"ant": 1, "dog": 9})
    for repo, (published, refused) in {REPO: (first, second), "user/late": (second, first)}.items():
        push(published, repo, private=False, learnable=learnable)
        hub.repos[repo].files("main").pop("image_counts.json" if learnable else "", None)  # as 0.1.0 published
        with pytest.raises(NHLoraError, match=r"under 5 images in 'ant' \(1\)"):
            push(refused, repo, private=False)
        assert len(hub.repos[repo].tags) == 1
    assert push(learnt(second, tmp_path / "third", {"ant": 4}), REPO, private=False) == ["task-003"]


def test_a_small_addition_is_seen_through_edits_and_within_one_push(hub, first, tmp_path):
    push(first, REPO, private=False)
    renamed = edited(first, tmp_path / "run/task-002", rename={"ant": "bee", "bee": "ant"}, merge={"cow": "ant"})
    added = learnt(renamed, tmp_path / "run/task-003", {"bee": 2, "dog": 9})
    for source in (added, tmp_path / "run"):
        with pytest.raises(NHLoraError, match=r"under 5 images in 'bee' \([12]\)\."):
            push(source, REPO, private=False)
    assert list(hub.repos[REPO].tags) == ["task-001"]
    assert push(renamed, REPO, private=False) == ["task-002"]
    assert b"cow" not in hub.repos[REPO].files("main")["image_counts.json"]


def test_a_few_images_without_labels_are_a_small_addition(hub, first, tmp_path):
    push(first, REPO, private=False)
    adapted = learnt(first, tmp_path / "adapted", {"ant": 3}, unlabeled=True, effort="auto")
    with pytest.raises(NHLoraError, match="differ by 3 in all"):
        push(adapted, REPO, private=False)


@pytest.mark.parametrize("seed", range(40))
def test_two_versions_are_refused_exactly_when_some_class_differs_by_one_to_four_images(seed):
    chance = random.Random(seed)
    before = [chance.randint(5, 12) for _ in range(4)]
    added = [chance.choice([0, 0, 0, 1, 4, 5, 30]) for _ in before]
    order = chance.sample(range(4), 4)
    old = {"tasks": {"a": sum(before)}, "classes": [{"rows": [before[n]], "origins": [str(n)]} for n in range(4)]}
    new = {
        "tasks": old["tasks"] | {"b": sum(added)},
        "classes": [{"rows": [before[n] + added[n]], "origins": [str(n), f"more {n}"]} for n in order],
    }
    for pair in ((old, new), (new, old)):
        if {1, 4} & set(added):
            with pytest.raises(NHLoraError, match="single images"):
                require_no_small_change(list("abcd"), *pair, "the other")
        else:
            assert require_no_small_change(list("abcd"), *pair, "the other") is None


def test_no_file_of_a_run_ever_holds_a_token(hub, tmp_path):
    class Saver(TrainerCallback):
        def on_save(self, args, *_, **kwargs):
            shutil.copytree(tmp_path / "run", tmp_path / "mid-task", dirs_exist_ok=True)
            (tmp_path / "arguments").write_bytes(pickle.dumps(args))

    marker = "made-up-marker"
    args = ContinualArguments(
        str(tmp_path / "run"), push_to_hub=True, hub_model_id=REPO, hub_token=marker, **tiny.TRAINING
    )
    given = {"hub_token": marker, "tracker": {"api_key": marker, "project": "signs"}}
    trainer = ContinualTrainer(
        tiny.adapted(), args, processing_class=tiny.processor(), callbacks=[Saver()], run_config=given
    )
    results = trainer.train_task(tiny.stream()[0])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "optimizer.pt" in [path.name for path in files] and results["config"]["tracker"] == {"project": "signs"}
    assert [path for path in files if marker.encode() in path.read_bytes()] == []
    assert marker.encode() not in everything(hub)
    assert hub.tokens == {f"Bearer {marker}"} and args.hub_token == marker


@pytest.mark.parametrize(("variables", "expected"), [({}, "True 0"), ({"HF_HUB_DISABLE_TELEMETRY": "0"}, "False 0")])
def test_usage_reports_are_off_unless_the_user_has_chosen(variables, expected):
    program = (
        "import os; from huggingface_hub import constants; import nhlora_hf.locations; "
        "print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ['HF_UPDATE_DOWNLOAD_COUNTS'])"
    )
    env = {name: value for name, value in os.environ.items() if not name.endswith(("_TELEMETRY", "_TRACK", "_COUNTS"))}
    done = subprocess.run([sys.executable, "-c", program], env=env | variables, capture_output=True, text=True)
    assert done.stdout.strip() == expected
