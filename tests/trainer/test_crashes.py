import errno
import json
import os
import random
import resource
import signal
import sys

import pytest
import torch

from nhlora_hf import Classifier, ContinualCallback, NHLoraError
from nhlora_hf.storage.download import task_folders
from nhlora_hf.storage.folder import FILES
from nhlora_hf.tuner.layer import NHLoraLinear
from tests.support import tiny
from tests.support.processes import command, in_new_process, nhlora, stored_tensors

FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.chmod")


def train(config, folder, kind=None, moment=None, signal_number=signal.SIGKILL):
    """Resume a run, and signal this process at its `moment`-th event: a layer's forward, or a change to a file."""
    seen = {"forward": 0, "file": 0, "second_training": []}

    def count(event):
        seen[event] += 1
        if (event, seen[event]) == (kind, moment):
            os.kill(os.getpid(), signal_number)

    def audit(event, args):
        if event in FILE_EVENTS and str(args[0]).startswith(str(folder)):
            count("file")

    def forward(module, _):
        if isinstance(module, NHLoraLinear):
            count("forward")
            if torch.is_grad_enabled() and len(task_folders(folder)) == 1:
                seen["second_training"].append(seen["forward"])

    sys.addaudithook(audit)
    torch.nn.modules.module.register_module_forward_pre_hook(forward)
    status = nhlora(
        "train", config, "--output_dir", folder, "--resume", "true", "--save_strategy", "steps", "--save_steps", 2
    )
    (folder.parent / "events.json").write_text(json.dumps(seen))
    sys.exit(status)


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    return results | {"tasks": [task | {"efficiency": None} for task in results["tasks"]]}


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    """Its config, its run folder, and how many events of each kind it had."""
    folder = tmp_path_factory.mktemp("unbroken")
    config = tiny.write_config(folder, base)
    assert in_new_process(train, config, folder / "run") == 0
    return config, folder / "run", json.loads((folder / "events.json").read_text())


def assert_resumes_to(reference, config, folder):
    for task in task_folders(folder):
        assert sorted(path.name for path in task.iterdir()) == sorted(FILES)
        Classifier.load(task).inspect()
    assert in_new_process(train, config, folder) == 0
    assert not tiny.differing(stored_tensors(folder), stored_tensors(reference))
    assert outcome(folder) == outcome(reference)
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in reference.iterdir())


@pytest.mark.parametrize("kind", ["forward", "file"])
@pytest.mark.parametrize("part", range(6))
def test_sigkill_at_a_seeded_moment(unbroken, tmp_path, kind, part):
    config, reference, events = unbroken
    moment = 1 + int((part + random.Random(f"{kind}{part}").random()) * events[kind] / 6)
    assert in_new_process(train, config, tmp_path / "run", kind, moment) == -signal.SIGKILL
    assert_resumes_to(reference, config, tmp_path / "run")


@pytest.mark.parametrize(("is_training", "saved"), [(True, "checkpoints/task-002/*/whole"), (False, "task-002")])
def test_sigterm_saves_and_resuming_goes_on_from_there(unbroken, tmp_path, is_training, saved):
    config, reference, events = unbroken
    forwards = events["second_training"]
    moment = forwards[len(forwards) // 3] if is_training else forwards[-1] + 1
    assert in_new_process(train, config, tmp_path / "run", "forward", moment, signal.SIGTERM) == 143
    assert outcome(tmp_path / "run")["status"] == "interrupted"
    assert list(tmp_path.glob(f"run/{saved}"))
    assert_resumes_to(reference, config, tmp_path / "run")


def on_a_disk_that_takes(size, *words):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    command(*words)


@pytest.mark.parametrize(("size", "saves"), [(100, "no"), (20_000, "epoch"), (70_000, "epoch"), (70_000, "no")])
def test_a_write_that_fails_leaves_no_half_of_a_task(unbroken, tmp_path, size, saves):
    config, reference, _ = unbroken
    words = "train", config, "--output_dir", tmp_path / "run", "--save_strategy", saves
    assert in_new_process(on_a_disk_that_takes, size, *words) == 1
    assert not task_folders(tmp_path / "run")
    assert_resumes_to(reference, config, tmp_path / "run")


def test_a_full_disk_is_one_line(cli, config, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert cli("train", config)[::2] == (1, "nhlora: [Errno 28] No space left on device\n")


def test_two_runs_cannot_share_a_folder(config, tmp_path, capfd):
    class Intruder(ContinualCallback):
        def on_task_begin(self, *args, **kwargs):
            with pytest.raises(NHLoraError, match="another run is using"):
                tiny.trainer(tiny.adapted(), tmp_path / "run", resume=True).train_stream(tiny.stream())
            self.status = in_new_process(command, "train", config, "--resume", "true")

    intruder = Intruder()
    results = tiny.trainer(tiny.adapted(), tmp_path / "run", [intruder]).train_task(tiny.stream()[0])
    assert (intruder.status, results["status"]) == (1, "finished")


def test_a_lock_file_from_a_dead_run_on_another_host_blocks_nobody(tmp_path):
    (tmp_path / ".lock").write_text("1\nanother-host\n")
    assert tiny.trainer(tiny.adapted(), tmp_path).train_task(tiny.stream()[0])["status"] == "finished"


def test_a_changed_run_is_refused_and_the_difference_named(cli, config, tmp_path):
    assert cli("train", config).status == 0
    before = (tmp_path / "run/results.json").read_text()
    tiny.backbone(seed=1).save_pretrained(tmp_path / "tiny-vit")
    tiny.processor().save_pretrained(tmp_path / "tiny-vit")
    changes = {
        ("--learning_rate", 0.1): "learning_rate was 0.002 and is now 0.1",
        ("--method_args.top_k", 1): "method_args.top_k was 2 and is now 1",
        ("--gradient_accumulation_steps", 2): "global_batch_size was 16 and is now 32",
        ("--base_model", tmp_path / "tiny-vit"): "base_fingerprint was",
    }
    for flags, message in changes.items():
        assert message in cli("train", config, "--resume", "true", *flags).err
    assert "already holds a run; pass --resume true" in cli("train", config).err
    (tmp_path / "data/train/blue 1/0.png").unlink()
    assert "the data of task 2 had fingerprint" in cli("train", config, "--resume", "true").err
    assert (tmp_path / "run/results.json").read_text() == before


def test_a_resumed_run_needs_no_earlier_images(run, tmp_path):
    tiny.trainer(tiny.adapted(**tiny.BY_LAYOUT), tmp_path).train_stream(tiny.stream()[:2])
    results = tiny.trainer(tiny.adapted(**tiny.BY_LAYOUT), tmp_path, resume=True).train_task(tiny.stream()[2])
    assert not tiny.differing(stored_tensors(tmp_path), stored_tensors(run))
    assert results["accuracy_matrix"][-1] == [None, None, outcome(run)["last_task_accuracy"]]
