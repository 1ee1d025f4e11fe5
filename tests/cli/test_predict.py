"""How `predict` reads: once, at reduced size, as a stream, and shared among processes."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from nhlora_hf import Classifier
from nhlora_hf.classifier.loading import Scorer
from nhlora_hf.cli import predict
from nhlora_hf.data import images
from tests.support import tiny
from tests.support.processes import launch_two


@pytest.fixture
def decoded(monkeypatch):
    """The size of each image that is decoded."""
    sizes, as_shown = [], images.as_shown

    def watched(*args):
        image = as_shown(*args)
        sizes.append(image.size)
        return image

    monkeypatch.setattr(images, "as_shown", watched)
    return sizes


def test_each_file_is_decoded_once_and_the_first_line_waits_for_one_image(run, cli, tmp_path, decoded, monkeypatch):
    events, outputs = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda self, pixels: events.append(len(pixels)) or outputs(self, pixels))
    monkeypatch.setattr(predict, "say_json", lambda line: events.append("line"))
    assert cli("predict", run, tiny.write_folder(tmp_path, ["red 0"], 40), "--json").status == 0
    assert events[:3] == [1, "line", 32] and events.count("line") == len(decoded) == 40


def test_only_a_new_adapter_reduces_jpegs_and_never_the_callers_image(base, run, tmp_path, decoded):
    Classifier.create(base).learn(tiny.dataset(tiny.names("red", 2), 4), tmp_path / "v1")
    new, photo = Classifier.load(tmp_path / "v1"), tmp_path / "photo.jpg"
    tiny.images("red 1", 1)[0].resize((160, 120)).save(photo)
    decoded.clear()
    with Image.open(photo) as opened:
        whole, reduced = new.embed([opened]), new.embed([photo])
    Classifier.load(run).predict([photo])
    assert decoded == [(160, 120), (40, 30), (160, 120)] and np.sum(whole * reduced) > 0.98


def test_two_processes_write_each_line_once_and_in_order(run, cli, tmp_path):
    photos = tiny.write_folder(tmp_path, ["red 0", "blue 1", "red 5"], 5)
    (photos / "red 0/2.png").write_bytes(b"damaged")
    words = ["predict", run, photos, "--json", "--skip_unreadable"]
    alone, shared = (
        map(json.loads, out.splitlines()) for out in (cli(*words).out, launch_two("-m", "nhlora_hf", *words))
    )
    expected = [pytest.approx(line, abs=1e-4) for line in alone]
    assert len(expected) == 14 and list(shared) == expected


def test_csv_keeps_a_name_that_looks_like_a_formula_as_text(run, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.images("red 0", 1)[0].save('=SUM(1,"2").png')
    _, (path, *_) = csv.reader(cli("predict", run, ".", "--csv").out.splitlines())
    assert path == '\ufeff=SUM(1,"2").png'
