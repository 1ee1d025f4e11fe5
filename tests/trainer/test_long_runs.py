"""The cache on disk, and the time that a run has to go."""

import json
import os
import pickle
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from nhlora_hf import NHLoraError, TrainingInterruptedError
from nhlora_hf.learning import feature_cache
from nhlora_hf.learning.feature_cache import GIGABYTE, DiskCache, FeatureCache
from nhlora_hf.learning.training_items import TrainingItems
from nhlora_hf.storage.folder import FILES
from nhlora_hf.trainer import progress
from tests.support import tiny
from tests.support.processes import stored_tensors

ON_DISK = {"prefix_cache_gb": 1e-9}


class Rows:
    """Frozen blocks that count their images, and can be stopped."""

    device = torch.device("cpu")

    def __init__(self, gain=1.0, dtype=torch.float32, stop_after=None):
        self.gain, self.dtype, self.stop_after, self.seen = gain, dtype, stop_after, 0

    def frozen_blocks(self, pixel_values):
        if self.seen == self.stop_after:
            raise KeyboardInterrupt
        self.seen += len(pixel_values)
        return (self.gain * pixel_values[:, 0]).to(self.dtype)


@pytest.fixture(scope="module")
def examples():
    return tiny.task(tiny.names("red", 2), 9, tested=0).train


def cache_of(frozen, examples, folder, gigabytes=1):
    return FeatureCache(frozen, examples, tiny.processor(), 4, 0, DiskCache(folder, gigabytes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_file_gives_what_the_blocks_gave_even_to_a_worker(examples, tmp_path, dtype):
    cache = cache_of(Rows(dtype=dtype), examples, tmp_path)
    expected = cache.pixels(range(18))[:, 0].to(dtype)
    assert torch.equal(cache.hidden(torch.tensor([17, 0])), expected[[17, 0]]) and cache.gigabytes == 0
    sent = pickle.dumps(TrainingItems(cache, None))
    assert len(sent) < expected.nbytes / 2
    assert torch.equal(torch.stack([pickle.loads(sent)[index]["hidden"] for index in range(18)]), expected)


def test_a_file_that_was_begun_is_finished_and_its_last_batch_not_trusted(examples, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        cache_of(Rows(stop_after=13), examples, tmp_path)  # one image sizes the cache, then three batches
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    cache = cache_of(frozen := Rows(), examples, tmp_path)
    assert frozen.seen == 1 + 10 and torch.equal(cache.kept, cache.pixels(range(18))[:, 0])


def test_other_blocks_get_another_file_and_both_count_towards_the_limit(examples, tmp_path, caplog):
    limit = 2.5 * 18 * 16 * 16 * 4 / GIGABYTE
    first, second, third = (cache_of(Rows(gain), examples, tmp_path, limit) for gain in (1, 2, 4))
    assert torch.equal(2 * first.kept, second.kept) and third.kept is None and "prefix_disk_gb is" in caplog.text
    assert torch.equal(third.hidden(torch.arange(18)), 4 * first.kept)


def test_a_disk_that_is_nearly_full_is_left_alone(examples, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(feature_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=GIGABYTE))
    assert cache_of(Rows(), examples, tmp_path / "cache").kept is None
    assert "1 GB free" in caplog.text and not list(tmp_path.iterdir())


class Stop(TrainerCallback):
    def __init__(self, error, epoch):
        self.error, self.epochs = error, epoch

    def on_epoch_begin(self, args, *_, **kwargs):
        self.epochs -= 1
        if not self.epochs and isinstance(self.error, signal.Signals):
            os.kill(os.getpid(), self.error)
        elif not self.epochs:
            raise self.error


def stream():
    return [tiny.task(classes, tested=0) for classes in tiny.STREAM[:2]]


def test_it_survives_sigterm_changes_no_result_and_ends_with_its_task(tmp_path):
    tiny.trainer(tiny.adapted(augment=False), tmp_path / "memory").train_stream(stream())
    run = tmp_path / "disk"
    with pytest.raises(TrainingInterruptedError, match=re.escape(f"{run / 'feature_cache'} holds features")):
        tiny.trainer(tiny.adapted(augment=False), run, [Stop(signal.SIGTERM, 4)], **ON_DISK).train_stream(stream())
    assert [path.parent.name for path in run.glob("feature_cache/*/*")] == [stream()[1].train.fingerprint]

    model, sizes = tiny.adapted(augment=False), []
    model.layers[0].register_forward_hook(lambda module, args, out: sizes.append(len(out)))
    tiny.trainer(model, run, resume=True, **ON_DISK).train_stream(stream())
    assert sizes == [1, 16]  # of 48 images
    assert not tiny.differing(stored_tensors(run), stored_tensors(tmp_path / "memory"))
    assert {path.name for path in run.rglob("*") if path.is_file()} <= {*FILES, "results.json", ".lock"}


@pytest.mark.parametrize(
    ("cause", "error", "keys", "left"),
    [
        (KeyboardInterrupt, KeyboardInterrupt, {}, False),
        (OSError, OSError, {}, False),
        (MemoryError, MemoryError, {}, False),
        (NHLoraError, NHLoraError, {}, False),
        (signal.SIGTERM, TrainingInterruptedError, {}, True),
        (signal.SIGTERM, TrainingInterruptedError, {"prefix_disk_gb": 0}, False),
        (signal.SIGTERM, TrainingInterruptedError, {"prefix_cache_gb": 0}, False),
        (signal.SIGTERM, TrainingInterruptedError, {"prefix_cache_gb": 1}, False),
    ],
)
def test_only_sigterm_leaves_the_cache_and_says_so(tmp_path, cause, error, keys, left):
    trainer = tiny.trainer(tiny.method("lora"), tmp_path, [Stop(cause, 1)], **ON_DISK | keys)
    with pytest.raises(error) as raised:
        trainer.train_stream(stream())
    assert (tmp_path / "feature_cache").exists() == ("feature_cache" in str(raised.value)) == left


def test_a_closed_terminal_leaves_no_cache(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    try:
        with pytest.raises(SystemExit, match="129"):
            tiny.trainer(tiny.method("lora"), tmp_path, [Stop(signal.SIGHUP, 1)], **ON_DISK).train_stream(stream())
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert not (tmp_path / "feature_cache").exists()


def test_a_task_with_other_images_removes_the_cache_of_the_one_given_up(tmp_path):
    def interrupted(task):
        if (tmp_path / "results.json").exists():
            forget_pending()
        trainer = tiny.trainer(tiny.method("lora"), tmp_path, [Stop(signal.SIGTERM, 1)], resume=True, **ON_DISK)
        with pytest.raises(TrainingInterruptedError):
            trainer.train_task(task)
        return [path.name for path in tmp_path.glob("feature_cache/*")]

    def forget_pending():
        """As SIGTERM does before the first checkpoint."""
        shutil.rmtree(tmp_path / "checkpoints")
        path = tmp_path / "results.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pending": None}))

    assert [interrupted(task) for task in stream()] == [[task.train.fingerprint] for task in stream()]


def test_the_forecast_is_the_images_left_at_the_median_pace(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    tasks, now = [SimpleNamespace(train=range(size)) for size in (10, 10, 20, 100, 50)], 0
    forecast = progress.Forecast()
    forecast.expect(tasks, [])
    forecast.begin()
    now = 40
    assert forecast.seconds_left(60) == 60 + 10 * 180

    records = [{"efficiency": {"training_seconds": seconds}, "images": 10} for seconds in (9000, 10)]
    forecast.expect(tasks, records)
    for _ in records:
        forecast.pass_over()
    now = 600
    forecast.end(3, 20)  # 900, 1 and 30 seconds an image
    assert capsys.readouterr().err == "task 3 of 5 took 10 min; about 1 h 15 min to go\n"
    assert forecast.seconds_left(7) == 7 + 30 * 50


@pytest.mark.parametrize("quiet", [False, True])
def test_a_run_shows_how_long_it_has_to_go(tmp_path, monkeypatch, capsys, quiet):
    monkeypatch.setattr(progress, "WORTH_SAYING", 1e-9)
    monkeypatch.setattr(feature_cache, "DELAY_SECONDS", 0)
    tiny.trainer(tiny.method("lora"), tmp_path, disable_tqdm=quiet, logging_steps=2).train_stream(stream())
    shown = capsys.readouterr().err
    assert "task 1 of 2 took 1 min; about 1 min to go" in shown and "task 2 of 2 took" not in shown
    assert [part in shown for part in ("task 2 of 2:", "run_left=1 min", "frozen blocks:")] == [not quiet] * 3
