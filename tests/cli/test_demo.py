import json
import re

import pytest
from PIL import Image

from nhlora_hf import ContinualTrainer
from nhlora_hf.bench.demo import demo_splits

SMALL = ["--image_size", 16, "--num_train_epochs", 1, "--max_train_per_class", 8, "--max_eval_per_class", 4]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(out, name):
    line = next(line for line in out.splitlines() if re.match(rf"\W+{name}\s+[│|]", line))
    return [float(figure) for figure in re.findall(r"\d+\.\d", line)]


def test_the_demo_shows_each_plan_and_compares_three_methods(cli, base, tmp_path, monkeypatch):
    runs = []
    train_stream = ContinualTrainer.train_stream

    def recording(trainer, stream):
        runs.append(train_stream(trainer, stream))
        return runs[-1]

    monkeypatch.setattr(ContinualTrainer, "train_stream", recording)
    status, out, err = cli("demo", "--base_model", base, *SMALL, "--output_dir", "kept", "--method_args.r", 3)
    assert status == 0 and "100%|" in err and "task 2 of 4" in err and "loss_kd" not in out
    ours, frozen, lora = runs
    assert [task["name"].split()[0] for task in ours["tasks"]] == ["scanned", "rotated", "0", "8"]

    for task in ours["tasks"]:
        plan = task["effort"]
        signals = f"novelty {plan['novelty']:.2f}, conflict {plan['conflict']:.2f}"
        rank = 0 if task["head_only"] else 3
        assert f"{task['name']}\n  {signals} -> action {plan['action']}, rank to train {rank}\n" in out
        assert plan["reason"] in out
    assert "trained 3 blocks for 1 epoch with crops" in out

    assert all(task["head_only"] for task in frozen["tasks"])
    assert frozen["config"]["method_args"] == ours["config"]["method_args"]
    assert (lora["config"]["method"], lora["config"]["learning_rate"]) == ("lora", 7e-4)
    data = [[(task["data_fingerprint"], task["test_fingerprint"]) for task in run["tasks"]] for run in runs]
    assert data[0] == data[1] == data[2]
    names = ["NH-LoRA", "frozen backbone, same head", "plain LoRA", "plain LoRA, LDA head"]
    for name, run in zip(names, [*runs, lora["calibrated_head"]], strict=True):
        expected = [100 * share for share in [*run["accuracy_matrix"][-1], run["final_accuracy"]]]
        assert row(out, name) == pytest.approx(expected, abs=0.051)

    assert json.loads((tmp_path / "kept/results.json").read_text())["accuracy_matrix"] == ours["accuracy_matrix"]
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert (tmp_path / "kept/nhlora-demo.png").is_file()


def test_the_demo_leaves_only_its_picture_and_overwrites_no_file(cli, base, tmp_path):
    (tmp_path / "nhlora-demo.png").write_text("mine")
    outcome = cli("demo", "--base_model", base, *SMALL, "--max_steps", 1)
    assert outcome.status == 0 and str(tmp_path / "nhlora-demo-2.png") in outcome.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nhlora-demo-2.png", "nhlora-demo.png"]
    assert (tmp_path / "nhlora-demo.png").read_text() == "mine"
    with Image.open(tmp_path / "nhlora-demo-2.png") as picture:
        assert picture.format == "PNG" and len(picture.getcolors(2**20)) > 100


def test_a_dry_run_of_the_demo_writes_nothing(cli, base, tmp_path):
    outcome = cli("demo", "--base_model", base, *SMALL, "--dry_run", "--output_dir", "kept")
    assert outcome.status == 0 and "rotated 0 to 7" in outcome.out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method lora", "leave out method, or use `nhlora train`"),
        ("--dataset photos --num_tasks 2", "leave out dataset, num_tasks"),
        ("--max_step 1", "did you mean 'max_steps'"),
        ("--method_args.rank 3", "unknown method_args key 'rank'"),
    ],
)
def test_the_demo_refuses_a_flag_that_it_cannot_follow(cli, tmp_path, flags, message):
    outcome = cli("demo", *flags.split())
    assert outcome.status == 1 and message in outcome.err and not list(tmp_path.iterdir())


def test_the_demo_tests_on_images_that_it_does_not_train_on():
    train, test = demo_splits()["train"], demo_splits()["test"]
    images = [image.tobytes() for image in train["image"] + test["image"]]
    assert len(set(images)) == len(images) == 20 * 85
    assert set(train["label"]) == set(test["label"])
