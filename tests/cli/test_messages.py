"""Help, paths, encodings and devices."""

import contextlib
import io
import re
import shutil

import datasets
import pytest
import torch

from nhlora_hf import Classifier, ContinualArguments
from nhlora_hf.cli.learn import LearnKeys
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, Settings
from nhlora_hf.cli.train import GROUPS
from tests.support import tiny
from tests.support.processes import nhlora


@pytest.mark.parametrize(
    ("command", "groups"), [("learn", (LearnKeys, ColumnKeys, ModelKeys)), ("train", (DryRun, *GROUPS))]
)
def test_help_describes_options_that_the_command_takes(capsys, command, groups):
    with pytest.raises(SystemExit, match="0"):
        nhlora(command, "--help")
    described = re.findall(r"^  --(\w+) ", capsys.readouterr().out, re.M)
    assert {*groups[0].__dataclass_fields__, *ColumnKeys.__dataclass_fields__, "output_dir"} <= set(described)
    keys = [name for name in described if name != "rename"]  # argparse reads that one
    Settings(dict.fromkeys(keys)).require_only(*groups, ContinualArguments)


def test_an_unknown_flag_shows_the_commands_own_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        nhlora("predict", "adapter", "photo.jpg", "--topk", 3)
    err = capsys.readouterr().err
    assert err.startswith("usage: nhlora predict") and "--top_k" in err


def test_an_unknown_key_gets_the_likely_one_and_points_to_the_help(cli):
    status, _, err = cli("learn", "photos", "--epochs", 3)
    assert status == 1 and "did you mean 'num_train_epochs'? (see the command's --help)" in err


@pytest.mark.parametrize(
    "line",
    [
        "learn --adapter RUN --dry_run PHOTOS",
        "learn --dry-run true --hold_back false --adapter=RUN PHOTOS --output_dir OUT",
        "learn --dry_run --use_cpu --adapter nowhere PHOTOS --adapter RUN --output_dir OUT",
        "train --dataset PHOTOS --method_args.r 3 --dry_run CONFIG --num_tasks 1 --class_order null",
    ],
)
def test_options_may_come_before_the_data(cli, run, config, tmp_path, line):
    places = {"RUN": run, "OUT": tmp_path / "v1", "PHOTOS": tmp_path / "data", "CONFIG": config}
    outcome = cli(*(re.sub("[A-Z]+", lambda match: str(places[match[0]]), word) for word in line.split()))
    assert outcome.status == 0 and "144 images" in outcome.out and "dry run" in outcome.out, outcome.err


def test_an_error_is_one_short_line_that_keeps_its_advice(cli, run, tmp_path):
    long = "x" * 100_000
    for words, advice in [
        (["edit", run, "--retire", long, "--output_dir", tmp_path], "choose from red 0"),
        (["learn", tmp_path, long, "--output_dir", tmp_path], "options are written --key value"),
    ]:
        status, _, err = cli(*words)
        assert status == 1 and err.count("\n") == 1 and len(err) < 4100 and advice in err


def test_predict_is_told_which_column_holds_the_images(cli, run, tmp_path):
    columns = {"front": tiny.images("red 0", 1, "probe"), "back": tiny.images("blue 1", 1, "probe")}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "pairs.parquet")
    assert "image_column" in cli("predict", run, tmp_path / "pairs.parquet").err
    assert ": blue 1 (" in cli("predict", run, tmp_path / "pairs.parquet", "--image_column", "back").out


def test_redirected_output_takes_any_name(run, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", ["고양이"], 5)
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    with contextlib.redirect_stdout(stream):
        assert nhlora("learn", photos, "--adapter", run, "--output_dir", tmp_path / "v1") == 0
        assert nhlora("predict", tmp_path / "v1", photos) == nhlora("inspect", tmp_path / "v1") == 0
    assert "고양이 (".encode("unicode_escape") in stream.buffer.getvalue()


def test_a_tilde_is_the_home_folder_in_every_path(cli, base, config, tmp_path, monkeypatch):
    shutil.copytree(base, tmp_path / "base")
    tiny.write_folder(tmp_path / "photos", ["red 0", "red 1"], 2)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for line in [
        "learn ~/photos --base_model=~/base --output_dir=~/v1",
        "edit ~/v1 --base_model ~/base --rename red_0 cat --output_dir ~/v2",
        "predict ~/v2 ~/photos",
        "train ~/tiny.yaml --dataset ~/photos --base_model ~/base --output_dir ~/run --num_tasks 1 --class_order null",
    ]:
        outcome = cli(*(word.replace("red_0", "red 0") for word in line.split()))
        assert outcome.status == 0, outcome.err
    classifier = Classifier.create("~/base")
    classifier.learn("~/photos", "~/v3")
    classifier.save_pretrained("~/v4")
    loaded = Classifier.from_pretrained("~/v4", base_model="~/base")
    assert loaded.predict(["~/photos/red 1/0.png"]) == classifier.predict([tmp_path / "photos/red 1/0.png"])
    assert (tmp_path / "run/results.json").exists() and not list((tmp_path / "elsewhere").iterdir())


def test_predict_fails_when_it_scored_nothing(cli, run, tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    status, _, err = cli("predict", run, tmp_path, "--skip_unreadable")
    assert status == 1 and "nothing was scored" in err


def test_predict_and_evaluate_use_apples_gpu(cli, run, tmp_path, monkeypatch):
    devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(Classifier, "to", lambda self, device, precision: devices.append(device) or self)
    for command in ("predict", "evaluate"):
        cli(command, run, tiny.write_folder(tmp_path / command, ["red 0"], 1))
    assert devices == ["mps", "mps"]


def test_predict_leaves_the_mode_of_a_shared_model_alone(run, monkeypatch):
    classifier = Classifier.load(run)
    monkeypatch.setattr(torch.nn.Module, "train", lambda *_: pytest.fail("the mode was set"))
    assert classifier.predict(tiny.images("red 0", 1, "probe"))[0].label == "red 0"


def test_a_base_with_one_channel_is_refused_in_one_line(cli, config, tmp_path):
    tiny.backbone(num_channels=1).save_pretrained(tmp_path / "grey")
    tiny.processor().save_pretrained(tmp_path / "grey")
    for words in (["learn", tmp_path / "data"], ["train", config]):
        status, _, err = cli(*words, "--base_model", tmp_path / "grey", "--output_dir", tmp_path / "v1")
        assert status == 1 and err.count("\n") == 1 and "channel" in err
